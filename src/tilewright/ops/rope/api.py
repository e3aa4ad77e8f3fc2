"""Rotary position embedding: the public function, its gradient, its reference in plain PyTorch, and its operator."""

from typing import Any

import torch

from tilewright.ops import checks
from tilewright.runtime.prepared import checked_when_prepared
from tilewright.runtime.registration import Operator, missing_gradient


def rope(
    x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, positions: torch.Tensor, *, interleaved: bool = False
) -> torch.Tensor:
    """Rotary position embedding of x, (..., heads, dim), at `positions`, which broadcast to its leading axes.

    The tables are (max_position, rotary_dim / 2), and channels past rotary_dim pass through. Channel i rotates with
    channel i + rotary_dim / 2 or, if `interleaved`, 2i with 2i + 1. Only x has a gradient.
    """
    if not checked_when_prepared(x):
        check(x, cos, sin, positions)
    return ROPE(x, cos, sin, positions, bool(interleaved))


def check(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, positions: torch.Tensor) -> None:
    checks.require_tensor("x", x)
    checks.require_axes("x", x, "heads", "dim")
    checks.require_beside("cos", cos, "x", x, checks.FLOATS)
    checks.require_beside("sin", sin, "cos", cos)
    checks.require_shape("cos", cos, max_position=None, pairs=None)
    checks.require_same_shape("sin", sin, "cos", cos)
    if cos.shape[0] == 0 or not 0 < 2 * cos.shape[1] <= x.shape[-1]:
        raise ValueError(
            f"cos has shape {tuple(cos.shape)}; it needs at least one row, and from 1 to {x.shape[-1] // 2} columns: "
            f"one for each pair of x's {x.shape[-1]} channels that rotates"
        )
    checks.require_beside("positions", positions, "x", x, checks.INDICES)
    tokens = x.shape[:-2]
    aligned = zip(reversed(positions.shape), reversed(tokens), strict=False)
    if positions.dim() > len(tokens) or any(size != 1 and size != wanted for size, wanted in aligned):
        raise ValueError(f"positions has shape {tuple(positions.shape)}; it must broadcast to {tuple(tokens)}")


class _WithGradients(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,
        cos: torch.Tensor,
        sin: torch.Tensor,
        positions: torch.Tensor,
        interleaved: bool,
        inverse: bool = False,
    ) -> torch.Tensor:
        out = ROPE(x, cos, sin, positions, interleaved, inverse)
        ctx.interleaved, ctx.inverse, ctx.tables = interleaved, inverse, None
        if cos.is_inference() or sin.is_inference() or positions.is_inference():
            ctx.tables = cos, sin, positions  # autograd will not save what was made under `inference_mode`
        else:
            ctx.save_for_backward(cos, sin, positions)
        return out

    @staticmethod
    def backward(ctx: Any, out_gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        cos, sin, positions = ctx.tables or ctx.saved_tensors
        return (
            ROPE(out_gradient, cos, sin, positions, ctx.interleaved, not ctx.inverse),  # the transpose of a rotation
            missing_gradient(out_gradient, "rope's cos", cos) if ctx.needs_input_grad[1] else None,
            missing_gradient(out_gradient, "rope's sin", sin) if ctx.needs_input_grad[2] else None,
            None,
            None,
            None,
        )


def _reference(
    x: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    positions: torch.Tensor,
    interleaved: bool,
    inverse: bool = False,
) -> torch.Tensor:
    checks.require_within("positions", positions.flatten().tolist(), cos.shape[0] - 1, "the last row of cos and sin")
    for_each_head = positions.unsqueeze(-1)
    cos, sin = torch.embedding(cos, for_each_head).float(), torch.embedding(sin, for_each_head).float()
    sin = -sin if inverse else sin
    out = x.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    pairs = cos.shape[-1]
    if interleaved:
        real, imaginary = out[..., 0 : 2 * pairs : 2], out[..., 1 : 2 * pairs : 2]
    else:
        real, imaginary, _ = out.tensor_split((pairs, 2 * pairs), -1)
    real_sin = real * sin
    real.mul_(cos).addcmul_(imaginary, sin, value=-1)
    imaginary.mul_(cos).add_(real_sin)
    return out.to(x.dtype)


ROPE = Operator(
    "rope(Tensor x, Tensor cos, Tensor sin, Tensor positions, bool interleaved, bool inverse=False) -> Tensor",
    outputs=lambda x, *_: x.new_empty(x.shape),
    reference=_reference,
    kernel="tilewright.ops.rope.kernel:launch",
    gradients=_WithGradients,
)
