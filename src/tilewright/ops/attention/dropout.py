"""Which weights dropout keeps: a hash of the seed and the weight's place, so that no mask is ever stored.

general/dropout.py is the same hash for the kernels.
"""

import torch

from tilewright.ops.attention.call import Call

MULTIPLIERS = (0x21F0AAAD, 0x735A2D97)
DRAW_BITS = 24
_WORD = 2**32 - 1


def threshold(dropout: float) -> int:
    """The least draw that keeps its weight."""
    return round(dropout * 2**DRAW_BITS)


def gain(dropout: float) -> float:
    return 1 / (1 - dropout) if dropout < 1 else 0.0


def factors(call: Call, first_sequence: int, queries: range, keys: range) -> torch.Tensor:
    """0 or the gain, as (batch, heads, queries, keys). Queries and keys count from the start of their sequence."""
    assert call.seed is not None
    places = range(first_sequence, first_sequence + call.q.shape[0]), range(call.heads), queries, keys
    sequence, head, query, key = (
        (torch.arange(len(place), device=call.seed.device) + place.start)[(..., *(None,) * later_axes)]
        for place, later_axes in zip(places, (3, 2, 1, 0), strict=True)
    )
    low, high = call.seed & _WORD, call.seed >> 32
    row = _mixed(_mixed(_mixed(low ^ sequence) ^ head) ^ _mixed(high ^ query))
    draw = _mixed(row ^ _mixed(_mixed(high) ^ key)) >> (32 - DRAW_BITS)
    return (draw >= threshold(call.dropout)).float() * gain(call.dropout)


def _mixed(word: torch.Tensor) -> torch.Tensor:
    """A permutation of 32-bit words, in which each bit depends on all."""
    word = (word ^ word >> 16) * MULTIPLIERS[0] & _WORD
    word = (word ^ word >> 15) * MULTIPLIERS[1] & _WORD
    return word ^ word >> 15
