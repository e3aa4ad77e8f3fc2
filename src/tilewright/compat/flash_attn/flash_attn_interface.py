"""In place of flash-attn 2.8's attention functions. `num_splits` concerns only speed, and is ignored."""

from typing import Any

import torch

from tilewright.compat.flash_attn import conventions, kv_cache
from tilewright.compat.flash_attn.passes import _flash_attn_backward as _flash_attn_backward
from tilewright.compat.flash_attn.passes import _flash_attn_forward as _flash_attn_forward
from tilewright.compat.flash_attn.passes import _flash_attn_varlen_backward as _flash_attn_varlen_backward
from tilewright.compat.flash_attn.passes import _flash_attn_varlen_forward as _flash_attn_varlen_forward
from tilewright.ops.attention.api import attention, attention_varlen


def flash_attn_func(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Any = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention over (batch, sequence, heads, dim). `return_attn_probs` gives `(out, lse, an empty tensor)`."""
    options = conventions.options(softmax_scale, causal, window_size, softcap, alibi_slopes, dropout_p, deterministic)
    return _attend((q, k, v), options, return_attn_probs)


def flash_attn_kvpacked_func(
    q: torch.Tensor,
    kv: torch.Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Any = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """kv is (batch, keys, 2, kv_heads, dim)."""
    k, v = conventions.unpacked("kv", kv, batch=None, keys=None, parts=2, kv_heads=None, dim=None)
    options = conventions.options(softmax_scale, causal, window_size, softcap, alibi_slopes, dropout_p, deterministic)
    return _attend((q, k, v), options, return_attn_probs)


def flash_attn_qkvpacked_func(
    qkv: torch.Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Any = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """qkv is (batch, sequence, 3, heads, dim)."""
    q, k, v = conventions.unpacked("qkv", qkv, batch=None, sequence=None, parts=3, heads=None, dim=None)
    options = conventions.options(softmax_scale, causal, window_size, softcap, alibi_slopes, dropout_p, deterministic)
    return _attend((q, k, v), options, return_attn_probs)


def flash_attn_varlen_func(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    cu_seqlens_k: torch.Tensor,
    max_seqlen_q: int | torch.Tensor,
    max_seqlen_k: int | torch.Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Any = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: torch.Tensor | None = None,
) -> Any:
    """Attention within sequences packed end to end, as (total, heads, dim). With `block_table`, k and v are pages."""
    options = conventions.options(softmax_scale, causal, window_size, softcap, alibi_slopes, dropout_p, deterministic)
    k, v, options["block_table"] = conventions.in_our_pages(k, v, block_table)
    options |= conventions.longest(max_seqlen_q, max_seqlen_k)
    return _attend((q, k, v, cu_seqlens_q, cu_seqlens_k), options, return_attn_probs)


def flash_attn_varlen_kvpacked_func(
    q: torch.Tensor,
    kv: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    cu_seqlens_k: torch.Tensor,
    max_seqlen_q: int | torch.Tensor,
    max_seqlen_k: int | torch.Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Any = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """kv is (total, 2, kv_heads, dim)."""
    k, v = conventions.unpacked("kv", kv, total=None, parts=2, kv_heads=None, dim=None)
    options = conventions.options(softmax_scale, causal, window_size, softcap, alibi_slopes, dropout_p, deterministic)
    options |= conventions.longest(max_seqlen_q, max_seqlen_k)
    return _attend((q, k, v, cu_seqlens_q, cu_seqlens_k), options, return_attn_probs)


def flash_attn_varlen_qkvpacked_func(
    qkv: torch.Tensor,
    cu_seqlens: torch.Tensor,
    max_seqlen: int | torch.Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Any = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """qkv is (total, 3, heads, dim)."""
    q, k, v = conventions.unpacked("qkv", qkv, total=None, parts=3, heads=None, dim=None)
    options = conventions.options(softmax_scale, causal, window_size, softcap, alibi_slopes, dropout_p, deterministic)
    options |= conventions.longest(max_seqlen, max_seqlen)
    return _attend((q, k, v, cu_seqlens, cu_seqlens), options, return_attn_probs)


def flash_attn_with_kvcache(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    k: torch.Tensor | None = None,
    v: torch.Tensor | None = None,
    rotary_cos: torch.Tensor | None = None,
    rotary_sin: torch.Tensor | None = None,
    cache_seqlens: int | torch.Tensor | None = None,
    cache_batch_idx: torch.Tensor | None = None,
    cache_leftpad: torch.Tensor | None = None,
    block_table: torch.Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Any = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: torch.Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Writes k and v into the caches from slot `cache_seqlens` on, then attends to the slots from `cache_leftpad` on.

    With rotary tables, a new key is rotated by its slot. Query i is rotated by `cache_seqlens + i` if the call is
    causal or has a window, and otherwise by `cache_seqlens`.
    """
    result = kv_cache.append_and_attend(
        kv_cache.Tokens(q),
        k_cache,
        v_cache,
        new_keys=None if k is None else kv_cache.Tokens(k),
        v=v,
        rotary=kv_cache.Rotary(rotary_cos, rotary_sin, rotary_interleaved),
        cache_seqlens=cache_seqlens,
        rows=cache_batch_idx,
        leftpad=cache_leftpad,
        table=block_table,
        return_lse=bool(return_softmax_lse),
        **conventions.options(softmax_scale, causal, window_size, softcap, alibi_slopes),
    )
    return (result[0], conventions.their_lse(result[1])) if return_softmax_lse else result


def _attend(tensors: tuple[torch.Tensor, ...], options: dict[str, Any], with_lse: bool) -> Any:
    """`tensors` are q, k and v, and the bounds if they are packed. The probabilities are never formed."""
    function: Any = attention if len(tensors) == 3 else attention_varlen
    result = function(*tensors, **options, return_lse=with_lse)
    return (result[0], conventions.their_lse(result[1]), result[0].new_empty(0)) if with_lse else result
