"""The kernel of store.py. A program takes one token: some heads of its q, or else its latent."""

import triton
import triton.language as tl
from torch import Tensor

from tilewright.ops.cache.layout import as_bytes
from tilewright.ops.cache.store import store
from tilewright.ops.linear.rotation_kernel import OUT_OF_RANGE
from tilewright.runtime.triton_kernel import follow_previous_kernel, triton_kernel
from tilewright.runtime.triton_view import View, at

BLOCK_HEADS = tl.constexpr(32)


def launch(
    pages: Tensor,
    q: Tensor,
    wide_q: Tensor,
    latent: Tensor,
    norm: Tensor,
    positions: Tensor,
    slots: Tensor,
    cos: Tensor,
    sin: Tensor,
    eps: float,
    interleaved: bool,
) -> None:
    (tokens, heads, _), tail, cache = q.shape, 2 * cos.shape[1], as_bytes(pages).flatten(0, 2)
    store_latent.launch(
        q.device,
        (tokens, 1 + triton.cdiv(heads, BLOCK_HEADS.value)),
        cache=View(cache, cache.stride()),
        q_tails=View(q[..., -tail:], q.stride()),
        wide_tails=View(wide_q[..., -tail:], wide_q.stride()) if len(wide_q) else None,
        latent=View(latent, latent.stride()),
        norm=norm,
        positions=positions,
        slots=slots,
        cos=cos,
        sin=sin,
        fault=OUT_OF_RANGE.flag(q.device),
        eps=eps,
        wide_tokens=len(wide_q),
        table_length=len(cos),
        capacity=len(cache),
        HEADS=heads,
        RANK=len(norm),
        TAIL=tail,
        BLOCK_RANK=triton.next_power_of_2(len(norm)),
        BLOCK_TAIL=triton.next_power_of_2(tail),
        INTERLEAVED=interleaved,
    )


@triton_kernel(lengths=["positions", "slots", "wide_tokens", "table_length", "capacity"])
def store_latent(
    cache: View,
    q_tails: View,
    wide_tails: View | None,
    latent: View,
    norm: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    fault: tl.tensor,
    eps: float,
    wide_tokens: tl.tensor,
    table_length: tl.tensor,
    capacity: tl.tensor,
    HEADS: tl.constexpr,
    RANK: tl.constexpr,
    TAIL: tl.constexpr,
    BLOCK_RANK: tl.constexpr,
    BLOCK_TAIL: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    follow_previous_kernel(OVERLAP)
    token, pair = tl.program_id(0), tl.arange(0, BLOCK_TAIL // 2)[None, :]
    position, is_pair = tl.load(positions + token), pair < TAIL // 2
    angle = tl.minimum(tl.maximum(position, 0), table_length - 1).to(tl.int64) * (TAIL // 2) + pair
    turn = tl.load(cos + angle, is_pair), tl.load(sin + angle, is_pair)
    channels = (2 * pair, 2 * pair + 1) if INTERLEAVED else (pair, pair + TAIL // 2)

    if tl.program_id(1) > 0:
        head = (tl.program_id(1) - 1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
        exists = is_pair & (head < HEADS)
        q = _rotated(at(q_tails, (token, head)), channels, exists, turn)
        for side in tl.static_range(2):
            tl.store(at(q_tails, (token, head, channels[side])), q[side], exists & (token >= wide_tokens))
            if wide_tails is not None:
                tl.store(at(wide_tails, (token, head, channels[side])), q[side], exists & (token < wide_tokens))
    else:
        slot, channel = tl.load(slots + token), tl.arange(0, BLOCK_RANK)
        has_slot, in_rank = (slot >= 0) & (slot < capacity), channel < RANK
        x = tl.load(at(latent, (token, channel)), in_rank, other=0.0).to(tl.float32)
        x *= tl.rsqrt(tl.sum(x * x) / RANK + eps) * tl.load(norm + channel, in_rank).to(tl.float32)
        k = _rotated(at(latent, (token, RANK)), channels, is_pair, turn)
        _write(cache, (slot, channel), x, has_slot & in_rank)
        for side in tl.static_range(2):
            _write(cache, (slot, RANK + channels[side]), k[side], has_slot & is_pair)
        tl.store(fault, 1, (position < 0) | (position >= table_length) | (slot >= capacity))


@triton.jit
def _rotated(rows: tl.tensor, channels: tl.tuple, exists: tl.tensor, turn: tl.tuple) -> tuple[tl.tensor, tl.tensor]:
    first, second = (
        tl.load(rows + channels[0], exists).to(tl.float32),
        tl.load(rows + channels[1], exists).to(tl.float32),
    )
    return first * turn[0] - second * turn[1], second * turn[0] + first * turn[1]


@triton.jit
def _write(cache: View, index: tl.tuple, x: tl.tensor, mask: tl.tensor) -> None:
    store(cache, cache, (1.0, 1.0), index, x, x, mask, False)
