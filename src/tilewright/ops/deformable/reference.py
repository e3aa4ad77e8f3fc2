from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from tilewright.ops.deformable.call import Call


class Corner(NamedTuple):
    """One of the four pixels around every point of a level. Tensors are (batch, heads, queries, points)."""

    level: int
    pixel: torch.Tensor
    share: torch.Tensor  # zero off the map
    slope: torch.Tensor  # of the share by the location, with (x, y) as a last axis
    weight: torch.Tensor


def forward(*arguments: Any) -> torch.Tensor:
    call = Call(*arguments)
    batch, queries, heads = call.weights.shape[:3]
    out = call.value.new_zeros((batch, heads, queries, call.value.shape[3]), dtype=torch.float32)
    for corner in _corners(call):
        out += (_pixels(call, corner) * (corner.share * corner.weight)[..., None]).sum(3)
    return call.empty_output().copy_(out.transpose(1, 2).flatten(2))


def point_gradients(out_gradient: torch.Tensor, *arguments: Any) -> list[torch.Tensor]:
    call = Call(*arguments)
    locations, weights = (x.new_zeros(x.shape, dtype=torch.float32) for x in (call.locations, call.weights))
    for corner in _corners(call):
        agreement = (_pixels(call, corner) * _by_head(out_gradient, call)).sum(4)
        weights.transpose(1, 2)[:, :, :, corner.level] += agreement * corner.share
        locations.transpose(1, 2)[:, :, :, corner.level] += (agreement * corner.weight)[..., None] * corner.slope
    return [locations.to(call.locations.dtype), weights.to(call.weights.dtype)]


def value_gradient(out_gradient: torch.Tensor, *arguments: Any) -> torch.Tensor:
    call = Call(*arguments)
    gradient = call.value.new_zeros(call.value.shape, dtype=torch.float32)
    for corner in _corners(call):
        parts = (_by_head(out_gradient, call) * (corner.share * corner.weight)[..., None]).flatten(2, 3)
        gradient.transpose(1, 2).scatter_add_(2, corner.pixel.flatten(2)[..., None].expand_as(parts), parts)
    return gradient.to(call.value.dtype)


def _corners(call: Call) -> Iterator[Corner]:
    start = 0
    shapes = call.shapes if call.device_shapes is None else call.device_shapes.tolist()
    for level, (height, width) in enumerate([] if call.is_empty else shapes):
        size = torch.tensor([width, height])
        place = (call.locations[:, :, :, level].transpose(1, 2).double() * size - 0.5).nan_to_num(-2).clamp(-2, 2**31)
        weight = call.weights[:, :, :, level].transpose(1, 2).float()
        for step in torch.tensor([[0, 0], [1, 0], [0, 1], [1, 1]]):
            at = place.floor() + step
            on_map = ((at >= 0) & (at < size)).all(-1)
            shares = (1 - (place - at).abs()).float() * on_map[..., None]
            pixel = (start + at[..., 1] * width + at[..., 0]).where(on_map, 0).long()
            yield Corner(level, pixel, shares.prod(-1), shares.flip(-1) * (2 * step - 1) * size, weight)
        start += height * width


def _pixels(call: Call, corner: Corner) -> torch.Tensor:
    """Zeros where the corner is off the map, whatever the pixel that stands in for it holds."""
    index = corner.pixel.flatten(2)[..., None].expand(-1, -1, -1, call.value.shape[3])
    found = call.value.transpose(1, 2).gather(2, index).unflatten(2, corner.pixel.shape[2:]).float()
    return found.where((corner.share.bool() | corner.slope.any(-1))[..., None], 0)


def _by_head(out_gradient: torch.Tensor, call: Call) -> torch.Tensor:
    return out_gradient.unflatten(2, call.value.shape[2:]).transpose(1, 2)[:, :, :, None].float()
