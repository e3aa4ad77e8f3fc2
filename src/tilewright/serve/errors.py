"""Refusals and failures, in the form that OpenAI's clients read."""

import json
from collections.abc import Mapping
from typing import Any

from fastapi import Response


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
    """A client's value as it wrote it, or the start of that."""
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 60 else f"{text[:60]}…"
