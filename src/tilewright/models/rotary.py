"""The angles of rotary position embeddings. Each kind of scaling is a class, whose fields have transformers' names."""

import math
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Rotary:
    dim: int
    rope_theta: float

    def context_length(self, max_position_embeddings: int) -> int:
        return max_position_embeddings

    def tables(self, length: int, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
        """cos and sin, (length, dim / 2). The angles are rounded to float32, as they were in training."""
        exponents = torch.arange(0, self.dim, 2, dtype=torch.float32, device=device) / self.dim
        frequencies = self._scaled(1.0 / self.rope_theta**exponents)
        angles = torch.outer(torch.arange(length, dtype=torch.float32, device=device), frequencies)
        return angles.cos(), angles.sin()

    def _scaled(self, frequencies: torch.Tensor) -> torch.Tensor:
        return frequencies


@dataclass(frozen=True)
class LinearRotary(Rotary):
    """Slows every wave, so that `factor` times as many positions span the angles that the model was trained on."""

    factor: float

    def context_length(self, max_position_embeddings: int) -> int:
        return int(max_position_embeddings * max(self.factor, 1))

    def _scaled(self, frequencies: torch.Tensor) -> torch.Tensor:
        return frequencies / self.factor


@dataclass(frozen=True)
class Llama3Rotary(Rotary):
    """Slows the waves that had too few periods in the original context, keeps the fast ones, and blends between."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: float

    def _scaled(self, frequencies: torch.Tensor) -> torch.Tensor:
        periods = self.original_max_position_embeddings * frequencies / (2 * math.pi)
        kept = (periods - self.low_freq_factor) / max(self.high_freq_factor - self.low_freq_factor, 1e-30)
        return torch.lerp(frequencies / self.factor, frequencies, kept.clamp(0, 1))


ROPE_TYPES = {"default": Rotary, "linear": LinearRotary, "llama3": Llama3Rotary}
