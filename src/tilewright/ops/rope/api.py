from typing import Any

import torch

from tilewright.ops import checks
from tilewright.ops.rope import reference
from tilewright.runtime.registration import Operator, missing_gradient


def rope(
    x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, positions: torch.Tensor, *, interleaved: bool = False
) -> torch.Tensor:
    """Rotary position embedding of x, (..., heads, dim), at `positions`, which broadcast to its leading axes.

    The tables are (max_position, rotary_dim / 2), and channels past rotary_dim pass through. Channel i turns with
    channel i + rotary_dim / 2 or, if `interleaved`, 2i with 2i + 1. Only x has a gradient.
    """
    checks.require_tensor("x", x)
    checks.require_axes("x", x, "heads", "dim")
    checks.require_beside("cos", cos, "x", x, checks.FLOATS)
    checks.require_beside("sin", sin, "cos", cos)
    checks.require_shape("cos", cos, max_position=None, pairs=None)
    checks.require_same_shape("sin", sin, "cos", cos)
    if cos.shape[0] == 0 or not 0 < 2 * cos.shape[1] <= x.shape[-1]:
        raise ValueError(
            f"cos has shape {tuple(cos.shape)}; it needs at least one row, and from 1 to {x.shape[-1] // 2} columns: "
            f"one for each pair of x's {x.shape[-1]} channels that turns"
        )
    checks.require_beside("positions", positions, "x", x, checks.INDICES)
    tokens = x.shape[:-2]
    aligned = zip(reversed(positions.shape), reversed(tokens), strict=False)
    if positions.dim() > len(tokens) or any(size != 1 and size != wanted for size, wanted in aligned):
        raise ValueError(f"positions has shape {tuple(positions.shape)}; it must broadcast to {tuple(tokens)}")
    return ROPE(x, cos, sin, positions, bool(interleaved))


class _WithGradients(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, positions: torch.Tensor, interleaved: bool
    ) -> torch.Tensor:
        ctx.save_for_backward(cos, sin, positions)
        ctx.interleaved = interleaved
        return ROPE(x, cos, sin, positions, interleaved)

    @staticmethod
    def backward(ctx: Any, out_gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        cos, sin, positions = ctx.saved_tensors
        return (
            ROPE(out_gradient, cos, -sin, positions, ctx.interleaved),  # a rotation's transpose turns the other way
            missing_gradient(out_gradient, "rope's cos", cos) if ctx.needs_input_grad[1] else None,
            missing_gradient(out_gradient, "rope's sin", sin) if ctx.needs_input_grad[2] else None,
            None,
            None,
        )


ROPE = Operator(
    "rope(Tensor x, Tensor cos, Tensor sin, Tensor positions, bool interleaved) -> Tensor",
    outputs=lambda x, *_: x.new_empty(x.shape),
    reference=reference.rope,
    kernel="tilewright.ops.rope.kernel:launch",
    gradients=_WithGradients,
)
