"""Descriptors that tell the TMA unit how a tensor lies in memory, and the driver's rules for them."""

import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch

from tilewright.runtime.device import gpu_of
from tilewright.runtime.tile_map import TileLayout

ALIGNMENT = 16  # bytes
MOST_AXES = 5
LONGEST_BOX_SIDE = 256
LARGEST_BOX_BYTES = 228 * 1024  # all the shared memory of an SM
# By the driver's names for them.
ELEMENT_BYTES = {"uint8": 1, "uint16": 2, "float16": 2, "bfloat16": 2, "uint64": 8, "int64": 8, "float64": 8}
ELEMENT_BYTES |= dict.fromkeys(("uint32", "int32", "float32", "float32_ftz", "tfloat32", "tfloat32_ftz"), 4)
CHOICES = {"swizzle": (0, 32, 64, 128), "interleave": (0, 16, 32), "l2_promotion": (0, 64, 128, 256)}
_RAW_TYPES = {1: "uint8", 2: "uint16", 4: "uint32", 8: "uint64"}


@dataclass(frozen=True)
class Descriptor:
    """The fields that the driver takes, with axes in torch's order."""

    address: int
    data_type: str
    shape: tuple[int, ...]
    byte_strides: tuple[int, ...]  # of all axes but the last, which is contiguous
    box: tuple[int, ...]
    element_strides: tuple[int, ...]
    swizzle: int = 0
    interleave: int = 0
    l2_promotion: int = 128
    nan_fill: bool = False

    @property
    def box_bytes(self) -> int:
        """What one load brings. Without interleaving, the last axis's element stride is ignored."""
        steps = self.element_strides if self.interleave else (*self.element_strides[:-1], 1)
        counts = (-(-side // step) for side, step in zip(self.box, steps, strict=True))
        return math.prod(counts) * ELEMENT_BYTES[self.data_type]

    @property
    def span_bytes(self) -> int:
        """From the tensor's first byte to its last."""
        to_last_row = sum((size - 1) * stride for size, stride in zip(self.shape, self.byte_strides, strict=False))
        return to_last_row + self.shape[-1] * ELEMENT_BYTES[self.data_type]

    def broken_rule(self) -> str | None:
        """The first of the driver's rules that it breaks, with the fix. The driver only ever says "invalid value"."""
        return next(self._broken_rules(), None)

    def _broken_rules(self) -> Iterator[str]:
        """Each check may assume that those before it passed."""
        for name, allowed in CHOICES.items():
            if getattr(self, name) not in allowed:
                yield f"{name} is {getattr(self, name)!r}; it must be {' or '.join(map(str, allowed))} (bytes)"
        yield from self._tensor_rules()
        yield from self._box_rules()
        if self.nan_fill and "float" not in self.data_type:
            yield f"the fill is NaN, which {self.data_type} does not have; fill with zeros"

    def _tensor_rules(self) -> Iterator[str]:
        rank, alignment = len(self.shape), max(ALIGNMENT, self.interleave)
        if not 1 <= rank <= MOST_AXES:
            yield f"the tensor has {rank} axes; TMA takes 1 to {MOST_AXES}, so reshape it"
        if self.interleave and rank < 3:
            yield f"the tensor has {rank} axes; an interleaved one needs at least 3"
        if self.address % alignment:
            yield f"the tensor starts {self.address % alignment} bytes past a multiple of {alignment}; clone it"
        for axis, size in enumerate(self.shape):
            if not 1 <= size <= 2**32:
                yield f"axis {axis} has {size:,} elements; it must have from 1 to 2**32"
        for axis, stride in enumerate(self.byte_strides):
            if stride % alignment:
                yield f"axis {axis} has a stride of {stride:,} bytes; pad the rows to a multiple of {alignment} bytes"
            if stride >= 2**40:
                yield f"axis {axis} has a stride of {stride:,} bytes; it must be less than 2**40"

    def _box_rules(self) -> Iterator[str]:
        for name, values, most in (("box", self.box, LONGEST_BOX_SIDE), ("element_strides", self.element_strides, 8)):
            if len(values) != len(self.shape) or not all(1 <= value <= most for value in values):
                yield f"{name} is {values}; it must have {len(self.shape)} entries, each from 1 to {most}"
        element_bytes = ELEMENT_BYTES[self.data_type]
        row_bytes = self.box[-1] * element_bytes
        if row_bytes % ALIGNMENT:
            yield f"the box's rows are {row_bytes} bytes; make its last side a multiple of {ALIGNMENT // element_bytes}"
        if self.swizzle and not self.interleave and row_bytes > self.swizzle:
            yield (
                f"the box's rows are {row_bytes} bytes, more than the swizzle's {self.swizzle}; "
                f"make its last side at most {self.swizzle // element_bytes}"
            )
        # The driver rounds down where a load rounds up, and so accepts some boxes that no block could hold.
        steps = math.prod(side // step for side, step in zip(self.box, self.element_strides, strict=True))
        if steps * element_bytes > LARGEST_BOX_BYTES:
            yield f"the box is {self.box_bytes:,} bytes; it must fit in shared memory, {LARGEST_BOX_BYTES:,}"


def can_describe(tensor: torch.Tensor) -> bool:
    """Whether TMA can address this view as it is."""
    offsets = (tensor.data_ptr(), *_byte_strides(tensor))
    return tensor.stride(-1) == 1 and all(offset % ALIGNMENT == 0 for offset in offsets)


def require_tma(device: torch.device) -> None:
    gpu = gpu_of(device)
    if gpu.capability < (9, 0):
        raise ValueError(
            f"TMA needs compute capability 9.0, and {gpu.name} has {gpu.capability[0]}.{gpu.capability[1]}"
        )


class TensorMap:
    """Describes `tensor` as boxes of shape `box`, in torch's order of axes. It validates on any device.

    `swizzle`, `interleave` and `l2_promotion` are in bytes, with 0 for none. `fill` is what a load brings from outside
    the tensor. `data_type` is one of the driver's, such as "tfloat32"; by default it follows the dtype.
    """

    _tiles: TileLayout | None = None

    def __init__(
        self,
        tensor: torch.Tensor,
        box: Sequence[int],
        *,
        swizzle: int = 0,
        element_strides: Sequence[int] | None = None,
        interleave: int = 0,
        l2_promotion: int = 128,
        fill: Literal["zero", "nan"] = "zero",
        data_type: str | None = None,
    ) -> None:
        _require_tensor(tensor)
        if fill not in ("zero", "nan"):
            raise ValueError(f"fill is {fill!r}; it must be 'zero' or 'nan'")
        if tensor.dim() and tensor.shape[-1] > 1 and tensor.stride(-1) != 1:
            raise ValueError(
                f"TMA cannot serve this: the last axis has stride {tensor.stride(-1)}; it must be contiguous"
            )
        steps = (1,) * tensor.dim() if element_strides is None else _integers("element_strides", element_strides)
        self._descriptor = Descriptor(
            address=tensor.data_ptr(),
            data_type=_data_type(tensor, data_type),
            shape=tuple(tensor.shape),
            byte_strides=_byte_strides(tensor),
            box=_integers("box", box),
            element_strides=steps,
            swizzle=swizzle,
            interleave=interleave,
            l2_promotion=l2_promotion,
            nan_fill=fill == "nan",
        )
        if rule := self._descriptor.broken_rule():
            raise ValueError(f"TMA cannot serve this: {rule}")
        self.tensor, self.box, self.box_bytes = tensor, self._descriptor.box, self._descriptor.box_bytes
        self._encoded: dict[bool, Any] = {}  # see `EncodedMap.of`

    @classmethod
    def for_tile(
        cls,
        tensor: torch.Tensor,
        tile_shape: Sequence[int],
        cluster: int = 1,
        *,
        swizzle: int | None = None,
        l2_promotion: int = 128,
        fill: Literal["zero", "nan"] = "zero",
    ) -> "TensorMap":
        """For a kernel's `tw::TileMap`: cuts the last two axes into tiles of (rows, columns), which `cluster` blocks
        load together. The box, and by default the swizzle, are those that `tw::Tile` expects."""
        _require_tensor(tensor)
        tiles = TileLayout.of(tensor, _integers("tile_shape", tile_shape), cluster, swizzle)
        tensor_map = cls(
            tensor, tiles.box(LONGEST_BOX_SIDE), swizzle=tiles.swizzle, l2_promotion=l2_promotion, fill=fill
        )
        tensor_map._tiles = tiles
        return tensor_map

    def __repr__(self) -> str:
        return f"TensorMap({self.tensor.dtype}, shape={tuple(self.tensor.shape)}, box={self.box})"


def _require_tensor(tensor: object) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"tensor must be a torch.Tensor, not {type(tensor).__name__}")


def _byte_strides(tensor: torch.Tensor) -> tuple[int, ...]:
    """Torch lets an axis of one element have any stride; the driver does not."""
    sizes_and_strides = zip(tensor.shape[:-1], tensor.stride(), strict=False)
    return tuple(stride * tensor.element_size() if size > 1 else 2 * ALIGNMENT for size, stride in sizes_and_strides)


def _data_type(tensor: torch.Tensor, chosen: str | None) -> str:
    """A dtype that the driver has no name for is moved as unsigned integers of its size."""
    fitting = [name for name, size in ELEMENT_BYTES.items() if size == tensor.element_size()]
    if not fitting:
        raise ValueError(f"TMA cannot serve this: {tensor.dtype} has {tensor.element_size()} bytes, and the most is 8")
    if chosen is not None and chosen not in fitting:
        raise ValueError(f"data_type is {chosen!r}; for {tensor.dtype} it must be one of {', '.join(fitting)}")
    name = chosen or str(tensor.dtype).removeprefix("torch.")
    return name if name in fitting else _RAW_TYPES[tensor.element_size()]


def _integers(name: str, values: Any) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, values))
    except TypeError:
        raise TypeError(f"{name} is {values!r}; it must be a sequence of integers") from None
