"""The requests that are taken, and what they ask of the engine."""

import contextlib
import functools
import json
import random
import re
from collections.abc import Callable, Iterator
from typing import Annotated, Any, ClassVar, Literal, Self

from llguidance.gbnf_to_lark import gbnf_to_lark
from pydantic import BeforeValidator, Field, TypeAdapter
from pydantic import model_validator as validator

from tilewright.engine.core import Engine
from tilewright.engine.grammar import LARGEST_GRAMMAR, GrammarError
from tilewright.engine.params import MOST_TOP_LOGPROBS, SamplingParams
from tilewright.engine.request import Caller, Job
from tilewright.engine.text import PromptTooLongError
from tilewright.engine.tools import ChatError
from tilewright.serve.choices import Echo
from tilewright.serve.protocol import ApiError, FieldError, Json, Object, must_be, quoted, require_few_containers

MOST_CHOICES = 128  # of each prompt
MOST_STOPS, LONGEST_STOP = 16, 256
MOST_LOOKED_UP = 2**17  # tokens for /tokenize and /detokenize, or the context if that is longer
MOST_BIASES = 2**18  # over all choices, since the thread that steps the model sets up each one's
DEFAULT_COMPLETION_TOKENS = 16

Check = Callable[[], None]  # raises once the work is no longer wanted
Count = Annotated[int, Field(ge=1), must_be("an integer, at least 1")]
Natural = Annotated[int, Field(ge=0), must_be("an integer, at least 0")]
Number = Annotated[float, must_be("a number")]
Share = Annotated[float, Field(ge=0, le=1), must_be("a number from 0 to 1")]
Alternatives = Annotated[int, Field(ge=0, le=MOST_TOP_LOGPROBS), must_be(f"an integer from 0 to {MOST_TOP_LOGPROBS}")]
Stop = Annotated[str, Field(min_length=1, max_length=LONGEST_STOP)]
FAST = Field(fail_fast=True)  # or a million wrong items would make a million errors
Ids = Annotated[list[int], FAST, must_be("a list of token ids")]
Prompt = str | Annotated[list[int], FAST]
Strings = Annotated[list[str], FAST, must_be("a list of strings")]
Schema = Annotated[Json | str, must_be("a JSON Schema")]
FormatType = Annotated[Literal["text", "json_object", "json_schema"], must_be("one of text, json_object, json_schema")]


class TextPart(Object):
    IGNORED: ClassVar = {"cache_control", "annotations", "logprobs", "parsed"}
    type: Annotated[Literal["text", "input_text", "output_text", "reasoning_text"], must_be('"text"')]
    text: str


_PARTS: TypeAdapter[list[TextPart]] = TypeAdapter(Annotated[list[TextPart], FAST])


def _joined(content: Any) -> str:
    if isinstance(content, list):
        return "\n".join(part.text for part in _PARTS.validate_python(content))
    if not isinstance(content, str):
        raise FieldError(f"is {quoted(content)}; it must be a string or a list of parts")
    return content


Content = Annotated[str, BeforeValidator(_joined)]


class CalledFunction(Object):
    IGNORED: ClassVar = {"parsed_arguments"}  # like the others here, OpenAI's client sends it back with an answer
    name: str
    arguments: Annotated[str | Json, must_be("a JSON object in a string")] = ""


class Call(Object):
    IGNORED: ClassVar = {"index"}
    id: str = ""
    type: Annotated[Literal["function"], must_be('"function"')] = "function"
    function: CalledFunction


class Message(Object):
    IGNORED: ClassVar = {"annotations", "cache_control", "parsed", "provider_specific_fields"}
    role: Annotated[
        Literal["system", "developer", "user", "assistant", "tool"],
        must_be("one of system, developer, user, assistant, tool"),
    ]
    content: Content | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: Annotated[list[Call], FAST] | None = None
    tool_call_id: str | None = None

    @validator(mode="after")
    def _fits_its_role(self) -> Self:
        if self.content is None and not (self.tool_calls or self.reasoning_content or self.reasoning):
            raise FieldError("is missing", "content")
        if self.tool_calls and self.role != "assistant":
            raise FieldError("is only for the assistant", "tool_calls")
        return self

    def for_template(self) -> Json:
        role, thought = "system" if self.role == "developer" else self.role, self.reasoning_content or self.reasoning
        message = self.model_dump(exclude={"reasoning"})
        return message | {"role": role, "content": self.content or "", "reasoning_content": thought}


class StreamOptions(Object):
    IGNORED: ClassVar = {"include_obfuscation"}
    NEUTRAL: ClassVar = {"continuous_usage_stats": [False]}
    include_usage: bool = False


class NamedSchema(Object):
    IGNORED: ClassVar = {"name", "description", "strict"}
    schema_: Json = Field(alias="schema")


class ResponseFormat(Object):
    type: FormatType
    json_schema: NamedSchema | None = None

    @validator(mode="after")
    def _has_its_schema(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise FieldError("goes with the type json_schema, which needs it", "json_schema")
        return self


def schema_for(kind: str, schema: Json | None) -> Json | None:
    return {"type": "object"} if kind == "json_object" else schema


class StructuredOutputs(Object):
    """vLLM's."""

    json_schema: Schema | None = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choices: Strings | None = Field(None, alias="choice")
    grammar: str | None = None


class Request(Object):
    SOURCE: ClassVar[str]  # the field that holds the prompts
    model: str | None = None

    def answer(self, engine: Engine, check: Check) -> Json:
        """For a request that generates nothing."""
        raise NotImplementedError

    @contextlib.contextmanager
    def refusing(self, grammar_field: str = "") -> Iterator[None]:
        """Names the field that the engine objects to."""
        try:
            yield
        except ChatError as error:
            raise ApiError(str(error), error.field.replace("template_", "chat_template_")) from None
        except GrammarError as error:
            raise ApiError(str(error), grammar_field) from None
        except (ValueError, FileNotFoundError) as error:  # the second, if the model has no tokenizer
            code = "context_length_exceeded" if isinstance(error, PromptTooLongError) else None
            source = "messages" if "messages" in self.model_fields_set else self.SOURCE
            raise ApiError(str(error), self.field_in(error) or source, code=code) from None

    def field_in(self, error: Exception) -> str | None:
        """The engine's complaints start with the keyword at fault."""
        word = re.split(r"\W", str(error), maxsplit=1)[0]
        return word if word in self.model_fields_set else None


class Conversation(Request):
    """What a chat's prompt depends on, beside its messages. The engine checks the tools."""

    tools: Annotated[list[Json], FAST] | None = None
    tool_choice: Annotated[str | Json, must_be("none, auto, required or an object")] = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: Json | None = None
    reasoning_effort: str | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None

    def encode_chat(self, engine: Engine, messages: list[Json], limit: int, check: Check, **changes: Any) -> list[int]:
        calls = (call["function"]["arguments"] for message in messages for call in message.get("tool_calls") or ())
        arguments = "".join(text for text in calls if isinstance(text, str))
        require_few_containers(arguments.encode(errors="replace"), "the calls' arguments have", self.SOURCE)
        variables = self.model_dump(include={"reasoning_effort", "add_generation_prompt", "continue_final_message"})
        options: Json = {"tools": self.tools, "tool_choice": self.tool_choice} | changes
        return engine.tokenizer.encode_chat(
            messages,
            parallel_tool_calls=self.parallel_tool_calls,
            template_kwargs=given(variables) | (self.chat_template_kwargs or {}),
            limit=limit,
            check=check,
            **options,
        )


def given(values: Json) -> Json:
    return {name: value for name, value in values.items() if value is not None}


class GenerationRequest(Request):
    IGNORED: ClassVar = {
        *("metadata", "store", "service_tier", "prediction", "priority", "request_id", "guided_decoding_backend"),
        *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
    }
    NEUTRAL: ClassVar = {  # many clients send these unbidden
        "add_special_tokens": [False],
        "bad_words": [[]],
        "best_of": [1],
        "echo": [False],
        "function_call": ["none", "auto"],
        "functions": [[]],
        "include_reasoning": [True],
        "include_stop_str_in_output": [False],
        "length_penalty": [1],
        "modalities": [["text"]],
        "parallel_tool_calls": [True, False],
        "return_token_ids": [False],
        "suffix": [""],
        "tool_choice": ["none", "auto"],
        "tools": [[]],
        "use_beam_search": [False],
        "verbosity": ["medium"],
    }
    AS_THEY_ARE: ClassVar = {  # go to `SamplingParams`, which has the defaults
        *("temperature", "top_p", "min_p", "seed", "n", "ignore_eos", "min_tokens", "stop_token_ids"),
        *("repetition_penalty", "presence_penalty", "frequency_penalty", "logit_bias", "skip_special_tokens"),
    }

    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    min_tokens: Natural | None = None
    temperature: Annotated[float, Field(ge=0), must_be("a number, at least 0")] | None = None
    top_k: Annotated[int, Field(ge=-1), must_be("an integer, at least -1")] | None = None  # -1 is all, as in vLLM
    top_p: Share | None = None
    min_p: Share | None = None
    repetition_penalty: Number | None = None
    presence_penalty: Number | None = None
    frequency_penalty: Number | None = None
    logit_bias: Json | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64), must_be("an integer from -2**63 to 2**64 - 1")] | None = None
    stop: Annotated[
        Literal[""] | Stop | Annotated[list[Stop], Field(max_length=MOST_STOPS, fail_fast=True)],
        must_be(f"up to {MOST_STOPS} strings, each of 1 to {LONGEST_STOP} characters"),
    ] = ""
    stop_token_ids: Ids | None = None
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    n: Annotated[int, Field(ge=1, le=MOST_CHOICES), must_be(f"an integer from 1 to {MOST_CHOICES}")] = 1
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: Schema | None = None
    guided_regex: str | None = None
    guided_choice: Strings | None = None
    guided_grammar: str | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    user: str | None = None
    safety_identifier: str | None = None
    cache_salt: str | None = None

    @validator(mode="after")
    def _says_each_thing_once(self) -> Self:
        if self.max_tokens is not None and self.max_completion_tokens not in (None, self.max_tokens):
            raise FieldError("differs from max_completion_tokens; give one of them", "max_tokens")
        if len(constraints := self.constraints) > 1:
            raise FieldError(f"is a second constraint, beside {constraints[0][0]}; give one", constraints[1][0])
        return self

    @validator(mode="after")
    def _has_few_biases(self) -> Self:
        if (count := len(self.logit_bias or ()) * self.choices) > MOST_BIASES:
            raise FieldError(f"has {count:,} entries over all choices; the limit is {MOST_BIASES:,}", "logit_bias")
        return self

    @property
    def choices(self) -> int:
        return self.n

    @property
    def has_grammar(self) -> bool:
        return bool(self.constraints or getattr(self, "tools", None))

    @functools.cached_property
    def constraints(self) -> list[tuple[str, str, Any]]:
        """For each, its field, its keyword in `SamplingParams` and its value."""
        return [constraint for constraint in self.constraints_given() if constraint[2] is not None]

    def constraints_given(self) -> list[tuple[str, str, Any]]:
        found: list[tuple[str, str, Any]] = [
            ("guided_json", "json_schema", self.guided_json),
            ("guided_regex", "regex", self.guided_regex),
            ("guided_choice", "choices", self.guided_choice),
            ("guided_grammar", "grammar", self.guided_grammar),
        ]
        if form := self.response_format:
            schema = schema_for(form.type, form.json_schema.schema_ if form.json_schema else None)
            found.append(("response_format", "json_schema", schema))
        if outputs := self.structured_outputs:
            found += [("structured_outputs", name, value) for name, value in outputs if name != "json_object"]
            found += [("structured_outputs", "json_schema", {"type": "object"})] * outputs.json_object
        return found

    def jobs(self, engine: Engine, caller: Caller, check: Check) -> tuple[list[Job], list[Echo]]:
        """A job for each choice, those of a prompt together, and each prompt's echo if that is asked for."""
        jobs: list[Job] = []
        with self.refusing(self.constraints[0][0] if self.constraints else "tools"):
            check()
            params, prompts = self._params(engine), self.encode(engine, check)
            for prompt in prompts:
                check()
                if self.seed is None:  # quicker than the engine's draw from torch, which also gives up the GIL
                    vars(params)["seed"] = random.getrandbits(62)
                jobs += engine.jobs(prompt, params, caller)
            return jobs, self.echoes(engine, prompts, check)

    def encode(self, engine: Engine, check: Check) -> list[list[int]]:
        """The token ids of each prompt."""
        raise NotImplementedError

    def echoes(self, engine: Engine, prompts: list[list[int]], check: Check) -> list[Echo]:
        return []

    def own_params(self, engine: Engine) -> Json:
        """The route's own keywords for `SamplingParams`, and its default for `max_tokens`."""
        raise NotImplementedError

    def _params(self, engine: Engine) -> SamplingParams:
        options = self.own_params(engine) | {
            name: getattr(self, name) for name in self.AS_THEY_ARE & self.model_fields_set
        }
        options |= given({"max_tokens": self.max_completion_tokens or self.max_tokens})
        options["max_tokens"] = min(options["max_tokens"], engine.max_length)
        if self.top_k is not None:
            options["top_k"] = min(max(self.top_k, 0), engine.vocabulary)
        field, keyword, value = self.constraints[0] if self.constraints else (None, "regex", None)
        try:
            options[keyword] = _in_our_form(keyword, value)
            return SamplingParams(stop=self.stop or (), **options)
        except (ValueError, TypeError) as error:
            raise ApiError(str(error), self.field_in(error) or field) from None


def _in_our_form(keyword: str, value: Any) -> Any:
    """vLLM's clients may send a schema as a string, and a grammar in GBNF."""
    try:
        if keyword == "json_schema" and isinstance(value, str):
            require_few_containers(value.encode(), "it has")
            return json.loads(value)
        if keyword == "grammar" and len(value) <= LARGEST_GRAMMAR and re.search(r"^[ \t]*root\s*::=", value, re.M):
            return gbnf_to_lark(value)
    except Exception as error:  # the converter raises plain Exception
        raise ValueError(f"{keyword} cannot be read: {error!s:.300}") from None
    return value


class CompletionRequest(GenerationRequest):
    SOURCE = "prompt"
    prompt: Annotated[
        Prompt | Annotated[list[Prompt], FAST], must_be("a string, a list of token ids, or a list of those")
    ]
    max_tokens: Natural | None = None
    logprobs: Alternatives | None = None
    echo: bool = False
    add_special_tokens: bool = True

    @validator(mode="after")
    def _asks_for_something(self) -> Self:
        if self.max_tokens == 0 and not self.echo:
            raise FieldError("is 0; it must be at least 1, unless echo is true", "max_tokens")
        return self

    @property
    def choices(self) -> int:
        return self.n * len(self._prompts())

    def encode(self, engine: Engine, check: Check) -> list[list[int]]:
        encode = functools.partial(
            engine.tokenizer.encode, limit=engine.max_length, check=check, add_special_tokens=self.add_special_tokens
        )
        return [encode(prompt) if isinstance(prompt, str) else prompt for prompt in self._prompts()]

    def echoes(self, engine: Engine, prompts: list[list[int]], check: Check) -> list[Echo]:
        echoes = []
        for prompt, ids in zip(self._prompts(), prompts, strict=True) if self.echo else ():
            check()
            echoes.append(Echo.of(prompt, ids, engine.tokenizer))
        return echoes

    def own_params(self, engine: Engine) -> Json:
        is_scored = self.logprobs is not None
        options = {"logprobs": is_scored, "top_logprobs": self.logprobs or 0, "max_tokens": DEFAULT_COMPLETION_TOKENS}
        return options | {"prompt_logprobs": self.echo and (is_scored or self.max_tokens == 0)}

    def _prompts(self) -> list[Any]:
        is_one = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        return [self.prompt] if is_one else list(self.prompt)


class ChatRequest(GenerationRequest, Conversation):
    SOURCE = "messages"
    messages: Annotated[list[Message], FAST]
    logprobs: bool = False
    top_logprobs: Alternatives = 0

    @validator(mode="after")
    def _asks_for_logprobs(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise FieldError("needs logprobs to be true", "top_logprobs")
        return self

    def encode(self, engine: Engine, check: Check) -> list[list[int]]:
        return [self.encode_chat(engine, list(map(Message.for_template, self.messages)), engine.max_length, check)]

    def own_params(self, engine: Engine) -> Json:
        return {"max_tokens": engine.max_length, "logprobs": self.logprobs, "top_logprobs": self.top_logprobs}


class TokenizeRequest(Conversation):
    SOURCE = "prompt"
    prompt: str | None = None
    messages: Annotated[list[Message], FAST] | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False

    def answer(self, engine: Engine, check: Check) -> Json:
        tokenizer, limit = engine.tokenizer, max(engine.max_length, MOST_LOOKED_UP) + 1
        if (self.prompt is None) == (self.messages is None):
            raise ApiError("give either prompt or messages", "prompt")
        if self.messages is not None and self.add_special_tokens:
            raise ApiError("add_special_tokens is for a prompt; a chat template adds its own", "add_special_tokens")
        with self.refusing():
            try:
                if self.prompt is None:
                    ids = self.encode_chat(engine, list(map(Message.for_template, self.messages or ())), limit, check)
                else:
                    adds = self.add_special_tokens is not False
                    ids = tokenizer.encode(self.prompt, limit=limit, check=check, add_special_tokens=adds)
            except PromptTooLongError:
                raise ValueError(f"the text is over the limit of {limit - 1:,} tokens") from None
        spellings = list(map(tokenizer.required().id_to_token, ids)) if self.return_token_strs else None
        return {"count": len(ids), "max_model_len": engine.max_length, "tokens": ids, "token_strs": spellings}


class DetokenizeRequest(Request):
    SOURCE = "tokens"
    tokens: Ids

    def answer(self, engine: Engine, check: Check) -> Json:
        with self.refusing():
            engine.tokenizer.required()
            if len(self.tokens) > (limit := max(engine.max_length, MOST_LOOKED_UP)):
                raise ValueError(f"tokens has {len(self.tokens):,} ids; the limit is {limit:,}")
            if not all(0 <= token < engine.vocabulary for token in self.tokens):
                raise ValueError(f"tokens must be ids from 0 to {engine.vocabulary - 1}")
        return {"prompt": "".join(engine.tokenizer.spell(self.tokens))}
