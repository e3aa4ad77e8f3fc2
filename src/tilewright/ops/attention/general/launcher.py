import itertools
from dataclasses import dataclass
from pathlib import Path

import torch

from tilewright import planner
from tilewright.hardware.gpus import KB
from tilewright.ops.attention import problem
from tilewright.ops.attention.call import Call
from tilewright.ops.attention.general import arithmetic, dropout, kernel, merge
from tilewright.ops.cache import paging
from tilewright.runtime.device import gpu_of
from tilewright.runtime.reservation import reserved_sms
from tilewright.runtime.triton_view import view
from tilewright.runtime.tuning.tunable import rounded

NAME = "general"
SOURCES = [Path(str(module.__file__)) for module in (arithmetic, dropout, kernel, merge)]
MOST_SPLITS = 64
FEWEST_KEYS_PER_SPLIT = 128
MOST_KEYS_UNSPLIT = 512  # a merge would take longer than the split saves
SMALLEST_DOT = 16


@dataclass(frozen=True)
class GeneralConfig:
    block_n: int
    stages: int
    programs_per_sm: int  # what the keys are split to reach


ALL = list(itertools.starmap(GeneralConfig, itertools.product((32, 64, 128), (2, 3, 4), (1, 2, 4))))


def default_config(call: Call) -> GeneralConfig:
    gpu, row_bytes = gpu_of(call.q.device), max(block_dims(call)) * call.q.element_size()
    has_room = gpu.sm.shared_bytes >= 160 * KB
    if has_room and _on_tensor_cores(call) and _block_m(call) == SMALLEST_DOT:
        # Decoding, where one program keeps an SM's share of the bandwidth busy. Longer steps spread the cost of
        # finding the pages and keep more bytes in flight; shorter ones suit the short shares of a split.
        long_steps = call.block_table is not None or 2 * call.sequences * call.k.shape[2] > gpu.sm_count
        return GeneralConfig(min(128 if long_steps else 64, 32 * KB // row_bytes), stages=3, programs_per_sm=1)
    block_n = min(64 if _on_tensor_cores(call) else 32, 16 * KB // row_bytes)
    return GeneralConfig(block_n, stages=3 if has_room else 2, programs_per_sm=2)


def misfit(call: Call, config: GeneralConfig) -> str | None:
    in_flight = (config.stages - 1) * config.block_n * sum(block_dims(call)) * call.q.element_size()
    if not planner.shared_memory(gpu_of(call.q.device), shared_bytes=in_flight).fits:
        return f"shared-memory: its K and V alone take {in_flight:,} bytes"
    return None


def split_count(call: Call, config: GeneralConfig) -> int:
    """The lengths are on the GPU, so this goes by the capacity; the kernel shares out the keys that there are."""
    keys = call.likely_keys
    return planner.split_count(
        gpu_of(call.q.device),
        blocks=max(call.likely_tiles(_block_m(call), call.group) * call.k.shape[2], 1),
        blocks_per_sm=config.programs_per_sm,
        most=min(keys // FEWEST_KEYS_PER_SPLIT, MOST_SPLITS) if keys > MOST_KEYS_UNSPLIT else 1,
        reserved_sms=reserved_sms(),
    )


def run(call: Call, config: GeneralConfig) -> list[torch.Tensor]:
    q, k, v = call.q, call.k, call.v
    outputs = problem.empty_outputs(call)
    if q.numel() == 0:
        return outputs
    block_m, splits, kv_heads = _block_m(call), split_count(call, config), k.shape[2]
    parts, statistics = shares = merge.workspace(outputs[0], splits) if splits > 1 else (outputs[0].unsqueeze(3), None)
    indices = (call.query_bounds, call.key_bounds, call.lengths, call.starts)
    slopes, sinks = contiguous(call.alibi_slopes), contiguous(call.sinks)
    block_dim, block_v_dim = block_dims(call)
    kernel.general_attention.launch(
        q.device,
        (call.tiles(block_m, call.group) * kv_heads, splits),
        *map(view, (q, k, v, parts)),
        *(outputs[1] if call.return_lse else None, statistics),
        *map(contiguous, indices),
        *(call.sequences, q.shape[1], kv_heads, *call.window, call.softmax_scale, call.softcap),
        *(slopes, 0 if slopes is None or len(slopes) == 1 else call.heads, sinks),
        *(call.mask, *((0,) * 4 if call.mask is None else view(call.mask).strides)),
        dropout.argument(call),
        **paging.arguments(k, call.block_table),
        GROUP=call.group,
        DIM=q.shape[3],
        V_DIM=v.shape[3],
        BLOCK_DIM=block_dim,
        BLOCK_V_DIM=block_v_dim,
        BLOCK_M=block_m,
        BLOCK_N=config.block_n,
        num_stages=config.stages,
    )
    if isinstance(shares, merge.Workspace):
        merge.launch(shares, MOST_SPLITS, *outputs)
    return outputs


def _on_tensor_cores(call: Call) -> bool:
    return call.q.dtype != torch.float32  # which they would round to 10 bits


def _block_m(call: Call) -> int:
    return 64 if call.likely_queries * call.group > SMALLEST_DOT and _on_tensor_cores(call) else SMALLEST_DOT


def block_dims(call: Call) -> tuple[int, int]:
    return max(rounded(call.q.shape[3]), SMALLEST_DOT), max(rounded(call.v.shape[3]), SMALLEST_DOT)


def contiguous(tensor: torch.Tensor | None) -> torch.Tensor | None:
    return None if tensor is None else tensor.contiguous()
