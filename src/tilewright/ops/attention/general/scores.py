"""How the Triton kernels get from a block of q·k to its scores, and which weights dropout keeps.

A block may lie either way round: its indices only have to broadcast against it.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewright.ops.attention.call import DRAW_BITS, DROPOUT_MIXERS, DROPOUT_STEP
from tilewright.runtime.triton_view import View, at

MINUS_INFINITY = tl.constexpr(float("-inf"))
# What every kernel takes and is not compiled for. The mask is no `View`, since a tuple's integers would be.
LENGTHS = [
    *("query_bounds", "key_bounds", "lengths", "sequences", "total_queries", "left", "right"),
    *("alibi_slopes", "slopes_stride", "sinks"),
    *("mask", "mask_batch_stride", "mask_head_stride", "mask_query_stride", "mask_key_stride"),
]
_FIRST_MIXER, _SECOND_MIXER = map(tl.constexpr, DROPOUT_MIXERS)
_STEP, _STEP_TWICE = tl.constexpr(DROPOUT_STEP), tl.constexpr(DROPOUT_STEP**2 % 2**32)
_SPARE_BITS = tl.constexpr(32 - DRAW_BITS)


class Band(NamedTuple):
    """The pairs of one sequence that see each other."""

    queries: Any
    keys: Any
    left: Any
    right: Any


class Dropout(NamedTuple):
    seed: Any
    threshold: int
    gain: float


@triton.jit
def scores_of(
    products: tl.tensor,
    index: tl.tuple,
    band: Band,
    on_edge: tl.tensor,
    scale: float,
    softcap: float | None,
    alibi_slopes: tl.tensor | None,
    slopes_stride: tl.tensor,
    mask: tl.tensor | None,
    mask_strides: tl.tuple,
) -> tuple[tl.tensor, tl.tensor]:
    """The scores at `index`, (sequence, head, query, key), and the softcap's derivative there.

    Only a block `on_edge` can hold pairs outside the band. Each product ends in an `fma` of its own: fused with the
    subtraction of the row's maximum instead, it would keep the digits that the maximum has lost.
    """
    sequence, head, query, key = index
    place = query + band.keys - band.queries
    if softcap is None:
        scores, derivative = tl.fma(products, scale, 0.0), 1.0
    else:
        bent = _tanh(products * scale / softcap)
        scores, derivative = tl.fma(bent, softcap, 0.0), 1 - bent * bent
    if alibi_slopes is not None:
        slope = tl.load(alibi_slopes + sequence * slopes_stride + head).to(tl.float32)
        scores = tl.fma(-slope, tl.abs(key - place).to(tl.float32), scores)
    if mask is not None:
        given = tl.load(at(View(mask, mask_strides), index), (query < band.queries) & (key < band.keys), other=0)
        if given.dtype.is_floating():
            scores += given
        else:
            scores = tl.where(given != 0, scores, MINUS_INFINITY)
    if on_edge:
        into_band = (key - place + band.left).to(tl.uint32)  # unsigned, so that one comparison tests both sides
        visible = (into_band <= tl.cast(band.left + band.right, tl.uint32)) & (key < band.keys)
        scores = tl.where(visible, scores, MINUS_INFINITY)
    return scores, derivative


@triton.jit
def crosses_edge(
    band: Band, first_query: tl.tensor, first_key: tl.tensor, QUERIES: tl.constexpr, KEYS: tl.constexpr
) -> tl.tensor:
    first_place, last_key = first_query + band.keys - band.queries, first_key + KEYS - 1
    too_early = first_key < first_place + QUERIES - 1 - band.left
    return too_early | (last_key > tl.minimum(first_place + band.right, band.keys - 1))


@triton.jit
def finite(largest: tl.tensor) -> tl.tensor:
    """What to subtract from a row's scores: its maximum, unless every one is minus infinity."""
    return tl.where(largest == MINUS_INFINITY, 0.0, largest)


@triton.jit
def nonzero(total: tl.tensor) -> tl.tensor:
    """A row that saw no key then gives zeros, and a log-sum-exp of minus infinity."""
    return tl.where(total == 0, 1.0, total)


@triton.jit
def kept(dropout: Dropout, index: tl.tuple) -> tl.tensor:
    """Only the last product is for each weight; the rest is for a row or a column."""
    sequence, head, query, key = index
    seed = tl.load(dropout.seed)
    low, high = seed.to(tl.uint32), (seed >> 32).to(tl.uint32)
    row = _mixed(_mixed(_mixed(low, sequence), head), _mixed(high, query)) | 1
    column = (key | 9).to(tl.uint32) * _FIRST_MIXER
    column = column ^ column >> 15 | 1
    column = tl.where(key & 1 != 0, column * _STEP, column)
    column = tl.where(key & 8 != 0, column * _STEP_TWICE, column)
    return (row * column >> _SPARE_BITS).to(tl.int32) >= dropout.threshold


@triton.jit
def _mixed(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    word = a ^ tl.cast(b, tl.uint32)
    word = (word ^ word >> 16) * _FIRST_MIXER
    word = (word ^ word >> 15) * _SECOND_MIXER
    return word ^ word >> 15


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """As accurate as PyTorch's. Near 0, where the quotient would lose its digits, by the series."""
    square, decay = x * x, tl.exp(-2 * tl.abs(x))
    series = 21844 / 6081075 + square * (-929569 / 638512875)
    series = 62 / 2835 + square * (-1382 / 155925 + square * series)
    series = -1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * series))
    quotient = (1 - decay) / (1 + decay)
    return tl.where(square < 0.25, x + x * square * series, tl.where(x < 0, -quotient, quotient))
