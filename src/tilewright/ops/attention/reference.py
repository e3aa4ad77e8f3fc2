"""Attention and its gradients in plain PyTorch: for CPU tensors, and for float64 and dims that no kernel takes."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright.ops import checks
from tilewright.ops.attention.call import (
    DRAW_BITS,
    DROPOUT_MIXERS,
    DROPOUT_STEP,
    AttentionCall,
    BackwardCall,
    by_rows,
    dropout_gain,
    dropout_threshold,
)
from tilewright.ops.attention.score.program import Program
from tilewright.ops.attention.score.reference import Evaluation
from tilewright.ops.cache.reference import read

QUERIES_AT_ONCE = 512  # keeps the masks and scores linear in the length
_WORD = 2**32 - 1
_sdpa = torch._C._nn.scaled_dot_product_attention  # the name in `torch.nn.functional` may have been given our drop-in


class Sequence(NamedTuple):
    """Some of a call's sequences as a dense call, and where in the whole they lie."""

    call: AttentionCall
    number: int = 0  # of the first, on which dropout and the functions depend
    first_query: int = 0
    first_key: int = 0


class Chunk(NamedTuple):
    """Some queries and the keys that they may see, heads first and widened."""

    rows: range
    seen: range
    q: Tensor
    k: Tensor
    v: Tensor
    functions: Evaluation | None
    visible: Tensor | None
    factors: Tensor | None  # what dropout multiplies the weights by


def attention(*fields: Any) -> list[Tensor]:
    call = AttentionCall(*fields).checked().normalized()
    with torch._C._DisableAutocast():
        program = Program.of(call) if call.has_functions else None
        results = [_attend(sequence, program) for sequence in _sequences(call)]
    if not results:
        return call.empty_outputs()
    out, *lse = _joined(results, 1, 2) if call.packed else _joined(results, 0, 0)
    outputs = [(out.transpose(1, 2) if call.heads_first_out else out).contiguous(), *lse]
    # Detached, since autograd would not let the caller change a view in place.
    return [(x[0] if call.packed else x).detach() for x in outputs]


def gradients(backward: BackwardCall, given: AttentionCall, results: list[Tensor]) -> list[Tensor]:
    """What backward.py calls a `Backend`."""
    call = given.normalized()
    backward = backward.normalized(call)
    dq, dk, dv = (x.new_zeros(x.shape, dtype=call.wide_dtype) for x in call[:3])
    program = Program.of(call, backward.learned) if call.has_functions else None
    with torch._C._DisableAutocast():
        for sequence in _sequences(call):
            for chunk in _chunks(sequence, program):
                rows, seen = _moved(chunk.rows, sequence.first_query), _moved(chunk.seen, sequence.first_key)
                of_chunk = _chunk_gradients(sequence.call, chunk, backward, rows, results[3:])
                for total, place, gradient in zip((dq, dk, dv), (rows, seen, seen), of_chunk, strict=True):
                    total[:, place.start : place.stop] += gradient.transpose(1, 2)
    for result, total in zip(results, (dq, dk, dv), strict=False):
        by_rows(result, given.heads_first).copy_(total)
    return sink_gradient(backward, call)


def sink_gradient(backward: BackwardCall, call: AttentionCall) -> list[Tensor]:
    """Nothing, unless it is wanted. A sink is a key whose value is zero."""
    if not backward.wants_sinks or call.sinks is None:
        return []
    delta = (backward.out.to(call.wide_dtype) * backward.d_out).sum(3).mT
    if backward.d_lse is not None:
        delta = delta - backward.d_lse
    weights = (call.sinks[:, None] - backward.lse).exp()
    return [(-weights * delta).masked_fill(backward.lse.isneginf(), 0).sum((0, 2)).to(call.sinks.dtype)]


def dropout_factors(call: AttentionCall, first_sequence: int, queries: range, keys: range) -> Tensor:
    """0 or the gain, as (batch, heads, queries, keys). Queries and keys count from the start of their sequence."""
    assert call.seed is not None
    sequence, head, query, key = _indices(call, first_sequence, queries, keys)
    low, high = call.seed & _WORD, call.seed >> 32 & _WORD
    row = _mixed(_mixed(_mixed(low ^ sequence & _WORD) ^ head) ^ _mixed(high ^ query)) | 1
    column = (key | 9) * DROPOUT_MIXERS[0] & _WORD
    column = column ^ column >> 15 | 1
    column = torch.where(key & 1 != 0, column * DROPOUT_STEP & _WORD, column)
    column = torch.where(key & 8 != 0, column * (DROPOUT_STEP**2 & _WORD) & _WORD, column)
    draw = (row * column & _WORD) >> (32 - DRAW_BITS)
    return (draw >= dropout_threshold(call.dropout)).to(call.wide_dtype) * dropout_gain(call.dropout)


def _indices(call: AttentionCall, first_sequence: int, queries: range, keys: range) -> list[Tensor]:
    """The sequence, head, query and key of each score, each along its own axis."""
    places = range(first_sequence, first_sequence + call.q.shape[0]), range(call.heads), queries, keys
    return [
        (torch.arange(len(place), device=call.q.device) + place.start)[(..., *(None,) * later_axes)]
        for place, later_axes in zip(places, (3, 2, 1, 0), strict=True)
    ]


def _mixed(word: Tensor) -> Tensor:
    """A permutation of 32-bit words, in which each bit depends on all."""
    word = (word ^ word >> 16) * DROPOUT_MIXERS[0] & _WORD
    word = (word ^ word >> 15) * DROPOUT_MIXERS[1] & _WORD
    return word ^ word >> 15


def _sequences(call: AttentionCall) -> Iterator[Sequence]:
    """In the order of their queries, after all the indices have been checked."""
    if not call.ragged:
        yield Sequence(call)
        return
    bounds = [] if call.query_bounds is None else _bounds("cu_seqlens_q", call.query_bounds, call.queries)
    if call.packed:
        yield _without_keys(call, range(bounds[0]))
    for b, slots in enumerate(_slots(call)):
        row = 0 if call.packed and call.block_table is None else b
        k, v = read(call.k, call.v, call.block_table, row, slots)
        q = call.q[:, bounds[b] : bounds[b + 1]] if call.packed else call.q[b : b + 1]
        yield Sequence(call._replace(q=q, k=k, v=v), b, bounds[b] if call.packed else 0, slots.start)
    if call.packed:
        yield _without_keys(call, range(bounds[-1], call.queries))


def _without_keys(call: AttentionCall, rows: range) -> Sequence:
    k, v = (x.new_zeros(1, 0, *x.shape[2:]) for x in (call.k, call.v))
    dense = call._replace(q=call.q[:, rows.start : rows.stop], k=k, v=v)
    return Sequence(dense, first_query=rows.start)


def _slots(call: AttentionCall) -> list[range]:
    """Where each sequence's keys lie."""
    if call.key_bounds is None:
        assert call.lengths is not None
        lengths = call.lengths.tolist()
        checks.require_within("lengths", lengths, call.capacity, "the cache's capacity")
        if call.starts is None:
            return list(map(range, lengths))
        starts = call.starts.tolist()
        for start, length in zip(starts, lengths, strict=True):
            checks.require_within("starts", [start], length, "the sequence's length")
        return list(map(range, starts, lengths))
    if call.block_table is None:
        slots = [range(*pair) for pair in pairwise(_bounds("cu_seqlens_k", call.key_bounds, call.capacity))]
    else:
        lengths = call.key_bounds.diff().tolist()
        checks.require_within("cu_seqlens_k.diff()", lengths, call.capacity, "the cache's capacity")
        slots = list(map(range, lengths))
    for b, used in enumerate([] if call.lengths is None else call.lengths.tolist()):
        checks.require_within("seqused_k", [used], len(slots[b]), "the keys within the sequence's bounds")
        slots[b] = slots[b][:used]
    return slots


def _bounds(name: str, bounds: Tensor, total: int) -> list[int]:
    values = bounds.tolist()
    checks.require_within(name, values, total, "the number of rows")
    if values != sorted(values):
        raise ValueError(f"{name} is {values!r:.80}; it must never fall, being a running sum of the lengths")
    return values


def _attend(sequence: Sequence, program: Program | None) -> list[Tensor]:
    call = sequence.call
    if call.q.numel() == 0:
        return call._replace(query_bounds=None, heads_first_out=False).empty_outputs()
    return _joined([_attend_chunk(call, chunk) for chunk in _chunks(sequence, program)], 1, 2)


def _chunks(sequence: Sequence, program: Program | None) -> Iterator[Chunk]:
    queries = sequence.call.queries
    for first in range(0, queries, QUERIES_AT_ONCE):
        yield _chunk(sequence.call, range(first, min(first + QUERIES_AT_ONCE, queries)), sequence.number, program)


def _chunk(call: AttentionCall, rows: range, first_sequence: int, program: Program | None) -> Chunk:
    queries, keys = call.q.shape[1], call.k.shape[1]
    left = keys if call.left is None else min(call.left, keys)
    right = queries if call.right is None else min(call.right, queries)
    places = _moved(rows, keys - queries)  # among the keys
    seen = range(max(places.start - left, 0), max(min(places.stop + right, keys), 0))
    q, k, v = _heads_first(call, call.q, rows), _heads_first(call, call.k, seen), _heads_first(call, call.v, seen)

    functions = visible = None  # a single query sees all of `seen`
    if len(rows) > 1:
        key, place = (torch.arange(indices.start, indices.stop, device=q.device) for indices in (seen, places))
        distance = key - place[:, None]
        visible = (distance >= -left) & (distance <= right)
    if program is not None and len(seen):
        inputs = *_indices(call, first_sequence, rows, seen), torch.full((), keys - queries, device=q.device)
        functions = Evaluation(program, call.function_tensors, inputs, q.dtype)
        if (allowed := functions.visible()) is not None:
            allowed = allowed.expand(torch.broadcast_shapes(allowed.shape, (1, 1, len(rows), len(seen))))
            visible = allowed if visible is None else visible & allowed
    factors = dropout_factors(call, first_sequence, rows, seen) if call.dropout else None
    return Chunk(rows, seen, q, k, v, functions, visible, factors)


def _attend_chunk(call: AttentionCall, chunk: Chunk) -> list[Tensor]:
    _, _, q, k, v, functions, visible, factors = chunk
    only_hides = functions is None or functions.program.code.changed is None
    if only_hides and factors is None and call.sinks is None and q.is_cpu:
        out = _sdpa(q, k, v, visible, scale=call.softmax_scale, enable_gqa=True)
        lse = _logits(call, chunk).logsumexp(-1) if call.return_lse else None
    else:
        weights, lse = _softmax(call, chunk)
        out = (weights if factors is None else weights * factors) @ v.repeat_interleave(call.group, 1)
    out = (out if call.v_scale == 1 else out * call.v_scale).transpose(1, 2).to(call.q.dtype)
    return [out, lse] if call.return_lse and lse is not None else [out]


def _chunk_gradients(
    call: AttentionCall, chunk: Chunk, backward: BackwardCall, rows: range, learned: list[Tensor]
) -> list[Tensor]:
    """Of q, k and v. It adds to those of the `learned` tensors."""
    k, v = (x.repeat_interleave(call.group, 1) for x in (chunk.k, chunk.v))
    d_out, given_lse = _heads_first(call, backward.d_out, rows), backward.lse[..., rows.start : rows.stop]
    weights, lse = _softmax(call, chunk)
    # The row's own sums are the more exact. But if it has other keys elsewhere, only the given results know of them.
    has_more_keys = (given_lse - lse > 16 * torch.finfo(lse.dtype).eps * lse.abs().clamp(min=1))[..., None]
    weights = torch.where(has_more_keys, weights * (lse - given_lse).exp()[..., None], weights)
    dropped = weights if chunk.factors is None else weights * chunk.factors
    weighted = dropped * (d_out @ v.mT)
    given_delta = (_heads_first(call, backward.out, rows) * d_out).sum(3, keepdim=True)
    delta = torch.where(has_more_keys, given_delta, weighted.sum(3, keepdim=True))
    if backward.d_lse is not None:
        delta = delta - backward.d_lse[..., rows.start : rows.stop, None]
    d_scores = weighted - weights * delta
    if chunk.functions is not None:
        d_scores = chunk.functions.gradient(_scores(call, chunk), d_scores, learned)
    d_products = d_scores * call.softmax_scale
    dk, dv = (x.unflatten(1, (call.kv_heads, call.group)).sum(2) for x in (d_products.mT @ chunk.q, dropped.mT @ d_out))
    return [d_products @ k, dk, dv]


def _softmax(call: AttentionCall, chunk: Chunk) -> tuple[Tensor, Tensor]:
    """The keys' weights before dropout, and the log-sum-exp."""
    logits = _logits(call, chunk)
    lse = logits.logsumexp(-1)
    return logits.softmax(-1)[..., : len(chunk.seen)].masked_fill(lse.isneginf()[..., None], 0), lse


def _logits(call: AttentionCall, chunk: Chunk) -> Tensor:
    """A row's sink, if it has one, comes after its keys."""
    scores = _scores(call, chunk)
    if chunk.functions is not None:
        scores = chunk.functions.changed(scores)
    if chunk.visible is not None:
        scores = scores.where(chunk.visible, -torch.inf)
    if call.sinks is not None:
        scores = torch.cat([scores, call.sinks.to(scores.dtype)[:, None, None].expand(*scores.shape[:3], 1)], -1)
    return scores


def _scores(call: AttentionCall, chunk: Chunk) -> Tensor:
    return chunk.q @ chunk.k.repeat_interleave(call.group, 1).mT * call.softmax_scale


def _heads_first(call: AttentionCall, tensor: Tensor, rows: range) -> Tensor:
    if len(rows) < tensor.shape[1]:
        tensor = tensor[:, rows.start : rows.stop]
    return tensor.transpose(1, 2).to(call.wide_dtype)


def _moved(indices: range, by: int) -> range:
    return range(indices.start + by, indices.stop + by)


def _joined(results: list[list[Tensor]], out_axis: int, lse_axis: int) -> list[Tensor]:
    if len(results) == 1:
        return results[0]
    parts = zip(*results, strict=True)
    return [torch.cat(tensors, axis) for tensors, axis in zip(parts, (out_axis, lse_axis), strict=False)]
