import torch
import triton
import triton.language as tl

from tilewright.runtime.triton_kernel import follow_previous_kernel, steps, triton_kernel
from tilewright.runtime.triton_view import Rows, View, at, row_of, rows, view

SMALLEST_BLOCK, LARGEST_BLOCK = 64, 8192
SMALLEST_TILE = 2048  # elements; narrow rows go several to a tile
WARP_ELEMENTS = 512
MOST_SHARES = 512  # of the weight's gradient: enough programs to fill a card, and little to add up after them


def launch(
    out_gradient: torch.Tensor, total_gradient: torch.Tensor | None, x: torch.Tensor, weight: torch.Tensor, eps: float
) -> list[torch.Tensor]:
    x_gradient = x.new_empty(x.shape)
    if not x.numel():
        return [x_gradient, weight.new_zeros(weight.shape)]
    width, row_count = x.shape[-1], x.shape[:-1].numel()
    block = min(max(triton.next_power_of_2(width), SMALLEST_BLOCK), LARGEST_BLOCK)
    block_rows = triton.cdiv(SMALLEST_TILE, block)
    turns = triton.cdiv(row_count, block_rows * MOST_SHARES)
    shares = x.new_empty((triton.cdiv(row_count, block_rows * turns), width), dtype=torch.float32)
    rms_norm_backward.launch(
        x.device,
        (triton.cdiv(width, block), len(shares)),
        rows(out_gradient),
        None if total_gradient is None else rows(total_gradient),
        rows(x),
        view(weight),
        rows(x_gradient),
        rows(shares),
        row_count,
        turns,
        width,
        eps,
        BLOCK_ROWS=block_rows,
        BLOCK=block,
        WIDE=width > block,
        num_warps=block_rows * block // WARP_ELEMENTS,
    )
    return [x_gradient, shares.sum(0).to(weight.dtype)]


@triton_kernel(lengths=["row_count", "turns"])
def rms_norm_backward(
    out_gradient: Rows,
    total_gradient: Rows | None,
    x: Rows,
    weight: View,
    x_gradient: Rows,
    shares: Rows,
    row_count: tl.tensor,
    turns: tl.tensor,
    width: tl.tensor,
    eps: float,
    BLOCK_ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A program takes one block of columns through `turns` tiles of rows.

    It keeps their share of the weight's gradient in registers, so nothing is atomic and every run adds in one order.
    """
    follow_previous_kernel(OVERLAP)
    block, share = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    columns = block * BLOCK + tl.arange(0, BLOCK)[None, :]
    weights = _load_weights(weight, columns, width)
    weight_gradient = tl.zeros([BLOCK_ROWS, BLOCK], tl.float32)
    for turn in steps(0, turns, 1):
        row = (share * turns + turn) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
        inside = (row < row_count) & (columns < width)
        values, gradients = _load(x, row, columns, inside), _load(out_gradient, row, columns, inside)
        if WIDE:
            squares, products = _row_sums(out_gradient, x, weight, row, row_count, width, BLOCK)
        else:
            squares, products = _block_sums(values, gradients * weights)

        count = tl.cast(width, tl.float32)
        mean_square = tl.where(row < row_count, tl.div_rn(squares, count) + eps, 1.0)  # eps may be 0
        along_x, rms = tl.div_rn(products, count * mean_square), tl.sqrt_rn(mean_square)
        result = tl.div_rn(gradients * weights - along_x * values, rms)
        if total_gradient is not None:
            result += _load(total_gradient, row, columns, inside)
        tl.store(row_of(x_gradient, row, (columns,)), result, mask=inside)
        weight_gradient += gradients * tl.div_rn(values, rms)
    tl.store(row_of(shares, share, (columns,)), tl.sum(weight_gradient, 0, keep_dims=True), mask=columns < width)


@triton.jit
def _row_sums(
    out_gradient: Rows,
    x: Rows,
    weight: View,
    row: tl.tensor,
    row_count: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Of rows wider than a block. Their programs run side by side, so all but one read them from cache."""
    squares, products = tl.zeros(row.shape, tl.float32), tl.zeros(row.shape, tl.float32)
    for start in steps(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)[None, :]
        inside = (row < row_count) & (columns < width)
        weighted = _load(out_gradient, row, columns, inside) * _load_weights(weight, columns, width)
        block_squares, block_products = _block_sums(_load(x, row, columns, inside), weighted)
        squares += block_squares
        products += block_products
    return squares, products


@triton.jit
def _block_sums(values: tl.tensor, weighted: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return tl.sum(values * values, 1, keep_dims=True), tl.sum(weighted * values, 1, keep_dims=True)


@triton.jit
def _load(tensor: Rows, row: tl.tensor, columns: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(row_of(tensor, row, (columns,)), mask=inside, other=0.0).to(tl.float32)


@triton.jit
def _load_weights(weight: View, columns: tl.tensor, width: tl.tensor) -> tl.tensor:
    return tl.load(at(weight, (columns,)), mask=columns < width, other=0.0).to(tl.float32)
