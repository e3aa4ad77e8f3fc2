"""The two shapes of a KV cache: (batch, capacity, heads, dim), or (pages, page_size, heads, dim) with a block table."""

import torch

from tilewright.ops import checks

WHOLE_ROW = 2**30  # as a page size: no slot lies past the first page


def check_cache(
    k: torch.Tensor,
    v: torch.Tensor,
    block_table: torch.Tensor | None,
    batch: int | None,
    k_name: str = "k_cache",
    v_name: str = "v_cache",
) -> None:
    if block_table is None:
        checks.require_shape(k_name, k, batch=batch, capacity=None, kv_heads=None, dim=None)
        outer = {"batch": k.shape[0], "capacity": k.shape[1]}
    else:
        checks.require_beside("block_table", block_table, k_name, k, checks.INDICES)
        checks.require_shape("block_table", block_table, batch=batch, pages_per_sequence=None)
        checks.require_shape(k_name, k, pages=None, page_size=None, kv_heads=None, dim=None)
        if not _is_power_of_two(k.shape[1]):
            raise ValueError(f"{k_name} has pages of {k.shape[1]} tokens; the page size must be a power of two")
        outer = {"pages": k.shape[0], "page_size": k.shape[1]}
    checks.require_shape(v_name, v, **outer, kv_heads=k.shape[2], v_dim=None)


def checked_table(
    k: torch.Tensor, v: torch.Tensor, block_table: torch.Tensor | None, cache_indices: torch.Tensor | None, batch: int
) -> torch.Tensor | None:
    """From here on, `cache_indices` is a block table that gives each sequence one page: a whole row of the cache."""
    if cache_indices is None:
        check_cache(k, v, block_table, batch)
        return block_table
    if block_table is not None:
        raise ValueError("cache_indices cannot go with block_table; pass block_table[cache_indices] instead")
    check_cache(k, v, None, None)
    checks.require_beside("cache_indices", cache_indices, "k_cache", k, checks.INDICES)
    checks.require_shape("cache_indices", cache_indices, batch=batch)
    return cache_indices[:, None]


def page_size(cache: torch.Tensor, block_table: torch.Tensor | None) -> int:
    """What a kernel is compiled for: 0 without a table, else a power of two."""
    if block_table is None:
        return 0
    return WHOLE_ROW if block_table.shape[1] == 1 else cache.shape[1]


def capacity(cache: torch.Tensor, block_table: torch.Tensor | None) -> int:
    """The most tokens that one sequence can hold."""
    return cache.shape[1] * (1 if block_table is None else block_table.shape[1])


def _is_power_of_two(size: int) -> bool:
    return size > 0 and size & (size - 1) == 0
