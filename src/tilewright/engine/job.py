"""A request as the engine works on it."""

from array import array
from collections.abc import Container
from dataclasses import dataclass, field
from typing import NamedTuple

from tilewright.engine.request import SamplingParams


@dataclass(eq=False)
class Job:
    tokens: list[int]  # the prompt, then each new token as it reaches the host
    params: SamplingParams
    seed: int
    limit: int  # on the number of `tokens`
    stop_tokens: Container[int | None] = ()

    prompt_length: int = field(init=False)
    logprobs: dict[int, float] = field(default_factory=dict)  # by position
    top_logprobs: dict[int, dict[int, float]] = field(default_factory=dict)
    error: Exception | None = None
    cancelled: bool = False

    # The scheduler's, which can all be thrown away and worked out again from `tokens`.
    pages: "array[int]" = field(default_factory=lambda: array("i"))
    page_names: list[bytes] = field(default_factory=list)
    published: int = 0  # pages
    computed: int = 0  # tokens whose K and V are in the cache, or on their way
    awaited: int = 0  # tokens that have been asked for, and are still on the GPU

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)

    @property
    def length(self) -> int:
        return len(self.tokens) + self.awaited

    @property
    def is_over(self) -> bool:
        length = len(self.tokens)
        if length >= self.limit or self.cancelled or self.error is not None:
            return True
        return self.tokens[-1] in self.stop_tokens and length > self.prompt_length


# A token that a step sampled, its score, and the likeliest tokens if they are wanted. The score is its log-probability
# if that is wanted, and else its logit: either shows an overflow.
Draw = tuple[Job, int, float, dict[int, float] | None]


class Piece(NamedTuple):
    """A job's share of a step: the positions from `start` up to `stop`."""

    job: Job
    start: int
    stop: int
    samples: bool  # it ends on the job's last token, so its logits choose the next

    @property
    def size(self) -> int:
        return self.stop - self.start
