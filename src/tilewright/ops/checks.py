"""Checks and casts of arguments. Each error names the argument, what it is and what is allowed."""

import numbers
import sys
from typing import Any

import torch

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
INDICES = (torch.int32, torch.int64)
NUMBERS = (*FLOATS, torch.float64, torch.uint8, torch.int8, torch.int16, *INDICES)
INTEGERS = (int, numbers.Integral)  # NumPy's too
_LARGEST_FLOAT = sys.float_info.max

any_autocast = torch._C._is_any_autocast_enabled  # far cheaper than asking about a tensor's device, so ask it first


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


def require_number(name: str, value: Any, lowest: float | None = None, highest: float | None = None) -> float:
    """A finite number within the bounds, which are inclusive. Returns it as a plain float."""
    if not isinstance(value, (float, int, numbers.Real)):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    _require_range(name, value, lowest, highest)
    if not isinstance(value, (float, int)):  # NumPy would compare in its own type
        value = float(value)
    if not value <= _LARGEST_FLOAT or value < -_LARGEST_FLOAT:
        raise ValueError(f"{name} is {value}; it must be finite")
    return float(value)


def require_integer(name: str, value: Any, lowest: int | None = None, highest: int | None = None) -> int:
    """An integer within the bounds, which are inclusive. Returns it as a plain int, unless it is symbolic."""
    if not isinstance(value, (*INTEGERS, torch.SymInt)):
        raise TypeError(f"{name} must be an int, not {type(value).__name__}")
    _require_range(name, value, lowest, highest)
    plain: Any = value if type(value) is int or isinstance(value, torch.SymInt) else int(value)
    return plain


def _require_range(name: str, value: Any, lowest: float | None, highest: float | None) -> None:
    if (lowest is None or lowest <= value) and (highest is None or value <= highest):
        return
    if lowest is None or highest is None:
        allowed = f"at most {highest}" if lowest is None else f"at least {lowest}"
    else:
        allowed = f"from {lowest} to {highest}"
    raise ValueError(f"{name} is {value}; it must be {allowed}")


def require_within(name: str, indices: list[int], highest: int, meaning: str) -> None:
    """For the references. A kernel reports a bad index through a `Fault`, so that the host need not wait."""
    for index in indices:
        if not 0 <= index <= highest:
            raise ValueError(f"{name} holds {index}; it must be from 0 to {highest} ({meaning})")


def with_axis(x: torch.Tensor, dim: int) -> tuple[torch.Tensor, int]:
    """`x`, and `dim` counted from the front. As in torch, a scalar counts as a row of one."""
    x = x if x.dim() else x.unsqueeze(0)
    return x, require_integer("dim", dim, -x.dim(), x.dim() - 1) % x.dim()


def autocasts(operand: object) -> bool:
    """Whether an op may cast an operand whose dtype it would otherwise refuse. It never changes the op's own dtype."""
    if not isinstance(operand, torch.Tensor) or operand.dtype not in FLOATS:
        return False
    return not operand.is_meta and torch.is_autocast_enabled(operand.device.type)


def cast_like(operand: Any, leader: torch.Tensor) -> Any:
    """Under autocast. Whatever cannot be cast is returned as it is, for the op's checks to name."""
    return operand.to(leader.dtype) if autocasts(operand) else operand
