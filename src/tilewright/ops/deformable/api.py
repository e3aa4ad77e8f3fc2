"""Multi-scale deformable attention: the public function, its checks, its gradients and its operators."""

import operator
from collections.abc import Sequence
from typing import Any

import torch

from tilewright.ops import checks
from tilewright.ops.deformable import reference
from tilewright.ops.deformable.budget import DeformableTmaConfig
from tilewright.ops.deformable.reference import MOST_PIXELS, DeformableCall
from tilewright.runtime.prepared import checked_when_prepared
from tilewright.runtime.registration import Operator

DTYPES = (*checks.FLOATS, torch.float64)


def deformable_attention(
    value: torch.Tensor,
    spatial_shapes: Sequence[Sequence[int]] | torch.Tensor,
    locations: torch.Tensor,
    weights: torch.Tensor,
    *,
    config: DeformableTmaConfig | None = None,
) -> torch.Tensor:
    """Multi-scale deformable attention: the weighted sum of bilinear samples, (batch, queries, heads · channels).

    `value` is (batch, pixels, heads, channels), with levels of `spatial_shapes`, (height, width), one after another.
    `locations` is (batch, queries, heads, levels, points, 2) as (x, y) from 0 to 1, and `weights` that less the last
    axis. Outside a map is zero. The three may differ in dtype; the result has value's.
    """
    checks.require_tensor("value", value, DTYPES)
    if config is not None and not isinstance(config, DeformableTmaConfig):
        raise TypeError(f"config must be a DeformableTmaConfig, not {type(config).__name__}")
    pinned = None if config is None else [config.stages, config.warps, config.queries_per_warp]
    arguments = (value, locations, weights, *_shapes_or_sides(spatial_shapes, value.device), pinned)
    if not checked_when_prepared(value):
        checked_call(*arguments)
    return DEFORMABLE_ATTENTION(*arguments)


def checked_call(*arguments: Any) -> DeformableCall:
    call = DeformableCall(*arguments)
    value, locations, weights = call[:3]
    checks.require_beside("locations", locations, "value", value, DTYPES)
    checks.require_beside("weights", weights, "value", value, DTYPES)
    checks.require_shape("value", value, batch=None, pixels=None, heads=None, channels=None)
    batch, pixels, heads, _ = value.shape
    checks.require_shape("locations", locations, batch=batch, queries=None, heads=heads, levels=None, points=None, xy=2)
    _, queries, _, levels, points, _ = locations.shape
    checks.require_shape("weights", weights, batch=batch, queries=queries, heads=heads, levels=levels, points=points)
    if max(pixels, queries * heads * levels * points) > MOST_PIXELS:
        raise ValueError(
            f"an image has {pixels:,} pixels and {weights.shape[1:].numel():,} points; the most is {MOST_PIXELS:,}"
        )
    if call.device_shapes is None:
        reference.require_shapes_fit(call.shapes, levels, pixels)
    else:
        checks.require_beside("spatial_shapes", call.device_shapes, "value", value, checks.INDICES)
        checks.require_shape("spatial_shapes", call.device_shapes, levels=levels, height_and_width=2)
    return call


def _shapes_or_sides(shapes: Any, device: torch.device) -> tuple[torch.Tensor | None, list[int]]:
    """A tensor for the kernel to read, where the host would have to wait for it or a compiler cannot read it."""
    if isinstance(shapes, torch.Tensor):
        if not shapes.is_cpu:
            return shapes, []
        if torch.compiler.is_compiling():
            return shapes.to(device, non_blocking=True), []
        checks.require_tensor("spatial_shapes", shapes, checks.INDICES)
        shapes = shapes.tolist()
    try:
        return None, [_size(side) for height, width in shapes for side in (height, width)]
    except (TypeError, ValueError):
        raise TypeError(f"spatial_shapes is {shapes!r}; it must be pairs of integers, (height, width)") from None


def _size(side: Any) -> Any:
    return side if isinstance(side, (int, torch.SymInt)) else operator.index(side)


class _WithGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> torch.Tensor:
        out = DEFORMABLE_ATTENTION(*arguments)
        ctx.save_for_backward(*arguments[:4])
        ctx.sides = arguments[4]
        return out

    @staticmethod
    def backward(ctx: Any, out_gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        arguments = (out_gradient, *ctx.saved_tensors, ctx.sides)
        value = VALUE_GRADIENT(*arguments) if ctx.needs_input_grad[0] else None
        locations, weights = POINT_GRADIENTS(*arguments) if any(ctx.needs_input_grad[1:3]) else (None, None)
        return value, locations, weights, None, None, None


_ARGUMENTS = "Tensor value, Tensor locations, Tensor weights, Tensor? device_shapes, SymInt[] sides"
DEFORMABLE_ATTENTION = Operator(
    f"deformable_attention({_ARGUMENTS}, int[]? config) -> Tensor",
    outputs=lambda *arguments: DeformableCall(*arguments).empty_output(),
    reference=reference.forward,
    kernel="tilewright.ops.deformable.dispatch:forward",
    gradients=_WithGradients,
)
POINT_GRADIENTS = Operator(
    f"deformable_point_gradients(Tensor out_gradient, {_ARGUMENTS}) -> Tensor[]",
    outputs=lambda _, *arguments: DeformableCall(*arguments).empty_point_gradients(),
    reference=reference.point_gradients,
    kernel="tilewright.ops.deformable.dispatch:point_gradients",
)
VALUE_GRADIENT = Operator(
    f"deformable_value_gradient(Tensor out_gradient, {_ARGUMENTS}) -> Tensor",
    outputs=lambda _, value, *__: value.new_empty(value.shape),
    reference=reference.value_gradient,
    kernel="tilewright.ops.deformable.dispatch:value_gradient",
    interpretable=False,
)
