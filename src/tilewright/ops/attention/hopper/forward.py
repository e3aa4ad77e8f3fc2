"""Compiles the Hopper forward kernel and launches it. dispatch.py says what a backend provides."""

import functools
from dataclasses import replace

from torch import Tensor

from tilewright.ops.attention import cuda
from tilewright.ops.attention.call import BLOCK, AttentionCall, Variant
from tilewright.ops.attention.hopper.config import ALL, WARP_ROWS, WARPGROUP_ROWS, HopperAttentionConfig, Layout, padded
from tilewright.runtime.compiler import Binary
from tilewright.runtime.device import gpu_of
from tilewright.runtime.encoded_map import EncodedMap
from tilewright.runtime.launch import LoadedKernel
from tilewright.runtime.tiled_view import can_tile, tiled_view

NAME, CONFIG = "hopper", HopperAttentionConfig
SOURCE = cuda.source("hopper_attention", "hopper/forward.cu")
SMALLEST_PAGE = 16  # one thread issues a load for each
drawback, copies = cuda.drawback, cuda.copies


def refusal(call: AttentionCall) -> str | None:
    if reason := cuda.refusal(call):
        return reason
    gpu = gpu_of(call.q.device)
    if not gpu.is_hopper:
        return f"needs compute capability 9.0, and {gpu.name} has {gpu.capability[0]}.{gpu.capability[1]}"
    if 0 < Variant.of(call).page_size < SMALLEST_PAGE:
        return f"takes pages of {SMALLEST_PAGE} tokens or more, not {call.k.shape[1]}"
    if not all(map(can_tile, (call.q, call.k, call.v))):
        return "counts in 32 bits, and a tensor spans too many of its smallest stride"
    return None


def default_config(call: AttentionCall) -> HopperAttentionConfig:
    variant = padded(Variant.of(call))
    narrow = variant.qk_dim == variant.v_dim == 64
    block_m = 128
    if call.likely_queries <= 64 or 2 * call.heads * call.likely_tiles(128) <= gpu_of(call.q.device).sm_count:
        block_m = 64
    elif (
        narrow
        and not (call.has_functions or variant.page_size or variant.dropout)
        and call.likely_queries >= (2048 if variant.causal else 512)
    ):
        # Here the softmax outweighs the products, and a third warpgroup keeps the tensor cores fed.
        # On short inputs its taller tiles waste more rows than that gains.
        block_m = 192
    return config_for(variant, block_m)


def config_for(variant: Variant, block_m: int) -> HopperAttentionConfig:
    """With as many keys to a block as fit."""
    stages = 3 if variant.qk_dim == variant.v_dim == 64 else 2
    choices = (128, 64) if variant.sparse else (128, 96, 64)
    configs = (HopperAttentionConfig(block_m=block_m, block_n=keys, stages=stages) for keys in choices)
    return next(config for config in configs if not Layout(config, variant).misfit())


def candidates(call: AttentionCall) -> list[HopperAttentionConfig]:
    return ALL


def misfit(call: AttentionCall, config: HopperAttentionConfig) -> str | None:
    return Layout(config, padded(Variant.of(call))).misfit()


def split_count(call: AttentionCall, config: HopperAttentionConfig) -> int:
    return cuda.split_count(call, config.block_m, blocks_per_sm=1)


def prepare(call: AttentionCall, config: HopperAttentionConfig) -> cuda.ForwardLauncher:
    splits = split_count(call, config)
    variant = padded(Variant.of(call, splits))
    if BLOCK % config.block_m or BLOCK % config.block_n:  # the lists only save time
        variant = replace(variant, sparse=False)
    layout = Layout(config, variant)

    def views(*tensors: Tensor) -> list[EncodedMap]:
        box_rows = (WARPGROUP_ROWS, layout.box_keys, layout.box_keys, WARP_ROWS)
        return list(map(tiled_view, tensors[: 4 if layout.staged_output else 3], box_rows))

    grid = cuda.Grid(layout.threads, config.block_m, splits, persistent=True)
    return cuda.ForwardLauncher(call, _load(layout, call.q.get_device()), grid, views)


def build(layout: Layout) -> Binary:
    if reason := layout.misfit():
        raise ValueError(f"{layout.config} cannot run at dim {layout.variant.qk_dim} ({reason})")
    return cuda.build(SOURCE, "sm_90a", layout.variant, **layout.constants())


@functools.cache
def _load(layout: Layout, device: int) -> LoadedKernel:
    return LoadedKernel(build(layout), device, layout.shared_bytes)
