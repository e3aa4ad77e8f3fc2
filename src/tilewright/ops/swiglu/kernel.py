"""The forward and backward kernels of `swiglu`, each after the function that prepares its launch."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.ops.swiglu.api import check
from tilewright.runtime.prepared import Launcher, Prepared, PreparedRowTunable
from tilewright.runtime.triton_kernel import follow_previous_kernel, triton_kernel
from tilewright.runtime.triton_view import Rows, row_of, rows
from tilewright.runtime.tuning.tunable import Blocking

DEFAULT = Blocking(elements=1024, warps=4)


class SwigluCall(NamedTuple):
    gate: torch.Tensor
    up: torch.Tensor


def _describe(gate: torch.Tensor, up: torch.Tensor) -> SwigluCall:
    check(gate, up)
    return SwigluCall(gate, up)


def _prepare_forward(call: SwigluCall, blocking: Blocking, terms: tuple[float, ...] | None = None) -> Launcher:
    shape = call.gate.shape
    launch = swiglu.prepare(
        call.gate.device,
        (shape[:-1].numel() * triton.cdiv(shape[-1], blocking.elements),),
        gate=rows(call.gate),
        up=rows(call.up),
        out=rows(call.gate.new_empty(shape)),
        terms=terms,
        width=shape[-1],
        BLOCK=blocking.elements,
        num_warps=blocking.warps,
    )

    def run(gate: torch.Tensor, up: torch.Tensor, *_: object) -> torch.Tensor:
        out = gate.new_empty(shape)
        launch(gate, up, out)
        return out

    return run


forward = PreparedRowTunable("swiglu", _describe, _prepare_forward, default=lambda call: DEFAULT)
gate_halves = Prepared(lambda gate, up, terms: _prepare_forward(SwigluCall(gate, up), DEFAULT, terms))  # a decoder's


@triton_kernel()
def swiglu(
    gate: Rows,
    up: Rows,
    out: Rows,
    terms: tl.tuple | None,
    width: tl.tensor,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    follow_previous_kernel(OVERLAP)
    row, columns = _own_block(width, BLOCK)
    inside = columns < width
    gates = tl.load(row_of(gate, row, (columns,)), mask=inside).to(tl.float32)
    ups = tl.load(row_of(up, row, (columns,)), mask=inside).to(tl.float32)
    tl.store(row_of(out, row, (columns,)), gated(gates, ups, terms), mask=inside)


@triton.jit
def gated(gate: tl.tensor, up: tl.tensor, terms: tl.tuple | None) -> tl.tensor:
    """With the `terms` of a `SwiGlu`, or else by SiLU."""
    if terms is None:
        result = gate * tl.sigmoid(gate) * up
    else:
        slope, cubic, limit, shift = terms
        gate = tl.minimum(gate, limit, tl.PropagateNan.ALL)
        up = tl.maximum(tl.minimum(up, limit, tl.PropagateNan.ALL), -limit, tl.PropagateNan.ALL)
        result = gate * tl.sigmoid(gate * (slope + cubic * gate * gate)) * (up + shift)
    return result


def _prepare_backward(out_gradient: torch.Tensor, gate: torch.Tensor, up: torch.Tensor) -> Launcher:
    shape, result = gate.shape, rows(gate.new_empty(gate.shape))
    launch = swiglu_backward.prepare(
        gate.device,
        (shape[:-1].numel() * triton.cdiv(shape[-1], DEFAULT.elements),),
        out_gradient=rows(out_gradient),
        gate=rows(gate),
        up=rows(up),
        gate_gradient=result,
        up_gradient=result,
        width=shape[-1],
        BLOCK=DEFAULT.elements,
        num_warps=DEFAULT.warps,
    )

    def run(out_gradient: torch.Tensor, gate: torch.Tensor, up: torch.Tensor) -> list[torch.Tensor]:
        gradients = [gate.new_empty(shape), gate.new_empty(shape)]
        launch(out_gradient, gate, up, *gradients)
        return gradients

    return run


backward = Prepared(_prepare_backward)


@triton_kernel()
def swiglu_backward(
    out_gradient: Rows,
    gate: Rows,
    up: Rows,
    gate_gradient: Rows,
    up_gradient: Rows,
    width: tl.tensor,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    follow_previous_kernel(OVERLAP)
    row, columns = _own_block(width, BLOCK)
    inside = columns < width
    gradients = tl.load(row_of(out_gradient, row, (columns,)), mask=inside).to(tl.float32)
    gates = tl.load(row_of(gate, row, (columns,)), mask=inside).to(tl.float32)
    ups = tl.load(row_of(up, row, (columns,)), mask=inside).to(tl.float32)

    sigmoid, complement = _sigmoid_and_complement(gates)
    passed = gradients * sigmoid
    tl.store(row_of(gate_gradient, row, (columns,)), passed * ups * (1 + gates * complement), mask=inside)
    tl.store(row_of(up_gradient, row, (columns,)), passed * gates, mask=inside)


@triton.jit
def _sigmoid_and_complement(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """`1 - sigmoid(x)` would lose its digits for a large x, which then multiplies the error."""
    odds = tl.exp(-tl.abs(x))
    larger = tl.div_rn(tl.full(x.shape, 1, tl.float32), 1 + odds)
    smaller = odds * larger
    return tl.where(x < 0, smaller, larger), tl.where(x < 0, larger, smaller)


@triton.jit
def _own_block(width: tl.tensor, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    blocks_per_row = (width + BLOCK - 1) // BLOCK
    row = tl.program_id(0) // blocks_per_row
    columns = (tl.program_id(0) % blocks_per_row).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    return row, columns
