"""Deformable attention as a direct gather: the forward pass, and the gradients of the locations and weights.

A program's rows are a few queries of one head times their points on a level. All programs that run at once work on the
same head, so its small levels stay in L1, and the large ones are read past it.
"""

import itertools
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.hardware.gpus import KB, WARP_SIZE
from tilewright.ops.deformable.reference import DeformableCall
from tilewright.runtime.faults import Fault
from tilewright.runtime.prepared import Launcher, PreparedLaunch
from tilewright.runtime.triton_kernel import follow_previous_kernel, triton_kernel
from tilewright.runtime.triton_view import View, at, view
from tilewright.runtime.tuning.tunable import rounded

BAD_SHAPES = Fault("deformable_attention: spatial_shapes held a negative size, or did not add up to value's pixels")
MOST_POINTS_AT_ONCE = 16
MOST_CHANNELS_AT_ONCE = 256
L1_BYTES = 192 * KB
LINE_BYTES = 128


@dataclass(frozen=True)
class DirectConfig:
    warps: int
    loads: int  # of 16 bytes, for each thread and corner
    large_levels: int  # how many of the first are read past L1


def default_config(call: DeformableCall) -> DirectConfig:
    """The shapes may be on the GPU, so this takes each level to be a quarter of the one before."""
    _, pixels, heads, channels = call.value.shape
    pixel_bytes = channels * call.value.element_size()
    held = pixels * (max(pixel_bytes, LINE_BYTES) if heads > 1 else pixel_bytes)
    return DirectConfig(2, 2, sum(held / 4**level > L1_BYTES for level in range(call.weights.shape[3])))


def candidates(call: DeformableCall) -> list[DirectConfig]:
    large_levels = range(min(call.weights.shape[3], 4) + 1)
    return list(itertools.starmap(DirectConfig, itertools.product((2, 4, 8), (1, 2), large_levels)))


def prepare_forward(call: DeformableCall, config: DirectConfig) -> Launcher:
    example, fault = call.empty_output(), BAD_SHAPES.flag(call.value.device)
    shape, launch = example.shape, _prepare(call, config, example)

    def run(
        value: torch.Tensor, locations: torch.Tensor, weights: torch.Tensor, shapes: torch.Tensor | None, *_: object
    ) -> torch.Tensor:
        out = value.new_empty(shape)
        launch(value, locations, weights, out, shapes, fault)
        return out

    return run


def prepare_point_gradients(out_gradient: torch.Tensor, call: DeformableCall) -> Launcher:
    # Fewer loads than the forward pass, since it holds more in registers.
    config = DirectConfig(warps=2, loads=1, large_levels=default_config(call).large_levels)
    launch = _prepare(call, config, out_gradient, *map(view, call.empty_point_gradients()))
    fault = BAD_SHAPES.flag(call.value.device)

    def run(out_gradient: torch.Tensor, *arguments: Any) -> list[torch.Tensor]:
        call = DeformableCall(*arguments)
        gradients = call.empty_point_gradients()
        launch(call.value, call.locations, call.weights, out_gradient, *gradients, call.device_shapes, fault)
        return gradients

    return run


def _prepare(
    call: DeformableCall,
    config: DirectConfig,
    out: torch.Tensor,
    location_gradient: View | None = None,
    weight_gradient: View | None = None,
) -> PreparedLaunch:
    batch, pixels, heads, channels = call.value.shape
    _, queries, _, levels, points = call.weights.shape
    block_channels = rounded(channels if weight_gradient else min(channels, MOST_CHANNELS_AT_ONCE))
    block_points = min(rounded(points), MOST_POINTS_AT_ONCE)
    elements = config.warps * WARP_SIZE * config.loads * min(16 // call.value.element_size(), block_channels)
    block_queries = max(elements // (block_points * block_channels), 1)
    return deformable_gather.prepare(
        out.device,
        (batch * heads * triton.cdiv(queries, block_queries), triton.cdiv(channels, block_channels)),
        value=view(call.value),
        locations=view(call.locations),
        weights=view(call.weights),
        out=view(out.unflatten(2, (heads, channels))),
        location_gradient=location_gradient,
        weight_gradient=weight_gradient,
        device_shapes=None if call.device_shapes is None else view(call.device_shapes),
        packed_shapes=tuple(itertools.starmap(_packed, call.shapes)) or None,
        fault=BAD_SHAPES.flag(out.device),
        queries=queries,
        heads=heads,
        pixels=pixels,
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


def _packed(height: int, width: int) -> int:
    """One 64-bit odd number. As plain integers, each pair of sizes that divides differently would be a recompile."""
    return 1 << 62 | height << 32 | width << 1 | 1


@triton_kernel(lengths=["queries", "heads", "pixels"])
def deformable_gather(
    value: View,
    locations: View,
    weights: View,
    out: View,  # (batch, queries, heads, channels); its gradient, if the next two are given
    location_gradient: View | None,
    weight_gradient: View | None,
    device_shapes: View | None,
    packed_shapes: tl.tuple | None,
    fault: tl.tensor,
    queries: tl.tensor,
    heads: tl.tensor,
    pixels: tl.tensor,
    LEVELS: tl.constexpr,
    POINTS: tl.constexpr,
    CHANNELS: tl.constexpr,
    LARGE_LEVELS: tl.constexpr,
    WIDE: tl.constexpr,  # whether offsets within an image need 64 bits
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_POINTS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    follow_previous_kernel(OVERLAP)
    query_blocks = tl.cdiv(queries, BLOCK_QUERIES)
    first_query = tl.program_id(0) % query_blocks * BLOCK_QUERIES
    head, batch = tl.program_id(0) // query_blocks % heads, tl.program_id(0) // query_blocks // heads
    row = tl.arange(0, BLOCK_QUERIES * BLOCK_POINTS)[:, None]
    query = tl.minimum(first_query + row // BLOCK_POINTS, queries - 1)  # rows to spare repeat the last
    channel = tl.arange(0, BLOCK_CHANNELS)[None, :]
    if CHANNELS > BLOCK_CHANNELS:  # otherwise the compiler can tell which channels exist
        channel += tl.program_id(1) * BLOCK_CHANNELS
    is_channel = channel < CHANNELS
    if weight_gradient is not None:
        incoming = tl.load(at(out, (batch, query, head, channel)), is_channel, other=0.0).to(tl.float32)

    first_pixel = at(value, (batch, 0, head, channel))
    sums = tl.zeros([BLOCK_QUERIES * BLOCK_POINTS, BLOCK_CHANNELS], tl.float32)
    # Stored at the end, since a store's change of layout would hold up the next level's loads.
    gradients = ()  # type: tl.tuple
    start, bad_levels = 0, 0
    for level in tl.static_range(LEVELS):
        height, width, level_start, is_level, is_empty = _level(level, start, device_shapes, packed_shapes, pixels)
        start += tl.where(is_level, height * width, 0)
        bad_levels += tl.where(is_level | is_empty, 0, 1)
        for first_point in tl.static_range(0, POINTS, BLOCK_POINTS):
            point = tl.minimum(first_point + row % BLOCK_POINTS, POINTS - 1)
            exists = is_level & (first_point + row % BLOCK_POINTS < POINTS)
            x = _axis(at(locations, (batch, query, head, level, point, 0)), width)
            y = _axis(at(locations, (batch, query, head, level, point, 1)), height)
            weight = tl.load(at(weights, (batch, query, head, level, point))).to(tl.float32)
            on_map = exists & x.on_map & y.on_map

            upper, lower = level_start + y.pixels[0] * width, level_start + y.pixels[1] * width
            a = _fetch(first_pixel, upper + x.pixels[0], value.strides[1], is_channel, WIDE, level < LARGE_LEVELS)
            b = _fetch(first_pixel, upper + x.pixels[1], value.strides[1], is_channel, WIDE, level < LARGE_LEVELS)
            c = _fetch(first_pixel, lower + x.pixels[0], value.strides[1], is_channel, WIDE, level < LARGE_LEVELS)
            d = _fetch(first_pixel, lower + x.pixels[1], value.strides[1], is_channel, WIDE, level < LARGE_LEVELS)
            if weight_gradient is None:
                above, below = weight * y.shares[0], weight * y.shares[1]
                added = sums + above * x.shares[0] * a
                added += above * x.shares[1] * b
                added += below * x.shares[0] * c
                added += below * x.shares[1] * d
                sums = tl.where(on_map, added, sums)
            else:
                dots = (_dot(incoming, a), _dot(incoming, b), _dot(incoming, c), _dot(incoming, d))
                by_x = tl.where(on_map, weight * _blend(dots, x.slopes, y.shares), 0.0)
                by_y = tl.where(on_map, weight * _blend(dots, x.shares, y.slopes), 0.0)
                by_weight = tl.where(on_map, _blend(dots, x.shares, y.shares), 0.0)
                gradients = gradients + ((by_x, by_y, by_weight),)  # noqa: RUF005 (Triton cannot unpack a tuple)

    if device_shapes is not None:
        tl.store(fault, 1, mask=((bad_levels > 0) | (start != pixels)) & (tl.program_id(0) == 0))
    if weight_gradient is None:
        each_query = first_query + tl.arange(0, BLOCK_QUERIES)[:, None]
        totals = tl.sum(sums.reshape(BLOCK_QUERIES, BLOCK_POINTS, BLOCK_CHANNELS), 1)
        tl.store(at(out, (batch, each_query, head, channel)), totals, (each_query < queries) & is_channel)
    else:
        PER_LEVEL: tl.constexpr = len(gradients) // LEVELS
        for i in tl.static_range(len(gradients)):
            point = i % PER_LEVEL * BLOCK_POINTS + row % BLOCK_POINTS
            is_point = (first_query + row // BLOCK_POINTS < queries) & (point < POINTS)
            tl.store(at(location_gradient, (batch, query, head, i // PER_LEVEL, point, 0)), gradients[i][0], is_point)
            tl.store(at(location_gradient, (batch, query, head, i // PER_LEVEL, point, 1)), gradients[i][1], is_point)
            tl.store(at(weight_gradient, (batch, query, head, i // PER_LEVEL, point)), gradients[i][2], is_point)


@triton.jit
def _level(
    level: tl.constexpr, start: tl.tensor, device_shapes: View | None, packed_shapes: tl.tuple, pixels: tl.tensor
) -> tuple[tl.tensor, ...]:
    """(height, width, start, counts, is empty). One that is empty or overruns `value` becomes its first pixel."""
    if device_shapes is None:
        height = (packed_shapes[level] >> 32).to(tl.int32) & 0x3FFFFFFF
        width = packed_shapes[level].to(tl.int32) >> 1
        counts, is_empty = height * width > 0, height * width == 0
    else:
        height, width = tl.load(at(device_shapes, (level, 0))), tl.load(at(device_shapes, (level, 1)))
        is_empty = tl.minimum(height, width) == 0
        counts = (tl.minimum(height, width) > 0) & (tl.maximum(height, width) <= pixels)
        height, width = height.to(tl.int32), width.to(tl.int32)
        counts &= height.to(tl.int64) * width <= pixels - start
    return tl.where(counts, height, 1), tl.where(counts, width, 1), tl.where(counts, start, 0), counts, is_empty


class Axis(NamedTuple):
    """The two pixels on either side of a location, their shares, and the shares' slopes."""

    pixels: tuple[Any, Any]
    shares: tuple[Any, Any]
    slopes: tuple[Any, Any]
    on_map: Any  # whether either is


@triton.jit
def _axis(pointers: tl.tensor, size: tl.tensor) -> Axis:
    """A pixel off the map is read from the other's place, with a share of 0. That costs far less than a masked load.

    If both are off, any pixel is read. It may hold a NaN, so the caller drops what such a point comes to.
    """
    location, extent = tl.load(pointers).to(tl.float32), size.to(tl.float32)
    place = tl.fma(location, extent, -0.5)
    on_map = (place >= -1) & (place < extent)  # NaN is not
    floor = tl.floor(tl.where(on_map, place, -2.0))
    share = tl.fma(location, extent, -0.5 - floor)  # from the location again, to be rounded once
    first = floor.to(tl.int32)
    has_first, has_second = first >= 0, (first + 1).to(tl.uint32) < size.to(tl.uint32)
    slopes = (tl.where(has_first, -extent, 0.0), tl.where(has_second, extent, 0.0))
    pixel = tl.maximum(first, 0)
    shares = (tl.where(has_first, 1 - share, 0.0), tl.where(has_second, share, 0.0))
    return Axis((pixel, tl.where(has_second, first + 1, pixel)), shares, slopes, on_map)


@triton.jit
def _fetch(
    first_pixel: tl.tensor,
    pixel: tl.tensor,
    stride: tl.tensor,
    is_channel: tl.tensor,
    WIDE: tl.constexpr,
    PAST_L1: tl.constexpr,
) -> tl.tensor:
    pointers = first_pixel + (pixel.to(tl.int64) if WIDE else pixel) * stride
    return tl.load(pointers, is_channel, other=0.0, cache_modifier=".cg" if PAST_L1 else "").to(tl.float32)


@triton.jit
def _dot(incoming: tl.tensor, pixel: tl.tensor) -> tl.tensor:
    return tl.sum(incoming * pixel, 1, keep_dims=True)


@triton.jit
def _blend(corners: tl.tuple, across: tl.tuple, down: tl.tuple) -> tl.tensor:
    upper, lower = corners[0] * across[0] + corners[1] * across[1], corners[2] * across[0] + corners[3] * across[1]
    return upper * down[0] + lower * down[1]
