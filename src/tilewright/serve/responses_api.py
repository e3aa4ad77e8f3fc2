"""`/v1/responses`: a chat in other words. Nothing is stored, so each request brings its whole conversation."""

import itertools
import json
import time
import uuid
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field
from pydantic import model_validator as validator

from tilewright.engine.core import Engine
from tilewright.serve.choices import Choice
from tilewright.serve.protocol import FieldError, Json, Object, must_be, quoted
from tilewright.serve.requests import (
    FAST,
    Check,
    Content,
    Conversation,
    Count,
    FormatType,
    GenerationRequest,
    given,
    schema_for,
)
from tilewright.serve.response import Generation

_NEEDS = {
    "message": ("role", "content"),
    "function_call": ("call_id", "name", "arguments"),
    "function_call_output": ("call_id", "output"),
    "reasoning": (),
}


class Item(Object):
    IGNORED: ClassVar = {"id", "status", "phase", "summary", "encrypted_content", "parsed_arguments"}
    type: Annotated[
        Literal["message", "function_call", "function_call_output", "reasoning"], must_be(f"one of {', '.join(_NEEDS)}")
    ] = "message"
    role: (
        Annotated[
            Literal["system", "developer", "user", "assistant"], must_be("one of system, developer, user, assistant")
        ]
        | None
    ) = None
    content: Content | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None
    output: Content | None = None

    @validator(mode="after")
    def _is_whole(self) -> Self:
        for name in _NEEDS[self.type]:
            if getattr(self, name) is None:
                raise FieldError("is missing", name)
        return self


class Format(Object):
    type: FormatType
    schema_: Json | None = Field(None, alias="schema")
    name: str | None = None
    description: str | None = None
    strict: bool | None = None

    @validator(mode="after")
    def _has_its_schema(self) -> Self:
        if (self.type == "json_schema") != (self.schema_ is not None):
            raise FieldError("goes with the type json_schema, which needs it", "schema")
        return self


class Text(Object):
    NEUTRAL: ClassVar = {"verbosity": ["medium"]}
    format: Format | None = None


class Reasoning(Object):
    IGNORED: ClassVar = {"summary", "generate_summary"}  # the whole thought is given
    effort: str | None = None


def _as_items(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


class ResponsesRequest(GenerationRequest, Conversation):
    SOURCE = "input"
    IGNORED: ClassVar = GenerationRequest.IGNORED - {"metadata"}  # which the response repeats
    NEUTRAL: ClassVar = {
        "background": [False],
        "include": [[], ["reasoning.encrypted_content"]],
        "top_logprobs": [0],
        "truncation": ["disabled"],
    }
    input: Annotated[list[Item], FAST, BeforeValidator(_as_items)]
    instructions: str | None = None
    max_output_tokens: Count | None = None
    n: Annotated[Literal[1], must_be("1")] = 1
    text: Text | None = None
    reasoning: Reasoning | None = None
    metadata: Annotated[dict[str, str], must_be("an object of strings")] | None = None
    previous_response_id: Any = None

    @validator(mode="after")
    def _is_stateless(self) -> Self:
        if self.previous_response_id is not None:
            complaint = "is not supported, since nothing is stored; send the whole conversation as input"
            raise FieldError(complaint, "previous_response_id", "unsupported_parameter")
        for index, tool in enumerate(self.tools or ()):
            if tool.get("type") != "function":
                raise FieldError(f'is {quoted(tool.get("type"))}; it must be "function"', f"tools[{index}].type")
        self.reasoning_effort = (self.reasoning and self.reasoning.effort) or self.reasoning_effort
        return self

    def constraints_given(self) -> list[tuple[str, str, Any]]:
        form = self.text.format if self.text else None
        schema = schema_for(form.type, form.schema_) if form else None
        return [("text.format", "json_schema", schema), *super().constraints_given()]

    def own_params(self, engine: Engine) -> Json:
        return {"max_tokens": self.max_output_tokens or engine.max_length}

    def encode(self, engine: Engine, check: Check) -> list[list[int]]:
        choice: Any = self.tool_choice
        if isinstance(choice, dict) and isinstance(allowed := choice.get("tools"), list):
            choice = {"allowed_tools": {"mode": choice.get("mode"), "tools": list(map(_nested, allowed))}}
        else:
            choice = _nested(choice)
        tools = list(map(_nested, self.tools or ()))
        return [self.encode_chat(engine, self._messages(), engine.max_length, check, tools=tools, tool_choice=choice)]

    def _messages(self) -> list[Json]:
        """A thought, a text and calls in a row are one message of the assistant's."""
        messages: list[Json] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for item in self.input:
            last = messages[-1] if messages else {}
            if item.type == "function_call_output":
                messages.append({"role": "tool", "content": item.output, "tool_call_id": item.call_id})
            elif item.role in ("system", "developer") and last.get("role") == "system":  # many templates take only one
                last["content"] += f"\n\n{item.content}"
            elif item.role in ("system", "developer", "user"):
                messages.append({"role": "user" if item.role == "user" else "system", "content": item.content})
            else:
                if last.get("role") != "assistant" or (last["content"] and item.type != "function_call"):
                    messages.append(last := {"role": "assistant", "content": ""})
                if item.type == "function_call":
                    call = {"id": item.call_id, "function": {"name": item.name, "arguments": item.arguments}}
                    last.setdefault("tool_calls", []).append(call)
                else:
                    last["content" if item.type == "message" else "reasoning_content"] = item.content
        return messages


def _nested(tool: Any) -> Any:
    """As a chat has it."""
    if not isinstance(tool, dict):
        return tool
    return {"type": tool.get("type"), "function": given({key: tool[key] for key in tool if key != "type"})}


class ResponsesGeneration(Generation):
    """The output is a thought, a message and calls, in that order. A whole response is a stream's last event."""

    def _prepare(self, request: GenerationRequest, model: str) -> None:
        assert isinstance(request, ResponsesRequest)
        self._output: list[Json] = []
        self._texts: list[str] = []  # of the last item, while it is open
        self._numbers = itertools.count()
        repeated = ("instructions", "max_output_tokens", "temperature", "top_p", "tool_choice", "parallel_tool_calls")
        form = request.text and request.text.format
        self._response = {
            "id": f"resp_{uuid.uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "output": self._output,
            "tools": request.tools or [],
            "store": False,
            "metadata": request.metadata or {},
            "reasoning": {"effort": request.reasoning_effort},
            "text": {"format": given(form.model_dump(by_alias=True)) if form else {"type": "text"}},
            **dict.fromkeys(("error", "incomplete_details", "usage")),
            **{name: getattr(request, name) for name in repeated},
        }

    def _opening(self) -> list[str]:
        return [self._sent(kind, response=self._response) for kind in ("created", "in_progress")]

    def _whole_json(self) -> Iterator[str]:
        list(self._events(self._choices, set(self._choices), is_last=True))
        yield json.dumps(self._response)

    def _events(self, choices: list[Choice], finished: set[Choice], is_last: bool) -> Iterator[str]:
        (choice,) = self._choices
        thought, text, reader = choice.take_thought(), choice.take_text(), choice.reader
        yield from self._add("reasoning", thought) if thought else ()
        if text or (is_last and not (self._failure or self._output or reader.calls)):
            yield from self._add("message", text)
        if not is_last:
            return
        status = "failed" if self._failure else "incomplete" if reader.finish_reason == "length" else "completed"
        yield from self._close("completed" if status == "completed" else "incomplete")
        for call in reader.calls:
            yield from self._open("fc", type="function_call", call_id=call.id, name=call.name, arguments="")
            self._output[-1]["arguments"] = call.arguments
            yield self._about_item("function_call_arguments.delta", delta=call.arguments)
            yield self._about_item("function_call_arguments.done", name=call.name, arguments=call.arguments)
            yield self._done("completed")
        prompt, new, cached = self._prompt_tokens, self._tokens, reader.job.cached_tokens or 0
        self._response |= {
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "error": self._failure and {"code": "server_error", "message": str(self._failure)},
            "usage": {
                "input_tokens": prompt,
                "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
                "output_tokens": new,
                "output_tokens_details": {"reasoning_tokens": reader.thought_tokens},
                "total_tokens": prompt + new,
            },
        }
        yield self._sent(status, response=self._response)

    def _add(self, kind: str, text: str) -> Iterator[str]:
        if not self._texts or self._output[-1]["type"] != kind:
            yield from self._close("completed")
            if kind == "message":
                yield from self._open("msg", type=kind, role="assistant", content=[])
                part = {"type": "output_text", "text": "", "annotations": [], "logprobs": []}
            else:
                yield from self._open("rs", type=kind, summary=[], content=[])
                part = {"type": "reasoning_text", "text": ""}
            self._output[-1]["content"].append(part)
            yield self._about_item("content_part.added", content_index=0, part=part)
        self._texts.append(text)
        yield self._about_text("delta", delta=text)

    def _open(self, prefix: str, **item: Any) -> Iterator[str]:
        self._output.append({"id": f"{prefix}_{uuid.uuid4().hex}", "status": "in_progress", **item})
        yield self._sent("output_item.added", output_index=len(self._output) - 1, item=self._output[-1])

    def _close(self, status: str) -> Iterator[str]:
        if self._texts:
            (part,) = self._output[-1]["content"]
            part["text"], self._texts = "".join(self._texts), []
            yield self._about_text("done", text=part["text"])
            yield self._about_item("content_part.done", content_index=0, part=part)
            yield self._done(status)

    def _done(self, status: str) -> str:
        self._output[-1]["status"] = status
        return self._sent("output_item.done", output_index=len(self._output) - 1, item=self._output[-1])

    def _about_text(self, what: str, **fields: Any) -> str:
        kind = self._output[-1]["content"][0]["type"]
        return self._about_item(
            f"{kind}.{what}", content_index=0, **fields, **{"logprobs": []} if kind == "output_text" else {}
        )

    def _about_item(self, kind: str, **fields: Any) -> str:
        return self._sent(kind, item_id=self._output[-1]["id"], output_index=len(self._output) - 1, **fields)

    def _sent(self, kind: str, **fields: Any) -> str:
        event = {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}
        return f"event: {event['type']}\ndata: {json.dumps(event)}\n\n"
