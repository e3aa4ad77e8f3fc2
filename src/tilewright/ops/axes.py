"""The arguments of the ops that work along one axis of a tensor."""

import torch

from tilewright.ops import checks

FLOATS = (*checks.FLOATS, torch.float64)
NUMBERS = (*FLOATS, torch.uint8, torch.int8, torch.int16, *checks.INDICES)
DTYPES = (*NUMBERS, torch.bool)


def with_an_axis(x: torch.Tensor) -> torch.Tensor:
    """As in torch, a scalar counts as a row of one."""
    return x if x.dim() else x.unsqueeze(0)


def checked(x: torch.Tensor, dim: int) -> int:
    """`dim`, counted from the front."""
    if not isinstance(dim, checks.INTEGERS):
        raise TypeError(f"dim must be an int, not {type(dim).__name__}")
    if not -x.dim() <= dim < x.dim():
        raise ValueError(f"dim is {dim}; for x of shape {tuple(x.shape)} it must be from {-x.dim()} to {x.dim() - 1}")
    return int(dim) % x.dim()
