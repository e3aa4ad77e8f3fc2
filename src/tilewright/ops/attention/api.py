from typing import Any

import torch

from tilewright.ops import checks
from tilewright.ops.attention import options, pinning, problem, reference
from tilewright.ops.attention.call import SCHEMA, Call
from tilewright.ops.attention.options import Window
from tilewright.ops.cache import layout
from tilewright.runtime.registration import Operator

_DENSE = (None,) * 5  # the fields of a `Call` that say where its sequences lie
_NO_HINTS = (None, None)


def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: Window | None = None,
    softcap: float | None = None,
    alibi_slopes: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
    mask: torch.Tensor | None = None,
    dropout: float = 0.0,
    return_lse: bool = False,
    config: pinning.Config | None = None,
) -> Any:
    """`softmax(q kᵀ · scale) v` for q (batch, queries, heads, dim) and k, v (batch, keys, kv_heads, dim).

    Query i stands at key i + keys - queries. If `causal` it sees nothing after that, and `window=(left, right)`
    keeps that many keys on each side of it. A score is scaled, bent to `softcap · tanh(score / softcap)`, lowered by
    its head's `alibi_slopes` times its distance from that key, then masked by a boolean `mask` or added to by any
    other. `sinks` gives each head one more logit, which has no value. A row that sees no key gives zeros.

    `return_lse` makes the result `(out, lse)`, with the float32 log-sum-exp as (batch, heads, queries).
    `config` pins a kernel.
    """
    # The tensors are checked behind the operator, where a repeated call skips it; this is what that relies on.
    if not (isinstance(q, torch.Tensor) and isinstance(k, torch.Tensor) and isinstance(v, torch.Tensor)):
        problem.check_tensors(q, k, v)
    if alibi_slopes is not None or sinks is not None or mask is not None:
        problem.check_tensors(q, k, v)
        alibi_slopes, sinks, mask = options.score_tensors(q, q.shape[0], k.shape[1], alibi_slopes, sinks, mask)
    numbers = options.scale_and_window(causal, scale, window, softcap, dropout)
    if config is not None:
        problem.check_tensors(q, k, v)
    pinned = None if config is None else pinning.encode(config, q, v)
    results = ATTENTION(q, k, v, *_DENSE, alibi_slopes, sinks, mask, *numbers, *_NO_HINTS, bool(return_lse), pinned)
    return tuple(results) if return_lse else results[0]


def attention_varlen(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    cu_seqlens_k: torch.Tensor,
    *,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    block_table: torch.Tensor | None = None,
    causal: bool = False,
    scale: float | None = None,
    window: Window | None = None,
    softcap: float | None = None,
    alibi_slopes: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
    dropout: float = 0.0,
    return_lse: bool = False,
    config: pinning.Config | None = None,
) -> Any:
    """`attention` within each of several sequences packed end to end, as (total, heads, dim).

    Sequence b has the rows from `cu_seqlens[b]` up to `cu_seqlens[b + 1]`. With `block_table`, k and v are a paged
    cache, and `cu_seqlens_k` only counts the keys. The longest lengths help to choose a kernel, and cannot make the
    result wrong. The log-sum-exp is (heads, total).
    """
    checks.require_tensor("q", q)
    checks.require_shape("q", q, total=None, heads=None, dim=None)
    checks.require_beside("k", k, "q", q)
    checks.require_beside("v", v, "q", q)
    checks.require_beside("cu_seqlens_q", cu_seqlens_q, "q", q, checks.INDICES)
    checks.require_beside("cu_seqlens_k", cu_seqlens_k, "q", q, checks.INDICES)
    if cu_seqlens_q.dim() != 1 or cu_seqlens_q.shape[0] == 0:
        raise ValueError(f"cu_seqlens_q has shape {tuple(cu_seqlens_q.shape)}; it must be (batch + 1)")
    checks.require_same_shape("cu_seqlens_k", cu_seqlens_k, "cu_seqlens_q", cu_seqlens_q)
    sequences = cu_seqlens_q.shape[0] - 1
    if block_table is None:
        checks.require_shape("k", k, total=None, kv_heads=None, dim=None)
        checks.require_shape("v", v, total=k.shape[0], kv_heads=k.shape[1], v_dim=None)
        k, v = k[None], v[None]
    else:
        layout.check_cache(k, v, block_table, sequences, "k", "v")
    q = q[None]
    problem.check_heads(q, k, v, "k", "v")
    results = ATTENTION_VARLEN(
        *(q, k, v, cu_seqlens_q, cu_seqlens_k, None, None, block_table),
        *options.score_tensors(q, sequences, 0, alibi_slopes, sinks, None),
        *options.scale_and_window(causal, scale, window, softcap, dropout),
        options.longest("max_seqlen_q", max_seqlen_q),
        options.longest("max_seqlen_k", max_seqlen_k),
        bool(return_lse),
        None if config is None else pinning.encode(config, q, v),
    )
    return (results[0][0], results[1][0]) if return_lse else results[0][0]


def attention_cached(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    lengths: torch.Tensor,
    *,
    block_table: torch.Tensor | None = None,
    cache_indices: torch.Tensor | None = None,
    starts: torch.Tensor | None = None,
    causal: bool = False,
    scale: float | None = None,
    window: Window | None = None,
    softcap: float | None = None,
    alibi_slopes: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
    mask: torch.Tensor | None = None,
    dropout: float = 0.0,
    return_lse: bool = False,
    config: pinning.Config | None = None,
) -> Any:
    """`attention` over the first `lengths[b]` tokens of each sequence in a KV cache, the queries' own included.

    A cache is (batch, capacity, kv_heads, dim) or, with `block_table`, (pages, page_size, kv_heads, dim). In the first
    kind, sequence b may lie in row `cache_indices[b]`, and begin at slot `starts[b]`. A mask's columns are slots.
    """
    checks.require_tensor("q", q)
    checks.require_beside("k_cache", k_cache, "q", q)
    checks.require_beside("v_cache", v_cache, "q", q)
    checks.require_beside("lengths", lengths, "q", q, checks.INDICES)
    checks.require_shape("q", q, batch=None, queries=None, heads=None, dim=None)
    batch = q.shape[0]
    checks.require_shape("lengths", lengths, batch=batch)
    if starts is not None:
        checks.require_beside("starts", starts, "q", q, checks.INDICES)
        checks.require_shape("starts", starts, batch=batch)
        if block_table is not None or mask is not None:
            raise ValueError("starts cannot go with block_table or mask; hide the first slots by a mask instead")
    table = layout.checked_table(k_cache, v_cache, block_table, cache_indices, batch)
    problem.check_heads(q, k_cache, v_cache, "k_cache", "v_cache")
    results = ATTENTION_CACHED(
        *(q, k_cache, v_cache, None, None, lengths, starts, table),
        *options.score_tensors(q, batch, layout.capacity(k_cache, table), alibi_slopes, sinks, mask),
        *options.scale_and_window(causal, scale, window, softcap, dropout),
        *_NO_HINTS,
        bool(return_lse),
        None if config is None else pinning.encode(config, q, v_cache),
    )
    return tuple(results) if return_lse else results[0]


def _outputs(*arguments: Any) -> list[torch.Tensor]:
    return problem.empty_outputs(problem.checked(Call(*arguments)))


ATTENTION, ATTENTION_VARLEN, ATTENTION_CACHED = (
    Operator(
        name + SCHEMA,
        outputs=_outputs,
        reference=reference.attention,
        kernel="tilewright.ops.attention.dispatch:attention",
    )
    for name in ("attention", "attention_varlen", "attention_cached")
)
