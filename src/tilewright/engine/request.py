"""A request: what a caller asks for, what the engine keeps while it works on it, and what comes back."""

import numbers
from array import array
from collections.abc import Container, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Literal, NamedTuple

from tilewright.engine.settings import Option, check_options

MOST_TOP_LOGPROBS = 20
_TOP_LOGPROBS = Option(int, highest=MOST_TOP_LOGPROBS)


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """Logits are divided by `temperature`, then filtered by `top_k`, `top_p` and `min_p`, in that order."""

    max_tokens: Annotated[int, Option(int, "The most new tokens.", lowest=1)] = 256
    temperature: Annotated[float, Option(float, "0 takes the likeliest token each time.")] = 1.0
    top_k: Annotated[int, Option(int, "Sample among this many tokens; 0 is all.")] = 0
    top_p: Annotated[float, Option(float, "Sample among the likeliest tokens that add up to this.", highest=1)] = 1.0
    min_p: Annotated[float, Option(float, "Drop tokens under this share of the likeliest's chance.", highest=1)] = 0.0
    seed: Annotated[int | None, Option(int, "Makes sampling repeatable.", -(2**63), 2**64 - 1)] = None
    stop: Annotated[str | Sequence[str], Option(list[str], "End before this text; may be repeated.")] = ()
    ignore_eos: Annotated[bool, Option(bool)] = False
    logprobs: bool | int | None = False  # a number is as in vLLM: True, and so many `top_logprobs`
    top_logprobs: Annotated[int, _TOP_LOGPROBS] = 0  # how many of the likeliest tokens to report; it implies `logprobs`

    def __post_init__(self) -> None:
        check_options(self)
        stop = (self.stop,) if isinstance(self.stop, str) else self.stop
        if not isinstance(stop, Sequence) or not all(isinstance(text, str) and text for text in stop):
            raise ValueError(f"stop is {self.stop!r:.60}; it must be a string or a list of strings, none of them empty")
        object.__setattr__(self, "stop", tuple(stop))

        logprobs = False if self.logprobs is None else self.logprobs
        if isinstance(logprobs, numbers.Integral) and not isinstance(logprobs, bool):
            count = _TOP_LOGPROBS.checked("logprobs", logprobs)
            if self.top_logprobs not in (0, count):
                raise ValueError(f"logprobs is {count}, but top_logprobs is {self.top_logprobs}; give only one number")
            object.__setattr__(self, "top_logprobs", count)
            logprobs = True
        object.__setattr__(self, "logprobs", Option(bool).checked("logprobs", logprobs))

    @property
    def wants_logprobs(self) -> bool:
        return bool(self.logprobs or self.top_logprobs)


@dataclass(frozen=True)
class Completion:
    text: str  # without the stop token or stop string
    token_ids: list[int]  # the new tokens, the one that stopped them included
    finish_reason: Literal["stop", "length"]
    logprobs: list[float] | None  # of each new token, before temperature and filters
    top_logprobs: list[dict[int, float]] | None = None  # at each place, by token id, the likeliest first


@dataclass(frozen=True, eq=False)
class Caller:
    """One HTTP request, or one call of a method of `LLM`. It may have many jobs."""

    client: tuple[Hashable, ...] = ()  # whose it is, the widest group first: a key, then one of its users, say
    scope: bytes = b""  # cached prefixes are shared only within a scope, since a hit shows in the time


@dataclass(eq=False)
class Job:
    """One completion in the making."""

    tokens: list[int]  # the prompt, then each new token as it reaches the host
    params: SamplingParams
    seed: int
    limit: int  # on the number of `tokens`
    stop_tokens: Container[int | None] = ()
    caller: Caller = field(default_factory=Caller)
    is_chat: bool = False  # its text starts a message, and does not continue the prompt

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
    awaited: int = 0  # steps in flight that sample for it
    rolled_back: int = 0  # steps in flight, before those, whose tokens no longer count

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)

    @property
    def is_over(self) -> bool:
        length = len(self.tokens)
        if length >= self.limit or self.cancelled or self.error is not None:
            return True
        return self.tokens[-1] in self.stop_tokens and length > self.prompt_length


class Piece(NamedTuple):
    """A job's share of a step: the positions from `start` up to `stop`."""

    job: Job
    start: int
    stop: int
    samples: bool  # it ends on the job's last token, so its logits choose the next

    @property
    def size(self) -> int:
        return self.stop - self.start


# A token that a step sampled, its score, and the likeliest tokens if they are wanted. The score is its log-probability
# if that is wanted, and else its logit: either shows an overflow.
Draw = tuple[Job, int, float, dict[int, float] | None]
