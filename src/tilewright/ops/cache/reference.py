"""On a CPU the indices are at hand, so they are all checked before a cache is read or written."""

import torch

from tilewright.ops import checks
from tilewright.ops.cache import layout


def append_to_cache(
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    starts: torch.Tensor,
    block_table: torch.Tensor | None,
    k_scale: float = 1.0,
    v_scale: float = 1.0,
) -> None:
    tokens, page_size = k.shape[1], k_cache.shape[1]
    sequences = (starts >= 0).nonzero()[:, 0]
    for start in starts[sequences].tolist():
        require_room(start, tokens, layout.capacity(k_cache, block_table))
    pages, slots = sequences[:, None], starts[sequences, None] + torch.arange(tokens, device=starts.device)
    if block_table is not None:
        pages = block_table[pages, slots // page_size]
        _require_pages(pages.flatten().tolist(), k_cache, block_table)
    store(k_cache, v_cache, (pages, slots % page_size), k[sequences], v[sequences], k_scale, v_scale)


def store(
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    index: tuple[torch.Tensor, ...],
    k: torch.Tensor,
    v: torch.Tensor,
    k_scale: float = 1.0,
    v_scale: float = 1.0,
) -> None:
    """Every write to a cache on a CPU, as `store.store` is on a GPU."""
    for cache, x, scale in ((k_cache, k, k_scale), (v_cache, v, v_scale)):
        if cache.dtype == layout.FP8:
            cache[index] = (x.float() / scale).clamp(-layout.FP8_LARGEST, layout.FP8_LARGEST).to(layout.FP8)
        else:
            cache[index] = x


def read(
    k_cache: torch.Tensor, v_cache: torch.Tensor, block_table: torch.Tensor | None, sequence: int, slots: range
) -> list[torch.Tensor]:
    """K and V in these slots of one sequence, each as a batch of one."""
    if block_table is None:
        return [cache[sequence : sequence + 1, slots.start : slots.stop] for cache in (k_cache, v_cache)]
    pages = block_table[sequence, : -(-slots.stop // k_cache.shape[1])].tolist() if slots.stop > 0 else []
    _require_pages(pages, k_cache, block_table)
    in_order = pages and pages == list(range(pages[0], pages[0] + len(pages)))
    selection = slice(pages[0], pages[-1] + 1) if in_order else pages  # a slice copies nothing
    return [cache[None, selection].flatten(1, 2)[:, slots.start : slots.stop] for cache in (k_cache, v_cache)]


def require_room(start: int, tokens: int, capacity: int) -> None:
    if start < 0 or start + tokens > capacity:
        raise ValueError(f"starts holds {start}; {tokens} tokens from there do not fit a cache of capacity {capacity}")


def _require_pages(pages: list[int], cache: torch.Tensor, block_table: torch.Tensor) -> None:
    name = "block_table" if block_table.shape[1] > 1 else "cache_indices or block_table"
    checks.require_within(name, pages, cache.shape[0] - 1, "the cache's last page or row")
