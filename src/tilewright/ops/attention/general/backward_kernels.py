"""The general backward pass: one kernel for dq, then one for dk and dv.

Each gradient is written once, by one program, so it needs no atomics, and spends seven products where five would do.

A weight is recovered from its row's log-sum-exp, unless that is too coarse: in float32, beside an additive mask, or for
huge scores. The first kernel then recounts the row, to find its maximum and its sum apart.
"""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewright.ops.attention.general.scores import (
    LENGTHS,
    MINUS_INFINITY,
    Band,
    Dropout,
    before_functions,
    crosses_edge,
    finite,
    kept,
    listed_column,
    listed_row,
    listed_span,
    nonzero,
    scores_of,
)
from tilewright.ops.attention.general.tiles import add_dot, dot, load_rows, own_tile, store_rows, used_keys
from tilewright.runtime.triton_kernel import follow_previous_kernel, steps, triton_kernel
from tilewright.runtime.triton_view import View

STATISTICS_BLOCK = tl.constexpr(128)  # a multiple of every step
_LENGTHS = [*LENGTHS, "statistics_blocks", "total_keys", "heads", "group"]
_LOG2_E, _INFINITY = tl.constexpr(math.log2(math.e)), tl.constexpr(math.inf)
_SOME_ROUNDINGS = tl.constexpr(2.0**-19)  # of a float32, relative to it


class Statistics(NamedTuple):
    """What the first kernel leaves to the second about each query, as (heads, blocks, STATISTICS_BLOCK).

    Each sequence begins a new block, and padding gives weights of 0, so they are read in aligned runs without a mask.
    """

    offsets: Any  # to subtract from its scores: the log-sum-exp or, if it was recounted, their maximum; starts infinite
    shares: Any  # to multiply the exponentials by; starts 0, like the others
    deltas: Any  # d_out·out - d_lse
    recounted: Any  # one flag, for whether any row was


@triton_kernel(lengths=_LENGTHS)
def query_gradient(
    dq: View,
    out: View,
    lse: tl.tensor,
    d_lse: tl.tensor | None,
    d_out: View,
    statistics: Statistics,
    statistics_blocks: tl.tensor,
    total_keys: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    q: View,
    k: View,
    v: View,
    query_bounds: tl.tensor | None,
    key_bounds: tl.tensor | None,
    lengths: tl.tensor | None,
    sequences: tl.tensor,
    total_queries: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    scale: float,
    sinks: tl.tensor | None,
    captured: tl.tuple | None,
    lists: tl.tensor | None,
    list_batch_stride: tl.tensor,
    list_head_stride: tl.tensor,
    list_stride: tl.tensor,
    dropout: Dropout | None,
    FUNCTIONS: tl.constexpr,
    ALWAYS_RECOUNT: tl.constexpr,
    DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_V_DIM: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A program owns some queries of one head, and steps through the keys that they see."""
    follow_previous_kernel(OVERLAP)
    head, sequence, batch, tile, query_start, queries, key_start, keys = own_tile(
        query_bounds, key_bounds, sequences, total_queries, total_keys, heads, ROWS
    )
    if lists is None:
        first = (tl.cdiv(queries, ROWS) - 1 - tile) * ROWS  # the longest causal rows start first
        own_list = None
    else:
        lists += sequence.to(tl.int64) * list_batch_stride + head.to(tl.int64) * list_head_stride
        first, own_list = listed_row(lists, list_stride, tile, ROWS)
    if tile < 0 or first < 0:
        return
    keys = used_keys(lengths, sequence, sequences, keys)
    band, kv_head = Band(queries, keys, left, right), head // group
    first_seen = tl.maximum(first + keys - queries - left, 0)
    end_seen = tl.minimum(first + ROWS + keys - queries + right, keys)
    if lists is not None:
        first_seen, end_seen = listed_span(own_list, first_seen, end_seen)
    query, own = first + tl.arange(0, ROWS), (batch, query_start + first, head)
    is_query = query < queries
    flat_row = (tl.cast(batch, tl.int64) * heads + head) * total_queries + query_start + query
    q_tile = load_rows(q, own, queries - first, ROWS, DIM, BLOCK_DIM)
    d_out_tile = load_rows(d_out, own, queries - first, ROWS, V_DIM, BLOCK_V_DIM)

    row_lse = tl.load(lse + flat_row, is_query, other=MINUS_INFINITY)
    sees_keys = row_lse != MINUS_INFINITY
    offset, share = tl.where(sees_keys, row_lse, _INFINITY), tl.full([ROWS], 1.0, tl.float32)
    out_tile = load_rows(out, own, queries - first, ROWS, V_DIM, BLOCK_V_DIM)
    delta = tl.sum(out_tile.to(tl.float32) * d_out_tile.to(tl.float32), 1)
    # From here on, the log-sum-exp's last digit is worth a rounding of a weight in q's dtype.
    recounts = True if ALWAYS_RECOUNT else tl.max(tl.abs(finite(row_lse))) > 2 ** (22 - q_tile.dtype.fp_mantissa_width)
    if recounts:  # the forward pass again, with d_out·v in the place of v
        largest = tl.full([ROWS], MINUS_INFINITY, tl.float32)
        total, weighted = tl.zeros([ROWS], tl.float32), tl.zeros([ROWS], tl.float32)
        if sinks is not None:
            largest = tl.maximum(largest, tl.load(sinks + head).to(tl.float32))
            total = tl.where(largest == MINUS_INFINITY, 0.0, 1.0)
        for place in steps(first_seen, end_seen, STEP):
            start, is_partial = listed_column(own_list, place)
            k_tile = load_rows(k, (batch, key_start + start, kv_head), keys - start, STEP, DIM, BLOCK_DIM)
            v_tile = load_rows(v, (batch, key_start + start, kv_head), keys - start, STEP, V_DIM, BLOCK_V_DIM)
            index = (sequence, head, query[:, None], start + tl.arange(0, STEP)[None, :])
            products, on_edge = dot(q_tile, tl.trans(k_tile)), crosses_edge(band, first, start, ROWS, STEP)
            scores = scores_of(products, index, band, on_edge, is_partial, scale, captured, FUNCTIONS)
            d_weights = dot(d_out_tile, tl.trans(v_tile))
            if dropout is not None:
                d_weights = tl.where(kept(dropout, index), d_weights * dropout.gain, 0.0)
            previous, largest = largest, tl.maximum(largest, tl.max(scores, 1))
            weights, correction = tl.exp(scores - finite(largest)[:, None]), tl.exp(previous - finite(largest))
            total = total * correction + tl.sum(weights, 1)
            weighted = weighted * correction + tl.sum(weights * d_weights, 1)
        # If a row has other keys elsewhere, as in ring attention, only the given results know of them.
        missed = finite(row_lse) - (largest + tl.log(nonzero(total)))
        is_whole = missed <= tl.maximum(tl.abs(finite(row_lse)), 1.0) * _SOME_ROUNDINGS
        offset = tl.where(is_whole, largest, offset)
        share = tl.where(is_whole, tl.div_rn(share, nonzero(total)), share)
        delta = tl.where(is_whole, tl.div_rn(weighted, nonzero(total)), delta)
        tl.store(statistics.recounted, 1.0)
    if d_lse is not None:  # which may be NaN where the log-sum-exp is infinite
        delta -= tl.load(d_lse + flat_row, sees_keys, other=0.0)
    record = _first_record(head, statistics_blocks, sequence, batch, total_queries, query_start) + query
    tl.store(statistics.offsets + record, offset, is_query)
    tl.store(statistics.shares + record, share, is_query)
    tl.store(statistics.deltas + record, delta, is_query)

    dq_tile = tl.zeros([ROWS, BLOCK_DIM], tl.float32)
    for place in steps(first_seen, end_seen, STEP):
        start, is_partial = listed_column(own_list, place)
        k_tile = load_rows(k, (batch, key_start + start, kv_head), keys - start, STEP, DIM, BLOCK_DIM)
        v_tile = load_rows(v, (batch, key_start + start, kv_head), keys - start, STEP, V_DIM, BLOCK_V_DIM)
        index = (sequence, head, query[:, None], start + tl.arange(0, STEP)[None, :])
        products, d_weights = dot(q_tile, tl.trans(k_tile)), dot(d_out_tile, tl.trans(v_tile))
        on_edge = crosses_edge(band, first, start, ROWS, STEP)
        scores = scores_of(products, index, band, on_edge, is_partial, scale, captured, FUNCTIONS)
        if recounts:
            weights = _recounted_weights(scores, offset[:, None], share[:, None])
        else:
            weights = _weights(scores, offset[:, None])
        if dropout is not None:
            d_weights = tl.where(kept(dropout, index), d_weights * dropout.gain, 0.0)
        d_scores = weights * (d_weights - delta[:, None])
        dq_tile = add_dot(
            dq_tile, before_functions(d_scores, products, index, band, scale, captured, FUNCTIONS), k_tile
        )
    store_rows(dq, own, queries - first, dq_tile * scale, DIM)


@triton_kernel(lengths=_LENGTHS)
def key_gradients(
    dk: View,
    dv: View,
    d_out: View,
    statistics: Statistics,
    statistics_blocks: tl.tensor,
    total_keys: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    q: View,
    k: View,
    v: View,
    query_bounds: tl.tensor | None,
    key_bounds: tl.tensor | None,
    lengths: tl.tensor | None,
    sequences: tl.tensor,
    total_queries: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    scale: float,
    sinks: tl.tensor | None,
    captured: tl.tuple | None,
    lists: tl.tensor | None,
    list_batch_stride: tl.tensor,
    list_head_stride: tl.tensor,
    list_stride: tl.tensor,
    dropout: Dropout | None,
    FUNCTIONS: tl.constexpr,
    ALWAYS_RECOUNT: tl.constexpr,
    DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_V_DIM: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A program owns some keys, and steps through the queries that see them in each head of their group.

    Its blocks have a row for each key, so the weights go from one product to the next without leaving the registers.
    """
    follow_previous_kernel(OVERLAP)
    kv_head, sequence, batch, tile, key_start, key_rows, query_start, queries = own_tile(
        key_bounds, query_bounds, sequences, total_keys, total_queries, heads // group, ROWS
    )
    first = tile * ROWS
    if lists is not None:  # the first head's says in which order the keys go
        lists += sequence.to(tl.int64) * list_batch_stride
        first, lists = listed_row(lists, list_stride, tile, ROWS)
    if tile < 0 or first >= key_rows:
        return
    keys = used_keys(lengths, sequence, sequences, key_rows)
    band = Band(queries, keys, left, right)
    first_seeing = tl.maximum(first + queries - keys - right, 0) // STEP * STEP
    end_seeing = tl.minimum(first + ROWS + queries - keys + left, queries)
    key, own = first + tl.arange(0, ROWS)[:, None], (batch, key_start + first, kv_head)
    k_tile = load_rows(k, own, keys - first, ROWS, DIM, BLOCK_DIM)
    v_tile = load_rows(v, own, keys - first, ROWS, V_DIM, BLOCK_V_DIM)
    recounted = True if ALWAYS_RECOUNT else tl.load(statistics.recounted) != 0

    dk_tile, dv_tile = tl.zeros([ROWS, BLOCK_DIM], tl.float32), tl.zeros([ROWS, BLOCK_V_DIM], tl.float32)
    for head in steps(kv_head * group, (kv_head + 1) * group, 1):
        first_record = _first_record(head, statistics_blocks, sequence, batch, total_queries, query_start)
        if lists is None:
            own_list = None
            begin, end = first_seeing, end_seeing
        else:
            own_list = lists + tl.cast(head, tl.int64) * list_head_stride
            begin, end = listed_span(own_list, first_seeing, end_seeing)
        for place in steps(begin, end, STEP):
            start, is_partial = listed_column(own_list, place)
            step, theirs = tl.arange(0, STEP), (batch, query_start + start, head)
            q_tile = load_rows(q, theirs, queries - start, STEP, DIM, BLOCK_DIM)
            d_out_tile = load_rows(d_out, theirs, queries - start, STEP, V_DIM, BLOCK_V_DIM)
            record = first_record + tl.multiple_of(start, STEP) + step
            offset = tl.load(statistics.offsets + record)[None, :]
            index = (sequence, head, start + step[None, :], key)
            products, on_edge = dot(k_tile, tl.trans(q_tile)), crosses_edge(band, start, first, STEP, ROWS)
            scores = scores_of(products, index, band, on_edge, is_partial, scale, captured, FUNCTIONS)
            if recounted:
                weights = _recounted_weights(scores, offset, tl.load(statistics.shares + record)[None, :])
            else:
                weights = _weights(scores, offset)
            d_weights, dropped = dot(v_tile, tl.trans(d_out_tile)), weights
            if dropout is not None:
                stays = kept(dropout, index)
                d_weights, dropped = tl.where(stays, d_weights * dropout.gain, 0.0), tl.where(stays, weights, 0.0)
            dv_tile = add_dot(dv_tile, dropped, d_out_tile)
            delta = tl.load(statistics.deltas + record)[None, :]
            d_scores = before_functions(
                weights * (d_weights - delta), products, index, band, scale, captured, FUNCTIONS
            )
            dk_tile = add_dot(dk_tile, d_scores, q_tile)
    if dropout is not None:
        dv_tile *= dropout.gain
    store_rows(dk, own, key_rows - first, dk_tile * scale, DIM)
    store_rows(dv, own, key_rows - first, dv_tile, V_DIM)


@triton.jit
def _first_record(
    head: tl.tensor,
    blocks: tl.tensor,
    sequence: tl.tensor,
    batch: tl.tensor,
    total_queries: tl.tensor,
    query_start: tl.tensor,
) -> tl.tensor:
    earlier_queries = tl.cast(batch, tl.int64) * total_queries + query_start
    return (tl.cast(head, tl.int64) * blocks + earlier_queries // STATISTICS_BLOCK + sequence + 1) * STATISTICS_BLOCK


@triton.jit
def _weights(scores: tl.tensor, lse: tl.tensor) -> tl.tensor:
    return tl.exp2(scores * _LOG2_E - lse * _LOG2_E)


@triton.jit
def _recounted_weights(scores: tl.tensor, largest: tl.tensor, share: tl.tensor) -> tl.tensor:
    """Beside a huge mask, a score that rounds the other way this time would be far above the maximum."""
    return tl.exp(tl.minimum(scores - largest, 0.0)) * share
