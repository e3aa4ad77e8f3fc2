"""What a transformer does just before a projection, and just after.

Our kernels do most of these themselves. Around cuBLAS they are kernels of their own.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch


class BegunNorm(NamedTuple):
    """What is left of it is a factor for each token, which a projection can apply to its products."""

    x: torch.Tensor
    weighted: torch.Tensor  # x times the norm's weight
    squares: torch.Tensor  # (tokens, parts): x's, summed in parts
    eps: float


@dataclass(eq=False)
class Norm:
    weight: torch.Tensor
    eps: float
    begun: BegunNorm | None = None  # by the projection that has it as its `next_norm`

    def take_begun(self, x: torch.Tensor) -> BegunNorm | None:
        begun, self.begun = self.begun, None
        return begun if begun is not None and begun.x is x else None


class Residual(NamedTuple):
    """The result is added to `residual`, which may be overwritten."""

    residual: torch.Tensor
    next_norm: Norm | None = None  # which the sum meets next, unchanged; a kernel may begin it


class SwiGlu(NamedTuple):
    """The first half of the features gates the second."""

    gelu: bool = False  # its tanh approximation takes the place of SiLU
    limit: float | None = None  # gpt-oss's form, which clamps both halves

    @property
    def terms(self) -> tuple[float, float, float, float]:
        """a, b, limit and shift in `gate * sigmoid(a * gate + b * gate**3) * (up + shift)`, which covers all three."""
        if self.limit is not None:
            return 1.702, 0.0, float(self.limit), 1.0
        slope = math.sqrt(8 / math.pi) if self.gelu else 1.0
        return slope, slope * 0.044715 * self.gelu, math.inf, 0.0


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
