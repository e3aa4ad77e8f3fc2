import functools

import torch

from tilewright.ops.attention import plan as plans
from tilewright.ops.attention.call import Call
from tilewright.ops.attention.mma import defaults, footprint
from tilewright.ops.attention.mma.build import build, first_without_spills
from tilewright.ops.attention.mma.config import FlashForwardKernelConfig, d_head_for
from tilewright.ops.attention.variant import Variant
from tilewright.runtime.device import gpu_of
from tilewright.runtime.launch import LoadedKernel
from tilewright.runtime.reservation import reserved_sms
from tilewright.runtime.tensor_view import StridedView

NAME = "mma"


def default_config(call: Call) -> FlashForwardKernelConfig:
    gpu, batch_heads = gpu_of(call.q.device), call.sequences * call.heads
    ranked = defaults.ranked_configs(
        gpu, call.q.dtype, d_head_for(call.dim), batch_heads, max(call.likely_queries, 1), reserved_sms()
    )
    return first_without_spills(ranked, gpu, Variant.of(call))


def split_count(call: Call, config: FlashForwardKernelConfig) -> int:
    resident = footprint.occupancy(config, gpu_of(call.q.device)).blocks_per_sm
    return plans.split_count(call, config.B_r, max(resident, 1))


@functools.cache
def _load(config: FlashForwardKernelConfig, variant: Variant, device: torch.device) -> LoadedKernel:
    if reason := footprint.misfit(config, gpu_of(device)):
        raise ValueError(f"config cannot run here ({reason})")
    return LoadedKernel(build(config, gpu_of(device), variant), device.index, footprint.shared_bytes(config))


def plan(call: Call, config: FlashForwardKernelConfig) -> plans.Plan:
    grid = plans.Grid(footprint.threads(config), config.B_r, split_count(call, config), persistent=False)
    kernel = _load(config, Variant.of(call, grid.splits), call.q.device)
    return plans.Plan(call, kernel, grid, lambda *tensors: list(map(StridedView.of, tensors[:3])))
