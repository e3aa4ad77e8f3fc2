"""Checks the body of a request, and makes the engine's jobs of it."""

import json
from dataclasses import dataclass, replace
from typing import Any

from tilewright.engine.core import Engine
from tilewright.engine.job import Job
from tilewright.engine.request import MOST_TOP_LOGPROBS, SamplingParams
from tilewright.serve.errors import ApiError, quoted
from tilewright.serve.fields import Fields

MOST_CHOICES = 128  # of each prompt
MOST_STOPS, LONGEST_STOP = 16, 256
MOST_CHARACTERS_A_TOKEN = 32  # far above any prose or code; a longer text is refused without being tokenized
DEFAULT_COMPLETION_TOKENS = 16
ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}

# What is not implemented, with the values that ask for none of it. Many clients send those unbidden.
NEUTRAL: dict[str, list[Any]] = {
    "best_of": [1],
    "echo": [False],
    "frequency_penalty": [0],
    "function_call": ["none", "auto"],
    "functions": [[]],
    "logit_bias": [{}],
    "metadata": [{}],
    "modalities": [["text"]],
    "parallel_tool_calls": [True, False],
    "presence_penalty": [0],
    "repetition_penalty": [1],
    "response_format": [{"type": "text"}],
    "service_tier": ["auto", "default"],
    "store": [False],
    "suffix": [""],
    "tool_choice": ["none", "auto"],
    "tools": [[]],
}


@dataclass(frozen=True)
class Order:
    jobs: list[Job]  # one for each choice, those of a prompt together
    prompt_tokens: int
    stream: bool
    include_usage: bool


def read_order(body: bytes, engine: Engine, name: str, most_jobs: int, is_chat: bool) -> Order:
    try:
        fields = Fields(json.loads(body))
    except (ValueError, RecursionError) as error:
        raise ApiError(f"the body is not valid JSON: {error}") from None
    require_model(fields.take("model", str, default=name), name)
    source = "messages" if is_chat else "prompt"
    prompts = [_messages(fields)] if is_chat else _prompts(fields)
    params = _sampling(fields, is_chat, engine.max_length)
    n = fields.number("n", int, 1, MOST_CHOICES, default=1)
    stream = fields.take("stream", bool, default=False)
    stream_options = Fields(fields.take("stream_options", dict, default={}), "stream_options")
    include_usage = stream_options.take("include_usage", bool, default=False)
    stream_options.refuse_the_rest({"include_obfuscation": [False]})
    for label in ("user", "safety_identifier"):  # which asks for nothing
        fields.take(label, str)
    fields.refuse_the_rest(NEUTRAL)
    if len(prompts) * n > most_jobs:
        complaint = f"the request is for {len(prompts) * n:,} completions; the server holds at most {most_jobs:,}"
        raise ApiError(complaint, "n" if n > 1 else source)

    try:
        encoded = [_encode(prompt, engine, source) for prompt in prompts]
        jobs = [engine.job(ids, _for_choice(params, choice)) for ids in encoded for choice in range(n)]
    except (ValueError, FileNotFoundError) as error:  # the second, if the model has no tokenizer
        raise ApiError(str(error), source) from None
    return Order(jobs, sum(map(len, encoded)), stream, include_usage)


def require_model(asked: str, served: str) -> None:
    if asked != served:
        complaint = f"the model {quoted(asked)} does not exist; this server has {json.dumps(served)}"
        raise ApiError(complaint, "model", status=404, code="model_not_found")


def _sampling(fields: Fields, is_chat: bool, max_length: int) -> SamplingParams:
    limits = {fields.number(name, int, 1) for name in ("max_tokens", "max_completion_tokens")} - {None}
    if len(limits) > 1:
        raise fields.error("max_tokens", "differs from max_completion_tokens; give one of them")
    if is_chat:
        logprobs = fields.take("logprobs", bool, default=False)
        likeliest = fields.number("top_logprobs", int, 0, MOST_TOP_LOGPROBS)
        if likeliest and not logprobs:
            raise fields.error("top_logprobs", "needs logprobs to be true")
    else:
        likeliest = fields.number("logprobs", int, 0, MOST_TOP_LOGPROBS)
        logprobs = likeliest is not None
    return SamplingParams(
        max_tokens=limits.pop() if limits else max_length if is_chat else DEFAULT_COMPLETION_TOKENS,
        temperature=fields.number("temperature", float, 0, default=1.0),
        top_k=max(fields.number("top_k", int, -1, default=0), 0),  # other servers keep all for -1
        top_p=fields.number("top_p", float, 0, 1, default=1.0),
        min_p=fields.number("min_p", float, 0, 1, default=0.0),
        seed=fields.number("seed", int, -(2**63), 2**64 - 1),
        stop=_stops(fields),
        ignore_eos=fields.take("ignore_eos", bool, default=False),
        logprobs=logprobs,
        top_logprobs=likeliest or 0,
    )


def _for_choice(params: SamplingParams, choice: int) -> SamplingParams:
    return params if params.seed is None else replace(params, seed=(params.seed + choice) % 2**64)


def _stops(fields: Fields) -> list[str]:
    given = fields.take("stop", str, list) or []
    stops = [given] if isinstance(given, str) else given
    if len(stops) > MOST_STOPS or not all(isinstance(stop, str) and 0 < len(stop) <= LONGEST_STOP for stop in stops):
        raise fields.error("stop", f"must be up to {MOST_STOPS} strings, each of 1 to {LONGEST_STOP} characters")
    return stops


def _prompts(fields: Fields) -> list[Any]:
    given = fields.require("prompt", str, list)
    if _is_prompt(given):
        return [given]
    if not all(map(_is_prompt, given)):
        raise fields.error("prompt", "must be a string, a list of token ids, or a list of those")
    return given


def _is_prompt(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and all(type(token) is int for token in value))


def _messages(fields: Fields) -> list[dict[str, str]]:
    return [_message(given, f"messages[{index}]") for index, given in enumerate(fields.require("messages", list))]


def _message(given: Any, path: str) -> dict[str, str]:
    fields = Fields(given, path)
    role = fields.require("role", str)
    if role not in ROLES:
        raise fields.error("role", f"is {quoted(role)}; it must be one of {', '.join(ROLES)}")
    content, name = fields.take("content", str, list), fields.take("name", str)
    fields.refuse_the_rest({"tool_calls": [[]], "annotations": [[]]})  # as in an answer that a client sends back
    if content is None:
        raise fields.error("content", "is missing")
    if isinstance(content, list):
        content = "\n".join(_text_of(part, f"{path}.content[{index}]") for index, part in enumerate(content))
    return {"role": ROLES[role], "content": content} | ({} if name is None else {"name": name})


def _text_of(part: Any, path: str) -> str:
    fields = Fields(part, path)
    if (kind := fields.require("type", str)) != "text":
        raise fields.error("type", f'is {quoted(kind)}; only "text" is supported')
    text = fields.require("text", str)
    fields.refuse_the_rest({})
    return text


def _encode(prompt: Any, engine: Engine, source: str) -> list[int]:
    def refuse_from(limit: int, count: int, unit: str) -> None:
        if count >= limit:
            room = f"this server has room for {engine.max_length:,} tokens of prompt and answer together"
            raise ApiError(f"the prompt is too long: {count:,} {unit}; {room}", source, code="context_length_exceeded")

    most_characters = MOST_CHARACTERS_A_TOKEN * engine.max_length
    if source == "messages":
        refuse_from(most_characters, sum(len(text) for message in prompt for text in message.values()), "characters")
        prompt = engine.tokenizer.encode_chat(prompt)
    elif isinstance(prompt, str):
        refuse_from(most_characters, len(prompt), "characters")
        prompt = engine.tokenizer.encode(prompt)
    refuse_from(engine.max_length, len(prompt), "tokens")
    return prompt
