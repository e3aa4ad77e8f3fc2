"""What every backward pass agrees on: what it is given, and what comes back."""

from typing import Any, NamedTuple

import torch

from tilewright.ops.attention import call
from tilewright.ops.attention.call import Call

ARGUMENTS = (
    "Tensor d_out, Tensor? d_lse, Tensor out, Tensor lse, bool wants_sinks, bool wants_mask, bool deterministic, "
    + call.ARGUMENTS
)


class Backward(NamedTuple):
    """The operator's `ARGUMENTS`. It gives the gradients of q, k and v, then of the sinks and the mask if wanted."""

    d_out: torch.Tensor
    d_lse: torch.Tensor | None
    out: torch.Tensor
    lse: torch.Tensor
    wants_sinks: bool
    wants_mask: bool
    deterministic: bool
    call: Call


def described(*arguments: Any) -> Backward:
    own = len(Backward._fields) - 1
    return Backward._make((*arguments[:own], Call(*arguments[own:])))


def empty_gradients(*arguments: Any) -> list[torch.Tensor]:
    backward = described(*arguments)
    call = backward.call
    inputs = call.q, call.k, call.v, call.sinks if backward.wants_sinks else None
    return [x.new_empty(x.shape) for x in (*inputs, call.mask if backward.wants_mask else None) if x is not None]


def results(backward: Backward, d_qkv: list[torch.Tensor], d_scores: torch.Tensor | None) -> list[torch.Tensor]:
    """`d_scores` may still have axes along which the mask broadcasts."""
    gradients, mask = list(d_qkv), backward.call.mask
    if backward.wants_sinks:
        gradients.append(_sinks_gradient(backward))
    if d_scores is not None and mask is not None:
        gradients.append(d_scores.sum_to_size(mask.shape).to(mask.dtype))
    return gradients


def _sinks_gradient(backward: Backward) -> torch.Tensor:
    """A sink is a key whose value is zero."""
    sinks, lse = backward.call.sinks, backward.lse
    assert sinks is not None
    delta = (backward.out.float() * backward.d_out).sum(3).mT
    if backward.d_lse is not None:
        delta = delta - backward.d_lse
    weights = (sinks[:, None] - lse).exp()
    return (-weights * delta).masked_fill(lse.isneginf(), 0).sum((0, 2)).to(sinks.dtype)
