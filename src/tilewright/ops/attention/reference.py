import torch
import torch.nn.functional as F

from tilewright.ops import checks
from tilewright.ops.attention import problem
from tilewright.ops.cache import layout
from tilewright.ops.cache.reference import read

QUERIES_AT_ONCE = 512  # keeps the masks and scores linear in the length


def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    scale: float | None,
    left: int | None,
    right: int | None,
    return_lse: bool,
    config: list[int] | None,  # picks a GPU kernel, so there is nothing for it to change here
) -> list[torch.Tensor]:
    problem.check_tensors(q, k, v)
    return _attend(q, k, v, scale, left, right, return_lse)


def attention_cached(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    lengths: torch.Tensor,
    block_table: torch.Tensor | None,
    scale: float | None,
    left: int | None,
    right: int | None,
    return_lse: bool,
) -> list[torch.Tensor]:
    on_host = lengths.tolist()
    checks.require_within("lengths", on_host, layout.capacity(k_cache, block_table), "the cache's capacity")
    results = []
    for b, length in enumerate(on_host):
        k, v = read(k_cache, v_cache, block_table, b, length)
        results.append(_attend(q[b : b + 1], k, v, scale, left, right, return_lse))
    return _joined(results, 0, 0) if results else problem.empty_outputs(q, v_cache, return_lse)


def _attend(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    scale: float | None,
    left: int | None,
    right: int | None,
    return_lse: bool,
) -> list[torch.Tensor]:
    if q.numel() == 0:
        return problem.empty_outputs(q, v, return_lse)
    queries, keys = q.shape[1], k.shape[1]
    left = keys if left is None else min(left, keys)
    right = queries if right is None else min(right, queries)
    scale = problem.scale_or_default(scale, q)
    results = []
    for first in range(0, queries, QUERIES_AT_ONCE):
        chunk = _rows(q, range(first, min(first + QUERIES_AT_ONCE, queries)))
        places = range(first + keys - queries, first + keys - queries + chunk.shape[2])  # among the keys
        seen = range(max(places.start - left, 0), max(min(places.stop + right, keys), 0))
        visible = None  # a lone query sees all of `seen`
        if len(places) > 1:
            distance = torch.arange(seen.start, seen.stop) - torch.arange(places.start, places.stop)[:, None]
            visible = (distance >= -left) & (distance <= right)
        k_seen, v_seen = _rows(k, seen), _rows(v, seen)
        out = F.scaled_dot_product_attention(chunk, k_seen, v_seen, visible, scale=scale, enable_gqa=True)
        results.append([out.transpose(1, 2).to(q.dtype).contiguous()])
        if return_lse:
            scores = chunk @ k_seen.repeat_interleave(q.shape[2] // k.shape[2], 1).mT * scale
            results[-1].append((scores if visible is None else scores.where(visible, -torch.inf)).logsumexp(-1))
    return _joined(results, 1, 2)


def _rows(tensor: torch.Tensor, rows: range) -> torch.Tensor:
    """As SDPA takes them: heads first."""
    if len(rows) < tensor.shape[1]:
        tensor = tensor[:, rows.start : rows.stop]
    return tensor.transpose(1, 2).float()


def _joined(results: list[list[torch.Tensor]], out_axis: int, lse_axis: int) -> list[torch.Tensor]:
    if len(results) == 1:
        return results[0]
    return [
        torch.cat(parts, axis) for parts, axis in zip(zip(*results, strict=True), (out_axis, lse_axis), strict=False)
    ]
