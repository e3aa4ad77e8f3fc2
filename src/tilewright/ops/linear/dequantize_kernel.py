"""How Triton kernels read a weight in any format, and the kernel that only writes it out."""
# ruff: noqa: RUF005 (Triton has no starred expressions)

import math
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.ops.linear.quantized import QuantizedWeight
from tilewright.ops.linear.weight import Matrix
from tilewright.runtime.triton_kernel import follow_previous_kernel, triton_kernel
from tilewright.runtime.triton_view import View, at, view

ROWS, STEP = 16, 256  # to a program


class Stored(NamedTuple):
    data: View  # codes come as int8, since cards before Ada have no FP8 type
    scales: View | None = None
    zeros: View | None = None
    block_rows: int = 1


def stored_arguments(matrix: Matrix, step: int) -> dict[str, Any]:
    """For a kernel that calls `load_weights` for `step` columns at a time."""
    if isinstance(matrix, torch.Tensor):
        return {"weight": Stored(view(matrix)), "FORMAT": "plain", "GROUP": 0, "SPAN": step, "STEP": step}
    zeros = None if matrix.zeros is None else view(matrix.zeros)
    group = matrix.group_size if matrix.scales.shape[-1] > 1 else 0
    return {
        "weight": Stored(view(matrix.data.view(torch.int8)), view(matrix.scales), zeros, matrix.block_rows),
        "FORMAT": matrix.format.removesuffix("-block"),
        "GROUP": group,
        "SPAN": math.gcd(group, step),
        "STEP": step,
    }


def launch(data: torch.Tensor, *arguments: Any) -> torch.Tensor:
    weight, dtype = QuantizedWeight(data, *arguments[:-1]), arguments[-1]
    out = data.new_empty(weight.shape, dtype=dtype)
    if data.dim() > 2:  # a stack of experts is one tall matrix
        tensors = replace(weight, scales=weight.row_scales()).tensors()
        weight = replace(weight, block_rows=1, **{name: tensor.flatten(0, -2) for name, tensor in tensors.items()})
    features, width = weight.shape
    grid = (triton.cdiv(features, ROWS) * triton.cdiv(width, STEP),)
    dequantize.launch(
        data.device, grid, **stored_arguments(weight, STEP), out=out, features=features, width=width, ROWS=ROWS
    )
    return out


@triton_kernel()
def dequantize(
    weight: Stored,
    out: tl.tensor,
    features: tl.tensor,
    width: tl.tensor,
    FORMAT: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
    STEP: tl.constexpr,
    ROWS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    follow_previous_kernel(OVERLAP)
    steps = (width + STEP - 1) // STEP
    feature, start = tl.program_id(0) // steps * ROWS + tl.arange(0, ROWS), tl.program_id(0) % steps * STEP
    values = load_weights(weight, (), tl.minimum(feature, features - 1), start, width, FORMAT, GROUP, SPAN, STEP)
    row, column = feature[:, None], start + tl.arange(0, STEP)[None, :]
    tl.store(out + row.to(tl.int64) * width + column, values, (row < features) & (column < width))


@triton.jit
def load_weights(
    weight: Stored,
    matrix: tl.tuple,  # its index, if the weight is a stack
    feature: tl.tensor,
    start: tl.tensor,
    width: tl.tensor,
    FORMAT: tl.constexpr,
    GROUP: tl.constexpr,  # 0 if a whole row shares a scale
    SPAN: tl.constexpr,  # columns of a step that are sure to share one
    STEP: tl.constexpr,
) -> tl.tensor:
    """The values, (features, STEP), of the columns from `start` on. Those past the width are finite."""
    ROWS: tl.constexpr = feature.shape[0]
    row, column = feature[:, None], start + tl.arange(0, STEP)[None, :]
    if FORMAT == "int4" or FORMAT == "mxfp4":
        words = at(weight.data, matrix + (row, 0 * row)).to(tl.pointer_type(tl.int16))
        word = start // 4 + tl.arange(0, STEP // 4)[None, :]
        runs = tl.load(words + word, word // 8 * 32 < width, other=0).reshape(ROWS, STEP // 32, 1, 8)
        codes = (runs.to(tl.int32) >> 4 * tl.arange(0, 4)[None, None, :, None] & 15).reshape(ROWS, STEP)
    else:
        codes = tl.load(at(weight.data, matrix + (row, column)), column < width, other=0)
    if FORMAT == "plain":
        values = codes
    else:
        first = start + SPAN * tl.arange(0, STEP // SPAN)[None, :]
        group = tl.minimum(first, width - 1) // GROUP if GROUP else 0 * first
        scales = tl.load(at(weight.scales, matrix + (row // weight.block_rows, group)))
        codes = codes.to(tl.int32).reshape(ROWS, STEP // SPAN, SPAN)
        # Each number is built from its bits, since an SM converts integers to floats eight times slower than it adds.
        if FORMAT == "fp8":
            values = _as_float(codes << 20 & ~0x78000000) * 2.0**120
        elif FORMAT == "mxfp4":
            values = _as_float((codes & 8) << 28 | (codes & 7) << 22) * 2.0**126
            scales = _as_float(tl.maximum(scales.to(tl.int32) << 23, 1 << 22))
        else:
            LOWEST: tl.constexpr = -128 if FORMAT == "int8" else 0
            if weight.zeros is None:
                zeros = 128 if FORMAT == "int8" else 8
            else:
                zeros = tl.load(at(weight.zeros, matrix + (row, group))).to(tl.float32)[:, :, None]
            values = _as_float(codes + (0x4B000000 - LOWEST)) - (2.0**23 + zeros)
        values = (values * scales.to(tl.float32)[:, :, None]).reshape(ROWS, STEP)
    return values


@triton.jit
def _as_float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)
