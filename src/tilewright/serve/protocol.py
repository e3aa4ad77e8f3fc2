"""OpenAI's wire format: the requests that are taken, the JSON of a choice, and errors."""

import functools
import json
from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from fastapi import Response
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, TypeAdapter, ValidationError, WrapValidator
from pydantic import model_validator as validator

from tilewright.engine.core import Engine
from tilewright.engine.request import MOST_TOP_LOGPROBS, SamplingParams

Json = dict[str, Any]
MOST_CHOICES = 128  # of each prompt
MOST_STOPS, LONGEST_STOP = 16, 256
MOST_CONTAINERS = 2**16  # arrays and objects; Python's parser keeps the GIL, for a second over a million
DEFAULT_COMPLETION_TOKENS = 16
LOWEST_LOGPROB = -9999.0  # JSON has no infinity


class ApiError(Exception):
    def __init__(
        self,
        message: str,
        param: str | None = None,
        *,
        status: int = 400,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self._headers = status, headers
        kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}

    def response(self) -> Response:
        return json_response(self.body, self.status, self._headers)


def shutting_down() -> ApiError:
    return ApiError("the server is shutting down", status=503, code="shutting_down")


def json_response(content: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """In ASCII, since an error may quote half a surrogate pair, which UTF-8 cannot carry."""
    return Response(json.dumps(content), status, headers, "application/json")


def quoted(value: Any) -> str:
    """The start of a client's value, however large or deep the rest is."""
    text = ""
    for piece in json.JSONEncoder(ensure_ascii=False).iterencode(value):
        text += piece
        if len(text) > 60:
            return f"{text[:60]}…"
    return text


def require_model(asked: str | None, served: str) -> None:
    if asked not in (None, served):
        complaint = f"the model {quoted(asked)} does not exist; this server has {json.dumps(served)}"
        raise ApiError(complaint, "model", status=404, code="model_not_found")


def _containers(body: bytes) -> int:
    return body.count(b"[") + body.count(b"{")


def _without_strings(body: bytes) -> bytes:
    return b"".join(body.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"')[::2])


class _FieldError(ValueError):
    """pydantic adds the path to it. `field` is one step further, for a check on a whole object."""

    def __init__(self, complaint: str, field: str | None = None, code: str | None = None) -> None:
        self.complaint, self.field, self.code = complaint, field, code

    def __str__(self) -> str:
        return ascii(self.complaint)


def _must_be(words: str) -> WrapValidator:
    """One complaint in plain words, where pydantic has one for each bound and each member of a union."""

    def validate(value: Any, handler: Callable[[Any], Any]) -> Any:
        try:
            return handler(int(value) if type(value) is float and value.is_integer() else value)
        except ValidationError:
            raise _FieldError(f"is {quoted(value)}; it must be {words}") from None

    return WrapValidator(validate)


_KINDS = {"bool_type": "true or false", "string_type": "a string", "list_type": "a list", "model_type": "a JSON object"}
Count = Annotated[int, Field(ge=1), _must_be("an integer, at least 1")]
Share = Annotated[float, Field(ge=0, le=1), _must_be("a number from 0 to 1")]
Alternatives = Annotated[int, Field(ge=0, le=MOST_TOP_LOGPROBS), _must_be(f"an integer from 0 to {MOST_TOP_LOGPROBS}")]
Stop = Annotated[str, Field(min_length=1, max_length=LONGEST_STOP)]
Prompt = str | Annotated[list[int], Field(fail_fast=True)]  # or a million wrong items would make a million errors


class _Object(BaseModel):
    """A field that is null counts as absent. One that is not declared is refused, unless it asks for nothing."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)
    NEUTRAL: ClassVar[dict[str, list[Any]]] = {}

    @validator(mode="wrap")
    @classmethod
    def _refuse_the_rest(cls, given: Any, handler: Callable[[Any], Self]) -> Self:
        if not isinstance(given, dict):
            return handler(given)
        given = {name: value for name, value in given.items() if value is not None}
        checked, declared = handler(given), cls.model_fields
        for name, value in given.items():
            if name not in declared and value not in (neutral := cls.NEUTRAL.get(name, [])):
                but = f", except as {' or '.join(map(quoted, neutral))}" if neutral else ""
                raise _FieldError(f"is not supported{but}", name[:60], "unsupported_parameter")
        return checked


class StreamOptions(_Object):
    NEUTRAL: ClassVar = {"include_obfuscation": [False]}
    include_usage: bool = False


class TextPart(_Object):
    type: Annotated[Literal["text"], _must_be('"text"')]
    text: str


_PARTS: TypeAdapter[list[TextPart]] = TypeAdapter(Annotated[list[TextPart], Field(fail_fast=True)])


def _joined(content: Any) -> str:
    if isinstance(content, list):
        return "\n".join(part.text for part in _PARTS.validate_python(content))
    if not isinstance(content, str):
        raise _FieldError(f"is {quoted(content)}; it must be a string or a list of parts")
    return content


class Message(_Object):
    NEUTRAL: ClassVar = {"tool_calls": [[]], "annotations": [[]]}  # as in an answer that a client sends back
    role: Annotated[
        Literal["system", "developer", "user", "assistant"], _must_be("one of system, developer, user, assistant")
    ]
    content: Annotated[str, BeforeValidator(_joined)]
    name: str | None = None

    def for_template(self) -> dict[str, str]:
        role = "system" if self.role == "developer" else self.role
        message = {"role": role, "content": self.content}
        return message if self.name is None else message | {"name": self.name}


class Request(_Object):
    """What both routes take."""

    # What is not implemented, with the values that ask for none of it. Many clients send those unbidden.
    NEUTRAL: ClassVar = {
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
    SOURCE: ClassVar[str]  # the field that holds the prompts

    model: str | None = None
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    temperature: Annotated[float, Field(ge=0), _must_be("a number, at least 0")] = 1.0
    top_k: Annotated[int, Field(ge=-1), _must_be("an integer, at least -1")] = 0  # other servers keep all for -1
    top_p: Share = 1.0
    min_p: Share = 0.0
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64), _must_be("an integer from -2**63 to 2**64 - 1")] | None = None
    stop: Annotated[
        Literal[""] | Stop | Annotated[list[Stop], Field(max_length=MOST_STOPS, fail_fast=True)],
        _must_be(f"up to {MOST_STOPS} strings, each of 1 to {LONGEST_STOP} characters"),
    ] = ""
    ignore_eos: bool = False
    n: Annotated[int, Field(ge=1, le=MOST_CHOICES), _must_be(f"an integer from 1 to {MOST_CHOICES}")] = 1
    stream: bool = False
    stream_options: StreamOptions | None = None
    user: str | None = None
    safety_identifier: str | None = None
    cache_salt: str | None = None

    @classmethod
    def parse(cls, body: bytes) -> Self:
        if _containers(body) > MOST_CONTAINERS and _containers(_without_strings(body)) > MOST_CONTAINERS:
            raise ApiError(f"the body has over {MOST_CONTAINERS:,} arrays and objects")
        try:
            content = json.loads(body)
        except (ValueError, RecursionError) as error:
            raise ApiError(f"the body is not valid JSON: {error}") from None
        try:
            return cls.model_validate(content)
        except ValidationError as error:
            first = error.errors(include_url=False)[0]
        cause = first.get("ctx", {}).get("error")
        if first["type"] == "missing":
            cause = _FieldError("is missing")
        elif not isinstance(cause, _FieldError):
            cause = _FieldError(f"is {quoted(first['input'])}; it must be {_KINDS.get(first['type'], 'valid text')}")
        steps = [*first["loc"], cause.field] if cause.field is not None else first["loc"]
        path = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps).removeprefix(".")
        raise ApiError(f"{path or 'the body'} {cause.complaint}", path or None, code=cause.code)

    @validator(mode="after")
    def _has_one_limit(self) -> Self:
        if self.max_tokens and self.max_completion_tokens and self.max_tokens != self.max_completion_tokens:
            raise _FieldError("differs from max_completion_tokens; give one of them", "max_tokens")
        return self

    @property
    def choices(self) -> int:
        return self.n

    def encode(self, engine: Engine, check: Callable[[], None]) -> list[list[int]]:
        """The token ids of each prompt."""
        raise NotImplementedError

    def params(self, engine: Engine) -> SamplingParams:
        raise NotImplementedError

    def _params(self, engine: Engine, *, max_tokens: int, alternatives: int | None) -> SamplingParams:
        return SamplingParams(
            max_tokens=min(self.max_tokens or self.max_completion_tokens or max_tokens, engine.max_length),
            temperature=self.temperature,
            top_k=min(max(self.top_k, 0), engine.vocabulary),
            top_p=self.top_p,
            min_p=self.min_p,
            seed=self.seed,
            stop=self.stop or (),
            ignore_eos=self.ignore_eos,
            logprobs=alternatives is not None,
            top_logprobs=alternatives or 0,
        )


class CompletionRequest(Request):
    SOURCE = "prompt"
    prompt: Annotated[
        Prompt | Annotated[list[Prompt], Field(fail_fast=True)],
        _must_be("a string, a list of token ids, or a list of those"),
    ]
    logprobs: Alternatives | None = None

    @property
    def choices(self) -> int:
        return self.n * len(self._prompts())

    def encode(self, engine: Engine, check: Callable[[], None]) -> list[list[int]]:
        encode = functools.partial(engine.tokenizer.encode, limit=engine.max_length, check=check)
        return [encode(prompt) if isinstance(prompt, str) else prompt for prompt in self._prompts()]

    def params(self, engine: Engine) -> SamplingParams:
        return self._params(engine, max_tokens=DEFAULT_COMPLETION_TOKENS, alternatives=self.logprobs)

    def _prompts(self) -> list[Any]:
        is_one = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        return [self.prompt] if is_one else list(self.prompt)


class ChatRequest(Request):
    SOURCE = "messages"
    messages: Annotated[list[Message], Field(fail_fast=True)]
    logprobs: bool = False
    top_logprobs: Alternatives = 0

    @validator(mode="after")
    def _asks_for_logprobs(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise _FieldError("needs logprobs to be true", "top_logprobs")
        return self

    def encode(self, engine: Engine, check: Callable[[], None]) -> list[list[int]]:
        messages = [message.for_template() for message in self.messages]
        return [engine.tokenizer.encode_chat(messages, limit=engine.max_length, check=check)]

    def params(self, engine: Engine) -> SamplingParams:
        alternatives = self.top_logprobs if self.logprobs else None
        return self._params(engine, max_tokens=engine.max_length, alternatives=alternatives)


class Scored(NamedTuple):
    token: int
    logprob: float
    likeliest: dict[int, float]
    offset: int  # in the choice's text


class CompletionFormat:
    """The JSON of a choice. Its `logprobs` are `columns`: lists with an item for each token."""

    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"
    opening: ClassVar[Json | None] = None  # a stream's first chunk
    beside_columns: ClassVar[Json] = {}

    def __init__(self, token_bytes: Callable[[int], bytes]) -> None:
        self._token_bytes, self._name = token_bytes, functools.cache(self._spell)

    def chunk(self, text: str) -> Json:
        return {"text": text}

    def last_chunk(self) -> Json:
        return {"text": ""}

    def whole(self, text: str) -> Json:
        return {"text": text}

    @functools.cached_property
    def columns(self) -> dict[str, Callable[[Scored], Any]]:
        return {
            "tokens": lambda place: self._name(place.token),
            "token_logprobs": lambda place: place.logprob,
            "top_logprobs": self._by_name,
            "text_offset": lambda place: place.offset,
        }

    def _by_name(self, place: Scored) -> dict[str, float]:
        """Two tokens may share a name, as `.` and `<0x2E>` do. The likelier comes first, and keeps it."""
        named: dict[str, float] = {}
        for token, logprob in (*place.likeliest.items(), (place.token, place.logprob)):
            named.setdefault(self._name(token), max(logprob, LOWEST_LOGPROB))
        return named

    def _spell(self, token: int) -> str:
        data = self._token_bytes(token)
        try:
            return data.decode() or f"token_id:{token}"  # a model may have more tokens than its tokenizer
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


class ChatFormat(CompletionFormat):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"
    opening: ClassVar = {"delta": {"role": "assistant", "content": ""}}
    beside_columns: ClassVar = {"refusal": None}

    def chunk(self, text: str) -> Json:
        return {"delta": {"content": text}}

    def last_chunk(self) -> Json:
        return {"delta": {}}

    def whole(self, text: str) -> Json:
        return {"message": {"role": "assistant", "content": text, "refusal": None}}

    @functools.cached_property
    def columns(self) -> dict[str, Callable[[Scored], Any]]:
        return {"content": self._with_alternatives}

    def _with_alternatives(self, place: Scored) -> Json:
        alternatives = [self._entry(token, logprob) for token, logprob in place.likeliest.items()]
        return self._entry(place.token, place.logprob) | {"top_logprobs": alternatives}

    def _entry(self, token: int, logprob: float) -> Json:
        data = list(self._token_bytes(token))
        return {"token": self._name(token), "logprob": max(logprob, LOWEST_LOGPROB), "bytes": data}
