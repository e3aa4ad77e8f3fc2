"""The gated delta rule on tensor cores, 64 tokens at a time.

Take a chunk that starts from the state S, and let d be the decay from its start to each token. What S gets wrong about
the chunk's values is R = V - d K S. The rest is linear in R:

    out = d Q S + reads R        next S = d[-1] S + writes R

`reads` and `writes` depend on neither S nor V, so one kernel solves for those of all the chunks at once. The other goes
through a sequence's chunks in order, with S in registers. Applying the solution to Q and K, and not to R, keeps the
large terms that cancel when keys repeat from ever being rounded to bfloat16.
"""

import triton
import triton.language as tl

from tilewright.ops.delta import reference
from tilewright.ops.delta.sequences import LENGTHS, check_bounds, load_state, owner_of, slot_of, span_of
from tilewright.runtime.triton_kernel import INTERPRETED, follow_previous_kernel, steps, triton_kernel
from tilewright.runtime.triton_view import View, at

LEVELS = tl.constexpr(6)
CHUNK = tl.constexpr(2**LEVELS.value)
UNIT_EPS = tl.constexpr(reference.UNIT_EPS)
LOG2_E = tl.constexpr(1.4426950408889634)
LOWEST_G = tl.constexpr(-30.0)  # it forgets everything, and one still lower would take the digits of those after it


@triton_kernel(lengths=LENGTHS)
def delta_solve(
    q: View,
    k: View,
    g: View,
    beta: View,
    bounds: tl.tensor | None,
    solutions: tl.tensor,
    decays: tl.tensor,
    sequences: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    scale: tl.tensor,
    NORMALIZE: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    follow_previous_kernel(OVERLAP)
    chunk, head = tl.program_id(0) // heads, tl.program_id(0) % heads
    row, start, stop, first_chunk = span_of(owner_of(chunk, bounds, sequences, tokens, CHUNK), bounds, tokens, CHUNK)
    first = start + (chunk - first_chunk) * CHUNK
    place, channel = tl.arange(0, CHUNK), tl.arange(0, BLOCK_DIM)[None, :]
    i, j, token = place[:, None], place[None, :], first + place
    index, inside = (row, token[:, None], head // group, channel), (token[:, None] < stop) & (channel < DIM)
    queries, keys = tl.load(at(q, index), inside, other=0.0), tl.load(at(k, index), inside, other=0.0)
    gates = tl.load(at(g, (row, token, head)), token < stop, other=0.0).to(tl.float32)
    rates = tl.load(at(beta, (row, token, head)), token < stop, other=0.0).to(tl.float32)
    gates = tl.where(gates < LOWEST_G, LOWEST_G, gates) * LOG2_E
    log_decay, total = tl.cumsum(gates), tl.sum(gates)
    tl.store(decays + tl.program_id(0), tl.exp2(total))

    # The products take rows of length 1, which fit float16 and get its three more bits.
    queries, query_length = _unit(queries)
    keys, key_length = _unit(keys)
    if NORMALIZE:
        query_length, key_length, erase = scale, 1.0, rates
    else:
        query_length, rates = scale * query_length[:, None], rates * key_length
        key_length, erase = key_length[:, None], rates * key_length
    to_queries, to_keys, to_writes, to_reads = _solution(solutions, tl.program_id(0), i, j, channel, BLOCK_DIM)
    tl.store(to_queries, queries * (tl.exp2(log_decay)[:, None] * query_length))
    tl.store(to_keys, keys * (-tl.exp2(log_decay)[:, None] * key_length))
    queries, keys = queries.to(tl.float16), keys.to(tl.float16)

    decay = tl.exp2(tl.where(i >= j, log_decay[:, None] - log_decay[None, :], -float("inf")))
    overlaps = tl.where(i > j, _dot(keys, keys.T) * decay * erase[:, None], 0.0)
    scores = (_dot(queries, keys.T) * decay).to(tl.float16)
    inverse = _inverse_of_identity_plus(overlaps, i, j)
    tl.store(to_reads, _dot(scores, inverse.to(tl.float16)) * rates[None, :] * query_length)
    remaining = (inverse * tl.exp2(total - log_decay)[:, None]).to(tl.float16)
    tl.store(to_writes, _dot(remaining.T, keys) * rates[:, None])


@triton.jit
def _solution(
    solutions: tl.tensor, number: tl.tensor, i: tl.tensor, j: tl.tensor, channel: tl.tensor, BLOCK_DIM: tl.constexpr
) -> tl.tuple:
    """Pointers to one head's d Q, -d K, `writes` transposed and `reads`, for one chunk."""
    SIZE: tl.constexpr = CHUNK * BLOCK_DIM
    own, wide = solutions + number.to(tl.int64) * (3 * SIZE + CHUNK * CHUNK), i * BLOCK_DIM + channel
    return own + wide, own + SIZE + wide, own + 2 * SIZE + wide, own + 3 * SIZE + i * CHUNK + j


@triton.jit
def _unit(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Its rows at length 1, and the lengths that they had."""
    x = x.to(tl.float32)
    square = tl.sum(x * x, 1) + UNIT_EPS
    shrink = tl.rsqrt(square)
    return x * shrink[:, None], square * shrink


@triton.jit
def _inverse_of_identity_plus(lower: tl.tensor, i: tl.tensor, j: tl.tensor) -> tl.tensor:
    """By diagonal blocks that double in size. A series in powers of `lower` would overflow when keys repeat."""
    inverse = tl.where(i == j, 1.0, tl.where((i ^ j) == 1, -lower, 0.0))
    negated = (-lower).to(tl.float16)
    for level in tl.static_range(1, LEVELS):
        blocks = inverse.to(tl.float16)
        corners = tl.where((i ^ j) >> level == 1, _dot(blocks, negated), 0.0)
        inverse += _dot(corners.to(tl.float16), blocks)
    return inverse


@triton_kernel(lengths=LENGTHS)
def delta_chunks(
    out: View,
    final: View,
    sources: tl.tensor | None,
    targets: tl.tensor | None,
    v: View,
    initial: View | None,
    bounds: tl.tensor | None,
    fault: tl.tensor,
    solutions: tl.tensor,
    decays: tl.tensor,
    sequences: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_V: tl.constexpr,
    STAGES: tl.constexpr,
    FORM: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """All is transposed, so that each product takes its left side from the registers that the last one filled."""
    follow_previous_kernel(OVERLAP)
    BLOCKS: tl.constexpr = (V_DIM + BLOCK_V - 1) // BLOCK_V
    sequence, head = tl.program_id(0) // BLOCKS // heads, tl.program_id(0) // BLOCKS % heads
    check_bounds(fault, sequence, bounds, sequences, tokens)
    row, start, stop, first_chunk = span_of(sequence, bounds, tokens, CHUNK)
    i, j, channel = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :], tl.arange(0, BLOCK_DIM)[None, :]
    feature = tl.program_id(0) % BLOCKS * BLOCK_V + tl.arange(0, BLOCK_V)[:, None]
    in_state = (feature < V_DIM) & (channel < DIM)
    state = load_state(initial, slot_of(sequence, sources), (head, channel, feature), in_state)
    identity = (i == j).to(v.base.dtype.element_ty)  # Triton prefetches only what goes into a product
    if FORM:
        state = state.T

    for chunk in steps(0, tl.cdiv(stop - start, CHUNK), 1, num_stages=STAGES):
        number = (first_chunk + chunk) * heads + head
        to_queries, to_keys, to_writes, to_reads = _solution(solutions, number, i, j, channel, BLOCK_DIM)
        rounded = state.to(identity.dtype)
        if FORM:
            token = i + start + chunk * CHUNK
            column = tl.program_id(0) % BLOCKS * BLOCK_V + tl.arange(0, BLOCK_V)[None, :]
            index, inside = (row, token, head, column), (token < stop) & (column < V_DIM)
            values = tl.load(at(v, index), inside, other=0.0)
            if FORM == 1:
                values = _dot(identity, values)
            errors = (values + _dot(tl.load(to_keys), rounded)).to(identity.dtype)
            results = _dot(tl.load(to_queries), rounded) + _dot(tl.load(to_reads), errors)
            state = state * tl.load(decays + number) + _dot(tl.load(to_writes).T, errors)
        else:
            token = j + start + chunk * CHUNK
            index, inside = (row, token, head, feature), (token < stop) & (feature < V_DIM)
            values = _dot(tl.load(at(v, index), inside, other=0.0), identity)
            errors = (values + _dot(rounded, tl.load(to_keys).T)).to(identity.dtype)
            results = _dot(rounded, tl.load(to_queries).T) + _dot(errors, tl.load(to_reads).T)
            state = state * tl.load(decays + number) + _dot(errors, tl.load(to_writes))
        tl.store(at(out, index), results, inside)
    if FORM:
        state = state.T
    tl.store(at(final, (slot_of(sequence, targets), head, channel, feature)), state, in_state)


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    if INTERPRETED:  # which multiplies the bits of bfloat16 as if they were integers
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b)
