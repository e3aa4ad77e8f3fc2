"""The GEMV: a program owns a few rows of the weight, and its lanes read along them 16 bytes at a time.

The rows come in pairs, DISTANCE apart, since SwiGLU and RoPE each combine two features.
"""

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl

from tilewright.ops.linear.epilogue import Epilogue, Norm, Residual, Rotation, SwiGlu
from tilewright.ops.linear.rotation_kernel import RotationView, look_up, report_if_out_of_range, rotate_and_store
from tilewright.ops.linear.weight import Weight
from tilewright.runtime.prepared import Launcher
from tilewright.runtime.triton_kernel import follow_previous_kernel, triton_kernel
from tilewright.runtime.triton_view import Rows, View, at, row_of, rows, view


@dataclass(frozen=True)
class Gemv:
    features: int  # rows of the weight to a program
    step: int  # columns at a time
    warps: int


def launch(
    config: Gemv,
    x: torch.Tensor,
    weight: Weight,
    *,
    norm: Norm | None = None,
    then: Epilogue | None = None,
    settled: bool = False,
) -> torch.Tensor:
    arguments = _arguments(config, x, weight, norm=norm, then=then, settled=settled)
    gemv.launch(**arguments)
    return arguments["out"]


def prepare(config: Gemv, x: torch.Tensor, weight: Weight) -> Launcher:
    """For `linear` itself, with nothing fused."""
    arguments = _arguments(config, x, weight, norm=None, then=None, settled=False)
    shape, prepared = arguments["out"].shape, gemv.prepare(**arguments)

    def run(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        out = x.new_empty(shape)
        prepared(x, weight, bias, out)
        return out

    return run


def _arguments(
    config: Gemv, x: torch.Tensor, weight: Weight, *, norm: Norm | None, then: Epilogue | None, settled: bool
) -> dict[str, Any]:
    features, width = weight.data.shape
    out_width, distance, rotation = features, 1, None
    if isinstance(then, SwiGlu):
        out_width = distance = features // 2
    elif isinstance(then, Rotation):
        rotation = RotationView.of(then, features)
        out_width, distance = rotation.q_width, then.cos.shape[1]
    return dict(  # noqa: C408 (they read as the keywords that they become)
        device=x.device,
        grid=(triton.cdiv(features, config.features),),
        x=rows(x),
        weight=view(weight.data),
        bias=None if weight.bias is None else view(weight.bias),
        out=x.new_empty((*x.shape[:-1], out_width)),
        features=features,
        width=width,
        norm=norm and norm.weight,
        eps=norm and norm.eps,
        residual=then.residual if isinstance(then, Residual) else None,
        rotation=rotation,
        SWIGLU=isinstance(then, SwiGlu),
        DISTANCE=distance,
        SETTLED=settled,
        TOKENS=x.shape[:-1].numel(),
        PAIRS=config.features // 2,
        STEP=config.step,
        STEPS=triton.cdiv(width, config.step),
        EVEN=width % config.step == 0,
        num_warps=config.warps,
    )


@triton_kernel()
def gemv(
    x: Rows,
    weight: View,
    bias: View | None,
    out: tl.tensor,  # contiguous
    features: tl.tensor,
    width: tl.tensor,
    norm: tl.tensor | None,
    eps: float | None,
    residual: tl.tensor | None,  # as `out`
    rotation: RotationView | None,
    SWIGLU: tl.constexpr,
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
    token, row = tl.arange(0, TOKENS)[:, None], tl.program_id(0) * 2 * PAIRS + tl.arange(0, 2 * PAIRS)[None, :]
    feature = row // (2 * DISTANCE) * (2 * DISTANCE) + row // 2 % DISTANCE + row % 2 * DISTANCE
    readable = tl.minimum(feature, features - 1)[:, :, None]
    columns = tl.arange(0, STEP)[None, None, :]
    pair = tl.program_id(0) * PAIRS + tl.arange(0, PAIRS)[None, :]

    if rotation is not None:  # noqa: SIM102, this one is settled when compiling
        if tl.program_id(0) == 0:  # once is enough
            for each_token in tl.static_range(TOKENS):
                report_if_out_of_range(rotation, each_token)
    if SETTLED:
        first_weights = _load_weights(weight, readable, columns, width)
    elif OVERLAP:
        _prefetch_to_l2(weight, readable, width, STEP // (8 * VECTOR), 8 * VECTOR)
    if rotation is not None:
        looked_up = look_up(rotation, token, pair % DISTANCE, DISTANCE)
    follow_previous_kernel(OVERLAP)
    if residual is not None:
        addend = tl.load(residual + token * features + feature, feature < features)

    products = tl.zeros([TOKENS, 2 * PAIRS, STEP // VECTOR], tl.float32)
    squares = tl.zeros([TOKENS, 1, STEP // VECTOR], tl.float32)
    for start in tl.static_range(0, STEPS * STEP, STEP):
        column = start + columns
        inputs = tl.load(row_of(x, token[:, :, None], (column,)), column < width, other=0.0).to(tl.float32)
        weights = first_weights if SETTLED and start == 0 else _load_weights(weight, readable, column, width)
        if norm is not None:
            squares += _sum_in_lane(inputs * inputs, VECTOR)
            inputs *= tl.load(norm + column, column < width, other=0.0).to(tl.float32)
        products += _sum_in_lane(weights.to(tl.float32) * inputs, VECTOR)

    sums = tl.sum(products, 2)
    if norm is not None:  # the row's scale comes out of the sum
        sums *= tl.rsqrt(tl.sum(squares, 2) / width + eps)
    if bias is not None:
        sums += tl.load(at(bias, (feature,)), feature < features).to(tl.float32)
    if residual is not None:
        sums += addend.to(tl.float32)
    if SWIGLU or rotation is not None:
        first, second = sums.reshape(TOKENS, PAIRS, 2).split()
        exists = 2 * pair < features
        if SWIGLU:
            tl.store(out + token * DISTANCE + pair, first * tl.sigmoid(first) * second, exists)
        else:
            head_start, channel = pair // DISTANCE * (2 * DISTANCE), pair % DISTANCE
            rotate_and_store(rotation, looked_up, out, token, head_start, channel, exists, first, second, DISTANCE)
    else:
        tl.store(out + token.to(tl.int64) * features + feature, sums, feature < features)


@triton.jit
def _sum_in_lane(terms: tl.tensor, VECTOR: tl.constexpr) -> tl.tensor:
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
