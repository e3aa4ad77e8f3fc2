"""Launches the Triton kernel."""

import itertools
from dataclasses import dataclass, replace
from typing import Any

import torch
import triton

from tilewright.hardware.gpus import KB, WARP_SIZE
from tilewright.ops.deformable import kernel
from tilewright.ops.deformable.call import Call
from tilewright.runtime.triton_view import view
from tilewright.runtime.tuning.tunable import rounded

MOST_POINTS_AT_ONCE = 16
MOST_CHANNELS_AT_ONCE = 256
L1_BYTES = 192 * KB
LINE_BYTES = 128


@dataclass(frozen=True)
class DirectConfig:
    warps: int
    loads: int  # of 16 bytes, for each thread and corner
    large_levels: int  # how many of the first are read past L1


def default_config(call: Call) -> DirectConfig:
    """The shapes may be on the GPU, so this takes each level to be a quarter of the one before."""
    _, pixels, heads, channels = call.value.shape
    pixel_bytes = channels * call.value.element_size()
    held = pixels * (max(pixel_bytes, LINE_BYTES) if heads > 1 else pixel_bytes)
    return DirectConfig(2, 2, sum(held / 4**level > L1_BYTES for level in range(call.weights.shape[3])))


def candidates(call: Call) -> list[DirectConfig]:
    large_levels = range(min(call.weights.shape[3], 4) + 1)
    return list(itertools.starmap(DirectConfig, itertools.product((2, 4, 8), (1, 2), large_levels)))


def forward(call: Call, config: DirectConfig) -> torch.Tensor:
    out = call.empty_output()
    _launch(call, config, out, min(rounded(call.value.shape[3]), MOST_CHANNELS_AT_ONCE), None, None)
    return out


def point_gradients(out_gradient: torch.Tensor, *arguments: Any) -> list[torch.Tensor]:
    call = Call(*arguments)
    gradients = call.empty_point_gradients()
    if call.is_empty:
        return [gradient.zero_() for gradient in gradients]
    config = replace(default_config(call), warps=2, loads=1)  # it holds more in registers than the forward pass
    _launch(call, config, out_gradient, rounded(call.value.shape[3]), *map(view, gradients))
    return gradients


def _launch(call: Call, config: DirectConfig, out: torch.Tensor, block_channels: int, *gradients: object) -> None:
    batch, pixels, heads, channels = call.value.shape
    _, queries, _, levels, points = call.weights.shape
    block_points = min(rounded(points), MOST_POINTS_AT_ONCE)
    elements = config.warps * WARP_SIZE * config.loads * min(16 // call.value.element_size(), block_channels)
    block_queries = max(elements // (block_points * block_channels), 1)
    on_device = call.device_shapes is not None
    kernel.deformable_gather.launch(
        out.device,
        (batch * heads * triton.cdiv(queries, block_queries), triton.cdiv(channels, block_channels)),
        *map(view, (call.value, call.locations, call.weights, out.unflatten(2, (heads, channels)))),
        *gradients,
        None if call.device_shapes is None else view(call.device_shapes),
        None if on_device else tuple(itertools.starmap(kernel.packed, call.shapes)),
        *(queries, heads, pixels),
        LEVELS=levels,
        POINTS=points,
        CHANNELS=channels,
        LARGE_LEVELS=config.large_levels,
        WIDE=pixels * call.value.stride(1) >= 2**31,
        BLOCK_QUERIES=block_queries,
        BLOCK_POINTS=block_points,
        BLOCK_CHANNELS=block_channels,
        num_warps=config.warps,
    )
