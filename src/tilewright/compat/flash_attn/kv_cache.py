"""Appends to a KV cache and attends to it, as `flash_attn_with_kvcache` does in versions 2 and 3."""

from typing import Any, NamedTuple

import torch

from tilewright.compat.flash_attn import conventions
from tilewright.ops import checks
from tilewright.ops.attention.api import attention_cached, attention_varlen
from tilewright.ops.cache.api import append_to_cache
from tilewright.ops.rope.api import rope


class Tokens(NamedTuple):
    """Queries or new keys: (batch, sequence, heads, dim) or, with bounds, (total, heads, dim)."""

    x: torch.Tensor
    bounds: torch.Tensor | None = None

    @property
    def counts(self) -> int | torch.Tensor:
        return self.x.shape[1] if self.bounds is None else self.bounds.diff()

    def positions(self, first: torch.Tensor, in_order: bool) -> torch.Tensor:
        """From each sequence's `first`. A decode step's need no launch."""
        if self.bounds is not None:
            sequences, places = conventions.places(self.bounds, self.x.shape[0])
            return torch.where(places < 0, 0, first[sequences] + places * in_order)
        if in_order and self.x.shape[1] > 1:
            return first[:, None] + torch.arange(self.x.shape[1], device=first.device)
        return first[:, None]


class Rotary(NamedTuple):
    cos: Any
    sin: Any
    interleaved: bool
    first: torch.Tensor | None = None  # each sequence's first position, if that is not its length in the cache

    def check(self, capacity: int) -> None:
        if self.cos is None or self.sin is None:
            raise ValueError("rotary_cos and rotary_sin must be given together")
        checks.require_tensor("rotary_cos", self.cos)
        if self.cos.dim() != 2 or self.cos.shape[0] < capacity:
            shape = tuple(self.cos.shape)
            raise ValueError(f"rotary_cos has shape {shape}; it must be ({capacity} or more, rotary_dim / 2)")

    def rotate(self, tokens: Tokens, lengths: torch.Tensor, in_order: bool) -> Tokens:
        positions = tokens.positions(lengths if self.first is None else self.first, in_order)
        return Tokens(rope(tokens.x, self.cos, self.sin, positions, interleaved=self.interleaved), tokens.bounds)


def append_and_attend(
    queries: Tokens,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    *,
    new_keys: Tokens | None,
    v: torch.Tensor | None,
    rotary: Rotary,
    cache_seqlens: int | torch.Tensor | None,
    rows: torch.Tensor | None,
    leftpad: torch.Tensor | None,
    table: torch.Tensor | None,
    **options: Any,
) -> Any:
    """Sequence b lies in the pages `table[b]`, or else in the row `rows[b]` of the caches, or else in their row b."""
    for name, cache in (("k_cache", k_cache), ("v_cache", v_cache)):
        checks.require_tensor(name, cache)
        checks.require_shape(name, cache, batch=None, sequence=None, heads=None, dim=None)
    batch = _batch("q", queries, k_cache, None)
    if table is None and rows is None and k_cache.shape[0] > batch:
        k_cache, v_cache = k_cache[:batch], v_cache[:batch]
    if table is not None:
        checks.require_beside("block_table", table, "k_cache", k_cache, checks.INDICES)
        checks.require_shape("block_table", table, batch=batch, pages_per_sequence=None)
    capacity = k_cache.shape[1] * (1 if table is None else table.shape[1])
    starts = lengths = _lengths(cache_seqlens, queries.x, batch, capacity)
    k_cache, v_cache, table = conventions.in_our_pages(k_cache, v_cache, table)

    def attend(queries: Tokens) -> Any:
        if queries.bounds is None:
            where = {"block_table": table, "cache_indices": rows, "starts": leftpad}
            return attention_cached(queries.x, k_cache, v_cache, lengths, **where, **options)
        if leftpad is not None:
            raise NotImplementedError("cache_leftpad cannot go with cu_seqlens_q")
        k, v, pages = conventions.in_our_pages(
            k_cache, v_cache, _rows(rows, lengths)[:, None] if table is None else table
        )
        key_bounds = conventions.bounds_of(lengths)
        return attention_varlen(queries.x, k, v, queries.bounds, key_bounds, block_table=pages, **options)

    has_rotary = rotary.cos is not None or rotary.sin is not None
    if new_keys is None and not has_rotary:
        return attend(queries)
    if new_keys is None or v is None or cache_seqlens is None:
        raise ValueError("appending, with rotary tables or without, needs all of k, v and cache_seqlens")
    _batch("k", new_keys, k_cache, batch)
    if has_rotary:
        rotary.check(capacity)
        queries = rotary.rotate(queries, lengths, in_order=options["causal"] or options["window"] is not None)
        new_keys = rotary.rotate(new_keys, lengths, in_order=True)
    lengths = lengths + new_keys.counts
    # With no queries this only checks the arguments, so a call that is refused leaves the cache as it was.
    attend(Tokens(queries.x[:, :0]) if queries.bounds is None else Tokens(queries.x[:0], queries.bounds * 0))
    if new_keys.bounds is None:
        first = int(cache_seqlens) if isinstance(cache_seqlens, checks.INTEGERS) else starts
        append_to_cache(k_cache, v_cache, new_keys.x, v, first, block_table=table, cache_indices=rows)
    else:  # as if each token were a sequence of its own
        sequences, places = conventions.places(new_keys.bounds, new_keys.x.shape[0])
        where = (
            {"cache_indices": _rows(rows, starts)[sequences]} if table is None else {"block_table": table[sequences]}
        )
        slots = torch.where(places < 0, -1, starts[sequences] + places)
        append_to_cache(k_cache, v_cache, new_keys.x[:, None], v[:, None], slots, **where)
    return attend(queries)


def _batch(name: str, tokens: Tokens, k_cache: torch.Tensor, batch: int | None) -> int:
    checks.require_beside(name, tokens.x, "k_cache", k_cache)
    if tokens.bounds is None:
        checks.require_shape(name, tokens.x, batch=batch, sequence=None, heads=None, dim=None)
        return tokens.x.shape[0]
    checks.require_shape(name, tokens.x, total=None, heads=None, dim=None)
    checks.require_beside(f"the bounds of {name}", tokens.bounds, "k_cache", k_cache, checks.INDICES)
    checks.require_shape(f"the bounds of {name}", tokens.bounds, bounds=None if batch is None else batch + 1)
    return tokens.bounds.shape[0] - 1


def _rows(rows: torch.Tensor | None, lengths: torch.Tensor) -> torch.Tensor:
    return torch.arange(lengths.shape[0], device=lengths.device) if rows is None else rows


def _lengths(cache_seqlens: Any, q: torch.Tensor, batch: int, capacity: int) -> torch.Tensor:
    length = capacity if cache_seqlens is None else cache_seqlens
    if isinstance(length, torch.Tensor) or not isinstance(length, checks.INTEGERS):
        checks.require_beside("cache_seqlens", length, "q", q, checks.INDICES)
        checks.require_shape("cache_seqlens", length, batch=batch)
        return length
    checks.require_within("cache_seqlens", [int(length)], capacity, "the cache's capacity")
    return q.new_full((batch,), int(length), dtype=torch.int32)
