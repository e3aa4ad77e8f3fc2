"""How the kernels find a sequence's tokens, its chunks and its state."""

import triton
import triton.language as tl
from torch import Tensor

from tilewright.runtime.triton_view import View, at

# The lengths among the kernels' parameters, and pointers into the middle of a step's fields.
LENGTHS = ("bounds", "sources", "targets", "sequences", "tokens", "heads", "group")


def most_chunks(bounds: Tensor | None, sequences: int, tokens: int, size: int) -> int:
    """Chunks are numbered without reading the bounds on the host, so a few numbers go unused."""
    return sequences * triton.cdiv(tokens, size) if bounds is None else tokens // size + sequences


@triton.jit
def span_of(sequence: tl.tensor, bounds: tl.tensor | None, tokens: tl.tensor, CHUNK: tl.constexpr) -> tl.tuple:
    """Its row of the batch, its first token and its end, and the number of its first chunk."""
    if bounds is None:
        row, start, stop, first_chunk = sequence, 0, tokens, sequence * tl.cdiv(tokens, CHUNK)
    else:
        start = tl.minimum(tl.maximum(tl.load(bounds + sequence), 0), tokens).to(tl.int32)
        stop = tl.minimum(tl.maximum(tl.load(bounds + sequence + 1), start), tokens).to(tl.int32)
        row, first_chunk = 0, start // CHUNK + sequence
    return row, start, stop, first_chunk


@triton.jit
def owner_of(
    chunk: tl.tensor, bounds: tl.tensor | None, sequences: tl.tensor, tokens: tl.tensor, CHUNK: tl.constexpr
) -> tl.tensor:
    """The last sequence whose chunks begin at or before this one."""
    if bounds is None:
        low = chunk // tl.cdiv(tokens, CHUNK)
    else:
        low, high = chunk * 0, sequences
        while high - low > 1:
            middle = (low + high) // 2
            is_before = span_of(middle, bounds, tokens, CHUNK)[3] <= chunk
            low, high = tl.where(is_before, middle, low), tl.where(is_before, high, middle)
    return low


@triton.jit
def check_bounds(
    fault: tl.tensor, sequence: tl.tensor, bounds: tl.tensor | None, sequences: tl.tensor, tokens: tl.tensor
) -> None:
    if bounds is not None:
        start, stop = tl.load(bounds + sequence), tl.load(bounds + sequence + 1)
        leaves_out = ((sequence == 0) & (start != 0)) | ((sequence == sequences - 1) & (stop != tokens))
        tl.store(fault, 1, (start > stop) | leaves_out)


@triton.jit
def slot_of(sequence: tl.tensor, slots: tl.tensor | None) -> tl.tensor:
    return sequence if slots is None else tl.load(slots + sequence)


@triton.jit
def load_state(states: View | None, slot: tl.tensor, index: tl.tuple, inside: tl.tensor) -> tl.tensor:
    """`states[slot, *index]`, or zeros if the slot is negative."""
    if states is None:
        state = tl.zeros(inside.shape, tl.float32)
    else:
        state = tl.load(at(states, (slot, index[0], index[1], index[2])), inside & (slot >= 0), other=0.0)
    return state
