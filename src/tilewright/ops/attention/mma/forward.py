"""Compiles the `mma` kernel for any card, present or not, and launches it. dispatch.py says what a backend provides."""

import functools

import torch

from tilewright.hardware.gpus import Gpu
from tilewright.ops.attention import cuda
from tilewright.ops.attention.call import AttentionCall, Variant
from tilewright.ops.attention.mma import config as configs
from tilewright.ops.attention.mma import rules
from tilewright.ops.attention.mma.config import FlashForwardKernelConfig as Config
from tilewright.runtime.compiler import Binary
from tilewright.runtime.device import gpu_of, reserved_sms
from tilewright.runtime.launch import LoadedKernel
from tilewright.runtime.tensor_view import StridedView

NAME, CONFIG = "mma", Config
SOURCE = cuda.source("mma_attention", "mma/forward.cu")
refusal, drawback, copies = cuda.refusal, cuda.drawback, cuda.copies


def default_config(call: AttentionCall) -> Config:
    gpu, d_head = gpu_of(call.q.device), configs.d_head_for(call.dim)
    batch_heads, queries = call.sequences * call.heads, max(call.likely_queries, 1)
    ranked = rules.ranked_configs(gpu, call.q.dtype, d_head, batch_heads, queries, reserved_sms())
    return first_without_spills(ranked, gpu, Variant.of(call))


@functools.cache
def first_without_spills(ranked: tuple[Config, ...], gpu: Gpu, variant: Variant) -> Config:
    """The best shapes leave few registers spare, and only the assembler knows if they are enough on this target."""
    return next((config for config in ranked if not build(config, gpu, variant).resources.spill_bytes), ranked[0])


def candidates(call: AttentionCall) -> list[Config]:
    """The fused softmax always wins, and the tile count of V moves nothing: the assembler places those loads."""
    whole = configs.grid((call.q.dtype,), configs.d_head_for(call.dim))
    return [config for config in whole if config.optimized_softmax and config.V_mma_load_K_tiles]


def misfit(call: AttentionCall, config: Config) -> str | None:
    if config.d_head != configs.d_head_for(call.dim):
        return f"head-size: d_head must be {configs.d_head_for(call.dim)} for these tensors"
    illegal = rules.broken_rule(config, rules.ILLEGAL)
    return str(illegal) if illegal else configs.misfit(config, gpu_of(call.q.device))


def pruned(call: AttentionCall, config: Config) -> str | None:
    verdict = rules.judge(config, gpu_of(call.q.device))
    return None if verdict.kind == "kept" else f"{verdict.rule}: {verdict.reason}"


def split_count(call: AttentionCall, config: Config) -> int:
    resident = configs.occupancy(config, gpu_of(call.q.device)).blocks_per_sm
    return cuda.split_count(call, config.B_r, max(resident, 1))


def prepare(call: AttentionCall, config: Config) -> cuda.ForwardLauncher:
    grid = cuda.Grid(configs.threads(config), config.B_r, split_count(call, config), persistent=False)
    kernel = _load(config, Variant.of(call, grid.splits), call.q.device)
    return cuda.ForwardLauncher(call, kernel, grid, lambda *tensors: list(map(StridedView.of, tensors[:3])))


def plain_variant(config: Config, causal: bool = False) -> Variant:
    return Variant(config.dtype, config.d_head, config.d_head, causal)


def build(config: Config, gpu: Gpu, variant: Variant) -> Binary:
    return cuda.build(
        SOURCE,
        gpu.target,
        variant,
        **{name: value for name, value in vars(config).items() if name != "dtype"},
        shared_bytes=configs.shared_bytes(config),
        blocks_per_sm=max(configs.occupancy(config, gpu).blocks_per_sm, 1),
    )


@functools.cache
def _load(config: Config, variant: Variant, device: torch.device) -> LoadedKernel:
    if reason := configs.misfit(config, gpu_of(device)):
        raise ValueError(f"config cannot run here ({reason})")
    return LoadedKernel(build(config, gpu_of(device), variant), device.index, configs.shared_bytes(config))
