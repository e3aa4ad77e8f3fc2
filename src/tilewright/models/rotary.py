"""The angles of rotary position embeddings, under each kind of scaling."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

Parameters = Mapping[str, Any]
_NUMBERS = ("rope_theta", "factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")


def require_positive(name: str, value: Any, kinds: tuple[type[Any], ...]) -> None:
    if not isinstance(value, kinds) or not value > 0:
        raise ValueError(
            f"config.json has {name} {value!r}; it must be a positive {'number' if float in kinds else 'integer'}"
        )


def _llama3(frequencies: torch.Tensor, parameters: Parameters) -> torch.Tensor:
    """Slows the waves that turned too few times in the original context, keeps the fast ones, and blends between."""
    turns = parameters["original_max_position_embeddings"] * frequencies / (2 * math.pi)
    few, many = parameters["low_freq_factor"], parameters["high_freq_factor"]
    kept = ((turns - few) / (many - few)).clamp(0, 1)
    return torch.lerp(frequencies / parameters["factor"], frequencies, kept)


SCALINGS: dict[str, Callable[[torch.Tensor, Parameters], torch.Tensor]] = {
    "default": lambda frequencies, _: frequencies,
    "linear": lambda frequencies, parameters: frequencies / parameters["factor"],
    "llama3": _llama3,
}


@dataclass(frozen=True)
class Rotary:
    dim: int
    parameters: Parameters  # transformers' `rope_parameters`

    def __post_init__(self) -> None:
        if self.parameters.get("partial_rotary_factor", 1) != 1:
            raise ValueError("config.json has a partial_rotary_factor; tilewright's decoder turns whole heads")
        for name in _NUMBERS:
            require_positive(name, self.parameters.get(name, 1), (int, float))

    @staticmethod
    def require_known(parameters: Parameters) -> None:
        if not isinstance(parameters, Mapping):
            raise ValueError(f"config.json has the RoPE scaling {parameters!r}; it must be an object with a rope_type")
        kind = parameters.get("rope_type", parameters.get("type", "default"))
        if str(kind) not in SCALINGS:
            raise ValueError(f"config.json has the RoPE type {kind!r}; tilewright implements {', '.join(SCALINGS)}")

    def tables(self, length: int, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
        """cos and sin, (length, dim / 2). The angles are rounded to float32, as they were in training."""
        exponents = torch.arange(0, self.dim, 2, dtype=torch.float32, device=device) / self.dim
        frequencies = 1.0 / self.parameters["rope_theta"] ** exponents
        frequencies = SCALINGS[self.parameters["rope_type"]](frequencies, self.parameters)
        angles = torch.outer(torch.arange(length, dtype=torch.float32, device=device), frequencies)
        return angles.cos(), angles.sin()
