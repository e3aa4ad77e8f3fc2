"""The two shapes of a KV cache: (batch, capacity, heads, dim), or (pages, page_size, heads, dim) with a block table."""

import torch

from tilewright.ops import checks


def check_cache(k_cache: torch.Tensor, v_cache: torch.Tensor, block_table: torch.Tensor | None, batch: int) -> None:
    if block_table is None:
        checks.require_shape("k_cache", k_cache, batch=batch, capacity=None, kv_heads=None, dim=None)
        outer = {"batch": batch, "capacity": k_cache.shape[1]}
    else:
        checks.require_beside("block_table", block_table, "k_cache", k_cache, checks.INDICES)
        checks.require_shape("block_table", block_table, batch=batch, pages_per_sequence=None)
        checks.require_shape("k_cache", k_cache, pages=None, page_size=None, kv_heads=None, dim=None)
        page_size = k_cache.shape[1]
        if page_size == 0 or page_size & (page_size - 1):
            raise ValueError(f"k_cache has pages of {page_size} tokens; the page size must be a power of two")
        outer = {"pages": k_cache.shape[0], "page_size": page_size}
    checks.require_shape("v_cache", v_cache, **outer, kv_heads=k_cache.shape[2], v_dim=None)


def capacity(cache: torch.Tensor, block_table: torch.Tensor | None) -> int:
    """The most tokens that one sequence can hold."""
    return cache.shape[1] * (1 if block_table is None else block_table.shape[1])
