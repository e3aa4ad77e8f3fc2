"""The kernel of adjust.py: a program to a block of one row."""

from typing import Any

import torch
import triton
import triton.language as tl

from tilewright.ops.sample import adjust
from tilewright.runtime.triton_kernel import follow_previous_kernel, triton_kernel
from tilewright.runtime.triton_view import Rows, row_of, rows

BLOCK = 2048
WRITTEN = tl.constexpr(adjust.WRITTEN)


def launch(*arguments: Any) -> torch.Tensor:
    call = adjust.AdjustCall(*arguments)
    count, length = call.logits.shape
    out = call.logits.new_empty((count, length), dtype=torch.float32)
    tensors = call._asdict() | {"logits": rows(call.logits), "out": out}
    grid, depth = (triton.cdiv(length, BLOCK), count), 0 if call.drafts is None else call.drafts.shape[1]
    adjust_logits.launch(out.device, grid, **tensors, length=length, DEPTH=depth, BLOCK=BLOCK)
    return out


@triton_kernel()
def adjust_logits(
    logits: Rows,
    seats: tl.tensor,
    mask_rows: tl.tensor,
    penalties: tl.tensor,
    seen: tl.tensor,
    biases: tl.tensor,
    masks: tl.tensor,
    drafts: tl.tensor | None,
    out: tl.tensor,
    length: tl.tensor,
    DEPTH: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    follow_previous_kernel(OVERLAP)
    row, tokens = tl.program_id(1).to(tl.int64), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = tokens < length
    entries = tl.load(seats + row).to(tl.int64) * length + tokens
    repetition = tl.load(penalties + 3 * row)
    presence = tl.load(penalties + 3 * row + 1)
    frequency = tl.load(penalties + 3 * row + 2)

    values = tl.load(row_of(logits, row, (tokens,)), inside, other=0.0).to(tl.float32)
    counts = tl.load(seen + entries, inside, other=0)
    if drafts is not None:
        for place in tl.static_range(DEPTH):
            counts += tl.where(tokens == tl.load(drafts + row * DEPTH + place), WRITTEN, 0)
    values = tl.where(counts > 0, tl.where(values > 0, values / repetition, values * repetition), values)
    penalty = tl.where(counts >= WRITTEN, presence, 0.0) + frequency * (counts // WRITTEN).to(tl.float32)
    values += tl.load(biases + entries, inside, other=0.0) - penalty

    mask_row = tl.load(mask_rows + row).to(tl.int64)
    words = tl.load(masks + mask_row * tl.cdiv(length, 32) + tokens // 32, inside & (mask_row >= 0), other=-1)
    is_allowed = ((words >> (tokens % 32)) & 1) != 0
    tl.store(out + row * length + tokens, tl.where(is_allowed, values, -float("inf")), inside)
