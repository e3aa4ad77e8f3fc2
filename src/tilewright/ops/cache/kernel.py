import torch
import triton
import triton.language as tl

from tilewright.ops.cache import paging
from tilewright.ops.cache.paging import locate, page_of
from tilewright.runtime.triton_kernel import follow_previous_kernel, triton_kernel
from tilewright.runtime.triton_view import View, at, view

ELEMENTS_PER_PROGRAM = 1024


def launch(
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    starts: torch.Tensor,
    block_table: torch.Tensor | None,
) -> None:
    batch, tokens, heads, dim = k.shape
    block_dim = triton.next_power_of_2(max(dim, v.shape[3], 1))
    block_heads = max(1, ELEMENTS_PER_PROGRAM // block_dim)
    append_to_cache.launch(
        k.device,
        (batch * tokens, triton.cdiv(heads, block_heads)),
        *map(view, (k_cache, v_cache, k, v)),
        starts.contiguous(),
        tokens,
        heads,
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
    k: View,
    v: View,
    starts: tl.tensor,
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

    slot = tl.load(starts + sequence).to(tl.int64) + token
    fits = (slot >= 0) & (slot < capacity)
    outer = page_of(sequence, slot, fits, block_table, table_stride, PAGE_SIZE)
    inner, fits = locate(outer, slot, fits, pages, PAGE_SIZE)
    tl.store(at(k_cache, (outer, inner, head, channel)), keys, mask=in_k & fits)
    tl.store(at(v_cache, (outer, inner, head, channel)), values, mask=in_v & fits)
