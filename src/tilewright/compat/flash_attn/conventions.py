"""flash-attn's ways of saying things, turned into ours. Versions 2 and 3 share them."""

import operator
from typing import Any

import torch
import torch.nn.functional as F

from tilewright.compat.arguments import number
from tilewright.ops import checks


def options(
    scale: float | None,
    causal: bool,
    window_size: Any,
    softcap: float,
    alibi_slopes: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    deterministic: bool = False,
) -> dict[str, Any]:
    """The keywords for our attention functions. Those left out let a plain call take a shorter way."""
    try:
        left, right = _side(window_size[0]), _side(window_size[1])
    except (TypeError, IndexError):
        raise TypeError(
            f"window_size is {window_size!r}; it must be two ints (left, right), with -1 for no bound"
        ) from None
    window = None if left is None and right is None else (left, right)
    given = {"scale": number(scale), "causal": bool(causal), "window": window}
    if softcap != 0 and checks.require_number("softcap", softcap := number(softcap)) > 0:
        given["softcap"] = softcap
    if alibi_slopes is not None:
        given["alibi_slopes"] = alibi_slopes
    if dropout_p != 0:
        given["dropout"] = number(dropout_p)
    if deterministic:
        given["deterministic"] = True
    return given


def _side(side: Any) -> Any:
    side = side if isinstance(side, (int, torch.SymInt)) else operator.index(side)
    return None if side < 0 else side


def longest(queries: Any, keys: Any) -> dict[str, Any]:
    """They only help to choose a kernel, which is not worth waiting for a tensor's value."""
    return {
        "max_seqlen_q": None if isinstance(queries, torch.Tensor) else queries,
        "max_seqlen_k": None if isinstance(keys, torch.Tensor) else keys,
    }


def unpacked(name: str, packed: torch.Tensor, **axes: int | None) -> tuple[torch.Tensor, ...]:
    checks.require_tensor(name, packed, (*checks.FLOATS, torch.float64))
    checks.require_shape(name, packed, **axes)
    return packed.unbind(-3)


def their_lse(lse: torch.Tensor) -> torch.Tensor:
    """flash-attn 2 marks a row that sees no key with +inf."""
    return lse.masked_fill(lse.isneginf(), torch.inf)


def bounds_of(lengths: torch.Tensor) -> torch.Tensor:
    return F.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))


def places(bounds: torch.Tensor, total: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Each packed token's sequence, and its place in that. Tokens outside the bounds get the place -1."""
    tokens = torch.arange(total, device=bounds.device, dtype=bounds.dtype)
    sequences = torch.bucketize(tokens, bounds[1:-1].contiguous(), right=True)
    return sequences, torch.where((tokens >= bounds[0]) & (tokens < bounds[-1]), tokens - bounds[sequences], -1)


def in_our_pages(k: torch.Tensor, v: torch.Tensor, table: torch.Tensor | None) -> tuple[Any, Any, Any]:
    """The kernels need a page size that is a power of two, so any other page is viewed as several smaller ones."""
    if table is None or not all(isinstance(x, torch.Tensor) and x.dim() == 4 for x in (k, v)):
        return k, v, table
    pages, size = k.shape[:2]
    small = operator.index(size) & -operator.index(size)
    if small == size or pages == 0:
        return k, v, table
    checks.require_beside("block_table", table, "the cache", k, checks.INDICES)
    checks.require_shape("block_table", table, batch=None, pages_per_sequence=None)
    checks.require_shape("v", v, pages=pages, page_size=size, kv_heads=None, v_dim=None)
    parts, step = size // small, k.stride(0) // max(small * k.stride(1), 1)  # more than `parts`, if pages lie apart
    if any(x.stride(0) != step * small * x.stride(1) for x in (k, v)):
        raise ValueError(f"pages of {size} tokens must lie a multiple of {small} tokens apart, alike in k and v")

    def split(cache: torch.Tensor) -> torch.Tensor:
        if step == parts:
            return cache.view(pages * parts, small, *cache.shape[2:])
        shape = ((pages - 1) * step + parts, small, *cache.shape[2:])
        return cache.as_strided(shape, (small * cache.stride(1), *cache.stride()[1:]))

    within = torch.arange(parts, device=table.device, dtype=table.dtype)
    return split(k), split(v), (table[:, :, None] * step + within).flatten(1)
