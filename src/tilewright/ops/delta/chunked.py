"""The gated delta rule on tensor cores, 64 tokens at a time.

Take a chunk that starts from the state S, and let d be the decay from its start to each token. What S gets wrong about
the chunk's values is R = V - d K S. The rest is linear in R:

    out = d Q S + reads R        next S = d[-1] S + writes R

`reads` and `writes` depend on neither S nor V, so one kernel solves for those of all the chunks at once. The other goes
through a sequence's chunks in order, with S in registers. Applying the solution to Q and K, and not to R, keeps the
large terms that cancel when keys repeat from ever being rounded to bfloat16. `writes` is in float16 whatever the
dtype, since its roundings go where no key may come to correct them, and those of bfloat16 would pile up in S. To fit
that range, it leaves the rates to R, whose columns are scaled by powers of two for this product. `reads` is in the
inputs' dtype and takes R without those scales, by which a huge token would wipe out earlier ones. In float16 its own
rows are scaled instead.
"""

import triton
import triton.language as tl

from tilewright.ops.delta import reference
from tilewright.ops.delta.sequences import LENGTHS, check_bounds, load_state, owner_of, slot_of, span_of
from tilewright.runtime.triton_kernel import INTERPRETED, follow_previous_kernel, steps, triton_kernel
from tilewright.runtime.triton_view import View, at

LEVELS = tl.constexpr(6)
CHUNK = tl.constexpr(2**LEVELS.value)
FACTORS = tl.constexpr(4 * CHUNK.value + 16)  # of a chunk, padded so that each one's are aligned
UNIT_EPS = tl.constexpr(reference.UNIT_EPS)
LOG2_E = tl.constexpr(1.4426950408889634)
LARGEST_HALF = tl.constexpr(65504.0)
LOWEST_G = tl.constexpr(-30.0)  # it forgets everything, and one still lower would take the digits of those after it


@triton_kernel(lengths=LENGTHS)
def delta_solve(
    q: View,
    k: View,
    g: View,
    beta: View,
    bounds: tl.tensor | None,
    writes: tl.tensor,
    reads: tl.tensor,
    factors: tl.tensor,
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
    to_writes, to_reads = _matrix(writes, tl.program_id(0), BLOCK_DIM), _matrix(reads, tl.program_id(0), CHUNK)
    for_queries, for_keys, for_errors, for_reads, for_state = _factors(factors, tl.program_id(0))
    keys = tl.load(at(k, index), inside, other=0.0)
    gates = tl.load(at(g, (row, token, head)), token < stop, other=0.0).to(tl.float32)
    rates = tl.load(at(beta, (row, token, head)), token < stop, other=0.0).to(tl.float32)
    gates = tl.where(gates < LOWEST_G, LOWEST_G, gates) * LOG2_E
    log_decay, total = tl.cumsum(gates), tl.sum(gates)
    tl.store(for_state, tl.exp2(total))

    keys, lengths = _unit(keys, for_keys, -tl.exp2(log_decay), NORMALIZE)
    rates *= lengths
    tl.store(for_errors, rates)
    decay = tl.exp2(tl.where(i >= j, log_decay[:, None] - log_decay[None, :], -float("inf")))
    overlaps = tl.where(i > j, _dot(keys, keys.T) * decay * (rates * lengths)[:, None], 0.0)
    inverse = _inverse_of_identity_plus(overlaps, i, j)
    queries = tl.load(at(q, index), inside, other=0.0)
    remaining = (inverse * tl.exp2(total - log_decay)[:, None]).to(tl.float16)
    inverse = inverse.to(tl.float16)
    tl.store(to_writes, _dot(remaining.T, keys))

    queries, lengths = _unit(queries, for_queries, scale * tl.exp2(log_decay), NORMALIZE)
    scores = (_dot(queries, keys.T) * decay).to(tl.float16)
    weights = _dot(scores, inverse) * rates[None, :] * (scale * lengths)[:, None]
    if reads.dtype.element_ty == tl.float16:
        weights, sizes = _in_float16(weights, 1)
        tl.store(for_reads[:, None], sizes)
    tl.store(to_reads, weights)


@triton.jit
def _matrix(matrices: tl.tensor, number: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    """Pointers to one head's `reads`, or its `writes` transposed, for one chunk."""
    places = tl.arange(0, CHUNK)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return matrices + number.to(tl.int64) * CHUNK * COLUMNS + places


@triton.jit
def _factors(factors: tl.tensor, number: tl.tensor) -> tl.tuple:
    """Pointers to what turns q into d Q and k into -d K, to the factors for the rows of R and `reads`, and to d[-1]."""
    own = factors + number.to(tl.int64) * FACTORS
    rows = own + tl.arange(0, CHUNK)
    return rows, rows + CHUNK, rows + 2 * CHUNK, rows + 3 * CHUNK, own + 4 * CHUNK


@triton.jit
def _unit(x: tl.tensor, to: tl.tensor, factors: tl.tensor, NORMALIZE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Stores the factors for its rows. Returns those at length 1, where they fit float16; and their true lengths."""
    x = x.to(tl.float32)
    square = tl.sum(x * x, 1) + UNIT_EPS
    shrink = tl.rsqrt(square)
    tl.store(to, factors * shrink if NORMALIZE else factors)
    return (x * shrink[:, None]).to(tl.float16), tl.full(square.shape, 1, tl.float32) if NORMALIZE else square * shrink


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
    q: View,
    k: View,
    v: View,
    initial: View | None,
    bounds: tl.tensor | None,
    fault: tl.tensor,
    writes: tl.tensor,
    reads: tl.tensor,
    factors: tl.tensor,
    sequences: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_V: tl.constexpr,
    STAGES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    follow_previous_kernel(OVERLAP)
    BLOCKS: tl.constexpr = (V_DIM + BLOCK_V - 1) // BLOCK_V
    sequence, head = tl.program_id(0) // BLOCKS // heads, tl.program_id(0) // BLOCKS % heads
    check_bounds(fault, sequence, bounds, sequences, tokens)
    row, start, stop, first_chunk = span_of(sequence, bounds, tokens, CHUNK)
    i, channel = tl.arange(0, CHUNK)[:, None], tl.arange(0, BLOCK_DIM)
    feature = tl.program_id(0) % BLOCKS * BLOCK_V + tl.arange(0, BLOCK_V)[None, :]
    in_state = (channel[:, None] < DIM) & (feature < V_DIM)
    state = load_state(initial, slot_of(sequence, sources), (head, channel[:, None], feature), in_state)

    for chunk in steps(0, tl.cdiv(stop - start, CHUNK), 1, num_stages=STAGES):
        number, token = (first_chunk + chunk) * heads + head, i + start + chunk * CHUNK
        to_writes, to_reads = _matrix(writes, number, BLOCK_DIM), _matrix(reads, number, CHUNK)
        for_queries, for_keys, for_errors, for_reads, for_state = _factors(factors, number)
        index, inside = (row, token, head // group, channel[None, :]), (token < stop) & (channel[None, :] < DIM)
        keys, queries = tl.load(at(k, index), inside, other=0.0), tl.load(at(q, index), inside, other=0.0)
        inside = (token < stop) & (feature < V_DIM)
        values = tl.load(at(v, (row, token, head, feature)), inside, other=0.0)
        rounded = state.to(values.dtype)
        errors = values + tl.load(for_keys)[:, None] * _dot(keys, rounded)
        results = tl.load(for_queries)[:, None] * _dot(queries, rounded)
        scaled, sizes = _in_float16(tl.load(for_errors)[:, None] * errors, 0)
        if values.dtype == tl.float16:
            # Halved, the difference of two values fits. An infinity would make the earlier tokens' results NaN.
            halves = tl.clamp(0.5 * errors, -LARGEST_HALF, LARGEST_HALF, tl.PropagateNan.ALL).to(tl.float16)
            results += 2 * tl.load(for_reads)[:, None] * _dot(tl.load(to_reads), halves)
        else:
            results += _dot(tl.load(to_reads), errors.to(values.dtype))
        state = state * tl.load(for_state) + _dot(tl.load(to_writes).T, scaled) * sizes
        tl.store(at(out, (row, token, head, feature)), results, inside)
    tl.store(at(final, (slot_of(sequence, targets), head, channel[:, None], feature)), state, in_state)


@triton.jit
def _in_float16(x: tl.tensor, AXIS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """With the largest along that axis brought to the top of the range; and the powers of two that undo that."""
    exponents = tl.max(tl.abs(x), AXIS, keep_dims=True).to(tl.int32, bitcast=True) >> 23  # with their bias of 127
    exponents = tl.maximum(exponents - 14, 1)
    inverses = ((254 - exponents) << 23).to(tl.float32, bitcast=True)
    return (x * inverses).to(tl.float16), (exponents << 23).to(tl.float32, bitcast=True)


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    if INTERPRETED:  # which multiplies the bits of bfloat16 as if they were integers
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b)
