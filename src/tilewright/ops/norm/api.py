"""RMS normalization: the public function, its gradients, its reference in plain PyTorch, and its operators."""

from typing import Any, overload

import torch

from tilewright.ops import checks, shards
from tilewright.runtime.prepared import checked_when_prepared
from tilewright.runtime.registration import Operator


@overload
def rms_norm(x: torch.Tensor, weight: torch.Tensor, eps: float = ..., *, residual: None = ...) -> torch.Tensor: ...
@overload
def rms_norm(
    x: torch.Tensor, weight: torch.Tensor, eps: float = ..., *, residual: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]: ...
def rms_norm(
    x: torch.Tensor, weight: torch.Tensor, eps: float = 1e-6, *, residual: torch.Tensor | None = None
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    """`x / sqrt(mean(x²) + eps) * weight` over the last axis, in x's dtype.

    With `residual`, returns `(rms_norm(x + residual), x + residual)`.
    """
    if shards.is_distributed(x):
        return shards.on_shards(lambda x, w, r: rms_norm(x, w, eps, residual=r), x, weight, residual, whole_axes=1)
    eps = checks.require_number("eps", eps, 0)
    if residual is not None and checks.any_autocast() and checks.autocasts(x) and checks.autocasts(residual):
        dtype = torch.promote_types(x.dtype, residual.dtype)
        x, residual = x.to(dtype), residual.to(dtype)
    if not checked_when_prepared(x):
        check(x, weight, residual)
    results = RMS_NORM(x, weight, eps, residual)
    return results[0] if residual is None else (results[0], results[1])


def check(x: torch.Tensor, weight: torch.Tensor, residual: torch.Tensor | None) -> None:
    checks.require_tensor("x", x)
    checks.require_axes("x", x, "width")
    checks.require_beside("weight", weight, "x", x, checks.FLOATS)
    checks.require_shape("weight", weight, width=x.shape[-1])
    if residual is not None:
        checks.require_beside("residual", residual, "x", x)
        checks.require_same_shape("residual", residual, "x", x)


class _WithGradients(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, weight: torch.Tensor, eps: float, residual: torch.Tensor | None
    ) -> tuple[torch.Tensor, ...]:
        results = RMS_NORM(x, weight, eps, residual)
        ctx.save_for_backward(x if residual is None else results[1], weight)
        ctx.eps = eps
        return tuple(results)

    @staticmethod
    def backward(
        ctx: Any, out_gradient: torch.Tensor, total_gradient: torch.Tensor | None = None
    ) -> tuple[torch.Tensor | None, ...]:
        x_gradient, weight_gradient = RMS_NORM_BACKWARD(out_gradient, total_gradient, *ctx.saved_tensors, ctx.eps)
        return x_gradient, weight_gradient, None, None if total_gradient is None else x_gradient


def _reference(x: torch.Tensor, weight: torch.Tensor, eps: float, residual: torch.Tensor | None) -> list[torch.Tensor]:
    total = (x if residual is None else x + residual).contiguous()
    if weight.dtype == x.dtype:
        normed = torch.ops.aten.rms_norm.default(total, weight.shape, weight, eps)
    else:
        normed = torch.ops.aten.rms_norm.default(total.float(), weight.shape, weight.float(), eps).to(x.dtype)
    return [normed] if residual is None else [normed, total]


def _reference_backward(
    out_gradient: torch.Tensor, total_gradient: torch.Tensor | None, x: torch.Tensor, weight: torch.Tensor, eps: float
) -> list[torch.Tensor]:
    values, gradients = x.float(), out_gradient.float()
    weighted = gradients * weight
    mean_square = values.square().mean(-1, keepdim=True) + eps
    along_x = (weighted * values).mean(-1, keepdim=True) / mean_square
    rms = mean_square.sqrt()
    x_gradient = (weighted - along_x * values) / rms
    if total_gradient is not None:
        x_gradient += total_gradient
    weight_gradient = (gradients * (values / rms)).sum_to_size(weight.shape)
    return [x_gradient.to(x.dtype).contiguous(), weight_gradient.to(weight.dtype).contiguous()]


RMS_NORM = Operator(
    "rms_norm(Tensor x, Tensor weight, float eps, Tensor? residual) -> Tensor[]",
    outputs=lambda x, weight, eps, residual: [x.new_empty(x.shape) for _ in range(1 if residual is None else 2)],
    reference=_reference,
    kernel="tilewright.ops.norm.kernel:forward",
    gradients=_WithGradients,
)
RMS_NORM_BACKWARD = Operator(
    "rms_norm_backward(Tensor out_gradient, Tensor? total_gradient, Tensor x, Tensor weight, float eps) -> Tensor[]",
    outputs=lambda _, __, x, weight, eps: [x.new_empty(x.shape), weight.new_empty(weight.shape)],
    reference=_reference_backward,
    kernel="tilewright.ops.norm.kernel:backward",
)
