"""`SamplingParams`: how a request's tokens are chosen. The command line reads this, so it needs no torch."""

import json
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any

from tilewright.engine.settings import LARGEST_BATCH, Option, check_options

MOST_TOP_LOGPROBS = 20
MOST_STOP_TOKENS = 256
CONSTRAINTS = ("json_schema", "regex", "choices", "grammar")
# These take the checkpoint's value when they are left out, and else the one here.
NEUTRAL: dict[str, Any] = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}
_TOP_LOGPROBS = Option(int, highest=MOST_TOP_LOGPROBS)
_TOKEN, _BIAS = Option(int), Option(float, lowest=-100, highest=100)


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """Logits are penalized, biased and masked, divided by `temperature`, then filtered by `top_k`, `top_p` and `min_p`.

    The last four and `repetition_penalty`, when None, are as in the checkpoint's generation_config.json.
    """

    max_tokens: Annotated[int, Option(int, "The most new tokens.")] = 256
    min_tokens: Annotated[int, Option(int, "Draw no stop token until there are this many.")] = 0
    n: Annotated[int, Option(int, "How many completions of each prompt.", 1, LARGEST_BATCH)] = 1
    temperature: Annotated[float | None, Option(float, "0 takes the likeliest token each time.")] = None
    top_k: Annotated[int | None, Option(int, "Sample among this many tokens; 0 is all.")] = None
    top_p: Annotated[float | None, Option(float, "Sample among the likeliest that add up to this.", highest=1)] = None
    min_p: Annotated[float | None, Option(float, "Drop tokens under this share of the likeliest.", highest=1)] = None
    seed: Annotated[int | None, Option(int, "Makes sampling repeatable.", -(2**63), 2**64 - 1)] = None

    repetition_penalty: Annotated[float | None, Option(float, "Over 1 weakens tokens already seen.", 0.01, 100)] = None
    presence_penalty: Annotated[float, Option(float, "Taken from the logit of a token already written.", -2, 2)] = 0.0
    frequency_penalty: Annotated[float, Option(float, "Likewise, for each time that it was written.", -2, 2)] = 0.0
    logit_bias: Annotated[Mapping[int, float] | None, Option(dict, 'By token id: {"42": -100}.')] = field(
        default=None, hash=False
    )

    stop: Annotated[str | Sequence[str], Option(list[str], "End before this text; may be repeated.")] = ()
    stop_token_ids: Annotated[Sequence[int], Option(list[int], "End at this token; may be repeated.")] = ()
    ignore_eos: Annotated[bool, Option(bool)] = False
    skip_special_tokens: Annotated[bool, Option(bool, "Leave special tokens out of the text.")] = True

    logprobs: bool | int | None = False  # a number is as in vLLM: True, and so many `top_logprobs`
    top_logprobs: Annotated[int, _TOP_LOGPROBS] = 0  # how many of the likeliest tokens to report; it implies `logprobs`
    prompt_logprobs: Annotated[bool, Option(bool)] = False

    json_schema: Annotated[Mapping[str, Any] | type | None, Option(dict, "The text is JSON of this schema.")] = field(
        default=None, hash=False
    )
    regex: Annotated[str | None, Option(str, "The text matches this regular expression.")] = None
    choices: Annotated[Sequence[str] | None, Option(list[str], "The text is one of these; repeat it for each.")] = None
    grammar: Annotated[str | None, Option(str, "The text follows this Lark grammar.")] = None

    def __post_init__(self) -> None:
        check_options(self)
        if self.min_tokens > self.max_tokens:
            raise ValueError(f"min_tokens is {self.min_tokens}; it must be at most max_tokens, {self.max_tokens}")
        if self.max_tokens == 0 and not self.prompt_logprobs:
            raise ValueError("max_tokens is 0; it must be at least 1, unless prompt_logprobs is set")
        vars(self).update(self._stops() | self._logprobs() | self._constraint(), logit_bias=self._bias())

    @property
    def wants_logprobs(self) -> bool:
        return bool(self.logprobs or self.top_logprobs)

    @property
    def is_constrained(self) -> bool:
        return any(getattr(self, name) is not None for name in CONSTRAINTS)

    def _stops(self) -> dict[str, Any]:
        stop, ids = (self.stop,) if isinstance(self.stop, str) else self.stop, self.stop_token_ids
        if not _are_strings(stop) or not all(stop):
            raise ValueError(f"stop is {self.stop!r:.60}; it must be a string or a list of strings, none of them empty")
        if not isinstance(ids, Sequence) or len(ids) > MOST_STOP_TOKENS:
            raise ValueError(f"stop_token_ids is {ids!r:.60}; it must be a list of at most {MOST_STOP_TOKENS} ids")
        return {"stop": tuple(stop), "stop_token_ids": tuple(_TOKEN.checked("stop_token_ids", id_) for id_ in ids)}

    def _logprobs(self) -> dict[str, Any]:
        logprobs = False if self.logprobs is None else self.logprobs
        if isinstance(logprobs, bool) or not isinstance(logprobs, numbers.Integral):
            return {"logprobs": Option(bool).checked("logprobs", logprobs)}
        count = _TOP_LOGPROBS.checked("logprobs", logprobs)
        if self.top_logprobs not in (0, count):
            raise ValueError(f"logprobs is {count}, but top_logprobs is {self.top_logprobs}; give only one number")
        return {"logprobs": True, "top_logprobs": count}

    def _bias(self) -> dict[int, float] | None:
        """JSON's keys are strings."""
        if self.logit_bias is None:
            return None
        if not isinstance(self.logit_bias, Mapping):
            raise TypeError(f"logit_bias is {self.logit_bias!r:.60}; it must be a dict by token id")
        ids = (int(key) if isinstance(key, str) and key.isdecimal() else key for key in list[Any](self.logit_bias))
        return {
            _TOKEN.checked("logit_bias's key", id_): _BIAS.checked("logit_bias's value", bias)
            for id_, bias in zip(ids, self.logit_bias.values(), strict=True)
        }

    def _constraint(self) -> dict[str, Any]:
        given = [name for name in CONSTRAINTS if getattr(self, name) is not None]
        if len(given) > 1:
            raise ValueError(f"{' and '.join(given)} are set; give only one of them")
        if self.choices is not None:
            if not _are_strings(self.choices) or not self.choices:
                raise ValueError(f"choices is {self.choices!r:.60}; it must be a list of at least one string")
            return {"choices": tuple(self.choices)}
        if self.json_schema is not None:
            return {"json_schema": _plain_schema(self.json_schema)}
        if given and not isinstance(value := getattr(self, given[0]), str):
            raise TypeError(f"{given[0]} is {value!r:.60}; it must be a string")
        return {}


def _are_strings(items: object) -> bool:
    return isinstance(items, Sequence) and not isinstance(items, str) and all(isinstance(item, str) for item in items)


def _plain_schema(schema: Any) -> dict[str, Any]:
    """A copy, which the caller's later changes do not reach."""
    if isinstance(schema, type) and hasattr(schema, "model_json_schema"):
        schema = schema.model_json_schema()
    if not isinstance(schema, Mapping):
        raise TypeError(f"json_schema is {schema!r:.60}; it must be a dict or a pydantic class")
    try:
        return json.loads(json.dumps(dict(schema), allow_nan=False))
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"json_schema cannot be written as JSON: {error}") from None
