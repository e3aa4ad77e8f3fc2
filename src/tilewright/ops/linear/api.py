import torch

from tilewright.ops import checks
from tilewright.ops.linear import reference
from tilewright.runtime.registration import Operator


def linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """As `F.linear`: `x @ weight.T + bias`. One or two rows of x take our GEMV, and more take cuBLAS."""
    checks.require_tensor("x", x)
    checks.require_axes("x", x, "width")
    checks.require_beside("weight", weight, "x", x)
    checks.require_shape("weight", weight, features=None, width=x.shape[-1])
    if bias is not None:
        checks.require_beside("bias", bias, "x", x)
        checks.require_shape("bias", bias, features=weight.shape[0])
    return LINEAR(x, weight, bias)


LINEAR = Operator(
    "linear(Tensor x, Tensor weight, Tensor? bias) -> Tensor",
    outputs=lambda x, weight, bias: x.new_empty((*x.shape[:-1], weight.shape[0])),
    reference=reference.linear,
    kernel="tilewright.ops.linear.launcher:launch",
)
