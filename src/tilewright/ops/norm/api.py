from typing import overload

import torch

from tilewright.ops import checks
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
    checks.require_number("eps", eps, minimum=0)
    if residual is None:
        return RMS_NORM(x, weight, float(eps), None)[0]
    checks.require_beside("residual", residual, "x", x)
    checks.require_same_shape("residual", residual, "x", x)
    normed, total = RMS_NORM(x, weight, float(eps), residual)
    return normed, total


RMS_NORM = Operator(
    "rms_norm(Tensor x, Tensor weight, float eps, Tensor? residual) -> Tensor[]",
    outputs=lambda x, weight, eps, residual: [x.new_empty(x.shape) for _ in range(1 if residual is None else 2)],
    reference=reference.rms_norm,
    kernel="tilewright.ops.norm.kernel:launch",
)
