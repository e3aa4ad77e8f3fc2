"""In place of FlashAttention-3's `flash_attn_interface`.

`num_splits`, `pack_gqa`, `sm_margin` and `scheduler_metadata` concern only speed, and are ignored.
"""

from typing import Any

import torch

from tilewright.compat.flash_attn import conventions, kv_cache
from tilewright.ops import checks
from tilewright.ops.attention.api import attention, attention_varlen

__all__ = ["flash_attn_func", "flash_attn_varlen_func", "flash_attn_with_kvcache"]


def flash_attn_func(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: torch.Tensor | None = None,
    q_descale: torch.Tensor | None = None,
    k_descale: torch.Tensor | None = None,
    v_descale: torch.Tensor | None = None,
    window_size: Any = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """Attention over (batch, sequence, heads, dim). `return_attn_probs` gives `(out, lse)`."""
    _refuse(attention_chunk, qv=qv, q_descale=q_descale, k_descale=k_descale, v_descale=v_descale)
    options = conventions.options(softmax_scale, causal, window_size, softcap, deterministic=deterministic)
    return attention(q, k, v, **options, return_lse=return_attn_probs)


def flash_attn_varlen_func(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    cu_seqlens_k: torch.Tensor,
    max_seqlen_q: int | torch.Tensor,
    max_seqlen_k: int | torch.Tensor,
    seqused_q: torch.Tensor | None = None,
    seqused_k: torch.Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: torch.Tensor | None = None,
    q_descale: torch.Tensor | None = None,
    k_descale: torch.Tensor | None = None,
    v_descale: torch.Tensor | None = None,
    window_size: Any = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """Attention within packed sequences, of which only the first `seqused_q` and `seqused_k` rows count, if given."""
    _refuse(attention_chunk, qv=qv, q_descale=q_descale, k_descale=k_descale, v_descale=v_descale)
    if seqused_q is not None:  # each sequence's unused queries become a sequence of their own, with no keys
        checks.require_beside("seqused_q", seqused_q, "cu_seqlens_q", cu_seqlens_q, checks.INDICES)
        checks.require_shape("seqused_q", seqused_q, batch=cu_seqlens_q.shape[0] - 1)
        starts = cu_seqlens_q[:-1]
        cu_seqlens_q = torch.cat([_in_turn(starts, starts + seqused_q), cu_seqlens_q[-1:]])
        cu_seqlens_k = cu_seqlens_k.repeat_interleave(2)[1:]
        seqused_k = None if seqused_k is None else _in_turn(seqused_k, torch.zeros_like(seqused_k))
    options = conventions.options(softmax_scale, causal, window_size, softcap, deterministic=deterministic)
    options |= conventions.longest(max_seqlen_q, max_seqlen_k)
    return attention_varlen(
        q, k, v, cu_seqlens_q, cu_seqlens_k, seqused_k=seqused_k, **options, return_lse=return_attn_probs
    )


def flash_attn_with_kvcache(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    k: torch.Tensor | None = None,
    v: torch.Tensor | None = None,
    qv: torch.Tensor | None = None,
    rotary_cos: torch.Tensor | None = None,
    rotary_sin: torch.Tensor | None = None,
    cache_seqlens: int | torch.Tensor | None = None,
    cache_batch_idx: torch.Tensor | None = None,
    cache_leftpad: torch.Tensor | None = None,
    page_table: torch.Tensor | None = None,
    cu_seqlens_q: torch.Tensor | None = None,
    cu_seqlens_k_new: torch.Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: torch.Tensor | None = None,
    q_descale: torch.Tensor | None = None,
    k_descale: torch.Tensor | None = None,
    v_descale: torch.Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Any = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: torch.Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """As version 2's, but q may be packed by `cu_seqlens_q`, and k and v by `cu_seqlens_k_new`."""
    _refuse(attention_chunk, qv=qv, q_descale=q_descale, k_descale=k_descale, v_descale=v_descale)
    options = conventions.options(softmax_scale, causal, window_size, softcap)
    if cu_seqlens_q is not None:
        options |= conventions.longest(max_seqlen_q, None)
    return kv_cache.append_and_attend(
        kv_cache.Tokens(q, cu_seqlens_q),
        k_cache,
        v_cache,
        new_keys=None if k is None else kv_cache.Tokens(k, cu_seqlens_k_new),
        v=v,
        rotary=kv_cache.Rotary(rotary_cos, rotary_sin, rotary_interleaved, rotary_seqlens),
        cache_seqlens=cache_seqlens,
        rows=cache_batch_idx,
        leftpad=cache_leftpad,
        table=page_table,
        return_lse=bool(return_softmax_lse),
        **options,
    )


def _in_turn(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    return torch.stack([first, second], 1).flatten()


def _refuse(attention_chunk: int, **tensors: torch.Tensor | None) -> None:
    for name, value in (("attention_chunk", attention_chunk or None), *tensors.items()):
        if value is not None:
            raise NotImplementedError(f"tilewright's FlashAttention-3 interface does not support {name}")
