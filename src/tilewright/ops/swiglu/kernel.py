from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.runtime.triton_kernel import follow_previous_kernel, triton_kernel
from tilewright.runtime.triton_view import Rows, row_of, rows
from tilewright.runtime.tuning.tunable import Blocking, RowTunable


class Call(NamedTuple):
    gate: torch.Tensor
    up: torch.Tensor


def _run(call: Call, blocking: Blocking) -> torch.Tensor:
    gate, up = call
    out = gate.new_empty(gate.shape)
    if out.numel():
        width, block = gate.shape[-1], blocking.elements
        blocks = out.numel() // width * triton.cdiv(width, block)
        swiglu.launch(out.device, (blocks,), *map(rows, (gate, up, out)), width, BLOCK=block, num_warps=blocking.warps)
    return out


launch = RowTunable("swiglu", Call, _run, default=lambda call: Blocking(1024, 4))


@triton_kernel()
def swiglu(gate: Rows, up: Rows, out: Rows, width: tl.tensor, BLOCK: tl.constexpr, OVERLAP: tl.constexpr) -> None:
    follow_previous_kernel(OVERLAP)
    blocks_per_row = (width + BLOCK - 1) // BLOCK
    row = tl.program_id(0) // blocks_per_row
    columns = (tl.program_id(0) % blocks_per_row).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < width
    gates = tl.load(row_of(gate, row, (columns,)), mask=inside).to(tl.float32)
    ups = tl.load(row_of(up, row, (columns,)), mask=inside).to(tl.float32)
    tl.store(row_of(out, row, (columns,)), gates * tl.sigmoid(gates) * ups, mask=inside)
