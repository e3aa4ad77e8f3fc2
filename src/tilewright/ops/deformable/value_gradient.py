"""Launches the two kernels of value's gradient. lists.cuh says how they work."""

import ctypes
import math
from pathlib import Path
from typing import Any, NamedTuple

import torch

from tilewright.hardware.gpus import WARP_SIZE
from tilewright.ops.deformable.arguments import aligned, aligned_points, defines, host_shapes
from tilewright.ops.deformable.call import Call
from tilewright.runtime.kernel import LARGEST_GRID, Kernel, shipped_kernel
from tilewright.runtime.tuning.tunable import rounded

LINK_THREADS, COLLECT_THREADS = 1024, 128
LONGEST_RUN = 11264  # slots; 44 KB
LINK_WORDS, LEVEL_WORDS = 4, 8


class Walk(NamedTuple):
    ways: int  # chains that a lane walks side by side
    lane_bytes: int  # of a pixel's channels, at most
    chain_length: int
    blocks_per_sm: int


CROWDED = Walk(ways=4, lane_bytes=16, chain_length=32, blocks_per_sm=8)
SPARSE = Walk(ways=1, lane_bytes=32, chain_length=3, blocks_per_sm=10)
CROWDED_FROM = 8  # points for each pixel


class Problem(ctypes.Structure):
    """Mirrors `Problem` in lists.cuh."""

    _fields_ = (
        ("shapes_on_device", ctypes.c_void_p),
        *((name, ctypes.c_int) for name in ("queries", "heads", "pixels", "slots", "chain_length")),
    )


def launch(out_gradient: torch.Tensor, *arguments: Any) -> torch.Tensor:
    call = Call(*arguments)
    gradient = call.value.new_empty(call.value.shape)
    if call.is_empty:
        return gradient.zero_()
    for first in range(0, len(gradient), LARGEST_GRID[2]):
        images = slice(first, first + LARGEST_GRID[2])
        part = Call(call.value[images], call.locations[images], call.weights[images], *call[3:])
        _link_and_collect(part, out_gradient[images], gradient[images])
    return gradient


def kernels(call: Call, walk: Walk) -> tuple[Kernel, Kernel]:
    chunk_channels, lanes = _sharing(call, walk)
    here, both = Path(__file__).parent, {**defines(call), "lanes": lanes}
    collecting = {"ways": walk.ways, "blocks": walk.blocks_per_sm, "chunk_channels": chunk_channels}
    return (
        shipped_kernel(here / "link.cu", **both, threads=LINK_THREADS, longest_run=LONGEST_RUN),
        shipped_kernel(here / "collect.cu", **both, **collecting, threads=COLLECT_THREADS),
    )


def _sharing(call: Call, walk: Walk) -> tuple[int, int]:
    """(channels to a lane, lanes to a chain)."""
    channels = call.value.shape[3]
    chunk_channels = math.gcd(channels, walk.lane_bytes // call.value.element_size())
    return chunk_channels, min(rounded(channels // chunk_channels), WARP_SIZE)


def _link_and_collect(call: Call, out_gradient: torch.Tensor, gradient: torch.Tensor) -> None:
    batch, pixels, heads, channels = call.value.shape
    _, queries, _, levels, points = call.weights.shape
    walk = CROWDED if queries * levels * points >= CROWDED_FROM * pixels else SPARSE
    # A level's pixels have several chains each only while those would average over half of `chain_length`.
    most_slots = pixels + levels * (2 * queries * points // walk.chain_length + WARP_SIZE)
    slots = -(-most_slots // COLLECT_THREADS) * COLLECT_THREADS
    device_shapes = None if call.device_shapes is None else call.device_shapes.long().contiguous()
    address = None if device_shapes is None else device_shapes.data_ptr()
    problem = Problem(address, queries, heads, pixels, slots, walk.chain_length)
    links, fronts, table = (
        gradient.new_empty(shape, dtype=torch.int32)
        for shape in ((call.weights.numel(), LINK_WORDS), (batch, heads, slots), (levels + 1, LEVEL_WORDS))
    )

    link, collect = kernels(call, walk)
    runs = slots // LONGEST_RUN + levels
    link.launch(
        batch * heads * runs,
        LINK_THREADS,
        *aligned_points(call),
        links,
        fronts,
        table,
        host_shapes(call),
        problem,
        runs,
    )
    chunk_channels, lanes = _sharing(call, walk)
    grid = (slots * lanes // COLLECT_THREADS, heads * -(-channels // (chunk_channels * lanes)), batch)
    collect.launch(grid, COLLECT_THREADS, aligned(out_gradient), links, fronts, table, gradient, problem)
