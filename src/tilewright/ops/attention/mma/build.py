"""Compiles the `mma` kernel for any card, present or not."""

import functools
from pathlib import Path

from tilewright.hardware.gpus import Gpu
from tilewright.ops.attention.mma import footprint
from tilewright.ops.attention.mma.config import FlashForwardKernelConfig
from tilewright.ops.attention.variant import Variant
from tilewright.runtime.compiler import Binary, Source, compile_kernel

_HERE = Path(__file__).parent
SOURCE = Source.from_file("mma_attention", _HERE / "kernel.cu", include_dir=_HERE.parent)


def plain_variant(config: FlashForwardKernelConfig, causal: bool = False) -> Variant:
    return Variant(config.dtype, config.d_head, config.d_head, causal)


def build(config: FlashForwardKernelConfig, gpu: Gpu, variant: Variant) -> Binary:
    defines = variant.defines(
        **{name: value for name, value in vars(config).items() if name != "dtype"},
        shared_bytes=footprint.shared_bytes(config),
        blocks_per_sm=max(footprint.occupancy(config, gpu).blocks_per_sm, 1),
    )
    return compile_kernel(SOURCE, gpu.target, defines)


@functools.cache
def first_without_spills(
    configs: tuple[FlashForwardKernelConfig, ...], gpu: Gpu, variant: Variant
) -> FlashForwardKernelConfig:
    """The best shapes leave few registers spare, and only the assembler knows if they are enough on this target."""
    return next((config for config in configs if not build(config, gpu, variant).resources.spill_bytes), configs[0])
