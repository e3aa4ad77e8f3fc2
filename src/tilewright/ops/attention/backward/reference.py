from typing import Any

import torch

from tilewright.ops.attention import reference as forward
from tilewright.ops.attention.backward import problem
from tilewright.ops.attention.call import Call
from tilewright.ops.attention.reference import Chunk, heads_first, part


def gradients(*arguments: Any) -> list[torch.Tensor]:
    backward = problem.described(*arguments)
    call, d_out = backward.call, backward.d_out
    d_lse = torch.zeros_like(backward.lse) if backward.d_lse is None else backward.d_lse
    dq, dk, dv = (x.new_zeros(x.shape, dtype=torch.float32) for x in call[:3])
    d_mask = dq.new_zeros(call.mask.shape) if backward.wants_mask and call.mask is not None else None
    for number, (sequence, first_query, first_key) in enumerate(_sequences(call)):
        for chunk in forward.chunks(sequence, number):
            rows, seen = _moved(chunk.rows, first_query), _moved(chunk.seen, first_key)
            d_scores, *of_chunk = _of_chunk(sequence, chunk, heads_first(d_out, rows), part(d_lse, 2, rows))
            for total, place, gradient in zip((dq, dk, dv), (rows, seen, seen), of_chunk, strict=True):
                part(total, 1, place).add_(gradient.transpose(1, 2))
            if d_mask is not None:
                block = part(part(d_mask, 2, rows), 3, seen)
                block += d_scores.sum_to_size(block.shape)
    return problem.results(backward, [x.to(call.q.dtype) for x in (dq, dk, dv)], d_mask)


def _sequences(call: Call) -> list[tuple[Call, int, int]]:
    """Dense calls, each with where its queries and its keys begin. What lies past the last bound is in none."""
    if call.query_bounds is None or call.key_bounds is None:
        return [(call, 0, 0)]
    starts = call.query_bounds[:-1].tolist(), call.key_bounds[:-1].tolist()
    return list(zip(forward.sequences(call), *starts, strict=False))


def _of_chunk(call: Call, chunk: Chunk, d_out: torch.Tensor, d_lse: torch.Tensor) -> list[torch.Tensor]:
    """The gradients of the masked scores, q, k and v."""
    k, v = (x.repeat_interleave(call.group, 1) for x in (chunk.k, chunk.v))
    weights, _ = forward.softmax(call, chunk)
    dropped = weights if chunk.factors is None else weights * chunk.factors
    weighted = dropped * (d_out @ v.mT)
    d_scores = weighted - weights * (weighted.sum(3, keepdim=True) - d_lse[..., None])
    d_products = d_scores * call.softmax_scale
    if call.softcap is not None:
        d_products *= 1 - (chunk.q @ k.mT * call.softmax_scale / call.softcap).tanh().square()
    dk, dv = (
        x.unflatten(1, (call.k.shape[2], call.group)).sum(2) for x in (d_products.mT @ chunk.q, dropped.mT @ d_out)
    )
    return [d_scores, d_products @ k, dk, dv]


def _moved(indices: range, by: int) -> range:
    return range(indices.start + by, indices.stop + by)
