"""A request: what the engine keeps while it works on it, and what comes back."""

import itertools
from array import array
from collections.abc import Collection, Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from tilewright.engine.params import SamplingParams

if TYPE_CHECKING:
    import torch

    from tilewright.engine.grammar import Guide
    from tilewright.engine.reply import ReplyForm

OVERFLOW = "the model's logits are NaN or infinite: its weights are damaged, or overflow their dtype"


@dataclass(frozen=True)
class ToolCall:
    id: str = field(compare=False)  # drawn at random
    name: str
    arguments: str  # a JSON object

    def as_json(self) -> dict[str, Any]:
        """In OpenAI's form."""
        return {"id": self.id, "type": "function", "function": {"name": self.name, "arguments": self.arguments}}


@dataclass(frozen=True)
class Completion:
    text: str  # without the stop token or stop string, the thought or the calls
    token_ids: list[int]  # the new tokens, the one that stopped them included
    finish_reason: Literal["stop", "length", "tool_calls"]
    logprobs: list[float] | None  # of each new token, as the model gives them: before penalties, masks and filters
    top_logprobs: list[dict[int, float]] | None = None  # at each place, by token id, the likeliest first
    prompt_logprobs: list[float | None] | None = None  # None for the first token, which nothing predicts
    prompt_top_logprobs: list[dict[int, float] | None] | None = None
    cached_tokens: int = field(default=0, compare=False)  # of the prompt, found in the prefix cache
    index: int = field(default=0, compare=False)  # among its prompt's n
    reasoning: str | None = None  # a chat's thought
    tool_calls: list[ToolCall] = field(default_factory=list)
    drafted_tokens: int = field(default=0, compare=False)  # that speculation proposed
    accepted_tokens: int = field(default=0, compare=False)  # of those, the ones that were right

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's turn, to add to a conversation."""
        extras = {"reasoning_content": self.reasoning, "tool_calls": [call.as_json() for call in self.tool_calls]}
        return {"role": "assistant", "content": self.text} | {key: value for key, value in extras.items() if value}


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
    stop_tokens: Collection[int] = ()
    caller: Caller = field(default_factory=Caller)
    reply: "ReplyForm | None" = None  # for a chat
    index: int = 0
    guide: "Guide | None" = None

    prompt_length: int = field(init=False)
    logprobs: dict[int, float] = field(default_factory=dict)  # by position
    top_logprobs: dict[int, dict[int, float]] = field(default_factory=dict)
    error: Exception | None = None
    cancelled: bool = False
    cached_tokens: int | None = None  # as it was first admitted
    last_token_at: float | None = None  # kept only while the loop reports the gaps
    serial: int = field(default_factory=itertools.count().__next__)  # names it without keeping it alive

    # Speculation's.
    drafted: int = 0
    accepted: int = 0
    hits: float = 0  # drafts accepted and rounds cut short, of which the older count less
    misses: float = 0
    pause: int = 0  # tokens from its last round to `trial_at`
    trial_at: int = 0  # the length from which it may draft whatever its misses
    spelling: str = ""  # a character for each token, to search in

    # The scheduler's, which can all be thrown away and worked out again from `tokens`.
    pages: "list[array[int]]" = field(default_factory=list)  # while it runs, a block table for each group of layers
    first_pages: list[int] = field(default_factory=list)  # where in each its own begin: a window leaves some behind
    room: int = 0  # up to this length its pages need no attention
    shift: int = 0  # is added to its positions, to choose RoPE's table for long sequences
    page_names: list[bytes] = field(default_factory=list)
    published: int = 0  # pages
    computed: int = 0  # tokens whose K and V are in the cache, or on their way
    awaited: int = 0  # steps in flight that sample for it
    states: dict[int, int] = field(default_factory=dict)  # these three are `RecurrentPaging`'s
    marks: list[int] = field(default_factory=list)
    saved: int = 0  # the last position at which it found a snapshot, kept one or passed one up

    def __post_init__(self) -> None:
        params, self.prompt_length = self.params, len(self.tokens)
        # Under a grammar, ignoring the end means putting it off for as long as the grammar allows.
        self.min_tokens = self.limit if self.guide and params.ignore_eos else params.min_tokens
        self.is_penalized = params.repetition_penalty not in (None, 1) or bool(
            params.presence_penalty or params.frequency_penalty or params.logit_bias
        )
        self.is_plain = not (
            self.is_penalized or self.guide or self.min_tokens or params.wants_logprobs or params.prompt_logprobs
        )

    @property
    def is_scoring(self) -> bool:
        """Whether scores of its prompt are still to come. They come in order."""
        return self.params.prompt_logprobs and self.prompt_length > 1 and self.prompt_length - 1 not in self.logprobs

    def completion(self, stop: int, **text: Any) -> Completion:
        """Of its tokens up to `stop`, with the fields that come from reading them."""
        params, prompt, new = self.params, range(self.prompt_length), range(self.prompt_length, stop)
        ranks_prompt = params.prompt_logprobs and params.top_logprobs
        return Completion(
            token_ids=self.tokens[new.start : new.stop],
            logprobs=[self.logprobs[position] for position in new] if params.wants_logprobs else None,
            top_logprobs=[self.top_logprobs[position] for position in new] if params.top_logprobs else None,
            prompt_logprobs=list(map(self.logprobs.get, prompt)) if params.prompt_logprobs else None,
            prompt_top_logprobs=list(map(self.top_logprobs.get, prompt)) if ranks_prompt else None,
            cached_tokens=self.cached_tokens or 0,
            index=self.index,
            drafted_tokens=self.drafted,
            accepted_tokens=min(self.accepted, max(len(new) - 1, 0)),  # a stop string may lie far back
            **text,
        )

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
    samples: bool  # it ends on the job's last token, or on drafts after it, so its logits choose the next

    @property
    def size(self) -> int:
        return self.stop - self.start


class Drafts(NamedTuple):
    """Guesses at the next tokens of some jobs."""

    depths: dict[Job, int]  # how many each has
    tokens: "torch.Tensor"  # a row for each, at least that long; on the host, or on their way on the device


# A token that a step sampled, its score, and the likeliest tokens if they are wanted. The score is its log-probability
# if that is wanted, and else its logit: either shows an overflow.
Draw = tuple[Job, int, float, dict[int, float] | None]
