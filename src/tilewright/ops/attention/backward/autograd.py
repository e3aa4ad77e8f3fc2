"""Joins a forward operator and the backward one in torch's autograd."""

from typing import Any

import torch

from tilewright.ops.attention.backward import problem, reference
from tilewright.ops.attention.call import OPTIONAL_TENSORS, Call
from tilewright.runtime.registration import Operator

ATTENTION_BACKWARD = Operator(
    f"attention_backward({problem.ARGUMENTS}) -> Tensor[]",
    outputs=problem.empty_gradients,
    reference=reference.gradients,
    kernel="tilewright.ops.attention.backward.dispatch:gradients",
)
_LEARNABLE = ("q", "k", "v", "sinks", "mask", "alibi_slopes")


def with_gradients(forward: Operator, call: Call, deterministic: bool) -> list[torch.Tensor]:
    """The results of `forward`, for a call whose keys are in no cache."""
    if torch.compiler.is_compiling():  # which cannot trace a Function that is given one tensor twice
        call = call._replace(k=call.k.view_as(call.k), v=call.v.view_as(call.v))
    learnable = [getattr(call, name) for name in _LEARNABLE]
    return list(_WithGradients.apply(*learnable, forward, call, bool(deterministic)))


class _WithGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[torch.Tensor, ...]:
        *learnable, forward, call, ctx.deterministic = arguments
        fields = tuple(call._replace(**dict(zip(_LEARNABLE, learnable, strict=True)), return_lse=True))
        out, lse = forward(*fields)
        out, lse = out.detach(), lse.detach()  # the reference may give views, which could not be changed in place
        ctx.save_for_backward(out, lse, *fields[:3], *fields[OPTIONAL_TENSORS])
        ctx.numbers = fields[3 : OPTIONAL_TENSORS.start]
        return (out, lse) if call.return_lse else (out,)

    @staticmethod
    def backward(ctx: Any, d_out: torch.Tensor, d_lse: torch.Tensor | None = None) -> tuple[torch.Tensor | None, ...]:
        out, lse, q, k, v, *optional = ctx.saved_tensors
        call = Call(q, k, v, *ctx.numbers, *optional)
        wants_sinks, wants_mask, wants_slopes = ctx.needs_input_grad[3:6]
        d_slopes = None
        if wants_slopes:  # raises when it runs, so that a compiled forward pass still does
            d_slopes = torch.ops.tilewright.missing_gradient(d_out, "attention's alibi_slopes", call.alibi_slopes)
        dq, dk, dv, *rest = ATTENTION_BACKWARD(
            d_out, d_lse, out, lse, wants_sinks, wants_mask, ctx.deterministic, *call
        )
        d_sinks, d_mask = rest[0] if wants_sinks else None, rest[-1] if wants_mask else None
        return dq, dk, dv, d_sinks, d_mask, d_slopes, None, None, None
