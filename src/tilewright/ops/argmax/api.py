import torch

from tilewright.ops import checks
from tilewright.runtime.registration import Operator

DTYPES = (*checks.FLOATS, torch.float64, torch.uint8, torch.int8, torch.int16, *checks.INDICES)


def argmax(x: torch.Tensor, dim: int = -1) -> torch.Tensor:
    """As `torch.argmax`: the index of the first maximum along `dim`, where NaN counts as largest."""
    checks.require_tensor("x", x, DTYPES)
    x = torch.atleast_1d(x.detach())
    if not isinstance(dim, checks.INTEGERS):
        raise TypeError(f"dim must be an int, not {type(dim).__name__}")
    if not -x.dim() <= dim < x.dim():
        raise ValueError(f"dim is {dim}; for x of shape {tuple(x.shape)} it must be from {-x.dim()} to {x.dim() - 1}")
    if x.shape[dim] == 0:
        raise ValueError(f"x has shape {tuple(x.shape)}; axis {dim} must not be empty")
    return ARGMAX(x.movedim(dim, -1))


ARGMAX = Operator(
    "argmax(Tensor x) -> Tensor",
    outputs=lambda x: x.new_empty(x.shape[:-1], dtype=torch.int64),
    reference=lambda x: x.argmax(-1).contiguous(),
    kernel="tilewright.ops.argmax.kernel:launch",
)
