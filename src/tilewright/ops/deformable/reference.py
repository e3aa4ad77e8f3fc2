"""The operators' arguments, and deformable attention in plain PyTorch: for the CPU, and for float64 on a GPU too."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

MOST_PIXELS = 2**30 - 1  # of one image, and likewise its points


class DeformableCall(NamedTuple):
    value: torch.Tensor  # (batch, pixels, heads, channels)
    locations: torch.Tensor  # (batch, queries, heads, levels, points, 2)
    weights: torch.Tensor
    device_shapes: torch.Tensor | None  # (levels, 2) on a GPU, where the kernels read it
    sides: list[int]  # otherwise each level's height and width, in turn
    pinned: list[int] | None = None

    @property
    def shapes(self) -> list[tuple[int, int]]:
        return list(zip(self.sides[::2], self.sides[1::2], strict=True))

    @property
    def is_empty(self) -> bool:
        return self.value.numel() == 0 or self.weights.numel() == 0

    @property
    def sum_dtype(self) -> torch.dtype:
        wide = torch.float64 in (self.value.dtype, self.locations.dtype, self.weights.dtype)
        return torch.float64 if wide else torch.float32

    def empty_output(self) -> torch.Tensor:
        return self.value.new_empty((*self.weights.shape[:2], self.value.shape[2] * self.value.shape[3]))

    def empty_point_gradients(self) -> list[torch.Tensor]:
        return [tensor.new_empty(tensor.shape) for tensor in (self.locations, self.weights)]


def require_shapes_fit(shapes: list[tuple[int, int]], levels: int, pixels: int) -> None:
    if len(shapes) != levels or any(not 0 <= side <= MOST_PIXELS for shape in shapes for side in shape):
        raise ValueError(f"spatial_shapes is {shapes}; it must have sizes for each of the locations' {levels} levels")
    total = sum([height * width for height, width in shapes])
    if total != pixels:
        raise ValueError(f"spatial_shapes is {shapes}, which adds up to {total:,} pixels; value has {pixels:,}")


class Corner(NamedTuple):
    """One of the four pixels around every point of a level. Tensors are (batch, queries, heads, points, 1 or 2)."""

    level: int
    on_map: torch.Tensor
    row: torch.Tensor  # of value as (batch · pixels · heads, channels); off the map, any
    share: torch.Tensor
    slope: torch.Tensor  # of the share by the location's x and y
    weight: torch.Tensor


def forward(*arguments: Any) -> torch.Tensor:
    call = DeformableCall(*arguments)
    out = call.value.new_zeros((*call.weights.shape[:3], call.value.shape[3]), dtype=call.sum_dtype)
    rows = call.value.flatten(0, 2)
    for corner in _corners(call):
        out += (torch.embedding(rows, corner.row) * (corner.share * corner.weight)).where(corner.on_map, 0).sum(3)
    return out.flatten(2).to(call.value.dtype, copy=True)


def point_gradients(out_gradient: torch.Tensor, *arguments: Any) -> list[torch.Tensor]:
    call = DeformableCall(*arguments)
    locations, weights = (x.new_zeros(x.shape, dtype=call.sum_dtype) for x in (call.locations, call.weights))
    rows, incoming = call.value.flatten(0, 2), _by_head(out_gradient, call)
    for corner in _corners(call):
        agreement = (torch.embedding(rows, corner.row) * incoming).sum(4, keepdim=True)
        weights[:, :, :, corner.level, :, None] += (agreement * corner.share).where(corner.on_map, 0)
        locations[:, :, :, corner.level] += (agreement * corner.weight * corner.slope).where(corner.on_map, 0)
    return [locations.to(call.locations.dtype), weights.to(call.weights.dtype)]


def value_gradient(out_gradient: torch.Tensor, *arguments: Any) -> torch.Tensor:
    call = DeformableCall(*arguments)
    gradient = call.value.new_zeros(call.value.shape, dtype=call.sum_dtype)
    rows, incoming = gradient.flatten(0, 2), _by_head(out_gradient, call)
    for corner in _corners(call):
        parts = (incoming * (corner.share * corner.weight)).where(corner.on_map, 0).flatten(0, 3)
        # `gradcheck` wants the same bits every time, which on a GPU only `index_put_` gives.
        if call.sum_dtype == torch.float64:
            rows.index_put_((corner.row.flatten(),), parts, accumulate=True)
        else:
            rows.index_add_(0, corner.row.flatten(), parts)
    return gradient.to(call.value.dtype)


def _corners(call: DeformableCall) -> Iterator[Corner]:
    (batch, pixels, heads, _), dtype, shapes = call.value.shape, call.sum_dtype, call.shapes
    if call.device_shapes is not None:
        shapes = [(height, width) for height, width in call.device_shapes.tolist()]
        require_shapes_fit(shapes, call.weights.shape[3], pixels)
    image, head = (torch.arange(count, device=call.value.device) for count in (batch, heads))
    first_row = image.view(-1, 1, 1, 1) * (pixels * heads) + head.view(-1, 1)
    start = 0
    for level, (height, width) in enumerate([] if call.is_empty else shapes):
        across, down = call.locations[:, :, :, level].double().unbind(-1)
        weight = call.weights[:, :, :, level, :, None].to(dtype)
        for y, x in itertools.product(_neighbours(down, height, dtype), _neighbours(across, width, dtype)):
            on_map = x.on_map & y.on_map
            yield Corner(
                level=level,
                on_map=on_map[..., None],
                row=first_row + (start + y.pixel * width + x.pixel).where(on_map, 0) * heads,
                share=(x.share * y.share)[..., None],
                slope=torch.stack([x.slope * y.share, y.slope * x.share], -1),
                weight=weight,
            )
        start += height * width


class Neighbour(NamedTuple):
    """The pixel on one side of every point, along one axis."""

    pixel: torch.Tensor
    on_map: torch.Tensor
    share: torch.Tensor
    slope: int


def _neighbours(locations: torch.Tensor, size: int, dtype: torch.dtype) -> Iterator[Neighbour]:
    place = (locations * size - 0.5).nan_to_num(-2).clamp(-2, size)
    for pixel, slope in ((place.floor(), -size), (place.floor() + 1, size)):
        yield Neighbour(pixel.long(), (pixel >= 0) & (pixel < size), (1 - (place - pixel).abs()).to(dtype), slope)


def _by_head(out_gradient: torch.Tensor, call: DeformableCall) -> torch.Tensor:
    return out_gradient.unflatten(2, call.value.shape[2:])[:, :, :, None].to(call.sum_dtype)
