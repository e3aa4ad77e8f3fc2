"""dq: a program owns some queries of one head, and steps through the keys that they see."""

import triton.language as tl

from tilewright.ops.attention.backward.scores import (
    INFINITY,
    LENGTHS,
    LOG2_E,
    Band,
    crosses_edge,
    recounted_weights,
    scores_of,
)
from tilewright.ops.attention.backward.statistics import Statistics, first_statistic
from tilewright.ops.attention.backward.tiles import load_rows, own_tile, store_rows
from tilewright.ops.attention.general.arithmetic import add_dot, dot
from tilewright.ops.attention.general.dropout import Dropout, kept
from tilewright.ops.attention.general.merge import MINUS_INFINITY, finite, nonzero
from tilewright.runtime.triton_kernel import follow_previous_kernel, steps, triton_kernel
from tilewright.runtime.triton_view import View


@triton_kernel(lengths=[*LENGTHS, "sinks"])
def query_gradient(
    dq: View,
    all_d_scores: tl.tensor | None,  # (batch, heads, queries, keys), for a mask that has a gradient
    out: View,
    lse: tl.tensor,
    d_lse: tl.tensor | None,
    sinks: tl.tensor | None,
    q: View,
    k: View,
    v: View,
    d_out: View,
    statistics: Statistics,
    statistics_blocks: tl.tensor,
    query_bounds: tl.tensor | None,
    key_bounds: tl.tensor | None,
    sequences: tl.tensor,
    total_queries: tl.tensor,
    total_keys: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    scale: float,
    softcap: float | None,
    alibi_slopes: tl.tensor | None,
    slopes_stride: tl.tensor,
    mask: tl.tensor | None,
    mask_batch_stride: tl.tensor,
    mask_head_stride: tl.tensor,
    mask_query_stride: tl.tensor,
    mask_key_stride: tl.tensor,
    dropout: Dropout | None,
    RECOUNT: tl.constexpr,
    DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_V_DIM: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    follow_previous_kernel(OVERLAP)
    head, sequence, batch, tile, query_start, queries, key_start, keys = own_tile(
        query_bounds, key_bounds, sequences, total_queries, total_keys, heads, ROWS
    )
    first = (tl.cdiv(queries, ROWS) - 1 - tile) * ROWS  # the longest causal rows start first
    if tile < 0 or first < 0:
        return
    band, kv_head = Band(queries, keys, left, right), head // group
    mask_strides = (mask_batch_stride, mask_head_stride, mask_query_stride, mask_key_stride)
    first_seen = tl.maximum(first + keys - queries - left, 0)
    end_seen = tl.minimum(first + ROWS + keys - queries + right, keys)
    query, own = first + tl.arange(0, ROWS), (batch, query_start + first, head)
    is_query = query < queries
    flat_row = (tl.cast(batch, tl.int64) * heads + head) * total_queries + query_start + query
    earlier_queries = tl.cast(batch, tl.int64) * total_queries + query_start
    record = first_statistic(head, statistics_blocks, sequence, earlier_queries) + query
    q_tile = load_rows(q, own, queries - first, ROWS, DIM, BLOCK_DIM)
    d_out_tile = load_rows(d_out, own, queries - first, ROWS, V_DIM, BLOCK_V_DIM)

    if RECOUNT:  # the forward pass again, with d_out·v in the place of v
        largest = tl.full([ROWS], MINUS_INFINITY, tl.float32)
        total, delta = tl.zeros([ROWS], tl.float32), tl.zeros([ROWS], tl.float32)
        if sinks is not None:
            largest = tl.maximum(largest, tl.load(sinks + head).to(tl.float32))
            total = tl.where(largest == MINUS_INFINITY, 0.0, 1.0)
        for start in steps(first_seen, end_seen, STEP):
            k_tile = load_rows(k, (batch, key_start + start, kv_head), keys - start, STEP, DIM, BLOCK_DIM)
            v_tile = load_rows(v, (batch, key_start + start, kv_head), keys - start, STEP, V_DIM, BLOCK_V_DIM)
            index = (sequence, head, query[:, None], start + tl.arange(0, STEP)[None, :])
            scores, _ = scores_of(
                dot(q_tile, tl.trans(k_tile)), 0.0, index, band, crosses_edge(band, first, start, ROWS, STEP),
                scale, softcap, alibi_slopes, slopes_stride, mask, mask_strides, RECOUNT,
            )  # fmt: skip
            d_weights = dot(d_out_tile, tl.trans(v_tile))
            if dropout is not None:
                d_weights = tl.where(kept(dropout, *index), d_weights * dropout.gain, 0.0)
            previous, largest = largest, tl.maximum(largest, tl.max(scores, 1))
            weights, correction = tl.exp(scores - finite(largest)[:, None]), tl.exp(previous - finite(largest))
            total = total * correction + tl.sum(weights, 1)
            delta = delta * correction + tl.sum(weights * d_weights, 1)
        offset, share = finite(largest), tl.div_rn(tl.full([ROWS], 1.0, tl.float32), nonzero(total))
        delta = tl.div_rn(delta, nonzero(total))
        tl.store(statistics.shares + record, share, is_query)
    else:
        offset = tl.load(lse + flat_row, is_query, other=MINUS_INFINITY)
        offset = tl.where(offset == MINUS_INFINITY, INFINITY, offset * LOG2_E)  # weights of 0 where no key is seen
        out_tile = load_rows(out, own, queries - first, ROWS, V_DIM, BLOCK_V_DIM)
        delta = tl.sum(out_tile.to(tl.float32) * d_out_tile.to(tl.float32), 1)
    if d_lse is not None:  # which may be NaN where the log-sum-exp is infinite
        sees_keys = tl.load(lse + flat_row, is_query, other=MINUS_INFINITY) != MINUS_INFINITY
        delta -= tl.load(d_lse + flat_row, sees_keys, other=0.0)
    tl.store(statistics.offsets + record, offset, is_query)
    tl.store(statistics.deltas + record, delta, is_query)

    dq_tile = tl.zeros([ROWS, BLOCK_DIM], tl.float32)
    for start in steps(first_seen, end_seen, STEP):
        k_tile = load_rows(k, (batch, key_start + start, kv_head), keys - start, STEP, DIM, BLOCK_DIM)
        v_tile = load_rows(v, (batch, key_start + start, kv_head), keys - start, STEP, V_DIM, BLOCK_V_DIM)
        key = start + tl.arange(0, STEP)[None, :]
        index = (sequence, head, query[:, None], key)
        products, d_weights = dot(q_tile, tl.trans(k_tile)), dot(d_out_tile, tl.trans(v_tile))
        scores, derivative = scores_of(
            products, offset[:, None], index, band, crosses_edge(band, first, start, ROWS, STEP),
            scale, softcap, alibi_slopes, slopes_stride, mask, mask_strides, RECOUNT,
        )  # fmt: skip
        weights = recounted_weights(scores, share[:, None]) if RECOUNT else tl.exp2(scores)
        if dropout is not None:
            d_weights = tl.where(kept(dropout, *index), d_weights * dropout.gain, 0.0)
        d_scores = weights * (d_weights - delta[:, None])
        if all_d_scores is not None:
            tl.store(all_d_scores + flat_row[:, None] * keys + key, d_scores, is_query[:, None] & (key < keys))
        dq_tile = add_dot(dq_tile, d_scores * derivative, k_tile)
    store_rows(dq, own, queries - first, dq_tile * scale, DIM)
