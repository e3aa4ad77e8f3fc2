"""Finds, reads and writes tiles: runs of rows of one head."""

import triton
import triton.language as tl

from tilewright.ops.attention.general.sequences import packed_keys, packed_queries
from tilewright.runtime.triton_view import View, at


@triton.jit
def load_rows(
    tensor: View, first: tl.tuple, count: tl.tensor, ROWS: tl.constexpr, DIM: tl.constexpr, BLOCK_DIM: tl.constexpr
) -> tl.tensor:
    """From `first`, (batch, row, head), on. Past `count` rows it gives zeros, whatever lies there."""
    pointers, inside = _tile(tensor, first, count, ROWS, DIM, BLOCK_DIM)
    return tl.load(pointers, inside, other=0.0)


@triton.jit
def store_rows(tensor: View, first: tl.tuple, count: tl.tensor, values: tl.tensor, DIM: tl.constexpr) -> None:
    pointers, inside = _tile(tensor, first, count, values.shape[0], DIM, values.shape[1])
    tl.store(pointers, values.to(tensor.base.dtype.element_ty), inside)


@triton.jit
def _tile(
    tensor: View, first: tl.tuple, count: tl.tensor, ROWS: tl.constexpr, DIM: tl.constexpr, BLOCK_DIM: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """One address and offsets from it, which stay the same through a loop."""
    row, channel = tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK_DIM)[None, :]
    offsets = row.to(tl.int64) * tensor.strides[1] + channel.to(tl.int64) * tensor.strides[3]
    inside = row < count
    if DIM < BLOCK_DIM:
        inside &= channel < DIM
    return at(tensor, first) + offsets, inside


@triton.jit
def own_tile(
    bounds: tl.tensor | None,
    other_bounds: tl.tensor | None,
    sequences: tl.tensor,
    total: tl.tensor,
    other_total: tl.tensor,
    heads: tl.tensor,
    ROWS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """A program's head, sequence, batch and tile; then the start and length of the rows of its kind, and of the other.

    Programs that run together have one head, so they find each other's reads in L2.
    """
    slots = tl.num_programs(0) // heads
    head, slot = tl.program_id(0) // slots, tl.program_id(0) % slots
    if bounds is None:
        per_sequence = tl.cdiv(total, ROWS)
        sequence, tile = slot // per_sequence, slot % per_sequence
        batch, start, length, other_start, other_length = sequence, 0, total, 0, other_total
    else:
        sequence, tile, start, length = packed_queries(bounds, sequences, total, slot, 1, ROWS)
        other_start, other_length = packed_keys(other_bounds, sequence, sequences, other_total, 0)
        batch = 0
    return head, sequence, batch, tile, start, length, other_start, other_length
