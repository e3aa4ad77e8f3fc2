from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.runtime.triton_kernel import follow_previous_kernel, steps, triton_kernel
from tilewright.runtime.triton_view import Rows, View, at, row_of, rows, view
from tilewright.runtime.tuning.tunable import Blocking, RowTunable

LARGEST_BLOCK = 8192


class Call(NamedTuple):
    x: torch.Tensor
    weight: torch.Tensor
    eps: float
    residual: torch.Tensor | None


def _default(call: Call) -> Blocking:
    block = min(max(triton.next_power_of_2(call.x.shape[-1]), 256), LARGEST_BLOCK)
    return Blocking(block, block // (256 if block < 4096 else 512))  # with more warps, too few rows share an SM


def _run(call: Call, blocking: Blocking) -> list[torch.Tensor]:
    x, weight, eps, residual = call
    out = x.new_empty(x.shape)
    total = None if residual is None else x.new_empty(x.shape)
    if x.numel():
        width = x.shape[-1]
        rms_norm.launch(
            x.device,
            (x.numel() // width,),
            rows(x),
            None if residual is None else rows(residual),
            view(weight),
            rows(out),
            None if total is None else rows(total),
            width,
            eps,
            BLOCK=blocking.elements,
            num_warps=blocking.warps,
        )
    return [out] if total is None else [out, total]


launch = RowTunable("rms_norm", Call, _run, _default)


@triton_kernel()
def rms_norm(
    x: Rows,
    residual: Rows | None,
    weight: View,
    out: Rows,
    total: Rows | None,
    width: tl.tensor,
    eps: float,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A program reads its row twice, the second time from cache, so no row is too wide."""
    follow_previous_kernel(OVERLAP)
    row = tl.program_id(0)
    squares = tl.zeros([BLOCK], tl.float32)
    for start in steps(0, width, BLOCK):
        values = _load_sum(x, residual, row, start + tl.arange(0, BLOCK), width)
        squares += values * values
    rms = tl.sqrt_rn(tl.div_rn(tl.sum(squares), tl.cast(width, tl.float32)) + eps)

    for start in steps(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        values = _load_sum(x, residual, row, columns, width)
        weights = tl.load(at(weight, (columns,)), mask=columns < width).to(tl.float32)
        tl.store(row_of(out, row, (columns,)), tl.div_rn(values, rms) * weights, mask=columns < width)
        if total is not None:
            tl.store(row_of(total, row, (columns,)), values, mask=columns < width)


@triton.jit
def _load_sum(x: Rows, residual: Rows | None, row: tl.tensor, columns: tl.tensor, width: tl.tensor) -> tl.tensor:
    """`x + residual`, rounded as the sum that the caller gets back is."""
    values = tl.load(row_of(x, row, (columns,)), mask=columns < width, other=0.0)
    if residual is not None:
        others = tl.load(row_of(residual, row, (columns,)), mask=columns < width, other=0.0)
        values = (values.to(tl.float32) + others.to(tl.float32)).to(values.dtype)
    return values.to(tl.float32)
