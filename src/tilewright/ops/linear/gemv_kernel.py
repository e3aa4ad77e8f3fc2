"""The GEMV: a program owns a few rows of a plain weight, and its lanes read along them 16 bytes at a time."""

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl

from tilewright.ops.linear.fusion import FusedKernel, Fusion, fetch, finish, own_features, weighted
from tilewright.ops.linear.weight import Weight
from tilewright.runtime.triton_kernel import TritonKernel, triton_kernel
from tilewright.runtime.triton_view import Rows, View, at, row_of, view


@dataclass(frozen=True)
class Gemv(FusedKernel):
    features: int
    step: int  # columns at a time
    warps: int

    def bind(self, x: torch.Tensor, weight: Weight, settled: bool) -> tuple[TritonKernel, dict[str, Any]]:
        assert isinstance(weight.data, torch.Tensor)
        return gemv, {
            "weight": view(weight.data),
            "SETTLED": settled,
            "TOKENS": x.shape[:-1].numel(),
            "STEP": self.step,
            "STEPS": triton.cdiv(x.shape[-1], self.step),
            "EVEN": x.shape[-1] % self.step == 0,
            "num_warps": self.warps,
        }


@triton_kernel()
def gemv(
    x: Rows,
    weight: View,
    fusion: Fusion,
    width: tl.tensor,
    DISTANCE: tl.constexpr,
    SETTLED: tl.constexpr,  # no running kernel writes the weights, so they can be read before the wait
    TOKENS: tl.constexpr,
    PAIRS: tl.constexpr,
    STEP: tl.constexpr,
    STEPS: tl.constexpr,
    EVEN: tl.constexpr,  # the width is a whole number of steps
    OVERLAP: tl.constexpr,
) -> None:
    if EVEN:  # which spares the masks
        width = STEPS * STEP
    VECTOR: tl.constexpr = 128 // weight.base.dtype.element_ty.primitive_bitwidth
    token, columns = tl.arange(0, TOKENS)[:, None, None], tl.arange(0, STEP)[None, None, :]
    feature = tl.minimum(own_features(PAIRS, DISTANCE), fusion.features - 1)[None, :, None]
    if SETTLED:
        first_weights = _load_weights(weight, feature, columns, width)
    elif OVERLAP:
        _prefetch_to_l2(weight, feature, width, STEP // (8 * VECTOR), 8 * VECTOR)
    fetched = fetch(fusion, TOKENS, TOKENS, PAIRS, DISTANCE, OVERLAP)

    products = tl.zeros([TOKENS, 2 * PAIRS, STEP // VECTOR], tl.float32)
    squares = tl.zeros([TOKENS, 1, STEP // VECTOR], tl.float32)
    for start in tl.static_range(0, STEPS * STEP, STEP):
        column = start + columns
        inputs = tl.load(row_of(x, token, (column,)), column < width, other=0.0).to(tl.float32)
        weights = first_weights if SETTLED and start == 0 else _load_weights(weight, feature, column, width)
        if fusion.norm is not None:
            squares += sum_in_lane(inputs * inputs, VECTOR)
            inputs = weighted(fusion, inputs, column, width)
        products += sum_in_lane(weights.to(tl.float32) * inputs, VECTOR)
    finish(fusion, fetched, tl.sum(products, 2), tl.sum(squares, 2) / width, TOKENS, DISTANCE)


@triton.jit
def sum_in_lane(terms: tl.tensor, VECTOR: tl.constexpr) -> tl.tensor:
    """One accumulator for each load, not for each element, which leaves registers for more programs."""
    return tl.sum(terms.reshape(terms.shape[0], terms.shape[1], terms.shape[2] // VECTOR, VECTOR), 3)


@triton.jit
def _load_weights(weight: View, feature: tl.tensor, column: tl.tensor, width: tl.tensor) -> tl.tensor:
    """They are read once, where x is read by every program."""
    return tl.load(at(weight, (feature, column)), column < width, other=0.0, eviction_policy="evict_first")


@triton.jit
def _prefetch_to_l2(
    weight: View, feature: tl.tensor, width: tl.tensor, LINES: tl.constexpr, PER_LINE: tl.constexpr
) -> None:
    """Keeps memory busy while the previous kernel ends. Safe even if that kernel writes the weight: L2 is coherent."""
    lines = at(weight, (feature, tl.minimum(tl.arange(0, LINES)[None, None, :] * PER_LINE, width - 1)))
    tl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [lines], tl.int32, is_pure=False, pack=1)
