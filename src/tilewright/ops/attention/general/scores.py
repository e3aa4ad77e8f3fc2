"""Which blocks the Triton kernels visit, how they get from q·k to the scores, and which weights dropout keeps.

A block may lie either way round: its indices only have to broadcast against it.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewright.ops.attention.call import BLOCK, DRAW_BITS, DROPOUT_MIXERS, DROPOUT_STEP
from tilewright.runtime.triton_kernel import steps

MINUS_INFINITY = tl.constexpr(float("-inf"))
# What every kernel takes and is not compiled for.
LENGTHS = [
    *("query_bounds", "key_bounds", "lengths", "sequences", "total_queries", "left", "right", "sinks"),
    *("lists", "list_batch_stride", "list_head_stride", "list_stride"),
]
_BLOCK = tl.constexpr(BLOCK)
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
    is_partial: tl.tensor,
    scale: float,
    captured: tl.tuple,
    FUNCTIONS: tl.constexpr,
) -> tl.tensor:
    """The scores at `index`, (sequence, head, query, key). score/jit.py makes the FUNCTIONS, if there are any.

    Only a block `on_edge` can hold pairs outside the band. Each product ends in an `fma` of its own: fused with the
    subtraction of the row's maximum instead, it would keep the digits that the maximum has lost.
    """
    _, _, query, key = index
    scores = tl.fma(products, scale, 0.0)
    if FUNCTIONS is not None:
        inputs = index + (band.keys - band.queries,)  # noqa: RUF005 (Triton cannot unpack into a tuple)
        scores = FUNCTIONS("changed", scores, None, inputs, captured) + tl.zeros_like(scores)
        if is_partial:
            scores = tl.where(FUNCTIONS("visible", None, None, inputs, captured), scores, MINUS_INFINITY)
    if on_edge:
        place = query + band.keys - band.queries
        into_band = (key - place + band.left).to(tl.uint32)  # unsigned, so that one comparison tests both sides
        visible = (into_band <= tl.cast(band.left + band.right, tl.uint32)) & (key < band.keys)
        if FUNCTIONS is not None:  # which may give anything for a query that is only padding
            visible &= query < band.queries
        scores = tl.where(visible, scores, MINUS_INFINITY)
    return scores


@triton.jit
def before_functions(
    d_scores: tl.tensor,
    products: tl.tensor,
    index: tl.tuple,
    band: Band,
    scale: float,
    captured: tl.tuple,
    FUNCTIONS: tl.constexpr,
) -> tl.tensor:
    """From the gradient of what `scores_of` gave to that of the scaled products."""
    if FUNCTIONS is not None:
        inputs = index + (band.keys - band.queries,)  # noqa: RUF005
        d_scores = FUNCTIONS("gradient", tl.fma(products, scale, 0.0), d_scores, inputs, captured)
    return d_scores


@triton.jit
def listed_row(lists: tl.tensor, stride: tl.tensor, tile: tl.tensor, ROWS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The first row of the tile that should go in this turn, and its list. See score/lists.py."""
    block = tl.load(lists + tile // (_BLOCK // ROWS) * stride + 1)
    return block * _BLOCK + tile % (_BLOCK // ROWS) * ROWS, lists + block * stride


@triton.jit
def listed_span(own_list: tl.tensor, first: tl.tensor, end: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Where the blocks that hold these columns would begin and end, if all the listed ones lay side by side."""
    count = tl.load(own_list)
    before, within = tl.zeros_like(count), tl.zeros_like(count)
    for start in steps(0, count, _BLOCK):
        entry = start + tl.arange(0, _BLOCK)
        column = (tl.load(own_list + 2 + entry, entry < count, other=0) >> 1) * _BLOCK
        before += tl.sum(((entry < count) & (column + _BLOCK <= first)).to(tl.int32))
        within += tl.sum(((entry < count) & (column < end)).to(tl.int32))
    return before * _BLOCK, within * _BLOCK


@triton.jit
def listed_column(own_list: tl.tensor | None, place: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The column at a place in that span, and whether its block is partial. With no list, each is."""
    column, is_partial = place, True
    if own_list is not None:
        entry = tl.load(own_list + 2 + place // _BLOCK)
        column, is_partial = ((entry >> 1) - place // _BLOCK) * _BLOCK + place, entry & 1 != 0
    return column, is_partial


@triton.jit
def crosses_edge(
    band: Band, first_query: tl.tensor, first_key: tl.tensor, QUERIES: tl.constexpr, KEYS: tl.constexpr
) -> tl.tensor:
    first_place, last_key = first_query + band.keys - band.queries, first_key + KEYS - 1
    too_early = first_key < first_place + QUERIES - 1 - band.left
    return (
        too_early
        | (first_query + QUERIES > band.queries)
        | (last_key > tl.minimum(first_place + band.right, band.keys - 1))
    )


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
