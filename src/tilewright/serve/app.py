"""The routes, and a request's way from its body to the engine's jobs."""

import asyncio
import contextlib
import functools
import logging
import time

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from tilewright.engine.core import Engine
from tilewright.engine.request import Job
from tilewright.serve import protocol, requests
from tilewright.serve.admission import Client, Lanes, Quota, authenticate, caller_of
from tilewright.serve.choices import ChatFormat, CompletionFormat
from tilewright.serve.metrics import Metrics
from tilewright.serve.options import Options
from tilewright.serve.protocol import ApiError, json_response, quoted, require_model
from tilewright.serve.response import Generation
from tilewright.serve.responses_api import ResponsesGeneration, ResponsesRequest
from tilewright.serve.stepper import Stepper

WAITING_BODIES = 64  # of the largest size
UNSENT_LOGPROB_BYTES = 256 * 2**20
POSTS: dict[str, type[requests.Request]] = {
    "/v1/completions": requests.CompletionRequest,
    "/v1/chat/completions": requests.ChatRequest,
    "/v1/responses": ResponsesRequest,
    "/tokenize": requests.TokenizeRequest,
    "/detokenize": requests.DetokenizeRequest,
}


def make_app(engine: Engine, stepper: Stepper, options: Options) -> ASGIApp:
    app = _App(engine, stepper, options)
    if not options.allowed_origins:
        return app
    return CORSMiddleware(app, options.allowed_origins, ("GET", "POST"), ("*",), expose_headers=("Retry-After",))


class _App:
    """With no framework: each piece of each stream would pass through all of its layers, under the stepper's GIL."""

    def __init__(self, engine: Engine, stepper: Stepper, options: Options) -> None:
        self.engine, self.stepper, self.options = engine, stepper, options
        self.metrics, self.lanes = Metrics(engine), Lanes()
        capacity = engine.max_batch + options.max_queue
        self.queue = Quota(capacity, f"the queue is full: the server holds {capacity:,} completions")
        self.bodies = Quota(WAITING_BODIES * options.max_body_bytes, "too many large requests are waiting to be read")
        self.buffer = Quota(UNSENT_LOGPROB_BYTES, "too many large responses are waiting to be sent")
        self.forms = {form: form(engine.tokenizer.token_bytes) for form in (CompletionFormat, ChatFormat)}
        self.card = {"id": options.name, "object": "model", "created": int(time.time()), "owned_by": "tilewright"}
        self.card["max_model_len"] = engine.max_length

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        http, method, path = HttpRequest(scope, receive), scope["method"], scope["path"].removesuffix("/")
        is_page = path in ("/health", "/metrics", "/v1/models") or path.startswith("/v1/models/")
        allowed = ("GET", "HEAD") if is_page else ("POST",)
        try:
            if not (is_page or path in POSTS):
                raise ApiError(f"Not Found: {method} {quoted(path)}", status=404)
            if method not in allowed:
                complaint = f"Method Not Allowed: {method} {quoted(path)}"
                raise ApiError(complaint, status=405, headers={"Allow": ", ".join(allowed)})
            response = self._get(http, path) if is_page else await self._post(http, POSTS[path], send)
        except ApiError as error:
            self.metrics.refusals.labels(error.status).inc()
            error.__traceback__ = error.__context__ = None  # their frames hold the body, in a cycle
            response = error.response()
        except Exception as error:
            logging.getLogger(__name__).exception("a request failed")
            response = ApiError(f"the server met an unexpected {type(error).__name__}", status=500).response()
        if response is not None:
            await response(scope, receive, send)

    def _get(self, http: HttpRequest, path: str) -> Response:
        if path == "/health":
            hang = self.engine.hang
            outage = ApiError(hang, status=503, code="engine_stalled") if hang else self.stepper.outage
            return outage.response() if outage else json_response({"status": "ok"})
        key, *_ = authenticate(http, self.options.api_keys)
        if path == "/metrics" and key != 0:
            raise ApiError("the metrics tell of every client, so only the first API key may read them", status=403)
        if path == "/metrics":
            return Response(generate_latest(self.metrics.registry), media_type=CONTENT_TYPE_LATEST)
        if path == "/v1/models":
            return json_response({"object": "list", "data": [self.card]})
        require_model(path.removeprefix("/v1/models/"), self.options.name.removesuffix("/"))
        return json_response(self.card)

    async def _post(self, http: HttpRequest, kind: type[requests.Request], send: Send) -> Response | None:
        """A generation is sent from here."""
        arrived, client = time.monotonic(), authenticate(http, self.options.api_keys)
        self.stepper.require_up()

        def check() -> None:
            self.stepper.require_up()
            if departure.done():
                raise ApiError("the client has left", status=499)

        with contextlib.ExitStack() as until_sent:
            with contextlib.ExitStack() as until_read:
                body = await self._body(http, client, until_read)
                departure = asyncio.ensure_future(http.receive())  # after the body, there is nothing else to receive
                until_sent.callback(departure.cancel)
                async with contextlib.AsyncExitStack() as turn:
                    run = await turn.enter_async_context(self.lanes.turn(client, len(body)))
                    check()
                    request: requests.Request = await run(functools.partial(self._parse, kind, body))
                    if not isinstance(request, requests.GenerationRequest):
                        answer = json_response(await run(functools.partial(request.answer, self.engine, check)))
                        await turn.aclose()
                        await self._send_counted(answer, client, send)
                        return None
                    caller = caller_of(request, client)
                    until_sent.enter_context(self.queue.holding(caller.client, request.choices))
                    if request.has_grammar:
                        await turn.aclose()
                        run = await turn.enter_async_context(self.lanes.turn(client, len(body), has_grammar=True))
                    jobs, echoes = await run(functools.partial(request.jobs, self.engine, caller, check))
                if request.has_grammar or kind is ResponsesRequest:  # their tools and schemas stay in memory
                    until_sent.push(until_read.pop_all())
            if jobs[0].params.prompt_logprobs:
                until_sent.enter_context(self.buffer.holding(caller.client, self._bytes_of_scores(jobs)))
            generation = (ResponsesGeneration if kind is ResponsesRequest else Generation)(
                request,
                jobs,
                echoes,
                form=self.forms[CompletionFormat if kind is requests.CompletionRequest else ChatFormat],
                model=self.options.name,
                tokenizer=self.engine.tokenizer,
                buffer=self.buffer,
                metrics=self.metrics,
                arrived=arrived,
                departure=departure,
            )
            del body, request  # they may be far larger than their tokens
            with self.stepper.working_on(jobs, generation.read):
                await generation.send(send)
        return None

    async def _send_counted(self, answer: Response, client: Client, send: Send) -> None:
        """The last message waits until the client has read the one before."""
        with self.buffer.holding(client, len(answer.body)):
            await send({"type": "http.response.start", "status": 200, "headers": answer.raw_headers})
            await send({"type": "http.response.body", "body": answer.body, "more_body": True})
            await send({"type": "http.response.body"})

    async def _body(self, http: HttpRequest, client: Client, holds: contextlib.ExitStack) -> bytes:
        def require_at_most(size: int) -> None:
            if size > self.options.max_body_bytes:
                complaint = f"the body is over the limit of {self.options.max_body_bytes:,} bytes"
                raise ApiError(complaint, status=413, code="body_too_large")

        require_at_most(int(http.headers.get("content-length", 0)))
        body, held = bytearray(), 0
        try:
            async for chunk in http.stream():
                body += chunk
                require_at_most(len(body))
                if len(body) > held + 2**12:  # not for each byte of a trickle
                    holds.enter_context(self.bodies.holding(client, len(body) - held))
                    held = len(body)
        except ClientDisconnect:
            raise ApiError("the body was cut short") from None
        except asyncio.CancelledError:  # by uvicorn, once the drain is over
            raise protocol.shutting_down() from None
        return bytes(body)

    def _parse(self, kind: type[requests.Request], body: bytes) -> requests.Request:
        request = kind.parse(body)
        require_model(request.model, self.options.name)
        if isinstance(request, requests.GenerationRequest) and request.choices > self.queue.capacity:
            most = f"the server holds at most {self.queue.capacity:,}"
            complaint = f"the request is for {request.choices:,} completions; {most}"
            raise ApiError(complaint, "n" if request.n > 1 else request.SOURCE)
        return request

    def _bytes_of_scores(self, jobs: list[Job]) -> int:
        """The engine keeps a prompt's log-probabilities until they are sent, so they count from the start."""
        alternatives = jobs[0].params.top_logprobs
        size = sum(job.prompt_length for job in jobs) * (100 + 250 * bool(alternatives) + 70 * alternatives)
        if size > self.buffer.capacity:
            complaint = "the prompts have too many log-probabilities; send fewer at a time, or lower logprobs"
            raise ApiError(complaint, "logprobs", code="response_too_large")
        return size
