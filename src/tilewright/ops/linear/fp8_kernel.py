"""Prefill on FP8 tensor cores. Each token is rounded under a scale of its own, in one pass with the prologue."""

import torch
import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from tilewright.ops.cache import fp8
from tilewright.ops.cache.layout import FP8, FP8_LARGEST
from tilewright.ops.linear.epilogue import Norm, Prologue, SwiGlu
from tilewright.ops.linear.quantized import QuantizedWeight
from tilewright.ops.swiglu.kernel import gated
from tilewright.runtime.triton_kernel import INTERPRETED, follow_previous_kernel, triton_kernel
from tilewright.runtime.triton_view import View, at, view
from tilewright.runtime.tuning.tunable import rounded

_LARGEST = tl.constexpr(FP8_LARGEST)


def linear(
    x: torch.Tensor, weight: QuantizedWeight, bias: torch.Tensor | None, before: Prologue | None
) -> torch.Tensor:
    groups = weight.scales.shape[1]
    codes, scales = rounded_tokens(x, before, groups)
    weight_scales = (weight.row_scales() if groups == 1 else weight.scales).float()
    # The tensor cores' own accumulator is a tenth faster, and loses less than rounding x does. Blocks cannot use it.
    out = torch._scaled_mm(codes, weight.data.T, scales, weight_scales.T, out_dtype=x.dtype, use_fast_accum=groups == 1)
    return out[: len(x)] if bias is None else out[: len(x)].add_(bias)


def rounded_tokens(x: torch.Tensor, before: Prologue | None, groups: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The codes, and each token's scale once for each group. The last token repeats, to a count that cuBLAS takes."""
    padded, width = triton.cdiv(len(x), 16) * 16, x.shape[1] // (2 if isinstance(before, SwiGlu) else 1)
    codes, scales = x.new_empty((padded, width), dtype=FP8), x.new_empty((groups, padded), dtype=torch.float32)
    norm, eps = (before.weight, before.eps) if isinstance(before, Norm) else (None, None)
    round_to_fp8.launch(
        x.device,
        (padded,),
        x=view(x),
        codes=codes.view(torch.uint8),
        scales=scales,
        tokens=len(x),
        width=width,
        groups=groups,
        norm=norm,
        eps=eps,
        terms=before.terms if isinstance(before, SwiGlu) else None,
        BLOCK=rounded(width),
        GROUPS=rounded(groups),
        num_warps=min(max(rounded(width) // 1024, 1), 32),
    )
    return codes, scales.T if groups > 1 else scales.view(-1, 1)


@triton_kernel(lengths=["tokens"])
def round_to_fp8(
    x: View,
    codes: tl.tensor,
    scales: tl.tensor,
    tokens: tl.tensor,
    width: tl.tensor,
    groups: tl.tensor,
    norm: tl.tensor | None,
    eps: float | None,
    terms: tl.tuple | None,
    BLOCK: tl.constexpr,
    GROUPS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    follow_previous_kernel(OVERLAP)
    row, column, group = tl.program_id(0), tl.arange(0, BLOCK), tl.arange(0, GROUPS)
    token, inside = tl.minimum(row, tokens - 1), column < width
    values = tl.load(at(x, (token, column)), inside, other=0.0).to(tl.float32)
    if terms is not None:
        values = gated(values, tl.load(at(x, (token, width + column)), inside, other=0.0).to(tl.float32), terms)
    if norm is not None:
        values *= tl.rsqrt(tl.sum(values * values) / width + eps)
        values *= tl.load(norm + column, inside, other=0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values)), 1e-30) / _LARGEST
    tl.store(scales + group * tl.num_programs(0) + row, scale, group < groups)
    if not INTERPRETED and cuda_capability_geq(8, 9):
        nearest = (values * (1 / scale)).to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    else:
        nearest = fp8.rounded(values, scale)
    tl.store(codes + row.to(tl.int64) * width + column, nearest, inside)
