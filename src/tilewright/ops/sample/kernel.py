"""One program to a row, which it reads a few times from L2. call.py has the method."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.ops.sample import call as calls
from tilewright.ops.sample.search_kernel import INFINITY, first_maximum, kth_largest, load, next_above
from tilewright.runtime.triton_kernel import follow_previous_kernel, steps, triton_kernel
from tilewright.runtime.triton_view import Rows, row_of, rows

FEW_LANES = 256  # for rows no longer than that, on which they give the same draws
RUNNERS = tl.constexpr(32)  # of a lane's tokens, at a time
COLDEST, HOTTEST = tl.constexpr(calls.COLDEST), tl.constexpr(calls.HOTTEST)
GOLDEN, FIRST_MIX, SECOND_MIX = map(tl.constexpr, (calls.GOLDEN, calls.FIRST_MIX, calls.SECOND_MIX))


def launch(*arguments: Any) -> torch.Tensor:
    call = calls.Call(*arguments)
    logits, length = call.logits, call.logits.shape[-1]
    out = logits.new_empty(logits.shape[:-1], dtype=torch.int64)
    lanes = FEW_LANES if length <= FEW_LANES else calls.LANES
    for_each = (call.seeds, call.offsets, call.temperatures, call.top_ks, call.top_ps, call.min_ps)
    sample.launch(
        logits.device,
        (out.numel(),),
        *(rows(logits), out, length),
        *(None if values is None else values.contiguous() for values in for_each),
        *(min(call.temperature, calls.HOTTEST), int(min(call.top_k, length)), call.top_p, call.min_p),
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


@triton_kernel(lengths=["seeds", "offsets", "temperatures", "top_ks", "top_ps", "min_ps", "top_k"])
def sample(
    logits: Rows,
    out: tl.tensor,
    length: tl.tensor,
    seeds: tl.tensor,
    offsets: tl.tensor | None,
    temperatures: tl.tensor | None,
    top_ks: tl.tensor | None,
    top_ps: tl.tensor | None,
    min_ps: tl.tensor | None,
    temperature: float,
    top_k: tl.tensor,
    top_p: float,
    min_p: float,
    LANES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    follow_previous_kernel(OVERLAP)
    row = tl.program_id(0)
    row_temperature = _setting(temperatures, temperature, row, tl.float32)
    row_top_k = _setting(top_ks, top_k, row, tl.int64)
    row_top_p = _setting(top_ps, top_p, row, tl.float32)
    row_min_p = _setting(min_ps, min_p, row, tl.float32)
    state = _mix(_mix(tl.load(seeds + row).to(tl.int64)) + _setting(offsets, 0, row, tl.int64) * GOLDEN)

    likeliest, largest, lane_maxima = first_maximum(logits, row, length, LANES)
    token = likeliest
    if (row_temperature >= COLDEST) & (tl.abs(largest) < INFINITY):
        lowest = tl.full([], -INFINITY, tl.float32)
        if (row_top_k > 0) & (row_top_k < length):
            lowest = kth_largest(logits, row, length, row_top_k, lane_maxima, LANES)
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
    weights = _weights(load(logits, row, middle + lanes, length), middle + lanes, weighing)
    upcoming = load(logits, row, lanes, length)
    for start in steps(0, length, LANES):
        values, upcoming = upcoming.to(tl.float32), load(logits, row, start + LANES + lanes, length)
        floor = tl.where(start < middle, weighing.logit, tl.where(start > middle, next_above(weighing.logit), INFINITY))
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
        weights = _weights(load(logits, row, columns, length), columns, weighing)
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
