"""Writing keys and values into a cache on a GPU: `store`, for any kernel, and `append_to_cache`'s own."""

import torch
import triton
import triton.language as tl

from tilewright.ops.cache import fp8, layout, paging
from tilewright.ops.cache.paging import locate, page_of
from tilewright.runtime.faults import Fault
from tilewright.runtime.triton_kernel import follow_previous_kernel, triton_kernel
from tilewright.runtime.triton_view import View, at, view

ELEMENTS_PER_PROGRAM = 1024
NO_SLOT = Fault(
    "append_to_cache dropped a token: starts put it past the cache's end, "
    "or block_table or cache_indices named a page or row that does not exist"
)


@triton.jit
def store(
    k_cache: View,
    v_cache: View,
    scales: tl.tuple,
    index: tl.tuple,
    k: tl.tensor,
    v: tl.tensor,
    in_k: tl.tensor,
    in_v: tl.tensor,
) -> None:
    """Every write to a cache, which rounds to the cache's dtype here. The masks must keep `index` inside it."""
    if k_cache.base.dtype.element_ty == tl.uint8:
        k, v = fp8.rounded(k, scales[0]), fp8.rounded(v, scales[1])
    tl.store(at(k_cache, index), k, in_k)
    tl.store(at(v_cache, index), v, in_v)


def launch(
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    starts: torch.Tensor,
    block_table: torch.Tensor | None,
    k_scale: float = 1.0,
    v_scale: float = 1.0,
) -> None:
    batch, tokens, heads, dim = k.shape
    block_dim = triton.next_power_of_2(max(dim, v.shape[3], 1))
    block_heads = max(1, ELEMENTS_PER_PROGRAM // block_dim)
    append_to_cache.launch(
        k.device,
        (batch * tokens, triton.cdiv(heads, block_heads)),
        k_cache=view(layout.as_bytes(k_cache)),
        v_cache=view(layout.as_bytes(v_cache)),
        scales=(k_scale, v_scale),
        k=view(k),
        v=view(v),
        starts=starts.contiguous(),
        fault=NO_SLOT.flag(k.device),
        tokens=tokens,
        heads=heads,
        **paging.arguments(k_cache, block_table),
        DIM=dim,
        V_DIM=v.shape[3],
        BLOCK_HEADS=block_heads,
        BLOCK_DIM=block_dim,
    )


@triton_kernel(lengths=["starts", "tokens", "heads", *paging.LENGTHS])
def append_to_cache(
    k_cache: View,
    v_cache: View,
    scales: tl.tuple,
    k: View,
    v: View,
    starts: tl.tensor,
    fault: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    block_table: tl.tensor | None,
    table_stride: tl.tensor,
    pages: tl.tensor,
    capacity: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    follow_previous_kernel(OVERLAP)
    sequence, token = tl.program_id(0) // tokens, tl.program_id(0) % tokens
    head = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    channel = tl.arange(0, BLOCK_DIM)[None, :]
    in_k, in_v = (head < heads) & (channel < DIM), (head < heads) & (channel < V_DIM)
    keys = tl.load(at(k, (sequence, token, head, channel)), mask=in_k)
    values = tl.load(at(v, (sequence, token, head, channel)), mask=in_v)

    start = tl.load(starts + sequence).to(tl.int64)
    wanted, slot = start >= 0, start + token
    fits = wanted & (start < capacity - token)  # `slot` may have overflowed
    outer = page_of(sequence, slot, fits, block_table, table_stride, PAGE_SIZE)
    inner, fits = locate(outer, slot, fits, pages, PAGE_SIZE)
    store(k_cache, v_cache, scales, (outer, inner, head, channel), keys, values, in_k & fits, in_v & fits)
    tl.store(fault, 1, wanted & ~fits)
