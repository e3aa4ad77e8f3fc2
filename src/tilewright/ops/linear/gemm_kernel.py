"""The Triton GEMM for a small batch: a program unpacks some rows of the weight, and multiplies all the tokens by them.

Nothing is summed across programs, so a result is the same on every run.
"""

from dataclasses import dataclass
from typing import Any

import torch
import triton.language as tl

from tilewright.ops.linear.dequantize_kernel import Stored, load_weights, stored_arguments
from tilewright.ops.linear.epilogue import Norm
from tilewright.ops.linear.fusion import FusedKernel, Fusion, fetch, finish, own_features, weighted
from tilewright.ops.linear.weight import Weight
from tilewright.runtime.triton_kernel import TritonKernel, follow_previous_kernel, steps, triton_kernel
from tilewright.runtime.triton_view import Rows, row_of
from tilewright.runtime.tuning.tunable import rounded

FEWEST_TOKENS = 16  # that `tl.dot` takes


@dataclass(frozen=True)
class Gemm(FusedKernel):
    features: int
    step: int  # columns at a time
    warps: int
    stages: int

    def fuses_norm(self, x: torch.Tensor, norm: Norm) -> bool:
        """Every program repeats the norm, and rounds x before it is scaled down, which float16 has no room for."""
        return x.shape[0] <= FEWEST_TOKENS and x.dtype != torch.float16

    def bind(self, x: torch.Tensor, weight: Weight, settled: bool) -> tuple[TritonKernel, dict[str, Any]]:
        tokens = x.shape[:-1].numel()
        sizes = {"tokens": tokens, "TOKENS": max(rounded(tokens), FEWEST_TOKENS)}
        return gemm, stored_arguments(weight.data, self.step) | sizes | {
            "num_warps": self.warps,
            "num_stages": self.stages,
        }


@triton_kernel(lengths=["tokens"])
def gemm(
    x: Rows,
    weight: Stored,
    fusion: Fusion,
    tokens: tl.tensor,
    width: tl.tensor,
    FORMAT: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
    STEP: tl.constexpr,
    DISTANCE: tl.constexpr,
    TOKENS: tl.constexpr,
    PAIRS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    follow_previous_kernel(OVERLAP)
    dtype: tl.constexpr = x.base.dtype.element_ty
    token = tl.arange(0, TOKENS)[:, None]
    feature = tl.minimum(own_features(PAIRS, DISTANCE), fusion.features - 1)
    sums = tl.zeros([2 * PAIRS, TOKENS], tl.float32)  # the weight takes the tensor cores' tall side
    squares = tl.zeros([TOKENS, STEP], tl.float32)
    for start in steps(0, width, STEP):
        column = start + tl.arange(0, STEP)[None, :]
        inputs = tl.load(row_of(x, token, (column,)), (token < tokens) & (column < width), other=0.0)
        if fusion.norm is not None:
            wide = inputs.to(tl.float32)
            squares += wide * wide
            inputs = weighted(fusion, wide, column, width).to(dtype)
        weights = load_weights(weight, (), feature, start, width, FORMAT, GROUP, SPAN, STEP)
        sums = tl.dot(weights.to(dtype), inputs.T, sums, input_precision="ieee")
    fetched = fetch(fusion, tokens, TOKENS, PAIRS, DISTANCE, False)
    finish(fusion, fetched, sums.T, tl.sum(squares, 1, keep_dims=True) / width, tokens, DISTANCE)
