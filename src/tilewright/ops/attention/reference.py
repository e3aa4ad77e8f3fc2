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
from tilewright.ops.cache.reference import read

QUERIES_AT_ONCE = 512  # keeps the masks and scores linear in the length
_WORD = 2**32 - 1
_sdpa = torch._C._nn.scaled_dot_product_attention  # the name in `torch.nn.functional` may have been given our drop-in


class Sequence(NamedTuple):
    """Some of a call's sequences as a dense call, and where in the whole they lie."""

    call: AttentionCall
    number: int = 0  # of the first, on which dropout depends
    first_query: int = 0
    first_key: int = 0


class Chunk(NamedTuple):
    """Some queries and the keys that they may see, heads first and widened."""

    rows: range
    seen: range
    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor | None
    visible: Tensor | None
    factors: Tensor | None  # what dropout multiplies the weights by


def attention(*fields: Any) -> list[Tensor]:
    call = AttentionCall(*fields).checked().normalized()
    with torch._C._DisableAutocast():
        results = [_attend(sequence) for sequence in _sequences(call)]
    if not results:
        return call.empty_outputs()
    out, *lse = _joined(results, 1, 2) if call.packed else _joined(results, 0, 0)
    outputs = [(out.transpose(1, 2) if call.heads_first_out else out).contiguous(), *lse]
    # Detached, since autograd would not let the caller change a view in place.
    return [(x[0] if call.packed else x).detach() for x in outputs]


def gradients(backward: BackwardCall, given: AttentionCall, results: list[Tensor]) -> list[Tensor]:
    """Fills in dq, dk and dv, and returns the other gradients that are wanted."""
    call = given.normalized()
    backward = backward.normalized(call)
    dq, dk, dv = (x.new_zeros(x.shape, dtype=call.wide_dtype) for x in call[:3])
    d_mask = dq.new_zeros(call.mask.shape) if backward.wants_mask and call.mask is not None else None
    with torch._C._DisableAutocast():
        for sequence in _sequences(call):
            for chunk in _chunks(sequence):
                rows, seen = _moved(chunk.rows, sequence.first_query), _moved(chunk.seen, sequence.first_key)
                d_scores, *of_chunk = _chunk_gradients(sequence.call, chunk, backward, rows)
                for total, place, gradient in zip((dq, dk, dv), (rows, seen, seen), of_chunk, strict=True):
                    total[:, place.start : place.stop] += gradient.transpose(1, 2)
                if d_mask is not None:
                    block = _part(_part(d_mask, 2, rows), 3, seen)
                    block += d_scores.sum_to_size(block.shape)
    for result, total in zip(results, (dq, dk, dv), strict=True):
        by_rows(result, given.heads_first).copy_(total)
    return option_gradients(backward, call, d_mask)


def option_gradients(backward: BackwardCall, call: AttentionCall, d_scores: Tensor | None) -> list[Tensor]:
    """Of the sinks and the mask, if wanted. `d_scores` may still have axes along which the mask broadcasts."""
    found = []
    if backward.wants_sinks and call.sinks is not None:  # a sink is a key whose value is zero
        delta = (backward.out.to(call.wide_dtype) * backward.d_out).sum(3).mT
        if backward.d_lse is not None:
            delta = delta - backward.d_lse
        weights = (call.sinks[:, None] - backward.lse).exp()
        found.append((-weights * delta).masked_fill(backward.lse.isneginf(), 0).sum((0, 2)).to(call.sinks.dtype))
    if d_scores is not None and call.mask is not None:
        found.append(d_scores.sum_to_size(call.mask.shape).to(call.mask.dtype))
    return found


def dropout_factors(call: AttentionCall, first_sequence: int, queries: range, keys: range) -> Tensor:
    """0 or the gain, as (batch, heads, queries, keys). Queries and keys count from the start of their sequence."""
    assert call.seed is not None
    places = range(first_sequence, first_sequence + call.q.shape[0]), range(call.heads), queries, keys
    sequence, head, query, key = (
        (torch.arange(len(place), device=call.seed.device) + place.start)[(..., *(None,) * later_axes)]
        for place, later_axes in zip(places, (3, 2, 1, 0), strict=True)
    )
    low, high = call.seed & _WORD, call.seed >> 32 & _WORD
    row = _mixed(_mixed(_mixed(low ^ sequence & _WORD) ^ head) ^ _mixed(high ^ query)) | 1
    column = (key | 9) * DROPOUT_MIXERS[0] & _WORD
    column = column ^ column >> 15 | 1
    column = torch.where(key & 1 != 0, column * DROPOUT_STEP & _WORD, column)
    column = torch.where(key & 8 != 0, column * (DROPOUT_STEP**2 & _WORD) & _WORD, column)
    draw = (row * column & _WORD) >> (32 - DRAW_BITS)
    return (draw >= dropout_threshold(call.dropout)).to(call.wide_dtype) * dropout_gain(call.dropout)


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
        mask = None if call.mask is None else _part(_part(call.mask, 0, range(b, b + 1)), 3, slots)
        slopes = None if call.alibi_slopes is None else _part(call.alibi_slopes, 0, range(b, b + 1))
        q = call.q[:, bounds[b] : bounds[b + 1]] if call.packed else call.q[b : b + 1]
        dense = call._replace(q=q, k=k, v=v, mask=mask, alibi_slopes=slopes)
        yield Sequence(dense, b, bounds[b] if call.packed else 0, slots.start)
    if call.packed:
        yield _without_keys(call, range(bounds[-1], call.queries))


def _without_keys(call: AttentionCall, rows: range) -> Sequence:
    k, v = (x.new_zeros(1, 0, *x.shape[2:]) for x in (call.k, call.v))
    dense = call._replace(q=call.q[:, rows.start : rows.stop], k=k, v=v, alibi_slopes=None)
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


def _attend(sequence: Sequence) -> list[Tensor]:
    call = sequence.call
    if call.q.numel() == 0:
        return call._replace(query_bounds=None, heads_first_out=False).empty_outputs()
    return _joined([_attend_chunk(call, chunk) for chunk in _chunks(sequence)], 1, 2)


def _chunks(sequence: Sequence) -> Iterator[Chunk]:
    queries = sequence.call.queries
    for first in range(0, queries, QUERIES_AT_ONCE):
        yield _chunk(sequence.call, range(first, min(first + QUERIES_AT_ONCE, queries)), sequence.number)


def _chunk(call: AttentionCall, rows: range, first_sequence: int) -> Chunk:
    queries, keys = call.q.shape[1], call.k.shape[1]
    left = keys if call.left is None else min(call.left, keys)
    right = queries if call.right is None else min(call.right, queries)
    places = _moved(rows, keys - queries)  # among the keys
    seen = range(max(places.start - left, 0), max(min(places.stop + right, keys), 0))
    q, k, v = _heads_first(call, call.q, rows), _heads_first(call, call.k, seen), _heads_first(call, call.v, seen)

    bias = visible = None  # a single query sees all of `seen`
    if len(rows) > 1 or call.alibi_slopes is not None:
        key, place = (torch.arange(indices.start, indices.stop, device=q.device) for indices in (seen, places))
        distance = key - place[:, None]
        visible = (distance >= -left) & (distance <= right)
        if call.alibi_slopes is not None:
            bias = -call.alibi_slopes.to(q.dtype)[:, :, None, None] * distance.abs()
    if call.mask is not None:
        mask = _part(_part(call.mask, 2, rows), 3, seen)
        if mask.dtype == torch.bool:
            visible = mask if visible is None else visible & mask
        else:
            bias = mask.to(q.dtype) if bias is None else bias + mask
    factors = dropout_factors(call, first_sequence, rows, seen) if call.dropout else None
    return Chunk(rows, seen, q, k, v, bias, visible, factors)


def _attend_chunk(call: AttentionCall, chunk: Chunk) -> list[Tensor]:
    _, _, q, k, v, bias, visible, factors = chunk
    if bias is None and factors is None and call.softcap is None and call.sinks is None and q.is_cpu:
        out = _sdpa(q, k, v, visible, scale=call.softmax_scale, enable_gqa=True)
        lse = _logits(call, chunk).logsumexp(-1) if call.return_lse else None
    else:
        weights, lse = _softmax(call, chunk)
        out = (weights if factors is None else weights * factors) @ v.repeat_interleave(call.group, 1)
    out = (out if call.v_scale == 1 else out * call.v_scale).transpose(1, 2).to(call.q.dtype)
    return [out, lse] if call.return_lse and lse is not None else [out]


def _chunk_gradients(call: AttentionCall, chunk: Chunk, backward: BackwardCall, rows: range) -> list[Tensor]:
    """Of the masked scores, q, k and v."""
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
    d_products = d_scores * call.softmax_scale
    if call.softcap is not None:
        d_products *= 1 - (chunk.q @ k.mT * call.softmax_scale / call.softcap).tanh().square()
    dk, dv = (x.unflatten(1, (call.kv_heads, call.group)).sum(2) for x in (d_products.mT @ chunk.q, dropped.mT @ d_out))
    return [d_scores, d_products @ k, dk, dv]


def _softmax(call: AttentionCall, chunk: Chunk) -> tuple[Tensor, Tensor]:
    """The keys' weights before dropout, and the log-sum-exp."""
    logits = _logits(call, chunk)
    lse = logits.logsumexp(-1)
    return logits.softmax(-1)[..., : len(chunk.seen)].masked_fill(lse.isneginf()[..., None], 0), lse


def _logits(call: AttentionCall, chunk: Chunk) -> Tensor:
    """A row's sink, if it has one, comes after its keys."""
    scores = chunk.q @ chunk.k.repeat_interleave(call.group, 1).mT * call.softmax_scale
    if call.softcap is not None:
        scores = call.softcap * (scores / call.softcap).tanh()
    if chunk.bias is not None:
        scores = scores + chunk.bias
    if chunk.visible is not None:
        scores = scores.where(chunk.visible, -torch.inf)
    if call.sinks is not None:
        scores = torch.cat([scores, call.sinks.to(scores.dtype)[:, None, None].expand(*scores.shape[:3], 1)], -1)
    return scores


def _part(tensor: Tensor, axis: int, indices: range) -> Tensor:
    """An axis of size 1 stands for every index."""
    if tensor.shape[axis] == 1:
        return tensor.narrow(axis, 0, min(len(indices), 1))
    return tensor[(slice(None),) * axis + (slice(indices.start, indices.stop),)]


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
