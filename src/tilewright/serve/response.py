"""Reads a request's jobs as they run and sends what comes of them, streamed or whole, until the client leaves.

Reading never waits for the client, so all that is buffered is here, packed and counted. Writing goes a little at a
time, so that no response holds up the event loop.
"""

import asyncio
import json
import time
import uuid
from collections.abc import Iterator
from typing import Any

from starlette.types import Send

from tilewright.engine.grammar import GrammarError
from tilewright.engine.loop import EngineError
from tilewright.engine.request import Job
from tilewright.engine.text import Tokenizer
from tilewright.serve.admission import Quota
from tilewright.serve.choices import SCORED_AT_ONCE, Choice, CompletionFormat, Echo, Scored, unpacked
from tilewright.serve.metrics import Metrics
from tilewright.serve.protocol import ApiError, Json, engine_failed
from tilewright.serve.requests import GenerationRequest

WRITE_BYTES = 2**15  # made between two turns of the event loop
COUNTED_BYTES = 2**12  # at a time against the quota, which a stream that keeps up then never touches
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # nginx would hold the stream back
]


class Generation:
    """The response to a request that was taken. `departure` is done once its client has left."""

    def __init__(
        self,
        request: GenerationRequest,
        jobs: list[Job],
        echoes: list[Echo],
        *,
        form: CompletionFormat,
        model: str,
        tokenizer: Tokenizer,
        buffer: Quota,
        metrics: Metrics,
        arrived: float,
        departure: asyncio.Future[Any],
    ) -> None:
        self._form, self._buffer, self._metrics, self._arrived = form, buffer, metrics, arrived
        self._is_stream, self._client, self._departure = request.stream, jobs[0].caller.client, departure
        self._include_usage = request.stream_options is not None and request.stream_options.include_usage
        self._choices = self._unfinished = [
            Choice(index, job, tokenizer, echoes[index // request.n] if echoes else None)
            for index, job in enumerate(jobs)
        ]
        self._prompts = jobs[:: request.n]
        self._prompt_tokens = sum(job.prompt_length for job in self._prompts)
        self._tokens = self._buffered = self._held = 0
        self._failure: ApiError | None = None
        self._news = asyncio.Event()
        departure.add_done_callback(lambda _: self._news.set())
        self._prepare(request, model)

    def _prepare(self, request: GenerationRequest, model: str) -> None:
        form = self._form
        head = {
            "id": f"{form.id_prefix}-{uuid.uuid4().hex}",
            "object": form.chunk_object if request.stream else form.whole_object,
            "created": int(time.time()),
            "model": model,
        }
        self._head = _left_open(head)
        self._around_text: dict[Choice, tuple[str, str, str]] = {}

    def read(self) -> None:
        """Catches up with the engine."""
        if self._failure or not self._unfinished:
            return
        tokens = size = 0
        for choice in self._unfinished:
            tokens -= choice.reader.position
            size += choice.catch_up()
            tokens += choice.reader.position
            if isinstance(error := choice.reader.error, EngineError):
                self._failure = engine_failed(error)
            elif error:
                status = 400 if isinstance(error, GrammarError) else 500  # which clients would send again
                failure = ApiError(f"generation failed: {error}", status=status)
                self._failure = error if isinstance(error, ApiError) else failure
        self._metrics.completion_tokens.inc(tokens)
        if tokens and not self._tokens:
            self._metrics.first_token_seconds.observe(time.monotonic() - self._arrived)
        self._tokens += tokens
        self._unfinished = [choice for choice in self._unfinished if not choice.reader.finish_reason]
        if size:
            self._count(size)
        for choice in self._unfinished if self._failure else ():
            choice.reader.job.cancelled = True
        if self._is_stream or self._failure or not self._unfinished:
            self._news.set()

    async def send(self, send: Send) -> None:
        self._metrics.prompt_tokens.inc(self._prompt_tokens)
        try:
            await (self._stream(send) if self._is_stream else self._whole(send))
        finally:
            self._count(-self._buffered)
            outcome = "failed" if self._failure else "cancelled" if self._unfinished else "completed"
            self._metrics.count_request(outcome, time.monotonic() - self._arrived)

    async def _whole(self, send: Send) -> None:
        await self._news.wait()
        if self._departure.done():
            return
        status = self._failure.status if self._failure else 200
        fragments = iter([json.dumps(self._failure.body)]) if self._failure else self._whole_json()
        first, headers = _next_write(fragments), [(b"content-type", b"application/json")]
        if len(first) < WRITE_BYTES:  # so it is all; a larger body is sent in chunks
            headers.append((b"content-length", b"%d" % len(first)))
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await self._write(send, first, fragments, is_last=True)

    async def _stream(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        first, choices = "".join(self._opening()).encode(), self._choices
        is_last = False
        while not (is_last or self._departure.done()):
            await self._news.wait()
            self._news.clear()
            unfinished, is_last = self._unfinished, bool(self._failure or not self._unfinished)
            events = self._events(choices, set(choices).difference(unfinished), is_last)
            await self._write(send, first + _next_write(events), events, is_last)
            first, choices = b"", unfinished

    async def _write(self, send: Send, data: bytes, rest: Iterator[str], is_last: bool) -> None:
        """`send` waits while the client's socket is full."""
        while len(data) >= WRITE_BYTES and not self._departure.done():
            await send({"type": "http.response.body", "body": data, "more_body": True})
            await asyncio.sleep(0)
            data = _next_write(rest)
        if data or is_last:
            await send({"type": "http.response.body", "body": data, "more_body": not is_last})

    def _opening(self) -> list[str]:
        return [self._event(choice, self._form.opening) for choice in self._choices] if self._form.opening else []

    def _events(self, choices: list[Choice], finished: set[Choice], is_last: bool) -> Iterator[str]:
        form = self._form
        for choice in choices:
            reader = choice.reader
            if (
                choice.echo
                and (reader.position > reader.job.prompt_length or reader.finish_reason)
                and not self._failure
            ):
                yield self._event(choice, form.chunk(choice.echo.text))
                yield from (self._scored_event(choice, "", places) for places in choice.echoed() if choice.is_scored)
                choice.echo = None
            if len(reader.thoughts) > choice.thoughts_sent:
                yield self._event(choice, {"delta": {"reasoning_content": choice.take_thought()}})
            if not choice.is_scored and (text := choice.take_text()):
                yield self._text_event(choice, text)
            while choice.scored:
                text, packed = "".join(choice.pieces[:SCORED_AT_ONCE]), choice.scored[:SCORED_AT_ONCE]
                del choice.pieces[:SCORED_AT_ONCE], choice.scored[:SCORED_AT_ONCE]
                self._count(-sum(map(len, packed)))
                yield self._scored_event(choice, text, unpacked(packed))
            for call in choice.take_calls() if reader.calls else ():
                yield self._event(choice, {"delta": {"tool_calls": [call]}})
            if choice in finished and not self._failure:
                yield self._event(choice, form.last_chunk(), finish_reason=reader.finish_reason)
        if is_last and self._failure:
            yield f"data: {json.dumps(self._failure.body)}\n\n"
        elif is_last:
            if self._include_usage:
                yield f'data: {self._head}, "choices": [], "usage": {self._usage()}}}\n\n'
            yield "data: [DONE]\n\n"

    def _text_event(self, choice: Choice, text: str) -> str:
        """Most events are these, and only their text differs."""
        if choice not in self._around_text:
            self._around_text[choice] = self._event(choice, self._form.chunk("?")).rpartition('"?"')
        before, _, after = self._around_text[choice]
        return before + json.encoder.encode_basestring_ascii(text) + after

    def _scored_event(self, choice: Choice, text: str, places: list[Scored]) -> str:
        columns = {name: list(map(item, places)) for name, item in self._form.columns.items()}
        return self._event(choice, self._form.chunk(text), columns | self._form.beside_columns)

    def _event(self, choice: Choice, text: Json, logprobs: Json | None = None, finish_reason: str | None = None) -> str:
        """In ASCII, since some clients end a line at U+2028."""
        content = json.dumps({"index": choice.index, **text, "logprobs": logprobs, "finish_reason": finish_reason})
        usage = ', "usage": null' if self._include_usage else ""
        return f'data: {self._head}, "choices": [{content}]{usage}}}\n\n'

    def _whole_json(self) -> Iterator[str]:
        form = self._form
        yield f'{self._head}, "usage": {self._usage()}, "choices": ['
        for choice in self._choices:
            text, finish_reason = form.whole(choice), choice.reader.finish_reason
            yield ", " * (choice.index > 0) + _left_open(
                {"index": choice.index, **text, "finish_reason": finish_reason}
            )
            if not choice.is_scored:
                yield ', "logprobs": null}'
                continue
            yield ', "logprobs": ' + _left_open(form.beside_columns)
            for number, (name, item) in enumerate(form.columns.items(), len(form.beside_columns)):
                yield ", " * (number > 0) + f'"{name}": ['
                for count, places in enumerate(choice.all_scored()):
                    yield ", " * (count > 0) + json.dumps(list(map(item, places)))[1:-1]
                yield "]"
            yield "}}"
        yield "]}"

    def _usage(self) -> str:
        prompt, new = self._prompt_tokens, self._tokens
        usage: Json = {"prompt_tokens": prompt, "completion_tokens": new, "total_tokens": prompt + new}
        usage["prompt_tokens_details"] = {"cached_tokens": sum(job.cached_tokens or 0 for job in self._prompts)}
        if thought := sum(choice.reader.thought_tokens for choice in self._choices):
            usage["completion_tokens_details"] = {"reasoning_tokens": thought}
        return json.dumps(usage)

    def _count(self, size: int) -> None:
        """Adds to the bytes that are buffered, or takes from them."""
        self._buffered += size
        change = self._buffered - self._buffered % COUNTED_BYTES - self._held
        if change > 0 and not self._buffer.take(self._client, change):
            complaint = "too many log-probabilities are waiting to be sent; ask for fewer, or read them as a stream"
            self._failure = ApiError(complaint, "logprobs", code="response_too_large")
            for choice in self._choices:
                choice.pieces, choice.scored = [], []
            return self._count(-self._buffered)
        if change < 0:
            self._buffer.give_back(self._client, -change)
        self._held += change


def _left_open(content: Json) -> str:
    return json.dumps(content).removesuffix("}")


def _next_write(fragments: Iterator[str]) -> bytes:
    """Shorter than `WRITE_BYTES` only if there is no more."""
    text = ""
    for fragment in fragments:
        text += fragment
        if len(text) >= WRITE_BYTES:
            break
    return text.encode()
