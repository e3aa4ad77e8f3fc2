"""Launches the forward kernel that goes through TMA."""

import ctypes
from pathlib import Path

import numpy as np
import torch

from tilewright import planner
from tilewright.ops.deformable.arguments import aligned_points, defines, host_shapes
from tilewright.ops.deformable.budget import DeformableTmaConfig, Staging
from tilewright.ops.deformable.call import Call
from tilewright.runtime.descriptor import LONGEST_BOX_SIDE
from tilewright.runtime.device import gpu_of
from tilewright.runtime.encoded_map import EncodedMap
from tilewright.runtime.kernel import Kernel, shipped_kernel
from tilewright.runtime.tensor_map import TensorMap, can_describe
from tilewright.runtime.tuning import spills

MOST_STAGED_LEVELS = 16  # their maps are kernel parameters


def staging(call: Call, config: DeformableTmaConfig) -> Staging:
    channels, element_bytes = call.value.shape[3], call.value.element_size()
    return Staging(config.stages, config.warps, config.queries_per_warp, channels, element_bytes, registers=32)


def refusal(call: Call) -> str | None:
    """Why the TMA kernel cannot take the call, if it cannot."""
    gpu, channels = gpu_of(call.value.device), call.value.shape[3]
    multiple = 32 // call.value.element_size()
    if gpu.capability < (9, 0):
        return f"needs compute capability 9.0, and {gpu.name} has {gpu.capability[0]}.{gpu.capability[1]}"
    if call.device_shapes is not None:
        return "needs spatial_shapes on the host, to make its tensor maps"
    if channels % multiple or channels > LONGEST_BOX_SIDE:
        return f"takes channels that are a multiple of {multiple} up to {LONGEST_BOX_SIDE}, not {channels}"
    if len(call.shapes) > MOST_STAGED_LEVELS or 0 in call.sides:
        return f"takes up to {MOST_STAGED_LEVELS} levels, none of them empty"
    return None


def kernel_for(call: Call, config: DeformableTmaConfig) -> Kernel:
    shared_bytes = staging(call, config).footprint.shared_bytes
    return shipped_kernel(Path(__file__).with_suffix(".cu"), **defines(call), **vars(config), shared_bytes=shared_bytes)


def forward(call: Call, config: DeformableTmaConfig) -> torch.Tensor:
    gpu, budget = gpu_of(call.value.device), staging(call, config)
    fit = planner.shared_memory(gpu, shared_bytes=budget.footprint.shared_bytes)
    if not fit.fits:
        remedies = " or ".join(remedy.change for remedy in budget.remedies(gpu)) or "lowering several fields"
        raise ValueError(f"config needs too much shared memory: {fit}; try {remedies}")
    value = call.value if can_describe(call.value) else call.value.clone(memory_format=torch.contiguous_format)
    levels = value.split([height * width for height, width in call.shapes], 1)
    box = (1, 2, 2, 1, value.shape[3])
    maps = [
        EncodedMap.of(TensorMap(x.unflatten(1, shape), box, l2_promotion=0))
        for x, shape in zip(levels, call.shapes, strict=True)
    ]
    all_maps = b"".join(bytes(encoded.argument) for encoded in maps)

    out, (batch, queries, heads) = call.empty_output(), call.weights.shape[:3]
    kernel, count = kernel_for(call, config), batch * queries * heads
    kernel.launch(
        -(-count // (config.warps * config.queries_per_warp)),
        budget.footprint.threads,
        ctypes.create_string_buffer(all_maps, len(all_maps)),
        *(host_shapes(call), *aligned_points(call), out, np.int64(count), queries, heads),
        shared_bytes=fit.shared_bytes,
    )
    spills.report(kernel.resources(gpu).spill_bytes)
    return out
