from typing import Any, overload

import torch

from tilewright.ops import checks, mixed_precision
from tilewright.ops.norm import reference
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
    checks.require_tensor("x", x)
    checks.require_axes("x", x, "width")
    checks.require_beside("weight", weight, "x", x, checks.FLOATS)
    checks.require_shape("weight", weight, width=x.shape[-1])
    checks.require_number("eps", eps, 0)
    if residual is None:
        return RMS_NORM(x, weight, float(eps), None)[0]
    if mixed_precision.any_autocast():
        x, residual = mixed_precision.promoted(x, residual)
    checks.require_beside("residual", residual, "x", x)
    checks.require_same_shape("residual", residual, "x", x)
    normed, total = RMS_NORM(x, weight, float(eps), residual)
    return normed, total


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


RMS_NORM = Operator(
    "rms_norm(Tensor x, Tensor weight, float eps, Tensor? residual) -> Tensor[]",
    outputs=lambda x, weight, eps, residual: [x.new_empty(x.shape) for _ in range(1 if residual is None else 2)],
    reference=reference.rms_norm,
    kernel="tilewright.ops.norm.kernel:launch",
    gradients=_WithGradients,
)
RMS_NORM_BACKWARD = Operator(
    "rms_norm_backward(Tensor out_gradient, Tensor? total_gradient, Tensor x, Tensor weight, float eps) -> Tensor[]",
    outputs=lambda _, __, x, weight, eps: [x.new_empty(x.shape), weight.new_empty(weight.shape)],
    reference=reference.rms_norm_backward,
    kernel="tilewright.ops.norm.backward_kernel:launch",
)
