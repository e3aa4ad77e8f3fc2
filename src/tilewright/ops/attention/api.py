from typing import Any

import torch

from tilewright.ops import checks
from tilewright.ops.attention import pinning, problem, reference
from tilewright.ops.cache import layout
from tilewright.runtime.registration import Operator

Window = tuple[int | None, int | None]


def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: Window | None = None,
    return_lse: bool = False,
    config: pinning.Config | None = None,
) -> Any:
    """`softmax(q kᵀ · scale) v` for q (batch, queries, heads, dim) and k, v (batch, keys, kv_heads, dim).

    Query i stands at key i + keys - queries. If `causal` it sees nothing after that, and `window=(left, right)`
    keeps that many keys on each side of it. A row that sees no key gives zeros. `return_lse` makes the result
    `(out, lse)`, with the float32 log-sum-exp as (batch, heads, queries). `config` pins a kernel.
    """
    # The tensors are checked behind the operator, where a repeated call skips it; this is what that relies on.
    if not (isinstance(q, torch.Tensor) and isinstance(k, torch.Tensor) and isinstance(v, torch.Tensor)):
        problem.check_tensors(q, k, v)
    pinned = None if config is None else pinning.encode(config, q, k, v)
    scale, left, right = _score_options(causal, scale, window)
    results = ATTENTION(q, k, v, scale, left, right, bool(return_lse), pinned)
    return tuple(results) if return_lse else results[0]


def attention_cached(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    lengths: torch.Tensor,
    *,
    block_table: torch.Tensor | None = None,
    causal: bool = False,
    scale: float | None = None,
    window: Window | None = None,
    return_lse: bool = False,
) -> Any:
    """`attention` over the first `lengths[b]` tokens of each sequence in a KV cache, the queries' own included.

    A cache is (batch, capacity, kv_heads, dim) or, with `block_table`, (pages, page_size, kv_heads, dim).
    """
    checks.require_tensor("q", q)
    checks.require_beside("k_cache", k_cache, "q", q)
    checks.require_beside("v_cache", v_cache, "q", q)
    checks.require_beside("lengths", lengths, "q", q, checks.INDICES)
    checks.require_shape("q", q, batch=None, queries=None, heads=None, dim=None)
    checks.require_shape("lengths", lengths, batch=q.shape[0])
    layout.check_cache(k_cache, v_cache, block_table, q.shape[0])
    problem.check_heads(q, k_cache, v_cache, "k_cache", "v_cache")
    options = _score_options(causal, scale, window)
    results = ATTENTION_CACHED(q, k_cache, v_cache, lengths, block_table, *options, bool(return_lse))
    return tuple(results) if return_lse else results[0]


def _score_options(
    causal: bool, scale: float | None, window: Window | None
) -> tuple[float | None, int | None, int | None]:
    """(scale, left, right). Below this point, causal is a window whose right side is 0."""
    if scale is not None:
        checks.require_number("scale", scale)
        scale = float(scale)
    if window is None:
        return scale, None, 0 if causal else None
    if not isinstance(window, (tuple, list)) or len(window) != 2:
        raise TypeError(f"window is {window!r}; it must be a pair (left, right)")
    if not all(side is None or (isinstance(side, checks.INTEGERS) and side >= 0) for side in window):
        raise ValueError(f"window is {window!r}; each side must be an int from 0 up, or None for no bound")
    left, right = (None if side is None else int(side) for side in window)
    return scale, left, 0 if causal else right


def _attention_outputs(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *options: Any) -> list[torch.Tensor]:
    problem.check_tensors(q, k, v)
    *_, return_lse, _ = options
    return problem.empty_outputs(q, v, return_lse)


ATTENTION = Operator(
    "attention(Tensor q, Tensor k, Tensor v, float? scale, int? left, int? right, bool return_lse, int[]? config)"
    " -> Tensor[]",
    outputs=_attention_outputs,
    reference=reference.attention,
    kernel="tilewright.ops.attention.dispatch:attention",
)
ATTENTION_CACHED = Operator(
    "attention_cached(Tensor q, Tensor k_cache, Tensor v_cache, Tensor lengths, Tensor? block_table, float? scale,"
    " int? left, int? right, bool return_lse) -> Tensor[]",
    outputs=lambda q, k_cache, v_cache, *options: problem.empty_outputs(q, v_cache, return_lse=options[-1]),
    reference=reference.attention_cached,
    kernel="tilewright.ops.attention.cached.launcher:launch",
)
