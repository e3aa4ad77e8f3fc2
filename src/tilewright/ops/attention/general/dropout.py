"""The hash of attention/dropout.py, for the kernels."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewright.ops.attention import dropout as definition
from tilewright.ops.attention.call import Call

_FIRST, _SECOND = map(tl.constexpr, definition.MULTIPLIERS)
_SPARE_BITS = tl.constexpr(32 - definition.DRAW_BITS)


class Dropout(NamedTuple):
    seed: Any
    threshold: int
    gain: float


def argument(call: Call) -> Dropout | None:
    if not call.dropout:
        return None
    return Dropout(call.seed, definition.threshold(call.dropout), definition.gain(call.dropout))


@triton.jit
def kept(dropout: Dropout, sequence: tl.tensor, head: tl.tensor, query: tl.tensor, key: tl.tensor) -> tl.tensor:
    """The indices broadcast. Only the last mix is done for each weight; the others are for a row or a column."""
    seed = tl.load(dropout.seed)
    low, high = seed.to(tl.uint32), (seed >> 32).to(tl.uint32)
    row = _mixed(_mixed(_mixed(low, sequence), head), _mixed(high, query))
    draw = _mixed(row, _mixed(_mixed(high, 0), key)) >> _SPARE_BITS
    return draw.to(tl.int32) >= dropout.threshold


@triton.jit
def _mixed(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    word = a ^ tl.cast(b, tl.uint32)
    word = (word ^ word >> 16) * _FIRST
    word = (word ^ word >> 15) * _SECOND
    return word ^ word >> 15
