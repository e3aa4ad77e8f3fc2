"""RoPE and the cache write, as the GEMV's epilogue or as a kernel after cuBLAS.

Both work on pairs of features half a head apart, numbered through the heads of q, then k, then v.
"""

from typing import Any, NamedTuple, Self

import torch
import triton
import triton.language as tl

from tilewright.ops.cache.layout import as_bytes
from tilewright.ops.cache.store import store
from tilewright.ops.linear.epilogue import Rotation
from tilewright.runtime.faults import Fault
from tilewright.runtime.triton_kernel import follow_previous_kernel, triton_kernel
from tilewright.runtime.triton_view import View

PAIRS_PER_PROGRAM = 1024
OUT_OF_RANGE = Fault("a decoder's token had a position outside the RoPE tables, or a slot past the cache's end")


class RotationView(NamedTuple):
    """A `Rotation` as a kernel takes it."""

    cos: Any
    sin: Any
    positions: Any
    slots: Any
    k_cache: Any
    v_cache: Any
    scales: tuple[float, float]
    q_width: int
    kv_width: int
    table_length: int  # at least 2, as `max_length` is; Triton loses a 1 in a nested tuple
    capacity: int  # in slots
    fault: Any

    @classmethod
    def of(cls, rotation: Rotation, features: int) -> Self:
        pages, page_size, kv_heads, dim = rotation.k_cache.shape
        return cls(
            cos=rotation.cos,
            sin=rotation.sin,
            positions=rotation.positions,
            slots=rotation.slots,
            k_cache=as_bytes(rotation.k_cache),
            v_cache=as_bytes(rotation.v_cache),
            scales=(rotation.k_scale, rotation.v_scale),
            q_width=features - 2 * kv_heads * dim,
            kv_width=kv_heads * dim,
            table_length=rotation.cos.shape[0],
            capacity=pages * page_size,
            fault=OUT_OF_RANGE.flag(rotation.k_cache.device),
        )


def launch(qkv: torch.Tensor, rotation: Rotation, norms_v: bool = False) -> torch.Tensor:
    """The tables may rotate just the start of each head. `norms_v` goes with `head_norms`, and has no weight."""
    (tokens, features), half = qkv.shape, rotation.k_cache.shape[3] // 2
    described = RotationView.of(rotation, features)
    q = qkv.new_empty((tokens, described.q_width))
    block_half = triton.next_power_of_2(half)
    block_heads = PAIRS_PER_PROGRAM // block_half
    q_norm, k_norm = rotation.head_norms or (None, None)
    rotate_and_cache.launch(
        qkv.device,
        (tokens, triton.cdiv(features // (2 * half), block_heads)),
        qkv=qkv,
        stride=qkv.stride(0),
        q=q,
        rotation=described,
        q_norm=q_norm and q_norm.weight,
        k_norm=k_norm and k_norm.weight,
        eps=q_norm and q_norm.eps,
        NORMS_V=norms_v,
        ROTATED=rotation.cos.shape[1],
        HALF=half,
        BLOCK_HALF=block_half,
        BLOCK_HEADS=block_heads,
    )
    return q


@triton_kernel()
def rotate_and_cache(
    qkv: tl.tensor,
    stride: int,
    q: tl.tensor,
    rotation: RotationView,
    q_norm: tl.tensor | None,
    k_norm: tl.tensor | None,
    eps: float | None,
    NORMS_V: tl.constexpr,
    ROTATED: tl.constexpr,  # pairs
    HALF: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    token, features = tl.program_id(0), rotation.q_width + 2 * rotation.kv_width
    head_start = (tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]) * (2 * HALF)
    channel, distance = tl.arange(0, BLOCK_HALF)[None, :], HALF
    in_head = channel < HALF
    exists = (head_start < features) & in_head
    cosine, sine, slot = look_up(rotation, token, channel, ROTATED)
    if ROTATED < HALF:  # the other channels pair up among themselves, and turn by no angle
        turns = channel < ROTATED
        cosine, sine = tl.where(turns, cosine, 1.0), tl.where(turns, sine, 0.0)
        channel, distance = tl.where(turns, channel, channel + ROTATED), tl.where(turns, ROTATED, HALF - ROTATED)
    follow_previous_kernel(OVERLAP)

    source = qkv + token.to(tl.int64) * stride + head_start + channel
    first, second = tl.load(source, exists, other=0.0).to(tl.float32), tl.load(source + distance, exists, other=0.0)
    second = second.to(tl.float32)
    if q_norm is not None:
        inverse = tl.rsqrt(tl.sum(first * first + second * second, 1, keep_dims=True) / (2 * HALF) + eps)
        first *= _norm_factor(rotation, q_norm, k_norm, inverse, head_start, channel, in_head, NORMS_V)
        second *= _norm_factor(rotation, q_norm, k_norm, inverse, head_start, channel + distance, in_head, NORMS_V)
    rotate_and_store(rotation, (cosine, sine, slot), q, token, head_start, channel, exists, first, second, distance)
    report_if_out_of_range(rotation, token)


@triton.jit
def look_up(
    rotation: RotationView, token: tl.tensor, channel: tl.tensor, HALF: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The cosine, sine and slot, none of which has to wait for the kernel before."""
    position = tl.minimum(tl.maximum(tl.load(rotation.positions + token), 0), rotation.table_length - 1)
    place = position.to(tl.int64) * HALF + channel
    cosine, sine = tl.load(rotation.cos + place, channel < HALF), tl.load(rotation.sin + place, channel < HALF)
    return cosine, sine, tl.load(rotation.slots + token)


@triton.jit
def report_if_out_of_range(rotation: RotationView, token: tl.tensor) -> None:
    """For one token. `look_up` and `rotate_and_store` only keep it from touching other memory."""
    position, slot = tl.load(rotation.positions + token), tl.load(rotation.slots + token)
    tl.store(rotation.fault, 1, (position < 0) | (position >= rotation.table_length) | (slot >= rotation.capacity))


@triton.jit
def rotate_and_store(
    rotation: RotationView,
    looked_up: tl.tuple,
    q: tl.tensor,
    token: tl.tensor,
    head_start: tl.tensor,
    channel: tl.tensor,
    exists: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    distance: tl.tensor,
) -> None:
    cosine, sine, slot = looked_up
    k_start, v_start = rotation.q_width, rotation.q_width + rotation.kv_width
    is_q, is_v = head_start < k_start, head_start >= v_start
    rotated = first * cosine - second * sine, second * cosine + first * sine
    plain = first, second
    in_q = q + token.to(tl.int64) * rotation.q_width + head_start + channel
    # Both are indexed by slot and by feature of the projection, of which k's and v's do not start at 0.
    k_cache = View(rotation.k_cache - k_start, (rotation.kv_width, 1))
    v_cache = View(rotation.v_cache - v_start, (rotation.kv_width, 1))
    cached = exists & ~is_q & (slot >= 0) & (slot < rotation.capacity)
    for side in tl.static_range(2):
        tl.store(in_q + side * distance, rotated[side], exists & is_q)
        index = slot, head_start + channel + side * distance
        store(k_cache, v_cache, rotation.scales, index, rotated[side], plain[side], cached & ~is_v, cached & is_v)


@triton.jit
def _norm_factor(
    rotation: RotationView,
    q_norm: tl.tensor,
    k_norm: tl.tensor,
    inverse: tl.tensor,
    head_start: tl.tensor,
    channel: tl.tensor,
    exists: tl.tensor,
    NORMS_V: tl.constexpr,
) -> tl.tensor:
    weight = tl.where(
        head_start < rotation.q_width, tl.load(q_norm + channel, exists), tl.load(k_norm + channel, exists)
    )
    is_v = head_start >= rotation.q_width + rotation.kv_width
    return tl.where(is_v, inverse if NORMS_V else 1.0, inverse * weight.to(tl.float32))
