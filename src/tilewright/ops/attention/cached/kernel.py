"""Attention over a KV cache, and the general kernel for whatever the CUDA ones do not take.

A program's rows are the queries of all the heads that share one head of K and V, so those are read once. When such
programs are too few to fill the card, the keys are split among several, and `merge_splits` weighs their results.
"""

import triton
import triton.language as tl

from tilewright.ops.cache import paging
from tilewright.ops.cache.paging import locate
from tilewright.runtime.triton_kernel import INTERPRETED, follow_previous_kernel, steps, triton_kernel
from tilewright.runtime.triton_view import View, at

MINUS_INFINITY = tl.constexpr(float("-inf"))


@triton_kernel(lengths=["lengths", "queries", "kv_heads", "left", "right", *paging.LENGTHS])
def cached_attention(
    q: View,
    k: View,
    v: View,
    out: View,  # (batch, queries, heads, splits, v_dim)
    lse: tl.tensor | None,  # (batch, heads, queries), contiguous
    statistics: tl.tensor | None,  # (batch, heads, queries, splits, 2), contiguous; given when the keys are split
    lengths: tl.tensor | None,
    queries: tl.tensor,
    kv_heads: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    scale: float,
    block_table: tl.tensor | None,
    table_stride: tl.tensor,
    pages: tl.tensor,
    capacity: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    GROUP: tl.constexpr,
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
    row_blocks = tl.cdiv(queries * GROUP, BLOCK_M)
    first_row = (row_blocks - 1 - tl.program_id(0) % row_blocks) * BLOCK_M  # the longest causal rows start first
    kv_head = tl.program_id(0) // row_blocks % kv_heads
    sequence = tl.program_id(0) // row_blocks // kv_heads
    row = first_row + tl.arange(0, BLOCK_M)
    query, head = row // GROUP, kv_head * GROUP + row % GROUP
    channel, v_channel = tl.arange(0, BLOCK_DIM)[None, :], tl.arange(0, BLOCK_V_DIM)[None, :]
    is_query = (query < queries)[:, None]
    q_tile = tl.load(at(q, (sequence, query[:, None], head[:, None], channel)), is_query & (channel < DIM), other=0.0)

    keys = capacity
    if lengths is not None:
        keys = tl.minimum(tl.maximum(tl.load(lengths + sequence), 0), capacity).to(tl.int32)
    place = (query + keys - queries)[:, None]  # of each query among the keys
    first_seen = tl.maximum(first_row // GROUP + keys - queries - left, 0)
    end_seen = tl.minimum((first_row + BLOCK_M - 1) // GROUP + keys - queries + right + 1, keys)
    share = tl.cdiv(tl.maximum(end_seen - first_seen, 0), splits * BLOCK_N) * BLOCK_N
    stop = tl.minimum(first_seen + (split + 1) * share, end_seen)

    largest = tl.full([BLOCK_M], MINUS_INFINITY, tl.float32)
    total = tl.zeros([BLOCK_M], tl.float32)
    output = tl.zeros([BLOCK_M, BLOCK_V_DIM], tl.float32)
    for start in steps(first_seen + split * share, stop, BLOCK_N):
        slot = start + tl.arange(0, BLOCK_N)
        outer, inner, is_key = locate(
            sequence, slot[:, None], slot[:, None] < stop, block_table, table_stride, pages, PAGE_SIZE
        )
        # V is masked as well as the scores: an unused slot may hold NaN, and 0 times NaN is NaN.
        k_tile = tl.load(at(k, (outer, inner, kv_head, channel)), is_key & (channel < DIM), other=0.0)
        v_tile = tl.load(at(v, (outer, inner, kv_head, v_channel)), is_key & (v_channel < V_DIM), other=0.0)
        visible = (slot[None, :] < stop) & (slot[None, :] >= place - left) & (slot[None, :] <= place + right)
        scores = tl.where(visible, _dot(q_tile, tl.trans(k_tile)) * scale, MINUS_INFINITY)

        previous, largest = largest, tl.maximum(largest, tl.max(scores, 1))
        reference = _finite(largest)
        weights = tl.exp(scores - reference[:, None])
        correction = tl.exp(previous - reference)
        total = total * correction + tl.sum(weights, 1)
        output = _rescale_and_add(output, correction[:, None], _dot(weights.to(v_tile.dtype), v_tile), v_tile.dtype)

    flat_row = (sequence.to(tl.int64) * kv_heads * GROUP + head) * queries + query
    if statistics is None:
        total = _nonzero(total)
        output = tl.div_rn(output, total[:, None])
        if lse is not None:
            tl.store(lse + flat_row, largest + tl.log(total), query < queries)
    else:
        tl.store(statistics + (flat_row * splits + split) * 2, largest, query < queries)
        tl.store(statistics + (flat_row * splits + split) * 2 + 1, total, query < queries)
    tl.store(
        at(out, (sequence, query[:, None], head[:, None], split, v_channel)), output, is_query & (v_channel < V_DIM)
    )


@triton_kernel(lengths=["queries", "heads", "splits"])
def merge_splits(
    parts: View,
    statistics: tl.tensor,
    out: View,
    lse: tl.tensor | None,
    queries: tl.tensor,
    heads: tl.tensor,
    splits: tl.tensor,
    V_DIM: tl.constexpr,
    BLOCK_V_DIM: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    follow_previous_kernel(OVERLAP)
    row = tl.program_id(0)
    sequence, head, query = row // queries // heads, row // queries % heads, row % queries
    split, channel = tl.arange(0, BLOCK_SPLITS), tl.arange(0, BLOCK_V_DIM)
    maxima = tl.load(statistics + (row * splits + split) * 2, split < splits, other=MINUS_INFINITY)
    totals = tl.load(statistics + (row * splits + split) * 2 + 1, split < splits, other=0.0)
    in_parts = (split[:, None] < splits) & (channel[None, :] < V_DIM)
    values = tl.load(at(parts, (sequence, query, head, split[:, None], channel[None, :])), in_parts, other=0.0)

    largest = tl.max(maxima)
    weights = tl.exp(maxima - _finite(largest))
    total = _nonzero(tl.sum(totals * weights))
    merged = tl.div_rn(tl.sum(values * weights[:, None], 0), total)
    tl.store(at(out, (sequence, query, head, channel)), merged, channel < V_DIM)
    if lse is not None:
        tl.store(lse + row, largest + tl.log(total))


@triton.jit
def _finite(largest: tl.tensor) -> tl.tensor:
    """What to subtract from a row's scores: its maximum, unless every one is minus infinity."""
    return tl.where(largest == MINUS_INFINITY, 0.0, largest)


@triton.jit
def _nonzero(total: tl.tensor) -> tl.tensor:
    """A row that saw no key then gives zeros, and a log-sum-exp of minus infinity."""
    return tl.where(total == 0, 1.0, total)


@triton.jit
def _rescale_and_add(output: tl.tensor, correction: tl.tensor, product: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Triton folds a plain sum into the product: free on tensor cores, but one long, lossy chain in float32."""
    return tl.fma(output, correction, product) if DTYPE.is_fp32() else output * correction + product


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    if a.dtype.is_fp32():  # summed term by term, which stays as accurate as PyTorch only over short runs
        RUNS: tl.constexpr = a.shape[1] // 16
        left, right = a.reshape(a.shape[0], RUNS, 16).permute(1, 0, 2), b.reshape(RUNS, 16, b.shape[1])
        product = tl.sum(tl.dot(left, right, input_precision="ieee"), 0)
    elif INTERPRETED:  # which multiplies the bits of bfloat16 as if they were integers
        product = tl.dot(a.to(tl.float32), b.to(tl.float32), input_precision="ieee")
    else:
        product = tl.dot(a, b)
    return product
