"""Attention for few queries, as in decoding, and for whatever the CUDA kernels do not take.

A program's rows are the queries of all the heads that share one head of K and V, so those are read once. When such
programs are too few to fill the card, the keys are split among several.

An FP8 cache is read as pairs of channels, since the hardware transposes V's tiles only in elements of 16 bits. The even
and the odd channels then have a product each, in float16, to which one instruction widens two numbers.
"""

import triton
import triton.language as tl

from tilewright.ops.attention.call import ROTARY_TAIL
from tilewright.ops.attention.general.scores import (
    LENGTHS,
    MINUS_INFINITY,
    Band,
    Dropout,
    finite,
    kept,
    listed_column,
    listed_row,
    listed_span,
    nonzero,
    scores_of,
)
from tilewright.ops.attention.general.tiles import (
    add_dot,
    cached_keys,
    check_bounds,
    dot,
    packed_rows,
    packed_tile,
    used_keys,
)
from tilewright.ops.cache import paging
from tilewright.ops.cache.fp8 import widened
from tilewright.ops.cache.paging import locate, page_of
from tilewright.runtime.triton_kernel import follow_previous_kernel, steps, triton_kernel
from tilewright.runtime.triton_view import View, at

_PAGES_AT_ONCE = tl.constexpr(128)
_TAIL = tl.constexpr(ROTARY_TAIL)
_WEIGHT_GAIN = tl.constexpr(2.0**15)  # in float16, the small weights of a long context would otherwise vanish


@triton_kernel(lengths=[*LENGTHS, "starts", "groups", *paging.LENGTHS])
def general_attention(
    out: View,  # (batch, queries, heads, splits, v_dim)
    lse: tl.tensor | None,  # (batch, heads, queries), contiguous
    statistics: tl.tensor | None,  # given when the keys are split
    fault: tl.tensor | None,  # given with any indices
    starts: tl.tensor | None,
    block_table: tl.tensor | None,
    table_stride: tl.tensor,
    pages: tl.tensor,
    capacity: tl.tensor,
    groups: tl.tensor,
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
    v_scale: float | None,  # given with an FP8 cache
    PAGE_SIZE: tl.constexpr,
    FUNCTIONS: tl.constexpr,
    GROUP: tl.constexpr,  # heads of q in a tile
    SHARING: tl.constexpr,  # such groups that have the same head of K and V; more than one only with lists
    DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_V_DIM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    follow_previous_kernel(OVERLAP)
    split, splits = tl.program_id(1), tl.num_programs(1)
    tile, group = tl.program_id(0) // groups, tl.program_id(0) % groups
    kv_head = group // SHARING
    if query_bounds is None:
        per_sequence = tl.num_programs(0) // groups // sequences
        sequence, tile, query_start, queries = tile // per_sequence, tile % per_sequence, 0, total_queries
        key_start, keys = cached_keys(lengths, starts, sequence, capacity, fault)
        batch = sequence
    else:
        if tile < sequences:  # there are more tiles than sequences, whatever the bounds are
            check_bounds(query_bounds, key_bounds, lengths, tile, total_queries, capacity, fault, PAGE_SIZE > 0)
        sequence, tile, query_start, queries = packed_tile(query_bounds, sequences, total_queries, tile, GROUP, BLOCK_M)
        key_start, keys = packed_rows(key_bounds, sequence, sequences, capacity, PAGE_SIZE > 0)
        keys, batch = used_keys(lengths, sequence, sequences, keys), tl.zeros_like(sequence)
    if lists is None:
        first_row = (tl.cdiv(queries * GROUP, BLOCK_M) - 1 - tile) * BLOCK_M  # the longest causal rows start first
        own_list = None
    else:
        lists += sequence.to(tl.int64) * list_batch_stride + group.to(tl.int64) * list_head_stride
        first_row, own_list = listed_row(lists, list_stride, tile, BLOCK_M)
    if tile < 0 or first_row < 0:
        return
    row = first_row + tl.arange(0, BLOCK_M)
    query, head = row // GROUP, group * GROUP + row % GROUP
    channel, v_channel = tl.arange(0, BLOCK_DIM)[None, :], tl.arange(0, BLOCK_V_DIM)[None, :]
    is_query = query < queries
    q_row = query_start + query[:, None]
    q_tile = tl.load(at(q, (batch, q_row, head[:, None], channel)), is_query[:, None] & (channel < DIM), other=0.0)
    if DIM > BLOCK_DIM:  # these few channels have a product of their own, or the block would be twice as wide
        tail = BLOCK_DIM + tl.arange(0, _TAIL)[None, :]
        q_tail = tl.load(at(q, (batch, q_row, head[:, None], tail)), is_query[:, None] & (tail < DIM), other=0.0)
    PACKING: tl.constexpr = 1 if v_scale is None else 2
    k_column, v_column = tl.arange(0, BLOCK_DIM // PACKING)[None, :], tl.arange(0, BLOCK_V_DIM // PACKING)[None, :]
    if v_scale is not None:
        q_even, q_odd, scale = _halves(q_tile, scale)

    band = Band(queries, keys, left, right)
    first_seen = tl.maximum(first_row // GROUP + keys - queries - left, 0)
    end_seen = tl.minimum((first_row + BLOCK_M - 1) // GROUP + keys - queries + right + 1, keys)
    if lists is not None:
        first_seen, end_seen = listed_span(own_list, first_seen, end_seen)
    share = tl.cdiv(tl.maximum(end_seen - first_seen, 0), splits * BLOCK_N) * BLOCK_N
    first, stop = first_seen + split * share, tl.minimum(first_seen + (split + 1) * share, end_seen)

    largest = tl.full([BLOCK_M], MINUS_INFINITY, tl.float32)
    total = tl.zeros([BLOCK_M], tl.float32)
    output = tl.zeros([BLOCK_M, BLOCK_V_DIM], tl.float32)
    if sinks is not None:
        largest = tl.load(sinks + head, split == 0, other=MINUS_INFINITY).to(tl.float32)
        total = tl.where(largest == MINUS_INFINITY, 0.0, 1.0)

    # The table is read a step ahead, or Triton would spend half of its pipeline's stages on it.
    owner = batch if block_table is None else sequence
    first_slots = key_start + first + tl.arange(0, BLOCK_N)[:, None]
    next_outer = page_of(owner, first_slots, first_slots < key_start + stop, block_table, table_stride, PAGE_SIZE)
    end_key = stop if lists is None else keys
    for place in steps(first, stop, BLOCK_N):
        start, is_partial = listed_column(own_list, place)
        key, outer = start + tl.arange(0, BLOCK_N), next_outer
        slots = key_start + key[:, None]
        next_outer = page_of(
            owner, slots + BLOCK_N, key[:, None] + BLOCK_N < stop, block_table, table_stride, PAGE_SIZE
        )
        inner, is_key = locate(outer, slots, key[:, None] < end_key, pages, PAGE_SIZE)
        # V is masked as well as the scores: an unused slot may hold NaN, and 0 times NaN is NaN.
        k_tile = tl.load(at(k, (outer, inner, kv_head, k_column)), is_key & (k_column < DIM // PACKING), other=0.0)
        v_tile = tl.load(at(v, (outer, inner, kv_head, v_column)), is_key & (v_column < V_DIM // PACKING), other=0.0)
        if v_scale is None:
            products = dot(q_tile, tl.trans(k_tile))
        else:
            k_even, k_odd = widened(tl.trans(k_tile))
            products = add_dot(dot(q_even, k_even.to(q_even.dtype)), q_odd, k_odd.to(q_odd.dtype))
        if DIM > BLOCK_DIM:
            k_tail = tl.load(at(k, (outer, inner, kv_head, tail)), is_key & (tail < DIM), other=0.0)
            products = add_dot(products, q_tail, tl.trans(k_tail))
        index = (sequence, head[:, None], query[:, None], key[None, :])
        scores = scores_of(products, index, band, True, is_partial, scale, captured, FUNCTIONS)

        previous, largest = largest, tl.maximum(largest, tl.max(scores, 1))
        reference = finite(largest)
        weights = tl.exp(scores - reference[:, None])
        correction = tl.exp(previous - reference)
        total = total * correction + tl.sum(weights, 1)
        if dropout is not None:
            weights = tl.where(kept(dropout, index), weights, 0.0)
        if v_scale is None:
            weighted = dot(weights.to(v_tile.dtype), v_tile)
        else:
            weights = (weights * _WEIGHT_GAIN).to(q_even.dtype)
            v_even, v_odd = widened(v_tile)
            weighted = tl.interleave(dot(weights, v_even.to(weights.dtype)), dot(weights, v_odd.to(weights.dtype)))
        output = _rescale_and_add(output, correction[:, None], weighted, q_tile.dtype)

    if v_scale is not None:
        output *= v_scale / _WEIGHT_GAIN
    if dropout is not None:
        output *= dropout.gain
    flat_row = (batch.to(tl.int64) * groups * GROUP + head) * total_queries + query_start + query
    if statistics is None:
        total = nonzero(total)
        output = tl.div_rn(output, total[:, None])
        if lse is not None:
            tl.store(lse + flat_row, largest + tl.log(total), is_query)
    else:
        tl.store(statistics + (flat_row * splits + split) * 2, largest, is_query)
        tl.store(statistics + (flat_row * splits + split) * 2 + 1, total, is_query)
    tl.store(at(out, (batch, q_row, head[:, None], split, v_channel)), output, is_query[:, None] & (v_channel < V_DIM))
    if block_table is not None:  # noqa: SIM102 (this is settled as the kernel compiles)
        if kv_head == 0 and first < stop:  # last, when the table is in L1 and nothing waits for it
            table = block_table + sequence.to(tl.int64) * table_stride
            _check_pages(table, (key_start + first) // PAGE_SIZE, (key_start + stop - 1) // PAGE_SIZE + 1, pages, fault)


@triton.jit
def _halves(q: tl.tensor, scale: float) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The even and the odd channels, and the scale that goes with them.

    A row in bfloat16 moves by a power of two to the top of float16, which then holds all within 2^31 of its largest.
    """
    if q.dtype.is_bf16():
        wide = q.to(tl.float32)
        exponent = tl.max(tl.abs(wide), 1, keep_dims=True).to(tl.int32, bitcast=True) >> 23
        unit = (tl.maximum(exponent - 14, 1) << 23).to(tl.float32, bitcast=True)
        q, scale = tl.div_rn(wide, unit).to(tl.float16), scale * unit
    even, odd = tl.split(q.reshape(q.shape[0], q.shape[1] // 2, 2))
    return even, odd, scale


@triton.jit
def _check_pages(table: tl.tensor, first: tl.tensor, end: tl.tensor, pages: tl.tensor, fault: tl.tensor) -> None:
    for start in steps(first, end, _PAGES_AT_ONCE):
        entry = start + tl.arange(0, _PAGES_AT_ONCE)
        page = tl.load(table + entry, entry < end, other=0)
        tl.store(fault + tl.zeros_like(entry), 1, (page < 0) | (page >= pages))


@triton.jit
def _rescale_and_add(output: tl.tensor, correction: tl.tensor, product: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Triton folds a plain sum into the product: free on tensor cores, but one long, lossy chain in float32."""
    return tl.fma(output, correction, product) if DTYPE.is_fp32() else output * correction + product
