"""The angles of rotary position embeddings. Each kind of scaling is a class, whose fields have transformers' names."""

import math
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Rotary:
    dim: int  # the channels that rotate, which are the first of a head
    rope_theta: float

    def context_length(self, max_position_embeddings: int) -> int:
        return max_position_embeddings

    def tables(self, length: int, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
        """cos and sin, (length, dim / 2). The angles are rounded to float32, as they were in training."""
        return self._waves(self._scaled(1.0 / self._periods(device)), length)

    def _periods(self, device: torch.device) -> torch.Tensor:
        """The positions that each pair takes to turn by one radian."""
        return self.rope_theta ** (torch.arange(0, self.dim, 2, dtype=torch.float32, device=device) / self.dim)

    def _waves(self, frequencies: torch.Tensor, length: int) -> tuple[torch.Tensor, torch.Tensor]:
        angles = torch.outer(torch.arange(length, dtype=torch.float32, device=frequencies.device), frequencies)
        return angles.cos() * self._amplitude(), angles.sin() * self._amplitude()

    def _amplitude(self) -> float:
        return 1.0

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


@dataclass(frozen=True)
class YarnRotary(Rotary):
    """As `Llama3Rotary`, but it blends by channel, and lengthens q and k to sharpen attention over more keys."""

    factor: float
    original_max_position_embeddings: float
    beta_fast: float = 32  # waves with more periods in the original context are kept
    beta_slow: float = 1  # and those with fewer are slowed
    truncate: bool = True
    attention_factor: float | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None

    def context_length(self, max_position_embeddings: int) -> int:
        return max(max_position_embeddings, int(self.original_max_position_embeddings * self.factor))

    def _amplitude(self) -> float:
        growth = 0.1 * math.log(max(self.factor, 1))
        above, below = (self.mscale, self.mscale_all_dim) if self.mscale and self.mscale_all_dim else (1, 0)
        return self.attention_factor or (1 + growth * above) / (1 + growth * below)

    def _scaled(self, frequencies: torch.Tensor) -> torch.Tensor:
        first, last = (
            self.dim / 2 * math.log(self.original_max_position_embeddings / (2 * math.pi * periods), self.rope_theta)
            for periods in (self.beta_fast, self.beta_slow)
        )
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, self.dim - 1)
        slowed = (torch.arange(self.dim // 2, device=frequencies.device) - first) / (last - first or 1e-3)
        return torch.lerp(frequencies, frequencies / self.factor, slowed.clamp(0, 1))


@dataclass(frozen=True)
class LongRotary(Rotary):
    """Slows each wave by a factor of its own: one while a sequence fits the original context, and then another."""

    short_factor: tuple[float, ...]
    long_factor: tuple[float, ...]
    original_max_position_embeddings: float
    factor: float
    attention_factor: float | None = None

    @property
    def switch(self) -> int:
        return int(self.original_max_position_embeddings)

    def tables(self, length: int, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
        """The rows for short sequences, and from row `switch` on those for long ones."""
        short, long = (
            self._waves(1.0 / (torch.tensor(factors, device=device) * self._periods(device)), rows)
            for factors, rows in ((self.short_factor, self.switch), (self.long_factor, length))
        )
        return torch.cat([short[0], long[0]]), torch.cat([short[1], long[1]])

    def _amplitude(self) -> float:
        return self.attention_factor or math.sqrt(1 + math.log(max(self.factor, 1), max(self.switch, 2)))


@dataclass(frozen=True)
class ProportionalRotary(Rotary):
    """Only the fastest waves turn."""

    partial_rotary_factor: float = 1.0
    factor: float = 1.0

    def _scaled(self, frequencies: torch.Tensor) -> torch.Tensor:
        frequencies[int(self.partial_rotary_factor * self.dim // 2) :] = 0
        return frequencies / self.factor


@dataclass(frozen=True)
class NoRotary(Rotary):
    """Every angle is 0, so a layer without positions runs on the same kernels as the others."""

    def _scaled(self, frequencies: torch.Tensor) -> torch.Tensor:
        return torch.zeros_like(frequencies)


@dataclass(frozen=True)
class QueryGrowth:
    """Lengthens q by the logarithm of how many original contexts lie before it."""

    llama_4_scaling_beta: float
    original_max_position_embeddings: float

    def tables(self, length: int, device: torch.device) -> tuple[torch.Tensor]:
        """The factors, (length, 1)."""
        contexts = torch.arange(length, dtype=torch.float32, device=device) // self.original_max_position_embeddings
        return (1 + self.llama_4_scaling_beta * contexts.log1p()[:, None],)


ROPE_TYPES = {
    "default": Rotary,
    "linear": LinearRotary,
    "llama3": Llama3Rotary,
    "yarn": YarnRotary,
    "longrope": LongRotary,
    "su": LongRotary,
    "proportional": ProportionalRotary,
}
