"""The two shapes of a KV cache: (batch, capacity, heads, dim), or (pages, page_size, heads, dim) with a block table."""

import torch

from tilewright.ops import checks

WHOLE_ROW = 2**30  # as a page size: no slot lies past the first page
FP8, FP8_LARGEST = torch.float8_e4m3fn, 448.0


def check_dtypes(
    k: torch.Tensor, v: torch.Tensor, leader_name: str, leader: torch.Tensor, names: tuple[str, str]
) -> None:
    """Both are in the leader's dtype, or both in FP8."""
    checks.require_beside(names[0], k, leader_name, leader, (leader.dtype, FP8))
    checks.require_beside(names[1], v, leader_name, leader, (k.dtype,))


def checked_scale(name: str, scale: float, cache: torch.Tensor) -> float:
    """What the cache's numbers are multiplied by to give keys or values."""
    scale = checks.require_number(name, scale, 1e-15, 1e15)
    if scale != 1 and cache.dtype != FP8:
        raise ValueError(f"{name} is {scale}, but only a cache in {FP8} has scales, and this is {cache.dtype}")
    return scale


def as_bytes(cache: torch.Tensor) -> torch.Tensor:
    """As Triton kernels write it."""
    return cache.view(torch.uint8) if cache.dtype == FP8 else cache


def as_pairs(cache: torch.Tensor) -> torch.Tensor:
    """As they read it."""
    return cache.view(torch.int16) if cache.dtype == FP8 else cache


def comes_in_pairs(cache: torch.Tensor) -> bool:
    offsets = cache.shape[-1], cache.storage_offset(), *cache.stride()[:-1]
    return cache.stride(-1) == 1 and all(offset % 2 == 0 for offset in offsets)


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
