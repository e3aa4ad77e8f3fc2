"""OpenAI's wire format: errors, and the checking of JSON objects."""

import functools
import json
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError, WrapValidator
from pydantic import model_validator as validator
from starlette.responses import Response

Json = dict[str, Any]
MOST_CONTAINERS = 2**16  # arrays and objects; Python's parser keeps the GIL, for a second over a million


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


def engine_failed(cause: BaseException) -> ApiError:
    return ApiError(f"the engine has stopped: {cause}", status=503, code="engine_failed")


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


def require_few_containers(text: bytes, what: str, param: str | None = None) -> None:
    def has_too_many(text: bytes) -> bool:
        return text.count(b"[") + text.count(b"{") > MOST_CONTAINERS

    if has_too_many(text) and has_too_many(_without_strings(text)):
        raise ApiError(f"{what} over {MOST_CONTAINERS:,} arrays and objects", param)


def _without_strings(body: bytes) -> bytes:
    return b"".join(body.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"')[::2])


class FieldError(ValueError):
    """pydantic adds the path to it. `field` is one step further, for a check on a whole object."""

    def __init__(self, complaint: str, field: str | None = None, code: str | None = None) -> None:
        self.complaint, self.field, self.code = complaint, field, code

    def __str__(self) -> str:
        return ascii(self.complaint)


def must_be(words: str) -> WrapValidator:
    """One complaint in plain words, where pydantic has one for each bound and each member of a union."""

    def validate(value: Any, handler: Callable[[Any], Any]) -> Any:
        try:
            return handler(int(value) if type(value) is float and value.is_integer() else value)
        except ValidationError:
            raise FieldError(f"is {quoted(value)}; it must be {words}") from None

    return WrapValidator(validate)


_KINDS = {
    "bool_type": "true or false",
    "string_type": "a string",
    "list_type": "a list",
}
_KINDS |= dict.fromkeys(("model_type", "dict_type"), "a JSON object")


class Object(BaseModel):
    """A field that is null counts as absent. One that is not declared is refused, unless it can change nothing."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)
    IGNORED: ClassVar[set[str]] = set()  # no value of these can change the answer
    NEUTRAL: ClassVar[dict[str, list[Any]]] = {}  # these are not implemented, and these values ask for none of it

    @validator(mode="wrap")
    @classmethod
    def _refuse_the_rest(cls, given: Any, handler: Callable[[Any], Self]) -> Self:
        if not isinstance(given, dict):
            return handler(given)
        given = {name: value for name, value in given.items() if value is not None and name not in cls.IGNORED}
        checked, declared = handler(given), _names_in(cls)
        for name, value in given.items():
            if name not in declared and value not in (neutral := cls.NEUTRAL.get(name, [])):
                but = f", except as {' or '.join(map(quoted, neutral))}" if neutral else ""
                raise FieldError(f"is not supported{but}", name[:60], "unsupported_parameter")
        return checked

    @classmethod
    def parse(cls, body: bytes) -> Self:
        require_few_containers(body, "the body has")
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
            cause = FieldError("is missing")
        elif not isinstance(cause, FieldError):
            cause = FieldError(f"is {quoted(first['input'])}; it must be {_KINDS.get(first['type'], 'valid text')}")
        steps = [*first["loc"], cause.field] if cause.field is not None else first["loc"]
        path = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps).removeprefix(".")
        raise ApiError(f"{path or 'the body'} {cause.complaint}", path or None, code=cause.code)


@functools.cache
def _names_in(kind: type[Object]) -> set[str]:
    return {field.alias or name for name, field in kind.model_fields.items()}
