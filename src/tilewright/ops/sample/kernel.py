"""One program to a row, which it reads a few times from L2. reference.py has the method.

On a GPU, shortlist.cu goes first and takes the rows with a small top-k.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.ops.sample import reference, shortlist
from tilewright.runtime.faults import Fault
from tilewright.runtime.triton_kernel import follow_previous_kernel, steps, triton_kernel
from tilewright.runtime.triton_view import Rows, row_of, rows

BAD_SETTING = Fault("sample: a tensor held a NaN or negative setting, or a top_p or min_p above 1")
FOR_EACH_ROW = ("seeds", "offsets", "temperatures", "top_ks", "top_ps", "min_ps")
INFINITY = tl.constexpr(float("inf"))
SINGLE_STEPS = tl.constexpr(3)  # from one value to the next, before the search starts halving
FEW_LANES = 256  # for rows no longer than that, on which they give the same draws
RUNNERS = tl.constexpr(32)  # of a lane's tokens, at a time
COLDEST, HOTTEST = tl.constexpr(reference.COLDEST), tl.constexpr(reference.HOTTEST)
GOLDEN, FIRST_MIX, SECOND_MIX = map(tl.constexpr, (reference.GOLDEN, reference.FIRST_MIX, reference.SECOND_MIX))


def launch(*arguments: Any) -> torch.Tensor:
    call = reference.SampleCall(*arguments)
    logits, length = call.logits, call.logits.shape[-1]
    out = logits.new_empty(logits.shape[:-1], dtype=torch.int64)
    lanes = FEW_LANES if length <= FEW_LANES else reference.LANES
    for_each = {name: getattr(call, name) for name in FOR_EACH_ROW}
    for_each = {name: None if values is None else values.contiguous() for name, values in for_each.items()}
    if shortlisted := shortlist.may_serve(call):
        shortlist.draw(call._replace(**for_each), out)
    sample.launch(
        logits.device,
        (out.numel(),),
        logits=rows(logits),
        out=out,
        fault=BAD_SETTING.flag(logits.device),
        length=length,
        **for_each,
        shortlisted=int(shortlisted),
        temperature=min(call.temperature, reference.HOTTEST),
        top_k=int(min(call.top_k, length)),
        top_p=call.top_p,
        min_p=call.min_p,
        LANES=lanes,
        num_warps=lanes // 256,
    )
    return out


class Weighing(NamedTuple):
    """How a row's logits become weights. Only the tokens ahead of `token`, whose logit is `logit`, have any."""

    largest: Any
    scale: Any  # log2(e) over the temperature
    logit: Any
    token: Any


@triton_kernel(lengths=[*FOR_EACH_ROW, "shortlisted", "top_k"])
def sample(
    logits: Rows,
    out: tl.tensor,
    fault: tl.tensor,
    length: tl.tensor,
    seeds: tl.tensor,
    offsets: tl.tensor | None,
    temperatures: tl.tensor | None,
    top_ks: tl.tensor | None,
    top_ps: tl.tensor | None,
    min_ps: tl.tensor | None,
    shortlisted: tl.tensor,  # whether `out` holds draws already, and -1 for the rows without one
    temperature: float,
    top_k: tl.tensor,
    top_p: float,
    min_p: float,
    LANES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    follow_previous_kernel(OVERLAP)
    row = tl.program_id(0)
    if tl.load(out + row, shortlisted != 0, other=-1) >= 0:
        return
    row_temperature = _setting(temperatures, temperature, row, tl.float32)
    row_top_k = _setting(top_ks, top_k, row, tl.int64)
    row_top_p = _setting(top_ps, top_p, row, tl.float32)
    row_min_p = _setting(min_ps, min_p, row, tl.float32)
    in_range = (row_temperature >= 0) & (row_top_k >= 0) & (row_top_p >= 0) & (row_min_p >= 0)  # NaN is not
    tl.store(fault, 1, mask=~in_range | (row_top_p > 1) | (row_min_p > 1))
    state = _mix(_mix(tl.load(seeds + row).to(tl.int64)) + _setting(offsets, 0, row, tl.int64) * GOLDEN)

    likeliest, largest, lane_maxima = _first_maximum(logits, row, length, LANES)
    token = likeliest
    if (row_temperature >= COLDEST) & (tl.abs(largest) < INFINITY):
        lowest = tl.full([], -INFINITY, tl.float32)
        if (row_top_k > 0) & (row_top_k < length):
            lowest = _kth_largest(logits, row, length, row_top_k, lane_maxima, LANES)
        scale = 1.4426950408889634 / tl.minimum(row_temperature, HOTTEST)
        floor = lowest
        if row_min_p > 0:
            floor = tl.maximum(lowest, largest + tl.log2(tl.minimum(row_min_p, 1.0)) / scale)
        weighing = Weighing(largest, scale, floor, length)
        lane_weights = _weigh(logits, row, length, weighing, LANES)
        token = _draw(logits, row, length, weighing, lane_weights, state, 0)

        attempt, undecided = tl.full([], 1, tl.int32), row_top_p < 1
        if undecided & (floor > lowest):  # top-p counts what min-p drops
            lane_weights = _weigh(logits, row, length, Weighing(largest, scale, lowest, length), LANES)
        enough = row_top_p * tl.sum(lane_weights)
        while undecided & (token != likeliest):
            only_ahead = Weighing(largest, scale, tl.load(row_of(logits, row, (token,))).to(tl.float32), token)
            ahead_by_lane = _weigh(logits, row, length, only_ahead, LANES)
            ahead = tl.sum(ahead_by_lane)
            undecided = (ahead >= enough) & (ahead > 0)
            if undecided:
                token = _draw(logits, row, length, only_ahead, ahead_by_lane, state, attempt)
            attempt += 1
    tl.store(out + row, token)


@triton.jit
def _setting(for_each: tl.tensor | None, for_all: tl.tensor, row: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if for_each is None:  # noqa: SIM108 (Triton would compile both sides)
        value = tl.full([], for_all, DTYPE)
    else:
        value = tl.load(for_each + row).to(DTYPE)
    return value


@triton.jit
def _weights(values: tl.tensor, columns: tl.tensor, weighing: Weighing) -> tl.tensor:
    values = values.to(tl.float32)
    is_ahead = (values > weighing.logit) | ((values == weighing.logit) & (columns < weighing.token))
    return tl.where(is_ahead, tl.exp2((values - weighing.largest) * weighing.scale), 0.0)


@triton.jit
def _weigh(logits: Rows, row: tl.tensor, length: tl.tensor, weighing: Weighing, LANES: tl.constexpr) -> tl.tensor:
    """Of each lane. Only the step that holds the token has to tell ties apart; the others make one comparison."""
    lanes, middle = tl.arange(0, LANES), weighing.token // LANES * LANES
    weights = _weights(_load(logits, row, middle + lanes, length), middle + lanes, weighing)
    upcoming = _load(logits, row, lanes, length)
    for start in steps(0, length, LANES):
        values, upcoming = upcoming.to(tl.float32), _load(logits, row, start + LANES + lanes, length)
        floor = tl.where(
            start < middle, weighing.logit, tl.where(start > middle, _next_above(weighing.logit), INFINITY)
        )
        weights = tl.where(values >= floor, weights + tl.exp2((values - weighing.largest) * weighing.scale), weights)
    return weights


@triton.jit
def _draw(
    logits: Rows,
    row: tl.tensor,
    length: tl.tensor,
    weighing: Weighing,
    lane_weights: tl.tensor,
    state: tl.tensor,
    attempt: tl.tensor,
) -> tl.tensor:
    LANES: tl.constexpr = lane_weights.shape[0]
    lane = tl.argmax(_race(lane_weights, tl.arange(0, LANES), state, 2 * attempt), 0)
    best, winners = tl.zeros([RUNNERS], tl.float32), tl.zeros([RUNNERS], tl.int32) + lane
    for start in steps(0, tl.cdiv(length, LANES), RUNNERS):
        places = start + tl.arange(0, RUNNERS)
        columns = places * LANES + lane
        weights = _weights(_load(logits, row, columns, length), columns, weighing)
        results = _race(weights, places, state, 2 * attempt + 1)
        best, winners = tl.maximum(best, results), tl.where(results > best, columns, winners)
    return tl.min(tl.where(best == tl.max(best), winners, length - 1))


@triton.jit
def _race(weights: tl.tensor, entrants: tl.tensor, state: tl.tensor, number: tl.tensor) -> tl.tensor:
    bits = _shifted(_mix(state + (entrants.to(tl.int64) + (tl.cast(number, tl.int64) << 32)) * GOLDEN), 41)
    return weights / -tl.log((bits.to(tl.int32).to(tl.float32) + 0.5) / 2**23)


@triton.jit
def _mix(bits: tl.tensor) -> tl.tensor:
    bits += GOLDEN
    bits = (bits ^ _shifted(bits, 30)) * FIRST_MIX
    bits = (bits ^ _shifted(bits, 27)) * SECOND_MIX
    return bits ^ _shifted(bits, 31)


@triton.jit
def _shifted(bits: tl.tensor, PLACES: tl.constexpr) -> tl.tensor:
    return (bits.to(tl.uint64, bitcast=True) >> PLACES).to(tl.int64, bitcast=True)


# A row's largest logit, and its k-th largest, with no sort.


@triton.jit
def _load(logits: Rows, row: tl.tensor, columns: tl.tensor, length: tl.tensor) -> tl.tensor:
    """The loops call this a step ahead, since one program has too few warps to hide the wait."""
    return tl.load(row_of(logits, row, (columns,)), columns < length, other=-INFINITY)


@triton.jit
def _first_maximum(
    logits: Rows, row: tl.tensor, length: tl.tensor, LANES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Its index as `argmax` gives it, its value with NaN as infinity, and the maximum of each lane."""
    lanes = tl.arange(0, LANES)
    maxima, starts = tl.full([LANES], -INFINITY, tl.float32), tl.zeros([LANES], tl.int32)
    upcoming = _load(logits, row, lanes, length)
    for start in steps(0, length, LANES):
        values, upcoming = upcoming.to(tl.float32), _load(logits, row, start + LANES + lanes, length)
        wins = ~(values <= maxima) & (maxima == maxima)
        maxima, starts = tl.where(wins, values, maxima), tl.where(wins, start, starts)
    best = tl.max(tl.where(maxima == maxima, _key(maxima + 0.0), 2**31 - 1))
    largest = tl.where(best == 2**31 - 1, INFINITY, _value(best))
    is_best = tl.where(best == 2**31 - 1, maxima != maxima, maxima == largest)
    return tl.min(tl.where(is_best, starts + lanes, length - 1)), largest, maxima


@triton.jit
def _kth_largest(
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
        upcoming = _load(logits, row, tl.arange(0, LANES), length)
        for start in steps(0, length, LANES):
            values, upcoming = upcoming.to(tl.float32), _load(logits, row, start + LANES + tl.arange(0, LANES), length)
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
def _next_above(value: tl.tensor) -> tl.tensor:
    return _value(_key(value + 0.0) + 1)  # the sum makes the two zeros one


@triton.jit
def _key(values: tl.tensor) -> tl.tensor:
    """Integers in the order of the floats."""
    bits = values.to(tl.int32, bitcast=True)
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _value(keys: tl.tensor) -> tl.tensor:
    return (keys ^ ((keys >> 31) & 0x7FFFFFFF)).to(tl.float32, bitcast=True)
