"""What a transformer does just before a projection, and just after it.

For a row or two, the GEMV does these itself. For more, they are kernels of their own around cuBLAS.
"""

from typing import NamedTuple

import torch


class Projection(NamedTuple):
    weight: torch.Tensor
    bias: torch.Tensor | None = None


class Norm(NamedTuple):
    weight: torch.Tensor
    eps: float


class Residual(NamedTuple):
    """The result is added to `stream`, which may be overwritten."""

    stream: torch.Tensor


class SwiGlu(NamedTuple):
    """The first half of the features gates the second."""


class Rotation(NamedTuple):
    """The features are heads of q, k and v. Those of q and k are turned; q is the result, and k and v are cached."""

    cos: torch.Tensor  # (positions, dim / 2), contiguous
    sin: torch.Tensor
    positions: torch.Tensor  # (tokens,)
    slots: torch.Tensor  # (tokens,): page times page size, plus the place on the page; negative to write nothing
    k_cache: torch.Tensor  # (pages, page_size, kv_heads, dim), contiguous
    v_cache: torch.Tensor
    head_norms: list[Norm]  # of q and k, before they are turned; or none

    @property
    def kv_width(self) -> int:
        return self.k_cache.shape[2] * self.k_cache.shape[3]


Epilogue = Residual | SwiGlu | Rotation
