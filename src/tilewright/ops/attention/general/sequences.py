"""Where a program's sequence lies. Whatever the indices in memory are, the rows that these name exist."""

import triton
import triton.language as tl


@triton.jit
def cached_keys(
    lengths: tl.tensor | None, starts: tl.tensor | None, sequence: tl.tensor, capacity: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The first slot, and how many follow."""
    start, end = 0, capacity
    if starts is not None:
        start = _clamped(tl.load(starts + sequence), 0, capacity)
    if lengths is not None:
        end = _clamped(tl.load(lengths + sequence), start, capacity)
    return start, end - start


@triton.jit
def packed_keys(
    bounds: tl.tensor, sequence: tl.tensor, sequences: tl.tensor, capacity: tl.tensor, PAGE_SIZE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    start, end = tl.load(bounds + sequence), tl.load(bounds + tl.minimum(sequence + 1, sequences))
    if PAGE_SIZE:
        start, end = tl.zeros_like(start), end - start
    first = tl.where(sequence == 0, 0, _clamped(start, 0, capacity))
    return first, _clamped(end, first, capacity) - first


@triton.jit
def packed_queries(
    bounds: tl.tensor,
    sequences: tl.tensor,
    total: tl.tensor,
    slot: tl.tensor,
    GROUP: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The sequence, its tile, its first query and how many it has. Slots are as in scheduler.cuh."""
    low, high = tl.zeros_like(sequences), sequences
    while low < high:
        middle = (low + high + 1) // 2
        reached = _bound(bounds, middle, sequences, total) * GROUP // BLOCK_M + middle <= slot
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle - 1)
    start = _bound(bounds, low, sequences, total)
    queries = tl.maximum(_bound(bounds, low + 1, sequences, total) - start, 0)
    return low, slot - start * GROUP // BLOCK_M - low, start, queries


@triton.jit
def _bound(bounds: tl.tensor, sequence: tl.tensor, sequences: tl.tensor, total: tl.tensor) -> tl.tensor:
    """The rows after the last bound count as one more sequence, which has no keys. The first bound counts as 0."""
    bound = tl.load(bounds + sequence, sequence <= sequences, other=total)
    return tl.where(sequence == 0, 0, _clamped(bound, 0, total))


@triton.jit
def _clamped(index: tl.tensor, lowest: tl.tensor, highest: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(index, lowest), highest).to(tl.int32)
