"""How both backward kernels get from a block of q·k to its weights. The block may lie either way round."""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewright.ops.attention.general.arithmetic import tanh
from tilewright.ops.attention.general.merge import MINUS_INFINITY
from tilewright.runtime.triton_view import View, at

LOG2_E = tl.constexpr(math.log2(math.e))
INFINITY = tl.constexpr(math.inf)
LENGTHS = [
    *("query_bounds", "key_bounds", "sequences", "total_queries", "total_keys", "heads", "group", "left", "right"),
    *("alibi_slopes", "slopes_stride", "statistics_blocks"),
    *("mask", "mask_batch_stride", "mask_head_stride", "mask_query_stride", "mask_key_stride"),
]


class Band(NamedTuple):
    """The pairs of one sequence that see each other."""

    queries: Any
    keys: Any
    left: Any
    right: Any


@triton.jit
def scores_of(
    products: tl.tensor,
    offset: tl.tensor,
    index: tl.tuple,
    band: Band,
    on_edge: tl.tensor,
    scale: float,
    softcap: float | None,
    alibi_slopes: tl.tensor | None,
    slopes_stride: tl.tensor,
    mask: tl.tensor | None,
    mask_strides: tl.tuple,
    RECOUNT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The scores at `index`, (sequence, head, query, key), less `offset`; and the softcap's derivative there.

    They are in base 2 unless recounted, where a mask's lowest number would overflow. Only a block `on_edge` can hold
    pairs outside the band.
    """
    sequence, head, query, key = index
    UNIT: tl.constexpr = 1.0 if RECOUNT else LOG2_E
    place = query + band.keys - band.queries
    if softcap is None:
        scores, derivative = products * (scale * UNIT), 1.0
    else:
        bent = tanh(products * scale / softcap)
        scores, derivative = bent * (softcap * UNIT), 1 - bent * bent
    if alibi_slopes is not None:
        slope = tl.load(alibi_slopes + sequence * slopes_stride + head).to(tl.float32)
        scores -= slope * UNIT * tl.abs(key - place)
    if mask is not None:
        given = tl.load(at(View(mask, mask_strides), index), (query < band.queries) & (key < band.keys), other=0)
        if given.dtype.is_floating():
            scores += given
        else:
            scores = tl.where(given != 0, scores, MINUS_INFINITY)
    scores -= offset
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
def recounted_weights(scores: tl.tensor, share: tl.tensor) -> tl.tensor:
    """Beside a huge mask, a score that rounds the other way this time would be far above the maximum."""
    return tl.exp(tl.minimum(scores, 0.0)) * share
