"""Deformable attention as a direct gather: the forward pass, and the gradients of the locations and weights.

A program's rows are a few queries of one head times their points on a level. All programs that run at once work on the
same head, so its small levels stay in L1, and the large ones are read past it.
"""

import triton
import triton.language as tl

from tilewright.runtime.triton_kernel import follow_previous_kernel, triton_kernel
from tilewright.runtime.triton_view import View, at


def packed(height: int, width: int) -> int:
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
    start = 0
    for level in tl.static_range(LEVELS):
        height, width, level_start, is_level = _level(level, start, device_shapes, packed_shapes, pixels)
        start += tl.where(is_level, height * width, 0)
        for first_point in tl.static_range(0, POINTS, BLOCK_POINTS):
            point = tl.minimum(first_point + row % BLOCK_POINTS, POINTS - 1)
            exists = is_level & (first_point + row % BLOCK_POINTS < POINTS)
            left, right, of_left, of_right, x_slopes = _axis(
                at(locations, (batch, query, head, level, point, 0)), width
            )
            top, bottom, of_top, of_bottom, y_slopes = _axis(
                at(locations, (batch, query, head, level, point, 1)), height
            )
            weight = tl.where(exists, tl.load(at(weights, (batch, query, head, level, point))).to(tl.float32), 0.0)

            upper, lower = level_start + top * width, level_start + bottom * width
            a = _fetch(first_pixel, upper + left, value.strides[1], is_channel, WIDE, level < LARGE_LEVELS)
            b = _fetch(first_pixel, upper + right, value.strides[1], is_channel, WIDE, level < LARGE_LEVELS)
            c = _fetch(first_pixel, lower + left, value.strides[1], is_channel, WIDE, level < LARGE_LEVELS)
            d = _fetch(first_pixel, lower + right, value.strides[1], is_channel, WIDE, level < LARGE_LEVELS)
            if weight_gradient is None:
                above, below = weight * of_top, weight * of_bottom
                sums += above * of_left * a
                sums += above * of_right * b
                sums += below * of_left * c
                sums += below * of_right * d
            else:
                dots = (_dot(incoming, a), _dot(incoming, b), _dot(incoming, c), _dot(incoming, d))
                by_x = weight * _blend(dots, x_slopes, (of_top, of_bottom))
                by_y = weight * _blend(dots, (of_left, of_right), y_slopes)
                by_weight = tl.where(exists, _blend(dots, (of_left, of_right), (of_top, of_bottom)), 0.0)
                gradients = gradients + ((by_x, by_y, by_weight),)  # noqa: RUF005 (Triton cannot unpack a tuple)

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
    """(height, width, start, whether it counts). One that is empty or overruns `value` becomes its first pixel."""
    if device_shapes is None:
        height = (packed_shapes[level] >> 32).to(tl.int32) & 0x3FFFFFFF
        width = packed_shapes[level].to(tl.int32) >> 1
        counts = height * width > 0
    else:
        height, width = tl.load(at(device_shapes, (level, 0))), tl.load(at(device_shapes, (level, 1)))
        counts = (tl.minimum(height, width) > 0) & (tl.maximum(height, width) <= pixels)
        height, width = height.to(tl.int32), width.to(tl.int32)
        counts &= height.to(tl.int64) * width <= pixels - start
    return tl.where(counts, height, 1), tl.where(counts, width, 1), tl.where(counts, start, 0), counts


@triton.jit
def _axis(pointers: tl.tensor, size: tl.tensor) -> tuple[tl.tensor, ...]:
    """The two pixels on either side of a location, their shares, and the shares' slopes.

    One that is off the map moves to the nearest on it, with a share of 0. That costs far less than a masked load.
    """
    location, extent = tl.load(pointers).to(tl.float32), size.to(tl.float32)
    place = tl.fma(location, extent, -0.5)
    floor = tl.floor(tl.where((place >= -1) & (place < extent), place, -2.0))  # NaN is off the map too
    share = tl.fma(location, extent, -0.5 - floor)  # from the location again, to be rounded once
    first = floor.to(tl.int32)
    has_first, has_second = first >= 0, (first + 1).to(tl.uint32) < size.to(tl.uint32)
    slopes = (tl.where(has_first, -extent, 0.0), tl.where(has_second, extent, 0.0))
    pixel = tl.maximum(first, 0)
    shares = (tl.where(has_first, 1 - share, 0.0), tl.where(has_second, share, 0.0))
    return pixel, tl.where(has_second, first + 1, pixel), shares[0], shares[1], slopes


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
