import functools
from pathlib import Path

import torch

from tilewright import planner
from tilewright.ops.attention.hopper import config as configs
from tilewright.ops.attention.hopper.config import HopperAttentionConfig
from tilewright.ops.attention.plan import Call, Plan
from tilewright.ops.attention.problem import ELEMENTS
from tilewright.runtime.compiler import Binary, Source, compile_kernel
from tilewright.runtime.device import gpu_of
from tilewright.runtime.encoded_map import EncodedMap
from tilewright.runtime.launch import LoadedKernel
from tilewright.runtime.reservation import reserved_sms
from tilewright.runtime.tensor_map import TensorMap

_HERE = Path(__file__).parent
SOURCE = Source.from_file("hopper_attention", _HERE / "kernel.cu", include_dir=_HERE.parent)
PANEL_COLUMNS, WARP_ROWS = 64, 16


def refusal(call: Call) -> str | None:
    gpu = gpu_of(call.q.device)
    if not gpu.is_hopper:
        return f"needs compute capability 9.0, and {gpu.name} has {gpu.capability[0]}.{gpu.capability[1]}"
    if call.dim > max(configs.DIMS):
        return f"takes dims up to {max(configs.DIMS)}, not {call.dim}"
    return None


def padded_dim(call: Call) -> int:
    """TMA pads smaller dims with zeros on the way in, and trims them on the way out."""
    return min(size for size in configs.DIMS if size >= call.dim)


def default_config(call: Call) -> HopperAttentionConfig:
    return configs.default_config(padded_dim(call), call.causal, call.q.shape[1])


def build(config: HopperAttentionConfig, dtype: torch.dtype, dim: int, causal: bool) -> Binary:
    if reason := configs.misfit(config, dim):
        raise ValueError(f"{config} cannot run at dim {dim} ({reason})")
    defines = {
        "CONFIG_ELEMENT": ELEMENTS[dtype],
        "CONFIG_DIM": dim,
        "CONFIG_CAUSAL": causal,
        "CONFIG_BLOCK_M": config.block_m,
        "CONFIG_BLOCK_N": config.block_n,
        "CONFIG_STAGES": config.stages,
        "CONFIG_SHARED_BYTES": configs.shared_bytes(config, dim),
    }
    return compile_kernel(SOURCE, "sm_90a", defines)


@functools.cache
def _load(config: HopperAttentionConfig, dtype: torch.dtype, dim: int, causal: bool, device: int) -> LoadedKernel:
    return LoadedKernel(build(config, dtype, dim, causal), device, configs.shared_bytes(config, dim))


def plan(call: Call, config: HopperAttentionConfig) -> Plan:
    def views(*tensors: torch.Tensor) -> list[EncodedMap]:
        box_rows = (configs.WARPGROUP_ROWS, config.block_n, config.block_n, WARP_ROWS)
        return [
            EncodedMap(TensorMap(x, (1, rows, 1, PANEL_COLUMNS), swizzle=2 * PANEL_COLUMNS))
            for x, rows in zip(tensors, box_rows, strict=True)
        ]

    kernel = _load(config, call.q.dtype, padded_dim(call), call.causal, call.q.get_device())
    threads = configs.threads(config)
    blocks = planner.persistent_grid(
        gpu_of(call.q.device),
        tiles=call.tiles(config.block_m),
        blocks_per_sm=kernel.occupancy(threads).blocks_per_sm,
        reserved_sms=reserved_sms(),
    )
    return Plan(call, kernel, blocks, threads, views, overlap=True)
