"""In place of flash-attn 2.8's attention functions. flash-attn itself is not needed.

`num_splits` concerns only speed, so it has no effect.
"""

from typing import Any

import torch

from tilewright.ops import checks
from tilewright.ops.attention.api import attention, attention_cached, attention_varlen
from tilewright.ops.cache import layout
from tilewright.ops.cache.api import append_to_cache
from tilewright.ops.rope.api import rope

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]


def flash_attn_func(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention over (batch, sequence, heads, dim). `return_attn_probs` gives `(out, lse, an empty tensor)`."""
    options = _options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    result = attention(q, k, v, **options, dropout=dropout_p, deterministic=deterministic, return_lse=return_attn_probs)
    return _with_probabilities(*result) if return_attn_probs else result


def flash_attn_kvpacked_func(
    q: torch.Tensor,
    kv: torch.Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """kv is (batch, keys, 2, kv_heads, dim)."""
    k, v = _unpacked("kv", kv, batch=None, keys=None, parts=2, kv_heads=None, dim=None)
    rest = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs)
    return flash_attn_func(q, k, v, *rest)


def flash_attn_qkvpacked_func(
    qkv: torch.Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """qkv is (batch, sequence, 3, heads, dim)."""
    q, k, v = _unpacked("qkv", qkv, batch=None, sequence=None, parts=3, heads=None, dim=None)
    rest = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs)
    return flash_attn_func(q, k, v, *rest)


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
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: torch.Tensor | None = None,
) -> Any:
    """Attention within sequences packed end to end, as (total, heads, dim). With `block_table`, k and v are pages."""
    result = attention_varlen(
        *(q, k, v, cu_seqlens_q, cu_seqlens_k),
        max_seqlen_q=_hint(max_seqlen_q),
        max_seqlen_k=_hint(max_seqlen_k),
        block_table=block_table,
        **_options(softmax_scale, causal, window_size, softcap, alibi_slopes),
        dropout=dropout_p,
        deterministic=deterministic,
        return_lse=return_attn_probs,
    )
    return _with_probabilities(*result) if return_attn_probs else result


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
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """kv is (total, 2, kv_heads, dim)."""
    k, v = _unpacked("kv", kv, total=None, parts=2, kv_heads=None, dim=None)
    rest = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs)
    return flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *rest)


def flash_attn_varlen_qkvpacked_func(
    qkv: torch.Tensor,
    cu_seqlens: torch.Tensor,
    max_seqlen: int | torch.Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """qkv is (total, 3, heads, dim)."""
    q, k, v = _unpacked("qkv", qkv, total=None, parts=3, heads=None, dim=None)
    rest = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs)
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *rest)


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
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: torch.Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Writes k and v into the caches from slot `cache_seqlens` on, then attends to the slots from `cache_leftpad` on.

    With rotary tables, a new key turns by its slot. Query i turns by `cache_seqlens + i` if the call is causal or has
    a window, and otherwise by `cache_seqlens`.
    """
    for name, tensor in (("q", q), ("k_cache", k_cache), ("v_cache", v_cache)):
        checks.require_tensor(name, tensor)
        checks.require_shape(name, tensor, batch=None, sequence=None, heads=None, dim=None)
    batch = q.shape[0]
    if block_table is None and cache_batch_idx is None and k_cache.shape[0] > batch:
        k_cache, v_cache = k_cache[:batch], v_cache[:batch]
    capacity = layout.capacity(k_cache, layout.checked_table(k_cache, v_cache, block_table, cache_batch_idx, batch))
    lengths = _lengths(cache_seqlens, q, capacity)
    placement = {"block_table": block_table, "cache_indices": cache_batch_idx}
    options = _options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options |= {**placement, "starts": cache_leftpad}

    if k is not None or v is not None or rotary_cos is not None or rotary_sin is not None:
        if k is None or v is None or cache_seqlens is None:
            raise ValueError("appending, with rotary tables or without, needs all of k, v and cache_seqlens")
        checks.require_beside("k", k, "q", q)
        checks.require_shape("k", k, batch=batch, tokens=None, kv_heads=None, dim=None)
        if rotary_cos is not None or rotary_sin is not None:
            cos, sin = _rotary_tables(rotary_cos, rotary_sin, capacity)
            in_order = causal or options["window"] != (None, None)
            q = rope(q, cos, sin, _positions(lengths, q.shape[1] if in_order else 1), interleaved=rotary_interleaved)
            k = rope(k, cos, sin, _positions(lengths, k.shape[1]), interleaved=rotary_interleaved)
        lengths = lengths + k.shape[1]
        # With no queries this only checks its arguments, so a call that is refused leaves the cache as it was.
        attention_cached(q[:, :0], k_cache, v_cache, lengths, **options)
        append_to_cache(k_cache, v_cache, k, v, cache_seqlens, **placement)
    result = attention_cached(q, k_cache, v_cache, lengths, **options, return_lse=return_softmax_lse)
    return (result[0], _flash_lse(result[1])) if return_softmax_lse else result


def _options(
    scale: float | None, causal: bool, window_size: tuple[int, int], softcap: float, alibi_slopes: torch.Tensor | None
) -> dict[str, Any]:
    pair = isinstance(window_size, (tuple, list)) and len(window_size) == 2
    if not pair or not all(isinstance(side, checks.INTEGERS) for side in window_size):
        raise TypeError(f"window_size is {window_size!r}; it must be two ints (left, right), with -1 for no bound")
    checks.require_number("softcap", softcap)
    return {
        "scale": scale,
        "causal": causal,
        "window": tuple(None if side < 0 else side for side in window_size),
        "softcap": softcap if softcap > 0 else None,
        "alibi_slopes": alibi_slopes,
    }


def _unpacked(name: str, packed: torch.Tensor, **axes: int | None) -> tuple[torch.Tensor, ...]:
    checks.require_tensor(name, packed)
    checks.require_shape(name, packed, **axes)
    return packed.unbind(-3)


def _hint(longest: int | torch.Tensor) -> int | None:
    """It only helps to choose a kernel, which is not worth waiting for a tensor's value."""
    return None if isinstance(longest, torch.Tensor) else longest


def _lengths(cache_seqlens: int | torch.Tensor | None, q: torch.Tensor, capacity: int) -> torch.Tensor:
    length = capacity if cache_seqlens is None else cache_seqlens
    if isinstance(length, torch.Tensor) or not isinstance(length, checks.INTEGERS):
        checks.require_beside("cache_seqlens", length, "q", q, checks.INDICES)
        checks.require_shape("cache_seqlens", length, batch=q.shape[0])
        return length
    checks.require_within("cache_seqlens", [int(length)], capacity, "the cache's capacity")
    return q.new_full(q.shape[:1], int(length), dtype=torch.int32)


def _rotary_tables(
    cos: torch.Tensor | None, sin: torch.Tensor | None, capacity: int
) -> tuple[torch.Tensor, torch.Tensor]:
    if cos is None or sin is None:
        raise ValueError("rotary_cos and rotary_sin must be given together")
    checks.require_tensor("rotary_cos", cos)
    if cos.dim() != 2 or cos.shape[0] < capacity:  # a position on the GPU cannot be checked against the table
        raise ValueError(f"rotary_cos has shape {tuple(cos.shape)}; it must be ({capacity} or more, rotary_dim / 2)")
    return cos, sin


def _positions(first: torch.Tensor, count: int) -> torch.Tensor:
    """(batch, count). A decode step's need no launch."""
    return first[:, None] if count == 1 else first[:, None] + torch.arange(count, device=first.device)


def _flash_lse(lse: torch.Tensor) -> torch.Tensor:
    """flash-attn marks a row that sees no key with +inf."""
    return lse.masked_fill(lse.isneginf(), torch.inf)


def _with_probabilities(out: torch.Tensor, lse: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The probabilities are never formed. Without dropout, flash-attn's are an empty tensor too."""
    return out, _flash_lse(lse), out.new_empty(0)
