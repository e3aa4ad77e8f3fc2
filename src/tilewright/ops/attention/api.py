from typing import Any

import torch

from tilewright.ops import checks
from tilewright.ops.attention import options, pinning, problem, reference
from tilewright.ops.attention.backward.autograd import with_gradients
from tilewright.ops.attention.call import ARGUMENTS, Call
from tilewright.ops.attention.options import Window
from tilewright.ops.cache import layout
from tilewright.runtime.registration import Operator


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
    deterministic: bool = False,
    return_lse: bool = False,
    config: pinning.Config | None = None,
) -> Any:
    """`softmax(q kᵀ · scale) v` for q (batch, queries, heads, dim) and k, v (batch, keys, kv_heads, dim).

    Query i stands at key i + keys - queries. If `causal` it sees nothing after that, and `window=(left, right)`
    keeps that many keys on each side of it. A score is scaled, bent to `softcap · tanh(score / softcap)`, lowered by
    its head's `alibi_slopes` times its distance from that key, then masked by a boolean `mask` or added to by any
    other. `sinks` gives each head one more logit, which has no value. A row that sees no key gives zeros.
    `dropout` is the chance that a weight is then zeroed; the others grow to make up for it.

    `return_lse` makes the result `(out, lse)`, with the float32 log-sum-exp as (batch, heads, queries).
    `config` pins a forward kernel. `deterministic` makes the gradients the same to the bit on every run.
    """
    if not (isinstance(q, torch.Tensor) and isinstance(k, torch.Tensor) and isinstance(v, torch.Tensor)):
        problem.check_tensors(q, k, v)
    scale, left, right = options.scale_and_window(causal, scale, window)
    is_plain = alibi_slopes is sinks is mask is None and softcap is None and config is None and dropout == 0
    if is_plain and not (q.requires_grad or k.requires_grad or v.requires_grad):
        # The tensors are checked behind the operator, where a repeated call skips it.
        results = ATTENTION(q, k, v, scale, left, right, bool(return_lse))
    else:
        problem.check_tensors(q, k, v)
        call = Call(q, k, v, scale, left, right, bool(return_lse))
        call = _with_options(call, k.shape[1], softcap, alibi_slopes, sinks, mask, dropout, config)
        results = _run(ATTENTION, call, deterministic)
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
    deterministic: bool = False,
    return_lse: bool = False,
    config: pinning.Config | None = None,
) -> Any:
    """`attention` within each of several sequences packed end to end, as (total, heads, dim).

    Sequence b has the rows from `cu_seqlens[b]` up to `cu_seqlens[b + 1]`. With `block_table`, k and v are a paged
    cache, and `cu_seqlens_k` only counts the keys. The longest lengths help to choose a kernel, and cannot make the
    result wrong. The log-sum-exp is (heads, total). A paged call has no gradient.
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
    call = Call(
        *(q, k, v, *options.scale_and_window(causal, scale, window), bool(return_lse)),
        max_queries=options.longest("max_seqlen_q", max_seqlen_q),
        max_keys=options.longest("max_seqlen_k", max_seqlen_k),
        query_bounds=cu_seqlens_q,
        key_bounds=cu_seqlens_k,
        block_table=block_table,
    )
    call = _with_options(call, 0, softcap, alibi_slopes, sinks, None, dropout, config)
    results = _run(ATTENTION_VARLEN, call, deterministic) if block_table is None else ATTENTION_VARLEN(*call)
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
    call = Call(
        *(q, k_cache, v_cache, *options.scale_and_window(causal, scale, window), bool(return_lse)),
        lengths=lengths,
        starts=starts,
        block_table=table,
    )
    results = ATTENTION_CACHED(
        *_with_options(call, layout.capacity(k_cache, table), softcap, alibi_slopes, sinks, mask, dropout, config)
    )
    return tuple(results) if return_lse else results[0]


def _with_options(
    call: Call,
    mask_columns: int,
    softcap: float | None,
    alibi_slopes: torch.Tensor | None,
    sinks: torch.Tensor | None,
    mask: torch.Tensor | None,
    dropout: float,
    config: pinning.Config | None,
) -> Call:
    slopes, sinks, mask = options.score_tensors(call.q, call.sequences, mask_columns, alibi_slopes, sinks, mask)
    pinned = None if config is None else pinning.encode(config, call.q, call.v)
    call = call._replace(softcap=options.checked_softcap(softcap), alibi_slopes=slopes, sinks=sinks, mask=mask)
    seed, dropout = options.seed_and_dropout(call.q, dropout)
    return call._replace(config=pinned, seed=seed, dropout=dropout)


def _run(operator: Operator, call: Call, deterministic: bool) -> list[torch.Tensor]:
    tensors = (call.q, call.k, call.v, call.alibi_slopes, call.sinks, call.mask)
    if torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors):
        return with_gradients(operator, call, deterministic)
    return operator(*call)


def _outputs(*arguments: Any) -> list[torch.Tensor]:
    return problem.empty_outputs(problem.checked(Call(*arguments)))


ATTENTION, ATTENTION_VARLEN, ATTENTION_CACHED = (
    Operator(
        f"{name}({ARGUMENTS}) -> Tensor[]",
        outputs=_outputs,
        reference=reference.attention,
        kernel="tilewright.ops.attention.dispatch:attention",
    )
    for name in ("attention", "attention_varlen", "attention_cached")
)
