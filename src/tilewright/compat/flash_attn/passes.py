"""flash-attn 2.8's low-level forward and backward passes, which ring attention calls on one block of keys at a time.

Autograd records neither. The backward pass takes `out` and `softmax_lse` on trust, so they may be those of all the
blocks together.
"""

from typing import Any

import torch

from tilewright.compat.arguments import number
from tilewright.compat.flash_attn import conventions
from tilewright.ops.attention.api import attention, attention_backward, attention_varlen

Results = tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]  # out, lse, an empty tensor, rng_state


def _flash_attn_forward(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: torch.Tensor | None,
    return_softmax: bool,
) -> Results:
    options = conventions.options(softmax_scale, causal, (window_size_left, window_size_right), softcap, alibi_slopes)
    return _forward(attention, (q, k, v), options, dropout_p)


def _flash_attn_varlen_forward(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    cu_seqlens_k: torch.Tensor,
    max_seqlen_q: int | torch.Tensor,
    max_seqlen_k: int | torch.Tensor,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    return_softmax: bool = False,
    block_table: torch.Tensor | None = None,
    leftpad_k: torch.Tensor | None = None,
    seqused_k: torch.Tensor | None = None,
    zero_tensors: bool = False,
) -> Results:
    """A sequence's keys are its rows from `leftpad_k` up to `seqused_k`."""
    if leftpad_k is not None:
        if block_table is not None:
            raise ValueError("leftpad_k cannot go with block_table")
        seqused_k = (cu_seqlens_k.diff() if seqused_k is None else seqused_k) - leftpad_k
        cu_seqlens_k = torch.cat([cu_seqlens_k[:-1] + leftpad_k, cu_seqlens_k[-1:]])
    if block_table is not None and seqused_k is not None:  # with pages, the bounds only count the keys
        cu_seqlens_k, seqused_k = conventions.bounds_of(seqused_k), None
    options = conventions.options(softmax_scale, causal, (window_size_left, window_size_right), softcap, alibi_slopes)
    options |= conventions.longest(max_seqlen_q, max_seqlen_k) | {"seqused_k": seqused_k}
    k, v, options["block_table"] = conventions.in_our_pages(k, v, block_table)
    return _forward(attention_varlen, (q, k, v, cu_seqlens_q, cu_seqlens_k), options, dropout_p)


def _flash_attn_backward(
    dout: torch.Tensor,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    out: torch.Tensor,
    softmax_lse: torch.Tensor,
    dq: torch.Tensor | None,
    dk: torch.Tensor | None,
    dv: torch.Tensor | None,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: torch.Tensor | None,
    deterministic: bool,
    rng_state: torch.Tensor | None = None,
) -> torch.Tensor:
    """Overwrites dq, dk and dv. Gives each row's product of `dout` and `out`, laid out as `softmax_lse`."""
    options = conventions.options(softmax_scale, causal, (window_size_left, window_size_right), softcap, alibi_slopes)
    options |= {"deterministic": deterministic, **_dropout(dropout_p, rng_state)}
    return _backward(dout, (q, k, v), out, softmax_lse, (dq, dk, dv), options)


def _flash_attn_varlen_backward(
    dout: torch.Tensor,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    out: torch.Tensor,
    softmax_lse: torch.Tensor,
    dq: torch.Tensor | None,
    dk: torch.Tensor | None,
    dv: torch.Tensor | None,
    cu_seqlens_q: torch.Tensor,
    cu_seqlens_k: torch.Tensor,
    max_seqlen_q: int | torch.Tensor,
    max_seqlen_k: int | torch.Tensor,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: torch.Tensor | None,
    deterministic: bool,
    rng_state: torch.Tensor | None = None,
    zero_tensors: bool = False,
) -> torch.Tensor:
    options = conventions.options(softmax_scale, causal, (window_size_left, window_size_right), softcap, alibi_slopes)
    options |= {"deterministic": deterministic, **_dropout(dropout_p, rng_state)}
    options |= {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}
    return _backward(dout, (q, k, v), out, softmax_lse, (dq, dk, dv), options)


def _dropout(chance: float, rng_state: torch.Tensor | None) -> dict[str, Any]:
    if not (chance := number(chance)):
        return {}
    if rng_state is None:
        raise ValueError("with dropout, the backward pass needs the rng_state that the forward pass gave")
    return {"dropout": chance, "seed": rng_state[:1]}


@torch.no_grad()
def _forward(function: Any, tensors: tuple[torch.Tensor, ...], options: dict[str, Any], dropout_p: float) -> Results:
    q = tensors[0]
    rng_state = torch.randint(2**62, (2,), device=q.device) if dropout_p else q.new_empty(2, dtype=torch.int64)
    out, lse = function(*tensors, **options, **_dropout(dropout_p, rng_state), return_lse=True)
    return out, conventions.their_lse(lse), out.new_empty(0), rng_state


@torch.no_grad()
def _backward(
    dout: torch.Tensor,
    qkv: tuple[torch.Tensor, torch.Tensor, torch.Tensor],
    out: torch.Tensor,
    lse: torch.Tensor,
    targets: tuple[torch.Tensor | None, ...],
    options: dict[str, Any],
) -> torch.Tensor:
    gradients = attention_backward(dout, *qkv, out, lse.masked_fill(lse.isposinf(), -torch.inf), **options)
    for target, gradient in zip(targets, gradients, strict=True):
        if target is not None:
            target.copy_(gradient)
    return (out.float() * dout).sum(-1).mT
