"""Checks that the ops share. Each error names the argument, what it is and what is allowed."""

import math
import numbers

import torch

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
INDICES = (torch.int32, torch.int64)
INTEGERS = (int, numbers.Integral)  # NumPy's too


def require_tensor(name: str, value: object, dtypes: tuple[torch.dtype, ...] = FLOATS) -> None:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, not {type(value).__name__}")
    if value.dtype not in dtypes:
        raise TypeError(f"{name} has dtype {value.dtype}; it must be {' or '.join(map(str, dtypes))}")


def require_beside(
    name: str, value: torch.Tensor, leader_name: str, leader: torch.Tensor, dtypes: tuple[torch.dtype, ...] = ()
) -> None:
    """A tensor on the leader's device, of one of `dtypes` or, given none, of the leader's."""
    require_tensor(name, value, dtypes or (leader.dtype,))
    if value.device != leader.device:
        raise ValueError(f"{name} is on {value.device}; it must be on {leader.device}, as {leader_name} is")


def require_shape(name: str, value: torch.Tensor, **axes: int | None) -> None:
    """One keyword for each axis; None allows any size."""
    shape = value.shape
    if len(shape) == len(axes):
        for size, wanted in zip(shape, axes.values(), strict=True):
            if wanted is not None and size != wanted:
                break
        else:
            return
    allowed = ", ".join(axis if size is None else f"{axis}={size}" for axis, size in axes.items())
    raise ValueError(f"{name} has shape {tuple(shape)}; it must be ({allowed})")


def require_axes(name: str, value: torch.Tensor, *last_axes: str) -> None:
    if value.dim() < len(last_axes):
        raise ValueError(f"{name} has shape {tuple(value.shape)}; it must be (..., {', '.join(last_axes)})")


def require_same_shape(name: str, value: torch.Tensor, leader_name: str, leader: torch.Tensor) -> None:
    if value.shape != leader.shape:
        raise ValueError(f"{name} has shape {tuple(value.shape)}; it must be {tuple(leader.shape)}, as {leader_name}'s")


def require_number(name: str, value: float, minimum: float = -math.inf) -> None:
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    if not -math.inf < value < math.inf or value < minimum:
        bound = "" if minimum == -math.inf else f" and at least {minimum}"
        raise ValueError(f"{name} is {value}; it must be finite{bound}")


def require_within(name: str, indices: list[int], highest: int, meaning: str) -> None:
    """For the references. Kernels cannot report a bad index without stalling the host, so they contain it instead."""
    for index in indices:
        if not 0 <= index <= highest:
            raise ValueError(f"{name} holds {index}; it must be from 0 to {highest} ({meaning})")
