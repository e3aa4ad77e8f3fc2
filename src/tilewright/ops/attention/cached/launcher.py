from typing import NamedTuple

import torch
import triton

from tilewright.hardware.gpus import KB, Gpu
from tilewright.ops.attention import problem
from tilewright.ops.attention.cached import kernel
from tilewright.ops.cache import paging
from tilewright.runtime.device import gpu_of
from tilewright.runtime.triton_view import view

MOST_SPLITS = 64
FEWEST_KEYS_PER_SPLIT = 128
PROGRAMS_PER_SM = 2
SMALLEST_DOT = 16


class Tiles(NamedTuple):
    block_m: int
    block_n: int
    stages: int


def choose_tiles(gpu: Gpu, rows: int, dim: int, dtype: torch.dtype) -> Tiles:
    """`rows` counts the queries of all the heads in a group, and `dim` is padded to a power of two."""
    tensor_cores = dtype != torch.float32  # which they would round to 10 bits
    block_m = 64 if rows > SMALLEST_DOT and tensor_cores else SMALLEST_DOT
    block_n = min(64 if tensor_cores else 32, 16 * KB // (dim * dtype.itemsize))
    return Tiles(block_m, block_n, stages=3 if gpu.sm.shared_bytes >= 160 * KB else 2)


def choose_splits(gpu: Gpu, programs: int, capacity: int) -> int:
    """The lengths are on the GPU, so this goes by the capacity; the kernel shares out the keys that there are."""
    return max(1, min(PROGRAMS_PER_SM * gpu.sm_count // programs, capacity // FEWEST_KEYS_PER_SPLIT, MOST_SPLITS))


def launch(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    lengths: torch.Tensor | None,
    block_table: torch.Tensor | None,
    scale: float | None,
    left: int | None,
    right: int | None,
    return_lse: bool,
) -> list[torch.Tensor]:
    """Without `lengths`, every sequence fills its cache: that is plain attention."""
    outputs = problem.empty_outputs(q, v, return_lse)
    if q.numel() == 0:
        return outputs
    out, lse = outputs[0], outputs[1] if return_lse else None
    batch, queries, heads, dim = q.shape
    kv_heads, v_dim = v.shape[2:]
    group = heads // kv_heads
    block_dim, block_v_dim = (max(triton.next_power_of_2(size), SMALLEST_DOT) for size in (dim, v_dim))
    cache = paging.arguments(k, block_table)
    capacity = cache["capacity"]

    gpu = gpu_of(q.device)
    tiles = choose_tiles(gpu, queries * group, max(block_dim, block_v_dim), q.dtype)
    programs = batch * kv_heads * triton.cdiv(queries * group, tiles.block_m)
    splits = choose_splits(gpu, programs, capacity)
    parts, statistics = out.unsqueeze(3), None
    if splits > 1:
        parts = q.new_empty((batch, queries, heads, splits, v_dim), dtype=torch.float32)
        statistics = q.new_empty((batch, heads, queries, splits, 2), dtype=torch.float32)

    kernel.cached_attention.launch(
        q.device,
        (programs, splits),
        *map(view, (q, k, v, parts)),
        lse,
        statistics,
        None if lengths is None else lengths.contiguous(),
        queries,
        kv_heads,
        capacity if left is None else min(left, capacity),
        queries if right is None else min(right, queries),
        problem.scale_or_default(scale, q),
        **cache,
        GROUP=group,
        DIM=dim,
        V_DIM=v_dim,
        BLOCK_DIM=block_dim,
        BLOCK_V_DIM=block_v_dim,
        BLOCK_M=tiles.block_m,
        BLOCK_N=tiles.block_n,
        num_stages=tiles.stages,
    )
    if splits > 1:
        kernel.merge_splits.launch(
            q.device,
            (batch * heads * queries,),
            *(view(parts), statistics, view(out), lse, queries, heads, splits),
            V_DIM=v_dim,
            BLOCK_V_DIM=block_v_dim,
            BLOCK_SPLITS=MOST_SPLITS,
        )
    return outputs
