"""What a caller asks for and gets back."""

import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

MOST_TOP_LOGPROBS = 20


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """Logits are divided by `temperature`, then filtered by `top_k`, `top_p` and `min_p`, in that order."""

    max_tokens: int = 256
    temperature: float = 1.0  # 0 takes the likeliest token
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None  # None follows torch's generator
    stop: str | Sequence[str] = ()  # the text ends before the first of these
    ignore_eos: bool = False
    logprobs: bool = False
    top_logprobs: int = 0  # how many of the likeliest tokens to report at each place; it implies `logprobs`

    def __post_init__(self) -> None:
        require_range("max_tokens", self.max_tokens, numbers.Integral, 1)
        require_range("temperature", self.temperature, numbers.Real, 0)
        require_range("top_k", self.top_k, numbers.Integral, 0)
        require_range("top_p", self.top_p, numbers.Real, 0, 1)
        require_range("min_p", self.min_p, numbers.Real, 0, 1)
        require_range("top_logprobs", self.top_logprobs, numbers.Integral, 0, MOST_TOP_LOGPROBS)
        if self.seed is not None:
            require_range("seed", self.seed, numbers.Integral, -(2**63), 2**64 - 1)
        for name in ("ignore_eos", "logprobs"):
            if isinstance(getattr(self, name), str):  # "false" would be true
                raise TypeError(f"{name} is {getattr(self, name)!r}; it must be True or False")
        stop = (self.stop,) if isinstance(self.stop, str) else self.stop
        if not isinstance(stop, Sequence) or not all(isinstance(text, str) and text for text in stop):
            raise ValueError(f"stop is {self.stop!r}; it must be a string or a list of strings, none of them empty")
        object.__setattr__(self, "stop", tuple(stop))

    @property
    def wants_logprobs(self) -> bool:
        return self.logprobs or self.top_logprobs > 0


@dataclass(frozen=True)
class Completion:
    text: str  # without the stop token or stop string
    token_ids: list[int]  # the new tokens, the one that stopped them included
    finish_reason: Literal["stop", "length"]
    logprobs: list[float] | None  # of each new token, before temperature and filters
    top_logprobs: list[dict[int, float]] | None = None  # at each place, by token id, the likeliest first


def require_range(name: str, value: Any, kind: type[Any], lowest: int, highest: float = math.inf) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{name} is {value!r}; it must be {'an integer' if kind is numbers.Integral else 'a number'}")
    if not lowest <= value <= highest or value == math.inf:
        allowed = f"at least {lowest}" if highest == math.inf else f"from {lowest} to {highest}"
        raise ValueError(f"{name} is {value}; it must be {allowed}")
