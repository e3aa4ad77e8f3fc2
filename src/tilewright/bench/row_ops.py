"""The ops that go once through a prompt's activations, beside the same in eager torch."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from tilewright.bench.replay import replayed_seconds
from tilewright.ops.cache.api import append_to_cache
from tilewright.ops.norm.api import rms_norm
from tilewright.ops.rope.api import rope
from tilewright.ops.swiglu.api import swiglu

TOKENS, HIDDEN, MLP, HEADS, KV_HEADS, DIM = 16384, 4096, 14336, 32, 8, 128  # Llama-3.1-8B's
Work = Callable[[], torch.Tensor]


def measure() -> Iterator[dict[str, Any]]:
    for name, ours, theirs, bytes_moved in itertools.chain(_norm(), _rope(), _swiglu(), _append()):
        torch.testing.assert_close(ours(), theirs(), rtol=0.02, atol=0.05, msg=f"{name} is wrong")
        seconds = replayed_seconds({"tilewright": [ours] * 2, "torch": [theirs] * 2})
        yield {"case": name, "group": "rows", "bytes_moved": bytes_moved, "seconds": seconds}


def _norm() -> Iterator[tuple[str, Work, Work, int]]:
    x, residual, weight = _random(TOKENS, HIDDEN), _random(TOKENS, HIDDEN), _random(HIDDEN)
    theirs = partial(F.rms_norm, normalized_shape=(HIDDEN,), weight=weight, eps=1e-6)
    yield "rms_norm", lambda: rms_norm(x, weight), lambda: theirs(x), 2 * x.nbytes
    yield (
        "rms_norm with a residual",
        lambda: rms_norm(x, weight, residual=residual)[0],
        lambda: theirs(x + residual),
        4 * x.nbytes,
    )


def _rope() -> Iterator[tuple[str, Work, Work, int]]:
    x, angles = _random(TOKENS, HEADS, DIM), _random(TOKENS, DIM // 2)
    cos, sin, positions = angles.cos(), angles.sin(), torch.arange(TOKENS, device="cuda")
    wide_cos, wide_sin = (table.repeat(1, 2)[:, None] for table in (cos, sin))

    def theirs() -> torch.Tensor:
        first, second = x.chunk(2, -1)
        return x * wide_cos + torch.cat([-second, first], -1) * wide_sin

    yield "rope", lambda: rope(x, cos, sin, positions), theirs, 2 * x.nbytes


def _swiglu() -> Iterator[tuple[str, Work, Work, int]]:
    gate, up = _random(TOKENS, MLP), _random(TOKENS, MLP)
    yield "swiglu", lambda: swiglu(gate, up), lambda: F.silu(gate) * up, 3 * gate.nbytes


def _append() -> Iterator[tuple[str, Work, Work, int]]:
    new, starts = _random(2, 2, TOKENS, KV_HEADS, DIM), torch.tensor([0, 7], device="cuda", dtype=torch.int32)
    our_cache, their_cache = new.new_zeros(2, 2, 2, TOKENS + 7, KV_HEADS, DIM)
    sequences, slots = torch.arange(2, device="cuda")[:, None], starts[:, None] + torch.arange(TOKENS, device="cuda")

    def ours() -> torch.Tensor:
        append_to_cache(our_cache[0], our_cache[1], new[0], new[1], starts)
        return our_cache

    def theirs() -> torch.Tensor:
        their_cache[:, sequences, slots] = new
        return their_cache

    yield "append_to_cache", ours, theirs, 2 * new.nbytes


def _random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)
