import torch

from tilewright.ops import axes, checks
from tilewright.runtime.registration import Operator


def argmax(x: torch.Tensor, dim: int = -1) -> torch.Tensor:
    """As `torch.argmax`: the index of the first maximum along `dim`, where NaN counts as largest."""
    checks.require_tensor("x", x, axes.NUMBERS)
    x = axes.with_an_axis(x.detach())
    if x.shape[axes.checked(x, dim)] == 0:
        raise ValueError(f"x has shape {tuple(x.shape)}; axis {dim} must not be empty")
    return ARGMAX(x.movedim(dim, -1))


ARGMAX = Operator(
    "argmax(Tensor x) -> Tensor",
    outputs=lambda x: x.new_empty(x.shape[:-1], dtype=torch.int64),
    reference=lambda x: x.argmax(-1).contiguous(),
    kernel="tilewright.ops.argmax.kernel:launch",
)
