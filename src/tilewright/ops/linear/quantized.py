"""A quantized weight: how its codes and scales lie in memory, and what they stand for."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
import torch.nn.functional as F

from tilewright.ops import checks
from tilewright.runtime.registration import Operator

RUN = 32  # columns of 4-bit codes that are shuffled together, into the order of a tensor core's fragments
BLOCK_ROWS = 128  # of fp8-block
SLAB = 2**19  # elements that the CPU unpacks at a time, so that they stay in its cache
LAYOUT = "Tensor scales, Tensor? zeros, str format, SymInt width, SymInt group_size, SymInt block_rows"
E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # the sizes of MXFP4's codes; bit 3 is the sign


@dataclass(frozen=True, eq=False, repr=False)
class QuantizedWeight:
    """A matrix of (features, width), or a stack of them, as `tw.quantize` gives it.

    An element is its code's value, less its group's zero, times its group's scale.
    """

    data: torch.Tensor  # (..., features, columns) of e4m3 or int8, or 4-bit codes as `pack` leaves them
    scales: torch.Tensor  # (..., blocks of rows, groups) of floats; for mxfp4, exponents plus 127 as uint8
    zeros: torch.Tensor | None  # uint8, (..., features, groups); counted from the lowest code, and None is the middle
    format: str
    width: int
    group_size: int  # columns to a scale
    block_rows: int = 1  # rows to a scale
    order: torch.Tensor | None = None  # the column of x that each of `data`'s multiplies, if not its own

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.data.shape[:-1], self.width))

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors().values())

    @property
    def bits(self) -> int:
        return 4 if self.format in ("int4", "mxfp4") else 8

    def __repr__(self) -> str:
        return f"QuantizedWeight({self.format}, {tuple(self.shape)}, group_size={self.group_size}, on {self.device})"

    def to(self, device: torch.device | str) -> Self:
        if isinstance(device, torch.dtype):
            raise TypeError(f"a QuantizedWeight only moves between devices; for its values, call dequantize({device})")
        return replace(self, **{name: tensor.to(device) for name, tensor in self.tensors().items()})

    def dequantize(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        if dtype not in (*checks.FLOATS, torch.float64):
            raise TypeError(f"dtype is {dtype}; it must be torch.float16, bfloat16, float32 or float64")
        if self.order is not None:  # a column that it names again is padding, and holds zeros
            values = self.as_stored().dequantize(dtype)
            return values.new_zeros(self.shape).index_add_(-1, self.order, values)
        if dtype == torch.float64:
            return values_of(self, dtype)
        return DEQUANTIZE(self.data, *self.layout, dtype)

    @property
    def layout(self) -> tuple[Any, ...]:
        """The fields after `data`, as an operator takes them."""
        return self.scales, self.zeros, self.format, self.width, self.group_size, self.block_rows

    def as_stored(self) -> Self:
        """The weight for `x[..., order]`. Kernels take no other."""
        return self if self.order is None else replace(self, width=self.order.shape[0], order=None)

    def as_stack(self, count: int) -> Self:
        """Of so many matrices, whose rows follow each other in this one."""
        whole_blocks = self.shape[0] // count % self.block_rows == 0
        tall = self if whole_blocks else replace(self, scales=self.row_scales(), block_rows=1)
        return replace(tall, **{name: tensor.unflatten(0, (count, -1)) for name, tensor in tall.tensors().items()})

    def select(self, index: int) -> Self:
        """One matrix of a stack."""
        return replace(self, **{name: tensor[index] for name, tensor in self.tensors().items()})

    def slabs(self, elements: int) -> Iterator[tuple[slice, Self]]:
        """Runs of rows, equal but for the last, of about so many elements at most."""
        features, unit = self.shape[-2], max(self.block_rows, 128 if elements >= 1024 * self.width else 8)
        count = max(-(-self.shape.numel() // elements), 1)
        height = max(-(-features // (count * unit)), 1) * unit
        for start in range(0, features, height):
            rows = slice(start, start + height)
            scales = self.scales[..., start // self.block_rows : rows.stop // self.block_rows, :]
            zeros = None if self.zeros is None else self.zeros[..., rows, :]
            yield rows, replace(self, data=self.data[..., rows, :], scales=scales, zeros=zeros)

    def row_scales(self) -> torch.Tensor:
        """(..., features, groups)."""
        if self.block_rows == 1:
            return self.scales
        return self.scales.repeat_interleave(self.block_rows, -2)[..., : self.shape[-2], :]

    def zeros_or_middle(self) -> torch.Tensor:
        if self.zeros is not None:
            return self.zeros
        return self.data.new_full((*self.shape[:-1], self.scales.shape[-1]), 2 ** (self.bits - 1), dtype=torch.uint8)

    def tensors(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if isinstance(value, torch.Tensor)}


def pack(codes: torch.Tensor) -> torch.Tensor:
    """Codes from 0 to 15, two to a byte. In each run, column 8p + i is nibble p of the 16-bit word i."""
    runs = F.pad(codes, (0, -codes.shape[-1] % RUN)).unflatten(-1, (-1, 2, 2, 8))
    return (runs[..., 0, :] | runs[..., 1, :] << 4).mT.flatten(-3).contiguous()


def unpack(data: torch.Tensor) -> torch.Tensor:
    """Undoes `pack`, but for its padding. The codes come as int16."""
    words = data.view(torch.int16)
    # Eight codes move as one element of 16 bytes, which is many times faster than one by one.
    nibbles = [(words >> shift).bitwise_and_(15).view(torch.complex128) for shift in (0, 4, 8, 12)]
    return torch.stack(nibbles, -1).flatten(-2).view(torch.int16)


def in_groups(matrix: torch.Tensor, group_size: int) -> torch.Tensor:
    """(..., groups, group_size), where zeros fill the last group."""
    short = -matrix.shape[-1] % group_size
    return (F.pad(matrix, (0, short)) if short else matrix).unflatten(-1, (-1, group_size))


def values_of(weight: QuantizedWeight, dtype: torch.dtype) -> torch.Tensor:
    """In plain PyTorch, and all at once. Only the product with the scale rounds, in float32 or wider."""
    wide, data, scales = torch.promote_types(dtype, torch.float32), weight.data, weight.row_scales()
    if weight.format == "mxfp4":  # as the bits of a float16, a code is 2^-14 of its value
        codes = unpack(data)
        values = (codes << 12).bitwise_and_(-0x8000).bitwise_or_((codes & 7) << 9).view(torch.float16).to(wide)
        values, scales = values.mul_(2**14), torch.exp2(scales.to(wide) - 127)
    elif weight.format in ("int4", "int8"):
        values = (unpack(data) if weight.format == "int4" else data).to(wide)
    else:  # likewise 2^-8; PyTorch's own cast is several times slower on a CPU
        bits = data.view(torch.int8).to(torch.int16).bitwise_left_shift_(7).bitwise_and_(~0x4000)
        values, scales = bits.view(torch.float16).to(wide), scales.to(wide) * 2**8
    values = in_groups(values[..., : weight.width], weight.group_size)
    if weight.zeros is not None:
        values -= weight.zeros.to(wide).sub_(128 if weight.format == "int8" else 0)[..., None]
    elif weight.format == "int4":
        values -= 8
    return values.mul_(scales.to(wide)[..., None]).flatten(-2)[..., : weight.width].to(dtype)


def _unfilled(data: torch.Tensor, *arguments: Any) -> torch.Tensor:
    *fields, dtype = arguments
    return data.new_empty(QuantizedWeight(data, *fields).shape, dtype=dtype)


def _reference(*arguments: Any) -> torch.Tensor:
    out = _unfilled(*arguments)
    for rows, slab in QuantizedWeight(*arguments[:-1]).slabs(SLAB) if out.numel() else ():
        out[..., rows, :] = values_of(slab, out.dtype)
    return out


DEQUANTIZE = Operator(
    f"dequantize(Tensor data, {LAYOUT}, ScalarType dtype) -> Tensor",
    outputs=_unfilled,
    reference=_reference,
    kernel="tilewright.ops.linear.dequantize_kernel:launch",
)
