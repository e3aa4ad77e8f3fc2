"""How the sampler's one program finds a row's largest logit, and its k-th largest, with no sort."""

import triton
import triton.language as tl

from tilewright.runtime.triton_kernel import steps
from tilewright.runtime.triton_view import Rows, row_of

INFINITY = tl.constexpr(float("inf"))
SINGLE_STEPS = tl.constexpr(3)  # from one value to the next, before the search starts halving


@triton.jit
def load(logits: Rows, row: tl.tensor, columns: tl.tensor, length: tl.tensor) -> tl.tensor:
    """The loops call this a step ahead, since one program has too few warps to hide the wait."""
    return tl.load(row_of(logits, row, (columns,)), columns < length, other=-INFINITY)


@triton.jit
def first_maximum(
    logits: Rows, row: tl.tensor, length: tl.tensor, LANES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Its index as `argmax` gives it, its value with NaN as infinity, and the maximum of each lane."""
    lanes = tl.arange(0, LANES)
    maxima, starts = tl.full([LANES], -INFINITY, tl.float32), tl.zeros([LANES], tl.int32)
    upcoming = load(logits, row, lanes, length)
    for start in steps(0, length, LANES):
        values, upcoming = upcoming.to(tl.float32), load(logits, row, start + LANES + lanes, length)
        wins = ~(values <= maxima) & (maxima == maxima)
        maxima, starts = tl.where(wins, values, maxima), tl.where(wins, start, starts)
    best = tl.max(tl.where(maxima == maxima, _key(maxima + 0.0), 2**31 - 1))
    largest = tl.where(best == 2**31 - 1, INFINITY, _value(best))
    is_best = tl.where(best == 2**31 - 1, maxima != maxima, maxima == largest)
    return tl.min(tl.where(is_best, starts + lanes, length - 1)), largest, maxima


@triton.jit
def kth_largest(
    logits: Rows, row: tl.tensor, length: tl.tensor, k: tl.tensor, lane_maxima: tl.tensor, LANES: tl.constexpr
) -> tl.tensor:
    """At least the k-th largest of the lanes' maxima, and for a small k seldom more than a few values above that."""
    low, high = _kth_of_registers(lane_maxima, k), tl.max(lane_maxima)
    attempt = tl.full([], 0, tl.int32)
    while low < high:
        middle = _value((_key(low) >> 1) + (_key(high) >> 1))
        pivot = tl.where((attempt < SINGLE_STEPS) | ~((middle > low) & (middle < high)), low, middle)
        counts = tl.zeros([LANES], tl.int32)
        above, below = tl.full([LANES], INFINITY, tl.float32), tl.full([LANES], -INFINITY, tl.float32)
        upcoming = load(logits, row, tl.arange(0, LANES), length)
        for start in steps(0, length, LANES):
            values, upcoming = upcoming.to(tl.float32), load(logits, row, start + LANES + tl.arange(0, LANES), length)
            counts += values > pivot
            above = tl.where(values > pivot, tl.minimum(above, values), above)
            below = tl.where(values > pivot, below, tl.maximum(below, values))
        if tl.sum(counts) < k:
            high = tl.max(below)
        else:
            low = tl.min(above)
        attempt += 1
    return high


@triton.jit
def _kth_of_registers(values: tl.tensor, k: tl.tensor) -> tl.tensor:
    """Bit by bit from the top. Minus infinity if there are fewer than k."""
    keys = _key(values)
    found = tl.where(tl.sum((keys >= 0).to(tl.int32)) >= k, 0, -(2**31))
    for bit in steps(0, 31, 1):
        trial = found + (2**30 >> bit)
        found = tl.where(tl.sum((keys >= trial).to(tl.int32)) >= k, trial, found)
    return tl.where(found == -(2**31), -INFINITY, _value(found))


@triton.jit
def next_above(value: tl.tensor) -> tl.tensor:
    return _value(_key(value + 0.0) + 1)  # the sum makes the two zeros one


@triton.jit
def _key(values: tl.tensor) -> tl.tensor:
    """Integers in the order of the floats."""
    bits = values.to(tl.int32, bitcast=True)
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _value(keys: tl.tensor) -> tl.tensor:
    return (keys ^ ((keys >> 31) & 0x7FFFFFFF)).to(tl.float32, bitcast=True)
