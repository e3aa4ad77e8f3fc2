"""The kernel of `rope`, which also serves its backward pass by rotating the other way."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.ops.rope.api import check
from tilewright.runtime.faults import Fault
from tilewright.runtime.prepared import Launcher, PreparedRowTunable
from tilewright.runtime.triton_kernel import follow_previous_kernel, triton_kernel
from tilewright.runtime.triton_view import Rows, View, at, row_of, rows, view
from tilewright.runtime.tuning.tunable import Blocking, rounded

BAD_POSITION = Fault("rope: positions held one that is negative, or past the last row of cos and sin")


class RopeCall(NamedTuple):
    x: torch.Tensor
    cos: torch.Tensor
    sin: torch.Tensor
    positions: torch.Tensor
    interleaved: bool
    inverse: bool = False


def _describe(*arguments: Any) -> RopeCall:
    check(*arguments[:4])
    return RopeCall(*arguments)


def _prepare(call: RopeCall, blocking: Blocking) -> Launcher:
    shape, fault = call.x.shape, BAD_POSITION.flag(call.x.device)
    tokens, (heads, dim), (table_length, pairs) = shape[:-2], shape[-2:], call.cos.shape
    block_heads = max(1, blocking.elements // (2 * rounded(pairs)))
    launch = rope.prepare(
        call.x.device,
        (tokens.numel() * triton.cdiv(heads, block_heads),),
        x=rows(call.x, row_axes=2),
        cos=view(call.cos),
        sin=view(call.sin),
        positions=rows(call.positions.expand(tokens).unsqueeze(-1)),
        out=rows(call.x.new_empty(shape), row_axes=2),
        fault=fault,
        heads=heads,
        table_length=table_length,
        DIM=dim,
        PAIRS=pairs,
        INTERLEAVED=call.interleaved,
        INVERSE=call.inverse,
        BLOCK_HEADS=block_heads,
        BLOCK_PAIRS=rounded(pairs),
        BLOCK_REST=rounded(dim - 2 * pairs),
        num_warps=blocking.warps,
    )

    def run(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, positions: torch.Tensor, *_: bool) -> torch.Tensor:
        out = x.new_empty(shape)
        launch(x, cos, sin, positions, out, fault)
        return out

    return run


launch = PreparedRowTunable("rope", _describe, _prepare, default=lambda call: Blocking(elements=2048, warps=4))


@triton_kernel(lengths=["heads", "table_length"])
def rope(
    x: Rows,
    cos: View,
    sin: View,
    positions: Rows,
    out: Rows,
    fault: tl.tensor,
    heads: tl.tensor,
    table_length: tl.tensor,
    DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    INVERSE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
    BLOCK_REST: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    follow_previous_kernel(OVERLAP)
    blocks_per_token = tl.cdiv(heads, BLOCK_HEADS)
    token = tl.program_id(0) // blocks_per_token
    head = tl.program_id(0) % blocks_per_token * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    pair = tl.arange(0, BLOCK_PAIRS)[None, :]
    first = (head, 2 * pair if INTERLEAVED else pair)
    second = (head, 2 * pair + 1 if INTERLEAVED else pair + PAIRS)
    rotating = (head < heads) & (pair < PAIRS)

    real = tl.load(row_of(x, token, first), mask=rotating).to(tl.float32)
    imaginary = tl.load(row_of(x, token, second), mask=rotating).to(tl.float32)
    given = tl.load(row_of(positions, token, (0,)))
    position = tl.minimum(tl.maximum(given, 0), table_length - 1)
    cosine = tl.load(at(cos, (position, pair)), mask=pair < PAIRS).to(tl.float32)
    sine = tl.load(at(sin, (position, pair)), mask=pair < PAIRS).to(tl.float32)
    if INVERSE:
        sine = -sine
    tl.store(row_of(out, token, first), real * cosine - imaginary * sine, mask=rotating)
    tl.store(row_of(out, token, second), imaginary * cosine + real * sine, mask=rotating)
    tl.store(fault, 1, mask=position != given)

    if DIM > 2 * PAIRS:
        channel = 2 * PAIRS + tl.arange(0, BLOCK_REST)[None, :]
        passing = (head < heads) & (channel < DIM)
        rest = tl.load(row_of(x, token, (head, channel)), mask=passing)
        tl.store(row_of(out, token, (head, channel)), rest, mask=passing)
