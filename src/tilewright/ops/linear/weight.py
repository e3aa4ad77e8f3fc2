"""The weight of a projection, and how matrices are cut between ranks and stacked into one launch."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from tilewright.ops.linear.quantized import BLOCK_ROWS, RUN, QuantizedWeight, pack, unpack

Matrix = torch.Tensor | QuantizedWeight  # (features, width)
AHEAD_BYTES = 2**23  # about what the memory could deliver between two kernels


@dataclass
class Weight:
    data: Matrix
    bias: torch.Tensor | None = None
    below: tuple[Matrix, ...] = ()  # further features, where a checkpoint stores q, k and v in different ways
    fp8_activations: bool = False  # whether x may be rounded to FP8 too
    ahead: torch.Tensor | None = None  # bytes that will be read next, for a kernel to bring to L2 as it ends

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        return self.data, *self.below

    def precede(self, following: "Weight") -> None:
        """Both are loaded."""
        data = following.data if isinstance(following.data, torch.Tensor) else following.data.data
        if data.is_contiguous():
            self.ahead = data.view(torch.uint8).view(-1)[:AHEAD_BYTES]

    @property
    def is_one_matrix(self) -> bool:
        """With its columns in x's order, so that one kernel can take it."""
        return not self.below and (isinstance(self.data, torch.Tensor) or self.data.order is None)


class Cut(NamedTuple):
    """Some rows and columns of a (features, width) matrix."""

    features: int
    width: int
    rows: slice
    columns: slice

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows.stop - self.rows.start, self.columns.stop - self.columns.start


def cut_out(weight: QuantizedWeight, cut: Cut, groups: torch.Tensor | None = None) -> QuantizedWeight:
    """With the same values. `groups` has each column's, where they are scattered."""
    rows, block_rows, scales = cut.rows, weight.block_rows, weight.scales
    if block_rows == BLOCK_ROWS and rows.start % block_rows == 0:
        scales = scales[rows.start // block_rows : -(-rows.stop // block_rows)]
    else:
        scales, block_rows = weight.row_scales()[rows], 1
    zeros = None if weight.zeros is None else weight.zeros[rows]
    weight = replace(weight, data=weight.data[rows], scales=scales, zeros=zeros, block_rows=block_rows)
    if groups is not None:
        return _sorted_by_group(weight, cut.columns, groups[cut.columns].long())
    start, stop = cut.columns.start, cut.columns.stop
    if stop - start == weight.width:
        return weight
    # A group that the cut breaks becomes several smaller ones, with one scale.
    within_one = start // weight.group_size == (stop - 1) // weight.group_size
    size = stop - start if within_one else math.gcd(weight.group_size, start)
    kept = torch.arange(start, stop, size, device=weight.device) // weight.group_size
    weight = _with_codes(weight, _codes(weight)[:, start:stop])
    zeros = None if zeros is None else zeros[:, kept]
    return replace(weight, scales=scales[:, kept], zeros=zeros, width=stop - start, group_size=size)


def _sorted_by_group(weight: QuantizedWeight, columns: slice, groups: torch.Tensor) -> QuantizedWeight:
    """A rank's columns fill their groups unevenly, so each is padded to the largest, with the code for 0."""
    counts = groups.bincount(minlength=weight.scales.shape[1])
    size = -(-int(counts.max()) // RUN) * RUN
    exists = torch.arange(size, device=weight.device) < counts[:, None]
    order = torch.zeros_like(exists, dtype=torch.int32).masked_scatter_(exists, groups.argsort(stable=True).int())
    codes = _codes(weight)[:, columns].index_select(1, order.flatten()).unflatten(1, order.shape)
    if weight.format in ("int4", "int8"):
        padding = weight.zeros_or_middle()[..., None] ^ (128 if weight.format == "int8" else 0)
    else:
        padding = codes.new_zeros(())
    weight = _with_codes(weight, codes.where(exists, padding).flatten(1))
    return replace(weight, width=len(groups), group_size=size, order=order.flatten())


def _codes(weight: QuantizedWeight) -> torch.Tensor:
    return unpack(weight.data).to(torch.uint8) if weight.bits == 4 else weight.data.view(torch.uint8)


def _with_codes(weight: QuantizedWeight, codes: torch.Tensor) -> QuantizedWeight:
    return replace(weight, data=pack(codes) if weight.bits == 4 else codes.view(weight.data.dtype))


def stack(matrices: Sequence[Matrix]) -> list[Matrix]:
    """Copies them, row after row, into as few as can be: one, unless they are stored in different ways."""
    stacked: list[Matrix] = []
    for _, alike in itertools.groupby(matrices, _storage):
        parts: list = list(alike)  # type: ignore[type-arg]
        stacked.append(torch.cat(parts) if isinstance(parts[0], torch.Tensor) else _stack_quantized(parts))
    return stacked


def _storage(matrix: Matrix) -> object:
    if isinstance(matrix, torch.Tensor):
        return None
    order = None if matrix.order is None else matrix.order.tolist()
    return matrix.format, matrix.group_size, matrix.scales.dtype, order


def _stack_quantized(parts: Sequence[QuantizedWeight]) -> QuantizedWeight:
    first = parts[0]
    if any(part.block_rows != first.block_rows for part in parts) or any(
        part.shape[0] % first.block_rows for part in parts[:-1]
    ):
        parts = [replace(part, scales=part.row_scales(), block_rows=1) for part in parts]
    has_zeros = any(part.zeros is not None for part in parts)
    return replace(
        parts[0],
        data=torch.cat([part.data for part in parts]).contiguous(),
        scales=torch.cat([part.scales for part in parts]).contiguous(),
        zeros=torch.cat([part.zeros_or_middle() for part in parts]).contiguous() if has_zeros else None,
    )
