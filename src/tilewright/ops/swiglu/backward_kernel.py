import torch
import triton
import triton.language as tl

from tilewright.runtime.triton_kernel import follow_previous_kernel, triton_kernel
from tilewright.runtime.triton_view import Rows, row_of, rows

ELEMENTS = 1024  # to a program


def launch(out_gradient: torch.Tensor, gate: torch.Tensor, up: torch.Tensor) -> list[torch.Tensor]:
    gradients = [gate.new_empty(gate.shape), up.new_empty(up.shape)]
    if gate.numel():
        width = gate.shape[-1]
        blocks = gate.numel() // width * triton.cdiv(width, ELEMENTS)
        tensors = map(rows, (out_gradient, gate, up, *gradients))
        swiglu_backward.launch(gate.device, (blocks,), *tensors, width, BLOCK=ELEMENTS, num_warps=4)
    return gradients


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
    blocks_per_row = (width + BLOCK - 1) // BLOCK
    row = tl.program_id(0) // blocks_per_row
    columns = (tl.program_id(0) % blocks_per_row).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < width
    gradients = tl.load(row_of(out_gradient, row, (columns,)), mask=inside).to(tl.float32)
    gates = tl.load(row_of(gate, row, (columns,)), mask=inside).to(tl.float32)
    ups = tl.load(row_of(up, row, (columns,)), mask=inside).to(tl.float32)

    sigmoid, complement = _sigmoid_and_complement(gates)
    gated = gradients * sigmoid
    tl.store(row_of(gate_gradient, row, (columns,)), gated * ups * (1 + gates * complement), mask=inside)
    tl.store(row_of(up_gradient, row, (columns,)), gated * gates, mask=inside)


@triton.jit
def _sigmoid_and_complement(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """`1 - sigmoid(x)` would lose its digits for a large x, which then multiplies the error."""
    odds = tl.exp(-tl.abs(x))
    larger = tl.div_rn(tl.full(x.shape, 1, tl.float32), 1 + odds)
    smaller = odds * larger
    return tl.where(x < 0, smaller, larger), tl.where(x < 0, larger, smaller)
