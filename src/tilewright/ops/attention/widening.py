"""Prefill over an FP8 cache: the keys in use are widened into a temporary, which the CUDA kernels read as any cache.

Only the GPU knows the lengths, so the temporary has room for every sequence's capacity.
"""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from tilewright.ops.attention.call import BAD_INDEX, AttentionCall
from tilewright.ops.attention.general.tiles import packed_rows, used_keys
from tilewright.ops.cache import layout, paging
from tilewright.ops.cache.fp8 import widened
from tilewright.ops.cache.paging import locate, page_of
from tilewright.runtime.prepared import Launcher, Prepared
from tilewright.runtime.triton_kernel import follow_previous_kernel, steps, triton_kernel
from tilewright.runtime.triton_view import View, at, view

MEMORY_SHARE = 1 / 32  # of the card's, that the temporary may take
SLOTS_PER_STEP = 32
MOST_PROGRAMS = 16384  # many waves, since one sequence may have most of the keys, but quick to start if none has many
_indices = attrgetter("key_bounds", "lengths", "block_table")


def drawback(call: AttentionCall) -> str | None:
    size = call.sequences * call.capacity * call.kv_heads * (call.k.shape[3] + call.v.shape[3]) * call.q.element_size()
    fits = size <= MEMORY_SHARE * torch.cuda.get_device_properties(call.q.device).total_memory
    return None if fits else f"would need {size:,} bytes for the FP8 cache, widened"


def prepare(call: AttentionCall, prepare_wide: Callable[[AttentionCall], Launcher]) -> Launcher:
    shapes = [(call.sequences, call.capacity, *cache.shape[2:]) for cache in (call.k, call.v)]
    wide_k, wide_v = (call.q.new_empty(shape) for shape in shapes)
    attend = Prepared(lambda *fields: prepare_wide(AttentionCall(*fields)))
    fault, heads = BAD_INDEX.flag(call.q.device), call.sequences * call.kv_heads
    kernel = widen_cache.prepare(
        call.q.device,
        (heads, min(triton.cdiv(call.capacity, SLOTS_PER_STEP), triton.cdiv(MOST_PROGRAMS, heads))),
        wide_k=view(wide_k),
        wide_v=view(wide_v),
        k=view(layout.as_pairs(call.k)),
        v=view(layout.as_pairs(call.v)),
        key_bounds=call.key_bounds,
        lengths=call.lengths,
        fault=fault,
        **paging.arguments(call.k, None if call.block_table is None else call.block_table.contiguous()),
        sequences=call.sequences,
        kv_heads=call.kv_heads,
        v_scale=call.v_scale,
        DIM=call.k.shape[3],
        V_DIM=call.v.shape[3],
        BLOCK_DIM=triton.next_power_of_2(call.dim),
        SLOTS=SLOTS_PER_STEP,
    )

    def launch(*fields: Any) -> list[Tensor]:
        given = AttentionCall(*fields)
        k, v = (given.q.new_empty(size=shape) for shape in shapes)
        # Packed sequences lie in a cache only by a table, which here gives each a whole row.
        rows = torch.arange(len(k), dtype=torch.int32, device=k.device)[:, None] if given.packed else None
        key_bounds, lengths, table = (x if x is None else x.contiguous() for x in _indices(given))
        kernel(k, v, layout.as_pairs(given.k), layout.as_pairs(given.v), key_bounds, lengths, fault, table)
        wide = given._replace(k=k, v=v, block_table=rows, scale=given.softmax_scale, k_scale=1.0, v_scale=1.0)
        outputs: list[Tensor] = attend(*wide.normalized())
        return outputs

    return launch


@triton_kernel(lengths=["key_bounds", "lengths", "sequences", "kv_heads", *paging.LENGTHS])
def widen_cache(
    wide_k: View,
    wide_v: View,
    k: View,
    v: View,
    key_bounds: tl.tensor | None,
    lengths: tl.tensor | None,
    fault: tl.tensor,
    block_table: tl.tensor | None,
    table_stride: tl.tensor,
    pages: tl.tensor,
    capacity: tl.tensor,
    sequences: tl.tensor,
    kv_heads: tl.tensor,
    v_scale: float,
    PAGE_SIZE: tl.constexpr,
    DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    SLOTS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """K stays exact, since its scale joins the softmax's. V takes its scale here, in place of the output."""
    follow_previous_kernel(OVERLAP)
    sequence, head = tl.program_id(0) // kv_heads, tl.program_id(0) % kv_heads
    keys = capacity if key_bounds is None else packed_rows(key_bounds, sequence, sequences, capacity, True)[1]
    keys = used_keys(lengths, sequence, sequences, keys)
    pair, channel = tl.arange(0, BLOCK_DIM // 2)[None, :], tl.arange(0, BLOCK_DIM)[None, :]
    part, parts = tl.program_id(1), tl.num_programs(1)
    for turn in steps(0, tl.cdiv(tl.cdiv(keys, SLOTS) - part, parts), 1):
        slots = (turn * parts + part) * SLOTS + tl.arange(0, SLOTS)[:, None]
        wanted = slots < keys
        outer = page_of(sequence, slots, wanted, block_table, table_stride, PAGE_SIZE)
        inner, exists = locate(outer, slots, wanted, pages, PAGE_SIZE)
        tl.store(fault + tl.zeros_like(slots), 1, wanted & ~exists)
        k_pairs = tl.load(at(k, (outer, inner, head, pair)), exists & (pair < DIM // 2), other=0)
        v_pairs = tl.load(at(v, (outer, inner, head, pair)), exists & (pair < V_DIM // 2), other=0)
        k_tile, v_tile = tl.interleave(*widened(k_pairs)), tl.interleave(*widened(v_pairs))
        index = sequence, slots, head, channel
        tl.store(at(wide_k, index), k_tile.to(tl.float32), wanted & (channel < DIM))
        tl.store(at(wide_v, index), v_tile.to(tl.float32) * v_scale, wanted & (channel < V_DIM))
