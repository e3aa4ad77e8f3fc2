import functools

import torch

from tilewright.ops.attention.mma import defaults, footprint
from tilewright.ops.attention.mma.build import build, first_without_spills
from tilewright.ops.attention.mma.config import FlashForwardKernelConfig, d_head_for
from tilewright.ops.attention.plan import Call, Plan
from tilewright.runtime.device import gpu_of
from tilewright.runtime.launch import LoadedKernel
from tilewright.runtime.reservation import reserved_sms
from tilewright.runtime.tensor_view import StridedView


def default_config(call: Call) -> FlashForwardKernelConfig:
    batch, queries, heads, _ = call.q.shape
    gpu = gpu_of(call.q.device)
    ranked = defaults.ranked_configs(gpu, call.q.dtype, d_head_for(call.dim), batch * heads, queries, reserved_sms())
    return first_without_spills(ranked, gpu, call.causal, (call.q.shape[3], call.v.shape[3]))


@functools.cache
def _load(config: FlashForwardKernelConfig, causal: bool, dims: tuple[int, int], device: torch.device) -> LoadedKernel:
    if reason := footprint.misfit(config, gpu_of(device)):
        raise ValueError(f"config cannot run here ({reason})")
    return LoadedKernel(build(config, gpu_of(device), causal, dims), device.index, footprint.shared_bytes(config))


def plan(call: Call, config: FlashForwardKernelConfig) -> Plan:
    kernel = _load(config, call.causal, (call.q.shape[3], call.v.shape[3]), call.q.device)
    blocks, threads = call.tiles(config.B_r), footprint.threads(config)
    return Plan(call, kernel, blocks, threads, lambda *tensors: list(map(StridedView.of, tensors)))
