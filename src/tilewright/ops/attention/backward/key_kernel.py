"""dk and dv: a program owns some keys, and steps through the queries that see them in each head of their group.

Its blocks have a row for each key, so the weights go from one product to the next without leaving the registers.
"""

import triton.language as tl

from tilewright.ops.attention.backward.scores import LENGTHS, Band, crosses_edge, recounted_weights, scores_of
from tilewright.ops.attention.backward.statistics import Statistics, first_statistic
from tilewright.ops.attention.backward.tiles import load_rows, own_tile, store_rows
from tilewright.ops.attention.general.arithmetic import add_dot, dot
from tilewright.ops.attention.general.dropout import Dropout, kept
from tilewright.runtime.triton_kernel import follow_previous_kernel, steps, triton_kernel
from tilewright.runtime.triton_view import View


@triton_kernel(lengths=LENGTHS)
def key_gradients(
    dk: View,
    dv: View,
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
    kv_head, sequence, batch, tile, key_start, keys, query_start, queries = own_tile(
        key_bounds, query_bounds, sequences, total_keys, total_queries, heads // group, ROWS
    )
    first = tile * ROWS
    if tile < 0 or first >= keys:
        return
    band = Band(queries, keys, left, right)
    mask_strides = (mask_batch_stride, mask_head_stride, mask_query_stride, mask_key_stride)
    first_seeing = tl.maximum(first + queries - keys - right, 0) // STEP * STEP
    end_seeing = tl.minimum(first + ROWS + queries - keys + left, queries)
    key, own = first + tl.arange(0, ROWS)[:, None], (batch, key_start + first, kv_head)
    earlier_queries = tl.cast(batch, tl.int64) * total_queries + query_start
    k_tile = load_rows(k, own, keys - first, ROWS, DIM, BLOCK_DIM)
    v_tile = load_rows(v, own, keys - first, ROWS, V_DIM, BLOCK_V_DIM)

    dk_tile, dv_tile = tl.zeros([ROWS, BLOCK_DIM], tl.float32), tl.zeros([ROWS, BLOCK_V_DIM], tl.float32)
    for head in steps(kv_head * group, (kv_head + 1) * group, 1):
        first_record = first_statistic(head, statistics_blocks, sequence, earlier_queries)
        for start in steps(first_seeing, end_seeing, STEP):
            step, theirs = tl.arange(0, STEP), (batch, query_start + start, head)
            q_tile = load_rows(q, theirs, queries - start, STEP, DIM, BLOCK_DIM)
            d_out_tile = load_rows(d_out, theirs, queries - start, STEP, V_DIM, BLOCK_V_DIM)
            record = first_record + tl.multiple_of(start, STEP) + step
            offset = tl.load(statistics.offsets + record)[None, :]
            index = (sequence, head, start + step[None, :], key)
            scores, derivative = scores_of(
                dot(k_tile, tl.trans(q_tile)), offset, index, band, crosses_edge(band, start, first, STEP, ROWS),
                scale, softcap, alibi_slopes, slopes_stride, mask, mask_strides, RECOUNT,
            )  # fmt: skip
            if RECOUNT:
                weights = recounted_weights(scores, tl.load(statistics.shares + record)[None, :])
            else:
                weights = tl.exp2(scores)
            d_weights, dropped = dot(v_tile, tl.trans(d_out_tile)), weights
            if dropout is not None:
                stays = kept(dropout, *index)
                d_weights, dropped = tl.where(stays, d_weights * dropout.gain, 0.0), tl.where(stays, weights, 0.0)
            dv_tile = add_dot(dv_tile, dropped, d_out_tile)
            delta = tl.load(statistics.deltas + record)[None, :]
            dk_tile = add_dot(dk_tile, weights * (d_weights - delta) * derivative, q_tile)
    if dropout is not None:
        dv_tile *= dropout.gain
    store_rows(dk, own, keys - first, dk_tile * scale, DIM)
    store_rows(dv, own, keys - first, dv_tile, V_DIM)
