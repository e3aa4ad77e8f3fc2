"""Builds and launches the CUDA kernels. sampling.cuh has what they share."""

import ctypes
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from tilewright import planner
from tilewright.hardware.gpus import KB, WARP_SIZE
from tilewright.ops.deformable.budget import DeformableTmaConfig, Staging
from tilewright.ops.deformable.reference import DeformableCall
from tilewright.runtime.device import gpu_of, reserved_sms
from tilewright.runtime.encoded_map import EncodedMap
from tilewright.runtime.kernel import Kernel, shipped_kernel
from tilewright.runtime.launch import Launch
from tilewright.runtime.prepared import Launcher, PreparedLaunch, allocator
from tilewright.runtime.tensor_map import LONGEST_BOX_SIDE, TensorMap, can_describe
from tilewright.runtime.tuning.tunable import report_spills, rounded

MOST_STAGED_LEVELS = 16  # their maps are kernel parameters
_HERE = Path(__file__).parent
ELEMENTS = {torch.float16: "Float16", torch.bfloat16: "BFloat16", torch.float32: "Float32"}


def _defines(call: DeformableCall) -> dict[str, object]:
    types = {name: ELEMENTS[x.dtype] for name, x in zip(("value", "location", "weight"), call[:3], strict=True)}
    return {**types, "channels": call.value.shape[3], "levels": call.weights.shape[3], "points": call.weights.shape[4]}


def _host_shapes(call: DeformableCall) -> Any:
    return (ctypes.c_int * (2 * call.weights.shape[3]))(*call.sides)


def _aligned(tensor: torch.Tensor) -> torch.Tensor:
    """Contiguous, and fit for wide loads."""
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


# The forward kernel that keeps the small levels in shared memory.

RESIDENT_THREADS, SLICE_BYTES = 1024, 64
WARP_QUERIES = 8
FOR_L1 = 66 * KB  # of what could be shared memory; loads in flight need room there
STARTING_COST = 200  # of a block, in queries
SHORTEST_RUN = 1500  # queries; with fewer to a block, the direct gather is faster


@dataclass(frozen=True)
class ResidentConfig:
    kept_bytes: int


class ResidentProblem(ctypes.Structure):
    """Mirrors `Problem` in resident.cu."""

    _fields_ = tuple((name, ctypes.c_int) for name in ("queries", "pixels", "first_kept", "run"))


def resident_configs(call: DeformableCall) -> list[ResidentConfig]:
    """None, unless the kernel takes the call and every other in its bucket. The first is the default."""
    batch, pixels, _, channels = call.value.shape
    fits = batch <= 2**15 and pixels <= 2**22 and call.weights.shape[3:].numel() <= 64
    if not (call.value.is_cuda and fits) or channels * call.value.element_size() % SLICE_BYTES:
        return []
    room = gpu_of(call.value.device).sm.shared_bytes - FOR_L1
    return [ResidentConfig(room - less) for less in (0, 64 * KB, -32 * KB) if room > less]


def resident_run(call: DeformableCall) -> int:
    """Queries to a block: the number with which the last wave ends first."""
    batch, queries = call.weights.shape[:2]
    slices = batch * call.value.shape[2:].numel() * call.value.element_size() // SLICE_BYTES
    sms = gpu_of(call.value.device).sm_count - reserved_sms()
    runs = {math.ceil(queries / parts / WARP_QUERIES) * WARP_QUERIES for parts in range(1, sms + 1)}
    return min(runs, key=lambda run: math.ceil(slices * math.ceil(queries / run) / sms) * (run + STARTING_COST))


def resident_kernel(call: DeformableCall) -> Kernel:
    return shipped_kernel(_HERE / "resident.cu", **_defines(call), heads=call.value.shape[2], threads=RESIDENT_THREADS)


def prepare_resident(call: DeformableCall, config: ResidentConfig, fault: torch.Tensor) -> Launcher:
    (batch, pixels, heads, channels), queries = call.value.shape, call.weights.shape[1]
    kept, run = min(config.kept_bytes // SLICE_BYTES, pixels), resident_run(call)
    grid = (heads * channels * call.value.element_size() // SLICE_BYTES, math.ceil(queries / run), batch)
    kernel, allocate = resident_kernel(call), allocator(call.empty_output())
    absent = [np.int64(0)] if call.device_shapes is None else []
    rest = (*absent, _host_shapes(call), ResidentProblem(queries, pixels, pixels - kept, run))

    def launch_in_full(*tensors: torch.Tensor) -> Launch | None:
        # The flag is in the host's memory, which a launch takes only as a number.
        arguments = (*tensors[:4], np.uint64(fault.data_ptr()), *tensors[4:], *rest)
        return kernel.launch(grid, RESIDENT_THREADS, *arguments, shared_bytes=(kept + 1) * SLICE_BYTES)

    launch = PreparedLaunch(launch_in_full)

    def forward(value: torch.Tensor, locations: torch.Tensor, weights: torch.Tensor, shapes: Any, *_: object) -> Any:
        out, shapes = allocate(), None if shapes is None else shapes.long().contiguous()
        launch(_aligned(value), _aligned(locations), _aligned(weights), out, shapes)
        return out

    return forward


# The forward kernel that stages pixels through TMA.


def staging(call: DeformableCall, config: DeformableTmaConfig) -> Staging:
    channels, element_bytes = call.value.shape[3], call.value.element_size()
    return Staging(config.stages, config.warps, config.queries_per_warp, channels, element_bytes, registers=32)


def refusal(call: DeformableCall) -> str | None:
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


def staged_kernel(call: DeformableCall, config: DeformableTmaConfig) -> Kernel:
    shared_bytes = staging(call, config).footprint.shared_bytes
    return shipped_kernel(_HERE / "staged.cu", **_defines(call), **vars(config), shared_bytes=shared_bytes)


def staged_forward(call: DeformableCall, config: DeformableTmaConfig) -> torch.Tensor:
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
    kernel, count = staged_kernel(call, config), batch * queries * heads
    kernel.launch(
        -(-count // (config.warps * config.queries_per_warp)),
        budget.footprint.threads,
        ctypes.create_string_buffer(all_maps, len(all_maps)),
        _host_shapes(call),
        _aligned(call.locations),
        call.weights.contiguous(),
        out,
        np.int64(count),
        queries,
        heads,
        shared_bytes=fit.shared_bytes,
    )
    report_spills(kernel.resources(gpu).spill_bytes)
    return out


# The two kernels of value's gradient. lists.cuh says how they work.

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

    _fields_ = tuple((name, ctypes.c_int) for name in ("queries", "heads", "pixels", "slots", "chain_length"))


def gradient_kernels(call: DeformableCall, walk: Walk) -> tuple[Kernel, Kernel]:
    chunk_channels, lanes = _sharing(call, walk)
    both = {**_defines(call), "lanes": lanes}
    collecting = {"ways": walk.ways, "blocks": walk.blocks_per_sm, "chunk_channels": chunk_channels}
    return (
        shipped_kernel(_HERE / "link.cu", **both, threads=LINK_THREADS, longest_run=LONGEST_RUN),
        shipped_kernel(_HERE / "collect.cu", **both, **collecting, threads=COLLECT_THREADS),
    )


def _sharing(call: DeformableCall, walk: Walk) -> tuple[int, int]:
    """(channels to a lane, lanes to a chain)."""
    channels = call.value.shape[3]
    chunk_channels = math.gcd(channels, walk.lane_bytes // call.value.element_size())
    return chunk_channels, min(rounded(channels // chunk_channels), WARP_SIZE)


def prepare_value_gradient(call: DeformableCall) -> Launcher:
    batch, pixels, heads, channels = call.value.shape
    _, queries, _, levels, points = call.weights.shape
    walk = CROWDED if queries * levels * points >= CROWDED_FROM * pixels else SPARSE
    # A level's pixels have several chains each only while those would average over half of `chain_length`.
    most_slots = pixels + levels * (2 * queries * points // walk.chain_length + WARP_SIZE)
    slots = -(-most_slots // COLLECT_THREADS) * COLLECT_THREADS
    problem, host_shapes = Problem(queries, heads, pixels, slots, walk.chain_length), _host_shapes(call)
    scratch_shapes = (call.weights.numel(), LINK_WORDS), (batch, heads, slots), (levels + 1, LEVEL_WORDS)
    runs, (chunk_channels, lanes) = slots // LONGEST_RUN + levels, _sharing(call, walk)
    grid = (slots * lanes // COLLECT_THREADS, heads * -(-channels // (chunk_channels * lanes)), batch)
    linking, collecting = gradient_kernels(call, walk)
    after_tensors = (*([np.int64(0)] if call.device_shapes is None else []), host_shapes, problem, runs)
    link = PreparedLaunch(lambda *tensors: linking.launch(batch * heads * runs, LINK_THREADS, *tensors, *after_tensors))
    collect = PreparedLaunch(lambda *tensors: collecting.launch(grid, COLLECT_THREADS, *tensors, problem))

    def run(out_gradient: torch.Tensor, *arguments: Any) -> torch.Tensor:
        value, locations, weights, shapes = arguments[:4]
        gradient = value.new_empty(value.shape)
        links, fronts, table = (value.new_empty(shape, dtype=torch.int32) for shape in scratch_shapes)
        shapes = None if shapes is None else shapes.long().contiguous()
        link(_aligned(locations), weights.contiguous(), links, fronts, table, shapes)
        collect(_aligned(out_gradient), links, fronts, table, gradient)
        return gradient

    return run
