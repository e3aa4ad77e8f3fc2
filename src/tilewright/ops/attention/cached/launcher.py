import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
import triton

from tilewright import planner
from tilewright.hardware.gpus import KB
from tilewright.ops.attention import problem
from tilewright.ops.attention.cached import kernel
from tilewright.ops.cache import layout, paging
from tilewright.runtime.device import gpu_of
from tilewright.runtime.reservation import reserved_sms
from tilewright.runtime.triton_view import view
from tilewright.runtime.tuning.tunable import Bucket, Tunable, rounded

SOURCE = Path(kernel.__file__)
MOST_SPLITS = 64
FEWEST_KEYS_PER_SPLIT = 128
SMALLEST_DOT = 16


class Call(NamedTuple):
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    lengths: torch.Tensor | None  # without them every sequence fills its cache, which is plain attention
    block_table: torch.Tensor | None
    scale: float | None
    left: int | None
    right: int | None
    return_lse: bool

    @property
    def rows(self) -> int:
        """The queries of all the heads in a group."""
        return self.q.shape[1] * (self.q.shape[2] // self.k.shape[2])

    @property
    def block_dims(self) -> tuple[int, int]:
        return max(rounded(self.q.shape[3]), SMALLEST_DOT), max(rounded(self.v.shape[3]), SMALLEST_DOT)

    @property
    def on_tensor_cores(self) -> bool:
        return self.q.dtype != torch.float32  # which they would round to 10 bits


@dataclass(frozen=True)
class CachedConfig:
    block_n: int
    stages: int
    programs_per_sm: int  # what the keys are split to reach


class CachedAttention(Tunable):
    def bucket(self, call: Call) -> Bucket:
        return {
            "dtype": str(call.q.dtype),
            "dim": call.q.shape[3],
            "v_dim": call.v.shape[3],
            "page_size": 0 if call.block_table is None else call.k.shape[1],
            "batch_kv_heads": rounded(call.q.shape[0] * call.k.shape[2]),
            "rows": rounded(call.rows),
            "capacity": rounded(layout.capacity(call.k, call.block_table)),
        }

    def default(self, call: Call) -> CachedConfig:
        block_n = min(64 if call.on_tensor_cores else 32, 16 * KB // (max(call.block_dims) * call.q.element_size()))
        has_room = gpu_of(call.q.device).sm.shared_bytes >= 160 * KB
        return CachedConfig(block_n, stages=3 if has_room else 2, programs_per_sm=2)

    def candidates(self, call: Call) -> list[CachedConfig]:
        return list(itertools.starmap(CachedConfig, itertools.product((32, 64, 128), (2, 3, 4), (1, 2, 4))))

    def pruned(self, call: Call, config: CachedConfig) -> str | None:
        in_flight = (config.stages - 1) * config.block_n * sum(call.block_dims) * call.q.element_size()
        if not planner.shared_memory(gpu_of(call.q.device), shared_bytes=in_flight).fits:
            return f"shared-memory: its K and V alone take {in_flight:,} bytes"
        return None

    def run(self, call: Call, config: CachedConfig) -> list[torch.Tensor]:
        return _run(call, config)


launch = CachedAttention("attention_cached", Call, [SOURCE])


def _run(call: Call, config: CachedConfig) -> list[torch.Tensor]:
    q, k, v, lengths, block_table, scale, left, right, return_lse = call
    outputs = problem.empty_outputs(q, v, return_lse)
    if q.numel() == 0:
        return outputs
    out, lse = outputs[0], outputs[1] if return_lse else None
    batch, queries, heads, dim = q.shape
    kv_heads, v_dim = v.shape[2:]
    block_dim, block_v_dim = call.block_dims
    cache = paging.arguments(k, block_table)
    capacity = cache["capacity"]

    block_m = 64 if call.rows > SMALLEST_DOT and call.on_tensor_cores else SMALLEST_DOT
    programs = batch * kv_heads * triton.cdiv(call.rows, block_m)
    # The lengths are on the GPU, so this goes by the capacity; the kernel shares out the keys that there are.
    splits = planner.split_count(
        gpu_of(q.device),
        blocks=programs,
        blocks_per_sm=config.programs_per_sm,
        most=min(capacity // FEWEST_KEYS_PER_SPLIT, MOST_SPLITS),
        reserved_sms=reserved_sms(),
    )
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
        GROUP=heads // kv_heads,
        DIM=dim,
        V_DIM=v_dim,
        BLOCK_DIM=block_dim,
        BLOCK_V_DIM=block_v_dim,
        BLOCK_M=block_m,
        BLOCK_N=config.block_n,
        num_stages=config.stages,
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
