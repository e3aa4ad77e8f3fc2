"""The weight of a projection: its tensors, what a checkpoint calls them, and where it may be cut between ranks."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch

from tilewright.ops.linear.quantized import QuantizedWeight

ALIGNMENT = 16  # elements; cuBLAS is slower on sizes that are not multiples of this


class Cut(NamedTuple):
    """Some rows and columns of a (features, width) matrix."""

    features: int
    width: int
    rows: slice
    columns: slice


class Part(NamedTuple):
    """Where a tensor of a checkpoint goes: it has `saved_shape`, and its `region` is read into `tensor`."""

    tensor: torch.Tensor
    saved_shape: tuple[int, ...]
    region: tuple[slice, ...] = ()


@dataclass(frozen=True)
class Weight:
    data: torch.Tensor | QuantizedWeight  # (features, width)
    bias: torch.Tensor | None = None

    @staticmethod
    def cut_unit(size: int, pieces: int) -> int:
        """An axis of this size, shared out in so many pieces, is cut at multiples of this."""
        return math.gcd(size, ALIGNMENT) if size >= ALIGNMENT * pieces else 1

    @classmethod
    def stack(
        cls, cuts: Mapping[str, Cut], *, has_bias: bool, dtype: torch.dtype, device: torch.device
    ) -> tuple[Self, dict[str, Part]]:
        """An unfilled weight for the named projections of one input, and its parts by their names in a checkpoint.

        Stacked, the projections are one launch. The parts are views, so loading needs no second copy.
        """
        heights = [cut.rows.stop - cut.rows.start for cut in cuts.values()]
        (width,) = {cut.columns.stop - cut.columns.start for cut in cuts.values()}
        data = torch.empty(sum(heights), width, dtype=dtype, device=device)
        bias = torch.empty(sum(heights), dtype=dtype, device=device) if has_bias else None
        parts = {}
        for i, (name, cut) in enumerate(cuts.items()):
            parts[f"{name}.weight"] = Part(data.split(heights)[i], (cut.features, cut.width), (cut.rows, cut.columns))
            if bias is not None:
                parts[f"{name}.bias"] = Part(bias.split(heights)[i], (cut.features,), (cut.rows,))
        return cls(data, bias), parts
