"""The operators' arguments, as every implementation takes them."""

from typing import NamedTuple

import torch


class Call(NamedTuple):
    value: torch.Tensor  # (batch, pixels, heads, channels)
    locations: torch.Tensor  # (batch, queries, heads, levels, points, 2)
    weights: torch.Tensor
    device_shapes: torch.Tensor | None  # (levels, 2) on a GPU, never read back
    sides: list[int]  # otherwise each level's height and width, in turn
    pinned: list[int] | None = None

    @property
    def shapes(self) -> list[tuple[int, int]]:
        return list(zip(self.sides[::2], self.sides[1::2], strict=True))

    @property
    def is_empty(self) -> bool:
        return self.value.numel() == 0 or self.weights.numel() == 0

    def empty_output(self) -> torch.Tensor:
        return self.value.new_empty((*self.weights.shape[:2], self.value.shape[2] * self.value.shape[3]))

    def empty_point_gradients(self) -> list[torch.Tensor]:
        return [tensor.new_empty(tensor.shape) for tensor in (self.locations, self.weights)]
