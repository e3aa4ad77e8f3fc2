"""Autocast never changes an op's dtype, but it lets some ops take operands whose dtypes they would otherwise refuse.

Whatever cannot be cast is returned as it is, for the op's own checks to name.
"""

from typing import Any

import torch

from tilewright.ops import checks

# Far cheaper than asking about a tensor's device, so the ops ask this first.
any_autocast = torch._C._is_any_autocast_enabled


def cast_like(operand: Any, leader: torch.Tensor) -> Any:
    return operand.to(leader.dtype) if _may_cast(operand) else operand


def promoted(x: torch.Tensor, other: Any) -> tuple[torch.Tensor, Any]:
    """Both in the dtype of their sum."""
    if not _may_cast(other):
        return x, other
    dtype = torch.promote_types(x.dtype, other.dtype)
    return x.to(dtype), other.to(dtype)


def _may_cast(operand: object) -> bool:
    if not isinstance(operand, torch.Tensor) or operand.dtype not in checks.FLOATS:
        return False
    return not operand.is_meta and torch.is_autocast_enabled(operand.device.type)
