"""Argmax as a monoid on (key, index): the larger key wins, then the lower index; idle lanes hold the identity.

Few long rows are cut into chunks to fill the card, and a second launch of the same kernel picks among their winners.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilewright import planner
from tilewright.runtime.device import gpu_of
from tilewright.runtime.reservation import reserved_sms
from tilewright.runtime.triton_kernel import follow_previous_kernel, steps, triton_kernel
from tilewright.runtime.triton_view import Rows, row_of, rows
from tilewright.runtime.tuning.tunable import Blocking, RowTunable

MOST_CHUNKS = 256
PROGRAMS_PER_SM = 4
NO_INDEX = tl.constexpr(2**63 - 1)


class Call(NamedTuple):
    x: torch.Tensor


def _run(call: Call, blocking: Blocking) -> torch.Tensor:
    (x,) = call
    out = x.new_empty(x.shape[:-1], dtype=torch.int64)
    if out.numel() == 0:
        return out
    count, length, winners = out.numel(), x.shape[-1], rows(out.unsqueeze(-1))
    shape = {"BLOCK": blocking.elements, "num_warps": blocking.warps}
    chunks = planner.split_count(
        gpu_of(x.device),
        blocks=count,
        blocks_per_sm=PROGRAMS_PER_SM,
        most=min(length // blocking.elements, MOST_CHUNKS),
        reserved_sms=reserved_sms(),
    )
    if chunks == 1:
        argmax.launch(x.device, (count, 1), rows(x), None, None, winners, length, **shape)
        return out
    # Rows of a fixed width, so that the number of chunks does not show in the strides and cost a recompile.
    keys, indices = map(rows, x.new_empty((2, count, MOST_CHUNKS), dtype=torch.int64))
    argmax.launch(x.device, (count, chunks), rows(x), None, keys, indices, length, **shape)
    argmax.launch(x.device, (count, 1), keys, indices, None, winners, chunks, BLOCK=MOST_CHUNKS)
    return out


launch = RowTunable("argmax", Call, _run, default=lambda call: Blocking(256 if call.x.shape[-1] <= 256 else 2048, 4))


@triton_kernel(lengths=["length"])
def argmax(
    x: Rows,
    x_indices: Rows | None,
    best_keys: Rows | None,
    best_indices: Rows,
    length: tl.tensor,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Writes the winner of each chunk of each row. `x_indices`, if given, are what x's columns stand for."""
    follow_previous_kernel(OVERLAP)
    row, chunk = tl.program_id(0), tl.program_id(1)
    share = tl.cdiv(tl.cdiv(length.to(tl.int64), BLOCK), tl.num_programs(1)) * BLOCK
    stop = tl.minimum((chunk + 1) * share, length)

    keys = tl.full([BLOCK], -NO_INDEX - 1, tl.int64)
    indices = tl.full([BLOCK], NO_INDEX, tl.int64)
    for start in steps(chunk * share, stop, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        candidates = _ordered_key(tl.load(row_of(x, row, (columns,)), mask=columns < stop))
        wins = (columns < stop) & ((candidates > keys) | (indices == NO_INDEX))
        keys = tl.where(wins, candidates, keys)
        indices = tl.where(wins, columns, indices)

    key = tl.max(keys)
    index = tl.min(tl.where(keys == key, indices, NO_INDEX))
    if x_indices is not None:
        index = tl.load(row_of(x_indices, row, (index,)))
    tl.store(row_of(best_indices, row, (chunk,)), index)
    if best_keys is not None:
        tl.store(row_of(best_keys, row, (chunk,)), key)


@triton.jit
def _ordered_key(values: tl.tensor) -> tl.tensor:
    """Integers in torch's order of the values: the two zeros are equal, and every NaN is above infinity."""
    if values.dtype.is_floating():
        if values.dtype.primitive_bitwidth == 64:
            bits = values.to(tl.int64, bitcast=True)
            magnitude = bits & NO_INDEX
        else:
            values = values.to(tl.float32)
            bits = values.to(tl.int32, bitcast=True)
            magnitude = bits & 0x7FFFFFFF
        signed = tl.where(bits < 0, -magnitude, magnitude).to(tl.int64)
        keys = tl.where(values != values, NO_INDEX, signed)
    else:
        keys = values.to(tl.int64)
    return keys
