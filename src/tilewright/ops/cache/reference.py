"""On a CPU the indices are at hand, so a cache is read and written as slices, after they are all checked."""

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
) -> None:
    tokens, page_size = k.shape[1], k_cache.shape[1]
    copies = []
    for sequence, start in enumerate(starts.tolist()):
        require_room(start, tokens, layout.capacity(k_cache, block_table))
        if block_table is None:
            copies.append(((sequence, slice(start, start + tokens)), (sequence, slice(None))))
            continue
        done = 0
        for page in _pages(k_cache, block_table, sequence, start, start + tokens):
            first = (start + done) % page_size
            count = min(page_size - first, tokens - done)
            copies.append(((page, slice(first, first + count)), (sequence, slice(done, done + count))))
            done += count
    for destination, source in copies:
        k_cache[destination] = k[source]
        v_cache[destination] = v[source]


def read(
    k_cache: torch.Tensor, v_cache: torch.Tensor, block_table: torch.Tensor | None, sequence: int, slots: range
) -> list[torch.Tensor]:
    """K and V in these slots of one sequence, each as a batch of one."""
    if block_table is None:
        return [cache[sequence : sequence + 1, slots.start : slots.stop] for cache in (k_cache, v_cache)]
    pages = _pages(k_cache, block_table, sequence, 0, slots.stop)
    in_order = pages and pages == list(range(pages[0], pages[0] + len(pages)))
    selection = slice(pages[0], pages[-1] + 1) if in_order else pages  # a slice copies nothing
    return [cache[None, selection].flatten(1, 2)[:, slots.start : slots.stop] for cache in (k_cache, v_cache)]


def require_room(start: int, tokens: int, capacity: int) -> None:
    if start < 0 or start + tokens > capacity:
        raise ValueError(f"starts holds {start}; {tokens} tokens from there do not fit a cache of capacity {capacity}")


def _pages(cache: torch.Tensor, block_table: torch.Tensor, sequence: int, start: int, stop: int) -> list[int]:
    page_size = cache.shape[1]
    pages = block_table[sequence, start // page_size : -(-stop // page_size)].tolist() if stop > start else []
    name = "block_table" if block_table.shape[1] > 1 else "cache_indices or block_table"
    checks.require_within(name, pages, cache.shape[0] - 1, "the cache's last page or row")
    return pages
