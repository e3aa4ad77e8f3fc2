import operator
from collections.abc import Sequence
from typing import Any

import torch

from tilewright.ops import checks
from tilewright.ops.deformable import reference
from tilewright.ops.deformable.budget import DeformableTmaConfig
from tilewright.ops.deformable.call import Call
from tilewright.runtime.registration import Operator

MOST_PIXELS = 2**30 - 1  # of one image, and likewise its points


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
    checks.require_tensor("value", value)
    checks.require_beside("locations", locations, "value", value, checks.FLOATS)
    checks.require_beside("weights", weights, "value", value, checks.FLOATS)
    checks.require_shape("value", value, batch=None, pixels=None, heads=None, channels=None)
    batch, pixels, heads, _ = value.shape
    checks.require_shape("locations", locations, batch=batch, queries=None, heads=heads, levels=None, points=None, xy=2)
    _, queries, _, levels, points, _ = locations.shape
    checks.require_shape("weights", weights, batch=batch, queries=queries, heads=heads, levels=levels, points=points)
    if max(pixels, queries * heads * levels * points) > MOST_PIXELS:
        raise ValueError(
            f"an image has {pixels:,} pixels and {weights.shape[1:].numel():,} points; the most is {MOST_PIXELS:,}"
        )
    if config is not None and not isinstance(config, DeformableTmaConfig):
        raise TypeError(f"config must be a DeformableTmaConfig, not {type(config).__name__}")
    pinned = None if config is None else [config.stages, config.warps, config.queries_per_warp]
    arguments = (value, locations, weights, *_checked_shapes(spatial_shapes, value, levels), pinned)
    if torch.is_grad_enabled() and (value.requires_grad or locations.requires_grad or weights.requires_grad):
        return _WithGradients.apply(*arguments)
    return DEFORMABLE_ATTENTION(*arguments)


def _checked_shapes(shapes: Any, value: torch.Tensor, levels: int) -> tuple[torch.Tensor | None, list[int]]:
    if isinstance(shapes, torch.Tensor):
        checks.require_tensor("spatial_shapes", shapes, checks.INDICES)
        checks.require_shape("spatial_shapes", shapes, levels=levels, height_and_width=2)
        if (
            shapes.device.type == "cpu" and torch.compiler.is_compiling()
        ):  # which cannot read a tensor, so a kernel does
            return shapes.to(value.device, non_blocking=True), []
        if shapes.device.type != "cpu":
            checks.require_beside("spatial_shapes", shapes, "value", value, checks.INDICES)
            return shapes, []
        shapes = shapes.tolist()
    try:
        pairs = [(_size(height), _size(width)) for height, width in shapes]
    except (TypeError, ValueError):
        raise TypeError(f"spatial_shapes is {shapes!r}; it must be pairs of integers, (height, width)") from None
    sides = [side for pair in pairs for side in pair]
    if len(pairs) != levels or any(not 0 <= side <= MOST_PIXELS for side in sides):
        raise ValueError(f"spatial_shapes is {pairs}; it must have sizes for each of the locations' {levels} levels")
    total = sum([height * width for height, width in pairs])
    if total != value.shape[1]:
        raise ValueError(f"spatial_shapes is {pairs}, which adds up to {total:,} pixels; value has {value.shape[1]:,}")
    return None, sides


def _size(side: Any) -> Any:
    return side if isinstance(side, int | torch.SymInt) else operator.index(side)


class _WithGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> torch.Tensor:
        ctx.save_for_backward(*arguments[:4])
        ctx.sides = arguments[4]
        return DEFORMABLE_ATTENTION(*arguments)

    @staticmethod
    def backward(ctx: Any, out_gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        arguments = (out_gradient, *ctx.saved_tensors, ctx.sides)
        value = VALUE_GRADIENT(*arguments) if ctx.needs_input_grad[0] else None
        locations, weights = POINT_GRADIENTS(*arguments) if any(ctx.needs_input_grad[1:3]) else (None, None)
        return value, locations, weights, None, None, None


_ARGUMENTS = "Tensor value, Tensor locations, Tensor weights, Tensor? device_shapes, SymInt[] sides"
DEFORMABLE_ATTENTION = Operator(
    f"deformable_attention({_ARGUMENTS}, int[]? config) -> Tensor",
    outputs=lambda *arguments: Call(*arguments).empty_output(),
    reference=reference.forward,
    kernel="tilewright.ops.deformable.dispatch:forward",
)
POINT_GRADIENTS = Operator(
    f"deformable_point_gradients(Tensor out_gradient, {_ARGUMENTS}) -> Tensor[]",
    outputs=lambda _, *arguments: Call(*arguments).empty_point_gradients(),
    reference=reference.point_gradients,
    kernel="tilewright.ops.deformable.direct:point_gradients",
)
VALUE_GRADIENT = Operator(
    f"deformable_value_gradient(Tensor out_gradient, {_ARGUMENTS}) -> Tensor",
    outputs=lambda _, value, *__: value.new_empty(value.shape),
    reference=reference.value_gradient,
    kernel="tilewright.ops.deformable.value_gradient:launch",
    interpretable=False,
)
