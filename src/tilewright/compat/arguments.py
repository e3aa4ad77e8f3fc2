"""Puts what the originals accept into the forms that the ops take."""

from typing import Any

import torch

from tilewright.ops import checks
from tilewright.ops.attention.api import Window


def number(value: Any) -> Any:
    """The originals are C++, which reads a tensor of one element as a number. The ops name anything else."""
    return value.item() if isinstance(value, torch.Tensor) and value.numel() == 1 else value


def autocast(tensor: Any) -> Any:
    """PyTorch's attention runs in autocast's dtype, so its callers pass a mix."""
    if isinstance(tensor, torch.Tensor) and tensor.dtype in checks.FLOATS:
        device_type = "cuda" if tensor.is_cuda else "cpu"
        if torch.is_autocast_enabled(device_type) and tensor.dtype != (dtype := torch.get_autocast_dtype(device_type)):
            return tensor.to(dtype)
    return tensor


def top_left_causal(queries: int, keys: int) -> tuple[int, Window]:
    """How many keys to keep, and the window over those in which query i sees keys 0 to i."""
    return (queries, (None, 0)) if queries <= keys else (keys, (None, queries - keys))
