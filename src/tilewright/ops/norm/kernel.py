"""The forward and backward kernels of `rms_norm`, each after the function that prepares its launch."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.ops.norm.api import check
from tilewright.runtime.prepared import Launcher, Prepared, PreparedRowTunable
from tilewright.runtime.triton_kernel import follow_previous_kernel, steps, triton_kernel
from tilewright.runtime.triton_view import Rows, View, at, row_of, rows, view
from tilewright.runtime.tuning.tunable import Blocking, rounded

SMALLEST_BLOCK, LARGEST_BLOCK = 64, 8192
SMALLEST_TILE = 2048  # elements; narrow rows go several to a tile
WARP_ELEMENTS = 512
MOST_SHARES = 512  # of the weight's gradient: enough programs to fill a card, and little to add up after them


class NormCall(NamedTuple):
    x: torch.Tensor
    weight: torch.Tensor
    eps: float
    residual: torch.Tensor | None


def _default(call: NormCall) -> Blocking:
    block = min(max(rounded(call.x.shape[-1]), 256), LARGEST_BLOCK)
    return Blocking(block, block // (256 if block < 4096 else 512))  # with more warps, too few rows share an SM


def _describe(x: torch.Tensor, weight: torch.Tensor, eps: float, residual: torch.Tensor | None) -> NormCall:
    check(x, weight, residual)
    return NormCall(x, weight, eps, residual)


def _prepare_forward(call: NormCall, blocking: Blocking) -> Launcher:
    x, weight, eps, residual = call
    shape, result = x.shape, rows(x.new_empty(x.shape))
    launch = rms_norm.prepare(
        x.device,
        (shape[:-1].numel() if x.numel() else 0,),
        x=rows(x),
        residual=None if residual is None else rows(residual),
        weight=view(weight),
        out=result,
        total=None if residual is None else result,
        width=shape[-1],
        eps=eps,
        BLOCK=blocking.elements,
        num_warps=blocking.warps,
    )

    def run(x: torch.Tensor, weight: torch.Tensor, eps: float, residual: torch.Tensor | None) -> list[torch.Tensor]:
        results = [x.new_empty(shape)] if residual is None else [x.new_empty(shape), x.new_empty(shape)]
        launch(x, residual, weight, *results)
        return results

    return run


forward = PreparedRowTunable("rms_norm", _describe, _prepare_forward, _default)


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
    """A program keeps its row's first block, and reads the others twice, so no row is too wide."""
    follow_previous_kernel(OVERLAP)
    row = tl.program_id(0)
    columns = tl.arange(0, BLOCK)
    weights = tl.load(at(weight, (columns,)), mask=columns < width)
    values = _load_sum(x, residual, row, columns, width)
    squares = values * values
    for start in steps(BLOCK, width, BLOCK):
        more = _load_sum(x, residual, row, start + columns, width)
        squares += more * more
    inverse = tl.div_rn(1.0, tl.sqrt_rn(tl.div_rn(tl.sum(squares), tl.cast(width, tl.float32)) + eps))

    _store(out, total, row, columns, width, values, inverse, weights)
    for start in steps(BLOCK, width, BLOCK):
        more = _load_sum(x, residual, row, start + columns, width)
        its_weights = tl.load(at(weight, (start + columns,)), mask=start + columns < width)
        _store(out, total, row, start + columns, width, more, inverse, its_weights)


@triton.jit
def _store(
    out: Rows,
    total: Rows | None,
    row: tl.tensor,
    columns: tl.tensor,
    width: tl.tensor,
    values: tl.tensor,
    inverse: tl.tensor,
    weights: tl.tensor,
) -> None:
    tl.store(row_of(out, row, (columns,)), values * inverse * weights.to(tl.float32), mask=columns < width)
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


def _prepare_backward(
    out_gradient: torch.Tensor, total_gradient: torch.Tensor | None, x: torch.Tensor, weight: torch.Tensor, eps: float
) -> Launcher:
    if not x.numel():
        return lambda _, __, x, weight, eps: [x.new_empty(x.shape), weight.new_zeros(weight.shape)]
    shape, width, row_count = x.shape, x.shape[-1], x.shape[:-1].numel()
    block = min(max(rounded(width), SMALLEST_BLOCK), LARGEST_BLOCK)
    block_rows = triton.cdiv(SMALLEST_TILE, block)
    tiles = triton.cdiv(row_count, block_rows * MOST_SHARES)
    shares_shape = (triton.cdiv(row_count, block_rows * tiles), width)
    launch = rms_norm_backward.prepare(
        x.device,
        (triton.cdiv(width, block), shares_shape[0]),
        out_gradient=rows(out_gradient),
        total_gradient=None if total_gradient is None else rows(total_gradient),
        x=rows(x),
        weight=view(weight),
        x_gradient=rows(x.new_empty(shape)),
        shares=rows(x.new_empty(shares_shape, dtype=torch.float32)),
        row_count=row_count,
        tiles=tiles,
        width=width,
        eps=eps,
        BLOCK_ROWS=block_rows,
        BLOCK=block,
        WIDE=width > block,
        num_warps=block_rows * block // WARP_ELEMENTS,
    )

    def run(
        out_gradient: torch.Tensor, total_gradient: torch.Tensor | None, x: torch.Tensor, weight: torch.Tensor, _: Any
    ) -> list[torch.Tensor]:
        x_gradient, shares = x.new_empty(shape), x.new_empty(shares_shape, dtype=torch.float32)
        launch(out_gradient, total_gradient, x, weight, x_gradient, shares)
        return [x_gradient, shares.sum(0).to(weight.dtype)]

    return run


backward = Prepared(_prepare_backward)


@triton_kernel(lengths=["row_count", "tiles"])
def rms_norm_backward(
    out_gradient: Rows,
    total_gradient: Rows | None,
    x: Rows,
    weight: View,
    x_gradient: Rows,
    shares: Rows,
    row_count: tl.tensor,
    tiles: tl.tensor,
    width: tl.tensor,
    eps: float,
    BLOCK_ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A program takes one block of columns through `tiles` tiles of rows.

    It keeps their share of the weight's gradient in registers, so nothing is atomic and every run adds in one order.
    """
    follow_previous_kernel(OVERLAP)
    block, share = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    columns = block * BLOCK + tl.arange(0, BLOCK)[None, :]
    weights = _load_weights(weight, columns, width)
    weight_gradient = tl.zeros([BLOCK_ROWS, BLOCK], tl.float32)
    for tile in steps(0, tiles, 1):
        row = (share * tiles + tile) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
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
