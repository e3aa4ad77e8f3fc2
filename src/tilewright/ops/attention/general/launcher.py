"""Chooses the tiles of the Triton kernels, and prepares their launches. dispatch.py says what a backend provides."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright import planner
from tilewright.hardware.gpus import KB
from tilewright.ops.attention import reference
from tilewright.ops.attention.call import (
    BAD_INDEX,
    BLOCK,
    LARGEST_DIM,
    LARGEST_FORWARD_DIM,
    ROTARY_TAIL,
    AttentionCall,
    BackwardCall,
    by_rows,
    dropout_gain,
    dropout_threshold,
)
from tilewright.ops.attention.general.backward_kernels import (
    STATISTICS_BLOCK,
    Statistics,
    key_gradients,
    query_gradient,
)
from tilewright.ops.attention.general.forward_kernel import general_attention
from tilewright.ops.attention.general.merge import Merge
from tilewright.ops.attention.general.scores import Dropout
from tilewright.ops.attention.score import jit
from tilewright.ops.attention.score.program import Program
from tilewright.ops.cache import layout, paging
from tilewright.runtime.device import gpu_of, reserved_sms
from tilewright.runtime.prepared import Launcher
from tilewright.runtime.triton_view import view
from tilewright.runtime.tuning.tunable import rounded

MOST_SPLITS = 64
FEWEST_KEYS_PER_SPLIT = 128
MOST_KEYS_UNSPLIT = 512  # a merge would take longer than the split saves
SMALLEST_DOT = 16


@dataclass(frozen=True)
class GeneralConfig:
    block_n: int
    stages: int
    programs_per_sm: int  # what the keys are split to reach


NAME, CONFIG = "general", GeneralConfig


def refusal(call: AttentionCall) -> str | None:
    if call.q.dtype == torch.float64 or max(call.q.shape[-1] - ROTARY_TAIL, call.v.shape[-1]) > LARGEST_FORWARD_DIM:
        limits = f"{LARGEST_FORWARD_DIM + ROTARY_TAIL} for q and {LARGEST_FORWARD_DIM} for v"
        return f"takes no float64, and dims up to {limits}, so plain PyTorch serves this call"
    return None


def drawback(call: AttentionCall) -> None:
    """It is the last."""


def copies(call: AttentionCall) -> dict[str, Callable[[Tensor], Tensor]]:
    names = ("query_bounds", "key_bounds", "lengths", "starts", "block_table", "sinks")
    given = {name: tensor for name in names if (tensor := getattr(call, name)) is not None}
    return {name: Tensor.contiguous for name, x in given.items() if x.shape[-1] > 1 and x.stride(-1) != 1}


def default_config(call: AttentionCall) -> GeneralConfig:
    gpu, row_bytes = gpu_of(call.q.device), max(_block_dims(call)) * call.q.element_size()
    has_room = gpu.sm.shared_bytes >= 160 * KB
    decodes = _on_tensor_cores(call) and _block_m(call) == SMALLEST_DOT
    if call.dim > LARGEST_DIM:  # a step of 32 keys takes over 64 KB
        if not _on_tensor_cores(call):
            return GeneralConfig(SMALLEST_DOT, stages=1, programs_per_sm=1)
        block_n = 32 if has_room and (decodes or gpu.is_hopper) else SMALLEST_DOT
        return GeneralConfig(block_n, stages=3 if has_room and decodes else 2, programs_per_sm=1)
    if decodes and call.fp8:
        # Each byte takes more instructions, so several programs share an SM, and hide each other's waits.
        # Longer steps leave room for three of them, which is better only if that makes a single wave.
        keys = min(64, 16 * KB // row_bytes)
        if has_room and call.sequences * call.kv_heads <= 3 * gpu.sm_count:
            return GeneralConfig(2 * keys, stages=3, programs_per_sm=3)
        return GeneralConfig(keys, stages=4 if has_room else 3, programs_per_sm=4)
    if decodes and has_room:
        # Decoding, where one program keeps an SM's share of the bandwidth busy. Longer steps spread the cost of
        # finding the pages and keep more bytes in flight; shorter ones suit the short shares of a split. Near the
        # memory's limit, neither the Hopper kernel nor prefetching ahead of the lengths is faster.
        long_steps = call.block_table is not None or 2 * call.sequences * call.kv_heads > gpu.sm_count
        return GeneralConfig(min(128 if long_steps else 64, 32 * KB // row_bytes), stages=3, programs_per_sm=1)
    block_n = min(64 if _on_tensor_cores(call) else 32, 16 * KB // row_bytes)
    return GeneralConfig(block_n, stages=3 if has_room else 2, programs_per_sm=2)


def candidates(call: AttentionCall) -> list[GeneralConfig]:
    return list(itertools.starmap(GeneralConfig, itertools.product((32, 64, 128), (2, 3, 4), (1, 2, 4))))


def misfit(call: AttentionCall, config: GeneralConfig) -> str | None:
    if config not in (default_config(call), *candidates(call)):
        return "fields: the kernel is not built for these values"
    in_flight = (config.stages - 1) * config.block_n * sum(_block_dims(call)) * call.k.element_size()
    if not planner.shared_memory(gpu_of(call.q.device), shared_bytes=in_flight).fits:
        return f"shared-memory: its K and V alone take {in_flight:,} bytes"
    return None


def split_count(call: AttentionCall, config: GeneralConfig) -> int:
    """The lengths are on the GPU, so this goes by the capacity; the kernel shares out the keys that there are."""
    keys = call.likely_keys
    return planner.split_count(
        gpu_of(call.q.device),
        blocks=max(call.likely_tiles(_block_m(call), call.group) * call.kv_heads, 1),
        blocks_per_sm=config.programs_per_sm,
        most=min(keys // FEWEST_KEYS_PER_SPLIT, MOST_SPLITS) if keys > MOST_KEYS_UNSPLIT else 1,
        reserved_sms=reserved_sms(),
    )


def prepare(call: AttentionCall, config: GeneralConfig) -> Launcher:
    if call.q.numel() == 0:
        return lambda *fields: AttentionCall(*fields).empty_outputs()
    outputs, results = (
        call.empty_outputs(),
        list(zip(call.output_shapes(), (call.q.dtype, torch.float32), strict=False)),
    )
    block_m, splits = _block_m(call), split_count(call, config)
    merge = Merge(call, outputs, splits, MOST_SPLITS) if splits > 1 else None
    out, statistics = (
        merge.workspace(call.q) if merge else (by_rows(outputs[0], call.heads_first_out)[:, :, :, None], None)
    )
    fault, fp8 = BAD_INDEX.flag(call.q.device) if call.ragged else None, call.fp8
    group = 1 if call.sparse else call.group  # a tile follows one head's list
    program = Program.of(call) if call.has_functions else None
    kernel = general_attention.prepare(
        call.q.device,
        (_tile_count(call, block_m, group) * call.heads // group, splits),
        out=view(out),
        lse=outputs[1] if call.return_lse and not merge else None,
        statistics=statistics,
        fault=fault,
        starts=call.starts,
        **paging.arguments(call.k, call.block_table),
        groups=call.heads // group,
        **_shared_arguments(call),
        **_function_arguments(call, program, call.key_blocks),
        v_scale=call.v_scale if call.fp8 else None,
        GROUP=group,
        SHARING=call.group // group,
        BLOCK_M=block_m,
        BLOCK_N=config.block_n,
        num_stages=config.stages,
        num_warps=8 if call.dim > LARGEST_DIM else 4,
    )

    def launch(*fields: Any) -> list[Tensor]:
        call = AttentionCall(*fields)
        if fp8:
            call = call._replace(k=layout.as_pairs(call.k), v=layout.as_pairs(call.v))
        outputs = [call.q.new_empty(size=shape, dtype=dtype) for shape, dtype in results]
        written = merge.workspace(call.q) if merge else outputs
        read = () if program is None else program.tensors(call.function_tensors)
        kernel(
            *written, fault, call.starts, call.block_table, *_shared_tensors(call), *read, call.key_blocks, call.seed
        )
        if merge:
            merge.launch(*written, *outputs)
        return outputs

    return launch


class Tiles(NamedTuple):
    """Of a backward kernel."""

    rows: int  # that a program owns: queries for dq, keys for dk and dv
    step: int  # how many of the other kind it takes at a time
    warps: int
    stages: int


# For dq, and for dk and dv; each by the largest dim that it serves.
HOPPER = {
    64: (Tiles(64, 64, 4, 3), Tiles(64, 64, 4, 3)),
    128: (Tiles(128, 64, 8, 3), Tiles(128, 64, 8, 3)),
    256: (Tiles(64, 32, 4, 2), Tiles(32, 32, 8, 2)),
}
OTHER_CARDS = {
    64: (Tiles(64, 64, 4, 3), Tiles(64, 64, 4, 2)),
    128: (Tiles(64, 32, 4, 3), Tiles(64, 32, 4, 2)),
    256: (Tiles(32, 32, 4, 2), Tiles(32, 32, 8, 2)),
}
FLOAT32 = {
    64: (Tiles(16, 32, 4, 2), Tiles(16, 32, 4, 2)),
    256: (Tiles(16, 16, 8, 1), Tiles(16, 16, 8, 1)),
}
STEP_WITH_OPTIONS = 32  # they take registers, and a mask shared memory too


def prepare_backward(backward: BackwardCall, call: AttentionCall, gradients: list[Tensor]) -> Launcher:
    """Returns what backward.py calls a `Backend`."""
    (dq, dk, dv, *learned), (query_tiles, key_tiles) = gradients, _backward_tiles(call)
    blocks = call.q.shape[0] * call.queries // STATISTICS_BLOCK.value + call.sequences + 2
    records = call.heads * blocks * STATISTICS_BLOCK.value
    # The first kernel alone adds to the learned tensors' gradients.
    learning, program = (Program.of(call, wanted) if call.has_functions else None for wanted in (backward.learned, 0))

    def workspace(lse: Tensor) -> Statistics:
        statistics = Statistics(*lse.new_zeros(3 * records + 1).split(records))
        statistics.offsets.fill_(torch.inf)
        return statistics

    shared = _shared_arguments(call) | {
        "d_out": view(backward.d_out),
        "statistics": workspace(backward.lse),
        "statistics_blocks": blocks,
        "total_keys": call.capacity,
        "heads": call.heads,
        "group": call.group,
        "ALWAYS_RECOUNT": call.q.dtype == torch.float32 or (call.mask is not None and call.mask.is_floating_point()),
    }
    query_kernel = query_gradient.prepare(
        call.q.device,
        (_tile_count(call, query_tiles.rows) * call.heads,),
        dq=view(dq),
        out=view(backward.out),
        lse=backward.lse,
        d_lse=backward.d_lse,
        **shared,
        **_function_arguments(call, learning, call.key_blocks, learned),
        **_tiling(query_tiles),
    )
    key_kernel = key_gradients.prepare(
        call.q.device,
        (_tile_count(call._replace(q=call.k), key_tiles.rows) * call.kv_heads,),
        dk=view(dk),
        dv=view(dv),
        **shared,
        **_function_arguments(call, program, call.query_blocks),
        **_tiling(key_tiles),
    )

    def launch(backward: BackwardCall, call: AttentionCall, gradients: list[Tensor]) -> list[Tensor]:
        dq, dk, dv, *learned = gradients
        shared = backward.d_out, *workspace(backward.lse), *_shared_tensors(call)
        first, second = (() if x is None else x.tensors(call.function_tensors) for x in (learning, program))
        query_kernel(
            dq, backward.out, backward.lse, backward.d_lse, *shared, *first, *learned, call.key_blocks, call.seed
        )
        key_kernel(dk, dv, *shared, *second, call.query_blocks, call.seed)
        return reference.sink_gradient(backward.normalized(call), call) if backward.wants_sinks else []

    return launch


def _backward_tiles(call: AttentionCall) -> list[Tiles]:
    table = FLOAT32 if call.q.dtype == torch.float32 else HOPPER if gpu_of(call.q.device).is_hopper else OTHER_CARDS
    both = next(both for dim, both in table.items() if call.dim <= dim)
    if not (call.has_functions or call.dropout):
        return list(both)
    return [tiles._replace(step=min(tiles.step, STEP_WITH_OPTIONS)) for tiles in both]


def _tile_count(call: AttentionCall, rows: int, rows_per_query: int = 1) -> int:
    """Of one head, or group. Lists put whole blocks in order, so the last one too has all its tiles."""
    return call.tiles(rows, rows_per_query) if call.key_blocks is None else call.tiles(BLOCK) * BLOCK // rows


def _function_arguments(
    call: AttentionCall, program: Program | None, lists: Tensor | None, learned: Sequence[Tensor] = ()
) -> dict[str, Any]:
    strides = (0,) * 3 if lists is None else view(lists).strides[:3]
    return {
        "FUNCTIONS": None if program is None else jit.function(program.code),
        "captured": None if program is None else jit.captured(program, call.function_tensors, learned),
        "lists": lists,
        **dict(zip(("list_batch_stride", "list_head_stride", "list_stride"), strides, strict=True)),
    }


def _tiling(tiles: Tiles) -> dict[str, int]:
    return {"ROWS": tiles.rows, "STEP": tiles.step, "num_warps": tiles.warps, "num_stages": tiles.stages}


def _shared_arguments(call: AttentionCall) -> dict[str, Any]:
    """Of all three kernels. `_shared_tensors` gives the tensors among them but for the seed, in their order."""
    (left, right), (block_dim, block_v_dim) = call.window, _block_dims(call)
    dropout = Dropout(call.seed, dropout_threshold(call.dropout), dropout_gain(call.dropout))
    return {
        **{name: view(layout.as_pairs(getattr(call, name))) for name in ("q", "k", "v")},
        **{name: getattr(call, name) for name in ("query_bounds", "key_bounds", "lengths", "sequences", "sinks")},
        "total_queries": call.queries,
        "left": left,
        "right": right,
        "scale": call.softmax_scale,
        "dropout": None if call.seed is None else dropout,
        "DIM": call.q.shape[3],
        "V_DIM": call.v.shape[3],
        "BLOCK_DIM": block_dim,
        "BLOCK_V_DIM": block_v_dim,
    }


_shared_tensors = attrgetter("q", "k", "v", "query_bounds", "key_bounds", "lengths", "sinks")


def _on_tensor_cores(call: AttentionCall) -> bool:
    return call.q.dtype != torch.float32  # which they would round to 10 bits


def _block_m(call: AttentionCall) -> int:
    if call.likely_queries * call.group <= SMALLEST_DOT or not _on_tensor_cores(call):
        return SMALLEST_DOT
    return 64 if call.dim <= LARGEST_DIM or (gpu_of(call.q.device).is_hopper and not call.fp8) else 32


def _block_dims(call: AttentionCall) -> tuple[int, int]:
    """Unequal blocks are at least 128 bytes wide, so that their tiles in shared memory are swizzled alike.

    Where two that are not share an address, CUDA 12.8's ptxas gives `wgmma` a descriptor from an unrelated register.
    """
    halves = 2 if call.fp8 else 1  # its even and odd channels are multiplied apart
    least = max(min(rounded(call.dim), 64 * halves), SMALLEST_DOT * halves)
    block_dim = min(rounded(call.q.shape[3]), LARGEST_FORWARD_DIM * halves)  # the kernel takes any more as a tail
    return max(block_dim, least), max(rounded(call.v.shape[3]), least)
