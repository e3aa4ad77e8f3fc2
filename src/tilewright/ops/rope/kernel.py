from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.runtime.triton_kernel import follow_previous_kernel, triton_kernel
from tilewright.runtime.triton_view import Rows, View, at, row_of, rows, view
from tilewright.runtime.tuning.tunable import Blocking, RowTunable


class Call(NamedTuple):
    x: torch.Tensor
    cos: torch.Tensor
    sin: torch.Tensor
    positions: torch.Tensor
    interleaved: bool


def _run(call: Call, blocking: Blocking) -> torch.Tensor:
    x, cos, sin, positions, interleaved = call
    out = x.new_empty(x.shape)
    if x.numel():
        *tokens, heads, dim = x.shape
        block_pairs = triton.next_power_of_2(cos.shape[1])
        block_heads = max(1, blocking.elements // (2 * block_pairs))
        rope.launch(
            x.device,
            (x.numel() // (heads * dim) * triton.cdiv(heads, block_heads),),
            rows(x, row_axes=2),
            view(cos),
            view(sin),
            rows(positions.expand(tokens).unsqueeze(-1)),
            rows(out, row_axes=2),
            heads,
            len(cos),
            DIM=dim,
            PAIRS=cos.shape[1],
            INTERLEAVED=interleaved,
            BLOCK_HEADS=block_heads,
            BLOCK_PAIRS=block_pairs,
            BLOCK_REST=triton.next_power_of_2(dim - 2 * cos.shape[1]),
            num_warps=blocking.warps,
        )
    return out


launch = RowTunable("rope", Call, _run, default=lambda call: Blocking(2048, 4))


@triton_kernel(lengths=["heads", "table_length"])
def rope(
    x: Rows,
    cos: View,
    sin: View,
    positions: Rows,
    out: Rows,
    heads: tl.tensor,
    table_length: tl.tensor,
    DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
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
    turning = (head < heads) & (pair < PAIRS)

    real = tl.load(row_of(x, token, first), mask=turning).to(tl.float32)
    imaginary = tl.load(row_of(x, token, second), mask=turning).to(tl.float32)
    position = tl.minimum(tl.maximum(tl.load(row_of(positions, token, (0,))), 0), table_length - 1)
    cosine = tl.load(at(cos, (position, pair)), mask=pair < PAIRS).to(tl.float32)
    sine = tl.load(at(sin, (position, pair)), mask=pair < PAIRS).to(tl.float32)
    tl.store(row_of(out, token, first), real * cosine - imaginary * sine, mask=turning)
    tl.store(row_of(out, token, second), imaginary * cosine + real * sine, mask=turning)

    if DIM > 2 * PAIRS:
        channel = 2 * PAIRS + tl.arange(0, BLOCK_REST)[None, :]
        passing = (head < heads) & (channel < DIM)
        rest = tl.load(row_of(x, token, (head, channel)), mask=passing)
        tl.store(row_of(out, token, (head, channel)), rest, mask=passing)
