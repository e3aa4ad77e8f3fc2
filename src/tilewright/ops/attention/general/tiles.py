"""Finds, reads, multiplies and writes tiles: runs of rows of one head of one sequence.

Whatever the indices in memory are, the rows that these functions name exist. Packed sequences are numbered from -1,
the rows before the first bound, to `sequences`, the rows after the last; those two have no keys.
"""

import triton
import triton.language as tl

from tilewright.runtime.triton_kernel import INTERPRETED
from tilewright.runtime.triton_view import View, at


@triton.jit
def cached_keys(
    lengths: tl.tensor | None,
    starts: tl.tensor | None,
    sequence: tl.tensor,
    capacity: tl.tensor,
    fault: tl.tensor | None,
) -> tuple[tl.tensor, tl.tensor]:
    """The first slot, and how many follow."""
    start, end = 0, capacity
    if lengths is not None:
        given_start, given_end = 0, tl.load(lengths + sequence)
        if starts is not None:
            given_start = tl.load(starts + sequence)
            start = _clamped(given_start, 0, capacity)
        end = _clamped(given_end, start, capacity)
        tl.store(fault, 1, (start != given_start) | (end != given_end))
    return start, end - start


@triton.jit
def packed_rows(
    bounds: tl.tensor, sequence: tl.tensor, sequences: tl.tensor, total: tl.tensor, PAGED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The first of the rows that lie within a sequence's bounds, and how many follow."""
    start, end = tl.load(bounds + tl.maximum(sequence, 0)), tl.load(bounds + tl.minimum(sequence + 1, sequences))
    if PAGED:
        start, end = tl.zeros_like(start), end - start
    first = _clamped(start, 0, total)
    return first, _clamped(end, first, total) - first


@triton.jit
def used_keys(lengths: tl.tensor | None, sequence: tl.tensor, sequences: tl.tensor, keys: tl.tensor) -> tl.tensor:
    if lengths is not None:
        keys = _clamped(tl.load(lengths + sequence, (sequence >= 0) & (sequence < sequences), other=0), 0, keys)
    return keys


@triton.jit
def packed_tile(
    bounds: tl.tensor,
    sequences: tl.tensor,
    total: tl.tensor,
    slot: tl.tensor,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The sequence, its tile, its first row and how many it has. Slots are as in device/scheduler.cuh."""
    low, high = tl.zeros_like(sequences) - 1, sequences
    while low < high:
        middle = (low + high + 1) // 2
        reached = _bound(bounds, middle, sequences, total) * GROUP // ROWS + middle + 1 <= slot
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle - 1)
    start = _bound(bounds, low, sequences, total)
    rows = tl.maximum(_bound(bounds, low + 1, sequences, total) - start, 0)
    return low, slot - start * GROUP // ROWS - low - 1, start, rows


@triton.jit
def check_bounds(
    query_bounds: tl.tensor,
    key_bounds: tl.tensor,
    lengths: tl.tensor | None,
    sequence: tl.tensor,
    total_queries: tl.tensor,
    capacity: tl.tensor,
    fault: tl.tensor,
    PAGED: tl.constexpr,
) -> None:
    first_query, end_query = tl.load(query_bounds + sequence), tl.load(query_bounds + sequence + 1)
    first_key, end_key = tl.load(key_bounds + sequence), tl.load(key_bounds + sequence + 1)
    if PAGED:
        first_key, end_key = tl.zeros_like(first_key), end_key - first_key
    is_bad = (first_query < 0) | (end_query < first_query) | (end_query > total_queries)
    is_bad |= (first_key < 0) | (end_key < first_key) | (end_key > capacity)
    if lengths is not None:
        used = tl.load(lengths + sequence)
        is_bad |= (used < 0) | (used > end_key - first_key)
    tl.store(fault, 1, is_bad)


@triton.jit
def _bound(bounds: tl.tensor, sequence: tl.tensor, sequences: tl.tensor, total: tl.tensor) -> tl.tensor:
    bound = tl.load(bounds + sequence, (sequence >= 0) & (sequence <= sequences), other=total)
    return tl.where(sequence < 0, 0, _clamped(bound, 0, total))


@triton.jit
def _clamped(index: tl.tensor, lowest: tl.tensor, highest: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(index, lowest), highest).to(tl.int32)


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
        per_sequence = slots // sequences
        sequence, tile = slot // per_sequence, slot % per_sequence
        batch, start, length, other_start, other_length = sequence, 0, total, 0, other_total
    else:
        sequence, tile, start, length = packed_tile(bounds, sequences, total, slot, 1, ROWS)
        other_start, other_length = packed_rows(other_bounds, sequence, sequences, other_total, False)
        batch = 0
    return head, sequence, batch, tile, start, length, other_start, other_length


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
def dot(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    if a.dtype.is_fp32():  # summed term by term, which stays as accurate as PyTorch only over short runs
        RUNS: tl.constexpr = a.shape[1] // 16
        left, right = a.reshape(a.shape[0], RUNS, 16).permute(1, 0, 2), b.reshape(RUNS, 16, b.shape[1])
        product = tl.sum(tl.dot(left, right, input_precision="ieee"), 0)
    elif INTERPRETED:  # which multiplies the bits of bfloat16 as if they were integers
        product = tl.dot(a.to(tl.float32), b.to(tl.float32), input_precision="ieee")
    else:
        product = tl.dot(a, b)
    return product


@triton.jit
def add_dot(total: tl.tensor, a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """`total + a @ b`, with a rounded to b's dtype. In float32 the sum must not be folded into the product's chain."""
    product = dot(a.to(b.dtype), b)
    return tl.fma(total, 1.0, product) if b.dtype.is_fp32() else total + product
