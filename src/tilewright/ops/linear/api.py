import math
from typing import Any, Protocol, cast

import torch

from tilewright.ops import checks
from tilewright.ops.linear import reference
from tilewright.ops.linear.epilogue import Epilogue, Prologue
from tilewright.ops.linear.quantized import LAYOUT, QuantizedWeight
from tilewright.ops.linear.weight import Matrix, Weight
from tilewright.runtime.device import gpu_of
from tilewright.runtime.prepared import checked_when_prepared
from tilewright.runtime.registration import Operator

CUDA_VERSION = tuple(map(int, (torch.version.cuda or "0").split(".")))
SMALL_BATCH = 128  # tokens; up to here, reading the weight takes longer than multiplying by it


def linear(x: torch.Tensor, weight: Matrix, bias: torch.Tensor | None = None) -> torch.Tensor:
    """As `F.linear`: `x @ weight.T + bias`. The weight may be one that `tw.quantize` gave; x keeps its dtype.

    Under autocast, `weight` and `bias` are cast to x's dtype.
    """
    checks.require_tensor("x", x)
    if checks.any_autocast():
        weight, bias = checks.cast_like(weight, x), checks.cast_like(bias, x)
    if isinstance(weight, QuantizedWeight):
        check(x, weight, bias)
        if weight.order is not None:
            x, weight = x.index_select(-1, weight.order), weight.as_stored()
        return QUANTIZED_LINEAR(x, weight.data, bias, *weight.layout)
    if not checked_when_prepared(x):
        check(x, weight, bias)
    return LINEAR(x, weight, bias)


def check(x: torch.Tensor, weight: Matrix, bias: torch.Tensor | None) -> None:
    checks.require_axes("x", x, "width")
    if isinstance(weight, QuantizedWeight):
        checks.require_beside("weight", weight.data, "x", x, (weight.data.dtype,))
    else:
        checks.require_beside("weight", weight, "x", x)
    checks.require_shape("weight", cast(torch.Tensor, weight), features=None, width=x.shape[-1])
    if bias is not None:
        checks.require_beside("bias", bias, "x", x)
        checks.require_shape("bias", bias, features=weight.shape[0])


class _WithGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        out = LINEAR(x, weight, bias)
        # Each is needed only for the other's gradient, so a frozen layer keeps no activations.
        ctx.save_for_backward(x if weight.requires_grad else None, weight if x.requires_grad else None)
        return out.detach()  # it may be a view, which autograd would not let the caller change

    @staticmethod
    def backward(ctx: Any, out_gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        by_feature = _token_columns(out_gradient)
        return (  # through the op itself, since autocast would recast a plain product
            LINEAR(out_gradient, weight.T, None) if ctx.needs_input_grad[0] else None,
            LINEAR(by_feature, _token_columns(x), None) if ctx.needs_input_grad[1] else None,
            by_feature.sum(1, dtype=by_feature.dtype) if ctx.needs_input_grad[2] else None,
        )


class _QuantizedWithGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, data: torch.Tensor, bias: torch.Tensor | None, *layout: Any) -> torch.Tensor:
        ctx.save_for_backward(data, *layout[:2])
        ctx.sizes = layout[2:]
        return QUANTIZED_LINEAR(x, data, bias, *layout).detach()

    @staticmethod
    def backward(ctx: Any, out_gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        weight, dtype = QuantizedWeight(*ctx.saved_tensors, *ctx.sizes), out_gradient.dtype
        if ctx.needs_input_grad[3]:
            raise NotImplementedError("tilewright.linear has no gradient for a quantized weight's scales")
        return (
            LINEAR(out_gradient, weight.dequantize(dtype).T, None) if ctx.needs_input_grad[0] else None,
            None,
            _token_columns(out_gradient).sum(1, dtype=dtype) if ctx.needs_input_grad[2] else None,
            *[None] * len(weight.layout),
        )


def _token_columns(tensor: torch.Tensor) -> torch.Tensor:
    """(..., width) as (width, tokens)."""
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1]).T


LINEAR = Operator(
    "linear(Tensor x, Tensor weight, Tensor? bias) -> Tensor",
    outputs=lambda x, weight, bias: x.new_empty((*x.shape[:-1], weight.shape[0])),
    reference=reference.linear,
    kernel="tilewright.ops.linear.dispatch:launch",
    gradients=_WithGradients,
)
QUANTIZED_LINEAR = Operator(
    f"quantized_linear(Tensor x, Tensor data, Tensor? bias, {LAYOUT}) -> Tensor",
    outputs=lambda x, data, *_: x.new_empty((*x.shape[:-1], data.shape[0])),
    reference=reference.quantized_linear,
    kernel="tilewright.ops.linear.dispatch:launch",
    gradients=_QuantizedWithGradients,
)


class FusedLinear(Protocol):
    """`linear` of x, (tokens, width), with a prologue and an epilogue, for callers that are known to be right.

    Nothing is checked: on a CPU, the checks are a noticeable part of a small model's decode step. Tracers and autograd
    do not see these calls. The weights, tables, positions and slots must not be written by any kernel still running.
    """

    def __call__(
        self, x: torch.Tensor, weight: Weight, *, before: Prologue | None = None, then: Epilogue | None = None
    ) -> torch.Tensor: ...


def runs_in_fp8(x: torch.Tensor, weight: Weight) -> bool:
    """Whether a `FusedLinear` of as many tokens as x has rounds them to FP8, for the tensor cores that take it."""
    matrix = weight.data
    if not (weight.fp8_activations and x.is_cuda and x.shape[0] > SMALL_BATCH and isinstance(matrix, QuantizedWeight)):
        return False
    gpu, (features, width) = gpu_of(x.device), matrix.shape
    if matrix.scales.shape[1] == 1:
        suits = gpu.capability >= (8, 9) and features % 16 == width % 16 == 0
    else:  # cuBLAS takes scales in blocks only so
        in_blocks = matrix.block_rows == matrix.group_size == 128 and features % 128 == width % 512 == 0
        suits = in_blocks and gpu.is_hopper and CUDA_VERSION >= (12, 9)
    return suits and weight.is_one_matrix and x.dtype != torch.float32


def fused_linear_for(like: torch.Tensor) -> FusedLinear:
    """For tensors on this one's device."""
    if LINEAR.implementation(like) is reference.linear:
        return reference.UnfusedLinear(like)
    from tilewright.ops.linear import dispatch  # which needs Triton

    return dispatch.fused_linear
