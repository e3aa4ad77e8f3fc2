"""What runs before and after the CUDA kernel, on the queries of one of its steps to a program. layout.cuh has the
formats."""

import triton
import triton.language as tl

from tilewright.ops.attention.general.sequences import packed_queries
from tilewright.runtime.triton_kernel import follow_previous_kernel, triton_kernel
from tilewright.runtime.triton_view import View, at

SUMS = tl.constexpr(8192)  # in a step's dQ
_LENGTHS = ["bounds", "sequences", "total", "heads"]


@triton_kernel(lengths=[*_LENGTHS, "lse", "d_lse"])
def prepare(
    out: View,
    d_out: View,
    lse: tl.tensor,  # contiguous
    d_lse: tl.tensor | None,
    row_terms: tl.tensor,
    dq_sums: tl.tensor,
    bounds: tl.tensor | None,
    sequences: tl.tensor,
    total: tl.tensor,
    heads: tl.tensor,
    V_DIM: tl.constexpr,
    QUERIES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    follow_previous_kernel(OVERLAP)
    entry = tl.program_id(0).to(tl.int64)
    batch, row, head, exists = _rows(bounds, sequences, total, heads, QUERIES)
    channel = tl.arange(0, SUMS // QUERIES)[None, :]
    place, inside = (batch, row[:, None], head, channel), exists[:, None] & (channel < V_DIM)
    outputs = tl.load(at(out, place), inside, other=0.0).to(tl.float32)
    delta = tl.sum(outputs * tl.load(at(d_out, place), inside, other=0.0).to(tl.float32), 1)
    flat_row = (batch.to(tl.int64) * heads + head) * total + row
    if d_lse is not None:
        delta -= tl.load(d_lse + flat_row, exists, other=0.0)
    row_lse = tl.load(lse + flat_row, exists, other=float("-inf"))
    sees_keys = row_lse != float("-inf")
    terms = row_terms + entry * 2 * QUERIES + tl.arange(0, QUERIES)
    tl.store(terms, tl.where(sees_keys, row_lse * 1.4426950408889634, float("inf")))
    tl.store(terms + QUERIES, tl.where(sees_keys, delta, 0.0))
    tl.store(dq_sums + entry * SUMS + tl.arange(0, SUMS), tl.zeros([SUMS], tl.float32))


@triton_kernel(lengths=_LENGTHS)
def unshuffle(
    dq_sums: tl.tensor,
    dq: View,
    scale: float,
    bounds: tl.tensor | None,
    sequences: tl.tensor,
    total: tl.tensor,
    heads: tl.tensor,
    DIM: tl.constexpr,
    QUERIES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    follow_previous_kernel(OVERLAP)
    batch, row, head, exists = _rows(bounds, sequences, total, heads, QUERIES)
    sums = tl.load(dq_sums + tl.program_id(0).to(tl.int64) * SUMS + tl.arange(0, SUMS)) * scale
    # Consumer, warp, eight columns, quad, lane in the quad, the lane's row, the lane's column.
    fragments = sums.to(dq.base.dtype.element_ty).reshape(2, 4, 8, 8, 4, 2, 2)
    if QUERIES == 64:  # noqa: SIM108 (the consumers have a half of the channels each, or else of the queries)
        ordered = fragments.permute(1, 5, 3, 0, 2, 4, 6)
    else:
        ordered = fragments.permute(0, 1, 5, 3, 2, 4, 6)
    channel = tl.arange(0, SUMS // QUERIES)[None, :]
    inside = exists[:, None] & (channel < DIM)
    tl.store(at(dq, (batch, row[:, None], head, channel)), ordered.reshape(QUERIES, SUMS // QUERIES), inside)


@triton.jit
def _rows(
    bounds: tl.tensor | None, sequences: tl.tensor, total: tl.tensor, heads: tl.tensor, QUERIES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """This program's batch, rows and head, and which of the rows are its sequence's."""
    slot, head = tl.program_id(0) // heads, tl.program_id(0) % heads
    if bounds is None:
        batch, block, start, queries = slot // tl.cdiv(total, QUERIES), slot % tl.cdiv(total, QUERIES), 0, total
    else:
        _, block, start, queries = packed_queries(bounds, sequences, total, slot, 1, QUERIES)
        batch = tl.zeros_like(slot)
    query = block * QUERIES + tl.arange(0, QUERIES)
    return batch, start + query, head, (query >= 0) & (query < queries)
