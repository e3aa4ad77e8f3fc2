"""How Triton kernels find a token in a cache of either shape."""

from typing import Any

import torch
import triton
import triton.language as tl

from tilewright.ops.cache import layout

LENGTHS = ["block_table", "table_stride", "pages", "capacity"]


def arguments(cache: torch.Tensor, block_table: torch.Tensor | None) -> dict[str, Any]:
    """What a kernel takes by these names and hands on to `page_of` and `locate`."""
    if block_table is not None and block_table.stride(1) != 1:
        block_table = block_table.contiguous()
    return {
        "block_table": block_table,
        "table_stride": 0 if block_table is None else block_table.stride(0),
        "pages": cache.shape[0],
        "capacity": layout.capacity(cache, block_table),
        "PAGE_SIZE": layout.page_size(cache, block_table),
    }


@triton.jit
def page_of(
    sequence: tl.tensor,
    slots: tl.tensor,
    wanted: tl.tensor,
    block_table: tl.tensor | None,
    table_stride: tl.tensor,
    PAGE_SIZE: tl.constexpr,
) -> tl.tensor:
    """The cache's first index for these slots. Apart from `locate`, so that a loop can read it a step ahead."""
    if block_table is None:
        outer = sequence
    else:
        outer = tl.load(block_table + sequence.to(tl.int64) * table_stride + slots // PAGE_SIZE, mask=wanted, other=0)
    return outer


@triton.jit
def locate(
    outer: tl.tensor, slots: tl.tensor, wanted: tl.tensor, pages: tl.tensor, PAGE_SIZE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The cache's second index for these slots, and which of the wanted ones lie on a page that exists."""
    if PAGE_SIZE:
        slots, wanted = slots % PAGE_SIZE, wanted & (outer >= 0) & (outer < pages)
    return slots, wanted
