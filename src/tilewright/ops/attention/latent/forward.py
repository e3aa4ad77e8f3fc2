"""Compiles the Hopper kernel for latent attention and launches it. dispatch.py says what a backend provides."""

import functools
import threading
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tilewright import planner
from tilewright.ops.attention import cuda
from tilewright.ops.attention.call import AttentionCall, Variant
from tilewright.ops.attention.general import launcher as general
from tilewright.ops.attention.general.merge import Merge
from tilewright.runtime import tensor_map
from tilewright.runtime.compiler import Binary
from tilewright.runtime.device import gpu_of, reserved_sms
from tilewright.runtime.launch import Launch, LoadedKernel
from tilewright.runtime.prepared import Launcher, Prepared
from tilewright.runtime.tensor_view import StridedView
from tilewright.runtime.tiled_view import can_tile, tiled_view
from tilewright.runtime.tuning.tunable import report_spills

SOURCE = cuda.source("latent_attention", "latent/forward.cu")
QK_DIM, V_DIM = 576, 512
ROWS, BOX_KEYS, THREADS, SHARED_BYTES = 64, 16, 384, 227 * 1024  # as in layout.cuh
FEWEST_KEYS_PER_SPLIT = 128
MOST_SHARERS = 96  # sequences, among which shares.cuh can share the grid out
LARGEST_SHARE = 4  # of a long sequence, in even shares; the workspace grows with it
MERGE_SIZES = (8, 32, 128)  # a merge takes as long as the most splits that it is compiled for


@dataclass(frozen=True)
class LatentConfig:
    waves: int  # of blocks, that the keys are split to reach; more than one evens out unequal lengths


NAME, CONFIG = "latent", LatentConfig


def refusal(call: AttentionCall) -> str | None:
    q, k, v = call[:3]
    if (q.shape[3], v.shape[3], call.kv_heads) != (QK_DIM, V_DIM, 1) or v.stride() != k.stride():
        return f"takes one head of {QK_DIM} channels as k, and a view of its first {V_DIM} as v"
    if not q.is_cuda or call.is_empty or not gpu_of(q.device).is_hopper:
        return "needs compute capability 9.0, and tensors that are not empty"
    if k.data_ptr() != v.data_ptr():
        return "takes only a view of k as v"
    if k.dtype not in (torch.float16, torch.bfloat16):
        return f"takes float16 and bfloat16, not {k.dtype}"
    variant = Variant.of(call)
    if call.has_functions or variant.sinks or variant.dropout or call.heads_first_out or call.softmax_scale < 1e-30:
        return "takes no option but a window and a positive scale"
    if 0 < variant.page_size < BOX_KEYS:
        return f"takes pages of {BOX_KEYS} tokens or more, not {k.shape[1]}"
    if not (tensor_map.can_describe(k) and can_tile(k)):
        return "reads k by TMA, which cannot describe this one"
    return None


def drawback(call: AttentionCall) -> None:
    """No other kernel reads the latent only once."""


def copies(call: AttentionCall) -> cuda.Copies:
    q = {} if tensor_map.can_describe(call.q) else {"q": lambda q: q.clone(memory_format=torch.contiguous_format)}
    return cuda.option_copies(call) | q


def default_config(call: AttentionCall) -> LatentConfig:
    return LatentConfig(waves=1)


def candidates(call: AttentionCall) -> list[LatentConfig]:
    return [LatentConfig(waves) for waves in (1, 2, 4)]


def misfit(call: AttentionCall, config: LatentConfig) -> str | None:
    return None if config in candidates(call) else "fields: the kernel is not built for these values"


def split_count(call: AttentionCall, config: LatentConfig) -> int:
    queries, head_groups = _tile_shape(call)
    most = min(call.likely_keys // FEWEST_KEYS_PER_SPLIT, MERGE_SIZES[-1])
    return _fitting(call, config, tiles=call.likely_tiles(queries) * head_groups, most=most)


def prepare(call: AttentionCall, config: LatentConfig) -> Launcher:
    splits, (queries, head_groups) = split_count(call, config), _tile_shape(call)
    tiles = call.tiles(queries) * head_groups * splits
    by_length = splits > 1 and _shares_by_length(call)
    if by_length:
        splits, per_split = min(LARGEST_SHARE * splits, MERGE_SIZES[-1]), tiles // splits // call.sequences
        tiles = per_split * _fitting(call, config, tiles=per_split, most=call.sequences * splits)
    kernel = _load(Variant.of(call, splits), call.heads, by_length, call.q.get_device())
    report_spills(kernel.resources.spill_bytes)
    outputs, problem, inputs = call.empty_outputs(), cuda.Problem.of(call), cuda.inputs_of(call)
    results = [(output.shape, output.dtype) for output in outputs]
    most_splits = min(size for size in MERGE_SIZES if size >= splits)
    merge = Merge(call, outputs, splits, most_splits, skips_empty=by_length) if splits > 1 else None
    problem.heads, problem.splits = head_groups, splits
    if not by_length:
        problem.deal(tiles, kernel, THREADS)
    q_view, cache = StridedView.of(call.q), tiled_view(call.k, BOX_KEYS)
    start = Launch(kernel, tiles, THREADS, [q_view, cache.argument, problem], overlap=True)
    lock = threading.Lock()  # the arguments are ours until the driver has copied them
    apart = Prepared(_prepare_apart)

    def launch(*fields: Any) -> list[Tensor]:
        q, k, v = fields[:3]
        if k.data_ptr() != v.data_ptr():  # which the shapes and strides of a prepared call do not tell
            return apart(*fields)
        outputs = [q.new_empty(size=shape, dtype=dtype) for shape, dtype in results]
        with lock:
            q_view.point_at(q.data_ptr())
            cache.point_at(k.data_ptr())
            for name, place in inputs:
                setattr(problem, name, fields[place].data_ptr())
            if merge:
                parts, statistics = merge.workspace(q)
                problem.parts, problem.statistics = parts.data_ptr(), statistics.data_ptr()
            else:
                problem.out.point_at(outputs[0].data_ptr())
                problem.lse = outputs[1].data_ptr() if len(outputs) > 1 else None
            start()
        if merge:
            merge.launch(parts, statistics, *outputs)
        return outputs

    return launch


def build(variant: Variant, heads: int, by_length: bool = False) -> Binary:
    shares = {"by_length": int(by_length), "most_sharers": MOST_SHARERS, "fewest_keys": FEWEST_KEYS_PER_SPLIT}
    return cuda.build(SOURCE, "sm_90a", variant, heads=heads, shared_bytes=SHARED_BYTES, **shares)


@functools.cache
def _load(variant: Variant, heads: int, by_length: bool, device: int) -> LoadedKernel:
    return LoadedKernel(build(variant, heads, by_length), device, SHARED_BYTES)


def _fitting(call: AttentionCall, config: LatentConfig, *, tiles: int, most: int) -> int:
    """How many times so many tiles fit the config's waves."""
    gpu = gpu_of(call.q.device)
    return planner.split_count(gpu, blocks=tiles, blocks_per_sm=config.waves, most=most, reserved_sms=reserved_sms())


def _shares_by_length(call: AttentionCall) -> bool:
    """Under a window, the lengths do not tell the work."""
    has_lengths = call.lengths is not None and not call.packed and not Variant.of(call).windowed
    return has_lengths and 1 < call.sequences <= MOST_SHARERS


def _tile_shape(call: AttentionCall) -> tuple[int, int]:
    """The queries of a tile, and the tiles that a query's heads take."""
    return max(ROWS // call.heads, 1), -(-call.heads // ROWS)


def _prepare_apart(*fields: Any) -> Launcher:
    call = AttentionCall(*fields).normalized()
    return general.prepare(call, general.default_config(call))
