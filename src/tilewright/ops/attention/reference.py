from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from tilewright.ops import checks
from tilewright.ops.attention import dropout, problem
from tilewright.ops.attention.call import Call
from tilewright.ops.cache.reference import read

QUERIES_AT_ONCE = 512  # keeps the masks and scores linear in the length


class Chunk(NamedTuple):
    """Some queries and the keys that they may see, heads first and in float32."""

    rows: range
    seen: range
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    bias: torch.Tensor | None
    visible: torch.Tensor | None
    factors: torch.Tensor | None  # what dropout multiplies the weights by


def attention(*arguments: Any) -> list[torch.Tensor]:
    call = problem.checked(Call(*arguments))
    if not call.ragged:
        return _attend(call)
    results = [_attend(sequence, b) for b, sequence in enumerate(sequences(call))]
    if not results:
        return problem.empty_outputs(call)
    return _joined(results, 1, 2) if call.packed else _joined(results, 0, 0)


def sequences(call: Call) -> Iterator[Call]:
    """Each as a dense call of its own, after all the indices have been checked."""
    rows = [] if call.query_bounds is None else spans("cu_seqlens_q", call.query_bounds, call.q.shape[1])
    for b, slots in enumerate(_slots(call)):
        k, v = read(
            call.k, call.v, call.block_table, b if call.block_table is not None or not call.packed else 0, slots
        )
        mask = None if call.mask is None else part(part(call.mask, 0, range(b, b + 1)), 3, slots)
        slopes = None if call.alibi_slopes is None else part(call.alibi_slopes, 0, range(b, b + 1))
        q = call.q[:, rows[b].start : rows[b].stop] if call.packed else call.q[b : b + 1]
        yield call._replace(q=q, k=k, v=v, mask=mask, alibi_slopes=slopes)
    if call.packed:  # rows past the last sequence see no key
        padding = call.q[:, rows[-1].stop if rows else 0 :]
        k, v = (x.new_zeros(1, 0, *x.shape[2:]) for x in (call.k, call.v))
        yield call._replace(q=padding, k=k, v=v, alibi_slopes=None)


def _slots(call: Call) -> list[range]:
    """Where each sequence's keys lie."""
    if call.key_bounds is not None and call.block_table is None:
        return spans("cu_seqlens_k", call.key_bounds, call.capacity)
    if call.key_bounds is not None:
        name, lengths = "cu_seqlens_k.diff()", call.key_bounds.diff().tolist()
    else:
        assert call.lengths is not None
        name, lengths = "lengths", call.lengths.tolist()
    checks.require_within(name, lengths, call.capacity, "the cache's capacity")
    if call.starts is None:
        return list(map(range, lengths))
    starts = call.starts.tolist()
    for start, length in zip(starts, lengths, strict=True):
        checks.require_within("starts", [start], length, "the sequence's length")
    return list(map(range, starts, lengths))


def spans(name: str, bounds: torch.Tensor, total: int) -> list[range]:
    values = bounds.tolist()
    checks.require_within(name, values, total, "the number of rows")
    if values[0] != 0 or values != sorted(values):
        raise ValueError(f"{name} is {values!r:.80}; it must start at 0 and never fall: a running sum of the lengths")
    return [range(start, stop) for start, stop in pairwise(values)]


def _attend(call: Call, first_sequence: int = 0) -> list[torch.Tensor]:
    if call.q.numel() == 0:
        return problem.empty_outputs(call)
    return _joined([_attend_chunk(call, chunk) for chunk in chunks(call, first_sequence)], 1, 2)


def chunks(call: Call, first_sequence: int) -> Iterator[Chunk]:
    """Of a dense call. Dropout depends on the number that its first sequence has in the whole."""
    queries = call.q.shape[1]
    for first in range(0, queries, QUERIES_AT_ONCE):
        yield _chunk(call, range(first, min(first + QUERIES_AT_ONCE, queries)), first_sequence)


def _chunk(call: Call, rows: range, first_sequence: int) -> Chunk:
    queries, keys = call.q.shape[1], call.k.shape[1]
    left = keys if call.left is None else min(call.left, keys)
    right = queries if call.right is None else min(call.right, queries)
    places = range(rows.start + keys - queries, rows.stop + keys - queries)  # among the keys
    seen = range(max(places.start - left, 0), max(min(places.stop + right, keys), 0))
    q, k, v = heads_first(call.q, rows), heads_first(call.k, seen), heads_first(call.v, seen)

    bias = visible = None  # a lone query sees all of `seen`
    if len(rows) > 1 or call.alibi_slopes is not None:
        distance = torch.arange(seen.start, seen.stop) - torch.arange(places.start, places.stop)[:, None]
        visible = (distance >= -left) & (distance <= right)
        if call.alibi_slopes is not None:
            bias = -call.alibi_slopes.float()[:, :, None, None] * distance.abs()
    if call.mask is not None:
        mask = part(part(call.mask, 2, rows), 3, seen)
        if mask.dtype == torch.bool:
            visible = mask if visible is None else visible & mask
        else:
            bias = mask.float() if bias is None else bias + mask
    factors = dropout.factors(call, first_sequence, rows, seen) if call.dropout else None
    return Chunk(rows, seen, q, k, v, bias, visible, factors)


def _attend_chunk(call: Call, chunk: Chunk) -> list[torch.Tensor]:
    _, _, q, k, v, bias, visible, factors = chunk
    if bias is None and factors is None and call.softcap is None and call.sinks is None:  # as much as SDPA knows
        out = F.scaled_dot_product_attention(q, k, v, visible, scale=call.softmax_scale, enable_gqa=True)
        lse = _logits(call, chunk).logsumexp(-1) if call.return_lse else None
    else:
        weights, lse = softmax(call, chunk)
        out = (weights if factors is None else weights * factors) @ v.repeat_interleave(call.group, 1)
    out = out.transpose(1, 2).to(call.q.dtype).contiguous()
    return [out, lse] if call.return_lse and lse is not None else [out]


def softmax(call: Call, chunk: Chunk) -> tuple[torch.Tensor, torch.Tensor]:
    """The keys' weights before dropout, and the log-sum-exp."""
    logits = _logits(call, chunk)
    lse = logits.logsumexp(-1)
    return logits.softmax(-1)[..., : len(chunk.seen)].masked_fill(lse.isneginf()[..., None], 0), lse


def _logits(call: Call, chunk: Chunk) -> torch.Tensor:
    """A row's sink, if it has one, comes after its keys."""
    scores = chunk.q @ chunk.k.repeat_interleave(call.group, 1).mT * call.softmax_scale
    if call.softcap is not None:
        scores = call.softcap * (scores / call.softcap).tanh()
    if chunk.bias is not None:
        scores = scores + chunk.bias
    if chunk.visible is not None:
        scores = scores.where(chunk.visible, -torch.inf)
    if call.sinks is not None:
        scores = torch.cat([scores, call.sinks.float()[:, None, None].expand(*scores.shape[:3], 1)], -1)
    return scores


def part(tensor: torch.Tensor, axis: int, indices: range) -> torch.Tensor:
    """An axis of size 1 stands for every index."""
    if tensor.shape[axis] == 1:
        return tensor.narrow(axis, 0, min(len(indices), 1))
    return tensor[(slice(None),) * axis + (slice(indices.start, indices.stop),)]


def heads_first(tensor: torch.Tensor, rows: range) -> torch.Tensor:
    if len(rows) < tensor.shape[1]:
        tensor = tensor[:, rows.start : rows.stop]
    return tensor.transpose(1, 2).float()


def _joined(results: list[list[torch.Tensor]], out_axis: int, lse_axis: int) -> list[torch.Tensor]:
    if len(results) == 1:
        return results[0]
    return [
        torch.cat(parts, axis) for parts, axis in zip(zip(*results, strict=True), (out_axis, lse_axis), strict=False)
    ]
