"""Sees an order through: submits its jobs, sends what comes of them, and gives them up if the client leaves."""

import asyncio
import json
import time
import uuid
from collections.abc import Callable, Sequence
from typing import Any

from fastapi import Response
from starlette.types import Receive, Scope, Send

from tilewright.serve.choice import Choice
from tilewright.serve.errors import ApiError
from tilewright.serve.formats import Json, Part, TextFormat
from tilewright.serve.metrics import Metrics
from tilewright.serve.order import Order
from tilewright.serve.stepper import Stepper

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # nginx would hold the stream back
]


class Answer(Response):
    def __init__(
        self,
        order: Order,
        form: TextFormat,
        model: str,
        decode: Callable[[Sequence[int]], str],
        stepper: Stepper,
        metrics: Metrics,
        arrived: float,
    ) -> None:
        super().__init__()
        self._order, self._form, self._stepper, self._metrics, self._arrived = order, form, stepper, metrics, arrived
        self._choices = [Choice(index, job, decode) for index, job in enumerate(order.jobs)]
        self._unfinished = self._choices
        self._news = asyncio.Event()
        self._tokens = 0
        self._failure: ApiError | None = None
        self._head = {
            "id": f"{form.id_prefix}-{uuid.uuid4().hex}",
            "object": form.chunk_object if order.stream else form.whole_object,
            "created": int(time.time()),
            "model": model,
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._stepper.working_on(self._order.jobs, self._news):
            self._metrics.prompt_tokens.inc(self._order.prompt_tokens)
            self._departure = asyncio.ensure_future(receive())  # after the body, there is nothing else to receive
            self._departure.add_done_callback(lambda _: self._news.set())
            try:
                if self._order.stream:
                    await self._stream(send)
                else:
                    response = await self._whole()
                    await response(scope, receive, send)
            finally:
                self._departure.cancel()
                outcome = "failed" if self._failure else "cancelled" if self._unfinished else "completed"
                self._metrics.count_request(outcome, time.monotonic() - self._arrived)

    async def _whole(self) -> Response:
        while await self._read_on():
            pass
        if self._failure:
            return self._failure.response()
        if self._unfinished:
            return Response(status_code=499)  # for nobody
        choices = []
        for choice in self._choices:
            choices.append(json.dumps(self._form.whole(choice.take()._replace(finish_reason=choice.finish_reason))))
            await asyncio.sleep(0)  # with log-probabilities, all at once could hold other requests up for seconds
        rest = json.dumps({**self._head, "usage": self._usage()}).removesuffix("}")
        return Response(f'{rest}, "choices": [{", ".join(choices)}]}}', media_type="application/json")

    async def _stream(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        events = [self._chunk(opening) for choice in self._choices for opening in self._form.opening(choice.index)]
        goes_on = True
        while goes_on:
            choices = self._unfinished
            goes_on = await self._read_on()
            for choice in choices:
                part = choice.take()
                if part.text or part.scored:
                    events.append(self._chunk(self._form.chunk(part)))
                if choice.finish_reason:
                    events.append(self._chunk(self._form.chunk(Part(choice.index, "", None, choice.finish_reason))))
            if not goes_on:
                events += self._closing_events()
            if events:
                await send({"type": "http.response.body", "body": "".join(events).encode(), "more_body": goes_on})
                events = []

    async def _read_on(self) -> bool:
        """Waits for news and reads it. False once there will be no more."""
        await self._news.wait()
        self._news.clear()
        if self._departure.done():
            return False
        before = self._tokens
        for choice in self._unfinished:
            self._tokens += choice.catch_up()
            self._failure = self._failure or choice.failure
        self._metrics.completion_tokens.inc(self._tokens - before)
        if self._tokens and not before:
            self._metrics.first_token_seconds.observe(time.monotonic() - self._arrived)
        self._unfinished = [choice for choice in self._unfinished if not choice.finish_reason]
        return bool(self._unfinished) and not self._failure

    def _closing_events(self) -> list[str]:
        if self._failure:
            return [_event(self._failure.body)]
        usage = [_event({**self._head, "choices": [], "usage": self._usage()})] if self._order.include_usage else []
        return [*usage, "data: [DONE]\n\n"]

    def _chunk(self, choice: Json) -> str:
        return _event({**self._head, "choices": [choice], **({"usage": None} if self._order.include_usage else {})})

    def _usage(self) -> Json:
        prompt, completion = self._order.prompt_tokens, self._tokens
        return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}


def _event(content: Any) -> str:
    """In ASCII, since some clients end a line at U+2028."""
    return f"data: {json.dumps(content)}\n\n"
