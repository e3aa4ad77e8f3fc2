"""What a transformer does just before a projection, and just after.

For a small batch, the projection's kernel does these itself. For more, they are kernels of their own around cuBLAS.
"""

from typing import NamedTuple

import torch


class Norm(NamedTuple):
    weight: torch.Tensor
    eps: float


class Residual(NamedTuple):
    """The result is added to `residual`, which may be overwritten."""

    residual: torch.Tensor


class SwiGlu(NamedTuple):
    """The first half of the features gates the second."""


class Rotation(NamedTuple):
    """The features are heads of q, k and v. Those of q and k are rotated; q is the result, and k and v are cached."""

    cos: torch.Tensor  # (positions, dim / 2), contiguous
    sin: torch.Tensor
    positions: torch.Tensor  # (tokens,)
    slots: torch.Tensor  # (tokens,): page times page size, plus the place on the page; negative to write nothing
    k_cache: torch.Tensor  # (pages, page_size, kv_heads, dim), contiguous
    v_cache: torch.Tensor
    head_norms: tuple[Norm, Norm] | None = None  # of q and k, before they are rotated
    k_scale: float = 1.0  # an FP8 cache holds k / k_scale; any other ignores it
    v_scale: float = 1.0


Prologue = Norm | SwiGlu
Epilogue = Residual | SwiGlu | Rotation
