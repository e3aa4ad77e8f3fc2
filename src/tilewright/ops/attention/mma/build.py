"""Compiles the `mma` kernel for any card, present or not."""

import functools
from dataclasses import fields
from pathlib import Path

from tilewright.hardware.gpus import Gpu
from tilewright.ops.attention.mma import footprint
from tilewright.ops.attention.mma.config import FlashForwardKernelConfig
from tilewright.ops.attention.problem import ELEMENTS
from tilewright.runtime.compiler import Binary, Source, compile_kernel

_HERE = Path(__file__).parent
SOURCE = Source.from_file("mma_attention", _HERE / "kernel.cu", include_dir=_HERE.parent)


def build(config: FlashForwardKernelConfig, gpu: Gpu, causal: bool, dims: tuple[int, int] | None = None) -> Binary:
    """`dims` are q's and v's, where they are less than `d_head`."""
    qk_dim, v_dim = dims or (config.d_head, config.d_head)
    defines = {field.name.upper(): getattr(config, field.name) for field in fields(config) if field.name != "dtype"}
    defines |= {"ELEMENT": ELEMENTS[config.dtype], "SHARED_BYTES": footprint.shared_bytes(config)}
    defines |= {"BLOCKS_PER_SM": max(footprint.occupancy(config, gpu).blocks_per_sm, 1)}
    defines |= {"CAUSAL": causal, "QK_DIM": qk_dim, "V_DIM": v_dim}
    return compile_kernel(SOURCE, gpu.target, {f"CONFIG_{name}": value for name, value in defines.items()})


@functools.cache
def first_without_spills(
    configs: tuple[FlashForwardKernelConfig, ...], gpu: Gpu, causal: bool, dims: tuple[int, int] | None = None
) -> FlashForwardKernelConfig:
    """The best shapes leave few registers spare, and only the assembler knows if they are enough on this target."""
    return next(
        (config for config in configs if not build(config, gpu, causal, dims).resources.spill_bytes), configs[0]
    )
