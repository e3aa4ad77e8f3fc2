"""RoPE and the cache write, as the GEMV's epilogue or as a kernel after cuBLAS.

Both work on pairs of features half a head apart, numbered through the heads of q, then k, then v.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.ops.linear.fusion import Rotation
from tilewright.runtime.triton_kernel import follow_previous_kernel, triton_kernel

PAIRS_PER_PROGRAM = 1024


class Tables(NamedTuple):
    """A `Rotation` as a kernel takes it."""

    cos: Any
    sin: Any
    positions: Any
    slots: Any
    k_cache: Any
    v_cache: Any
    q_width: int
    kv_width: int


def tables(rotation: Rotation, features: int) -> Tables:
    return Tables(*rotation[:6], features - 2 * rotation.kv_width, rotation.kv_width)


def launch(qkv: torch.Tensor, rotation: Rotation) -> torch.Tensor:
    (tokens, features), half = qkv.shape, rotation.cos.shape[1]
    described = tables(rotation, features)
    q = qkv.new_empty((tokens, described.q_width))
    block_half = triton.next_power_of_2(half)
    block_heads = PAIRS_PER_PROGRAM // block_half
    q_norm, k_norm = rotation.head_norms or (None, None)
    rotate_and_cache.launch(
        qkv.device,
        (tokens, triton.cdiv(features // (2 * half), block_heads)),
        *(qkv, q, described, q_norm and q_norm.weight, k_norm and k_norm.weight, q_norm and q_norm.eps),
        HALF=half,
        BLOCK_HALF=block_half,
        BLOCK_HEADS=block_heads,
    )
    return q


@triton_kernel()
def rotate_and_cache(
    qkv: tl.tensor,
    q: tl.tensor,
    rotation: Tables,
    q_norm: tl.tensor | None,
    k_norm: tl.tensor | None,
    eps: float | None,
    HALF: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    token, features = tl.program_id(0), rotation.q_width + 2 * rotation.kv_width
    head_start = (tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]) * (2 * HALF)
    channel = tl.arange(0, BLOCK_HALF)[None, :]
    exists = (head_start < features) & (channel < HALF)
    turn = look_up(rotation, token, channel, HALF)
    follow_previous_kernel(OVERLAP)

    source = qkv + token.to(tl.int64) * features + head_start + channel
    first, second = tl.load(source, exists, other=0.0).to(tl.float32), tl.load(source + HALF, exists, other=0.0)
    second = second.to(tl.float32)
    if q_norm is not None:
        inverse = tl.rsqrt(tl.sum(first * first + second * second, 1, keep_dims=True) / (2 * HALF) + eps)
        first *= _norm_factor(rotation, q_norm, k_norm, inverse, head_start, channel, channel < HALF)
        second *= _norm_factor(rotation, q_norm, k_norm, inverse, head_start, channel + HALF, channel < HALF)
    turn_and_store(rotation, turn, q, token, head_start, channel, exists, first, second, HALF)


@triton.jit
def look_up(
    rotation: Tables, token: tl.tensor, channel: tl.tensor, HALF: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The cosine, sine and slot, none of which has to wait for the kernel before."""
    place = tl.load(rotation.positions + token).to(tl.int64) * HALF + channel
    cosine, sine = tl.load(rotation.cos + place, channel < HALF), tl.load(rotation.sin + place, channel < HALF)
    return cosine, sine, tl.load(rotation.slots + token).to(tl.int64)


@triton.jit
def turn_and_store(
    rotation: Tables,
    turn: tl.tuple,
    q: tl.tensor,
    token: tl.tensor,
    head_start: tl.tensor,
    channel: tl.tensor,
    exists: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    HALF: tl.constexpr,
) -> None:
    cosine, sine, slot = turn
    k_start, v_start = rotation.q_width, rotation.q_width + rotation.kv_width
    is_q, is_v = head_start < k_start, head_start >= v_start
    turned = first * cosine - second * sine, second * cosine + first * sine
    plain = first, second
    in_q = q + token.to(tl.int64) * rotation.q_width + head_start + channel
    in_cache = slot * rotation.kv_width + head_start + channel
    cached = exists & ~is_q & (slot >= 0)
    for side in tl.static_range(2):
        tl.store(in_q + side * HALF, turned[side], exists & is_q)
        tl.store(rotation.k_cache + in_cache - k_start + side * HALF, turned[side], cached & ~is_v)
        tl.store(rotation.v_cache + in_cache - v_start + side * HALF, plain[side], cached & is_v)


@triton.jit
def _norm_factor(
    rotation: Tables,
    q_norm: tl.tensor,
    k_norm: tl.tensor,
    inverse: tl.tensor,
    head_start: tl.tensor,
    channel: tl.tensor,
    exists: tl.tensor,
) -> tl.tensor:
    weight = tl.where(
        head_start < rotation.q_width, tl.load(q_norm + channel, exists), tl.load(k_norm + channel, exists)
    )
    return tl.where(head_start < rotation.q_width + rotation.kv_width, inverse * weight.to(tl.float32), 1.0)
