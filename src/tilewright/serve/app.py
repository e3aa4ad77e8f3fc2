"""The routes, and a request's way from its body to the engine's jobs."""

import asyncio
import contextlib
import functools
import time
from dataclasses import dataclass

from fastapi import FastAPI, Response
from fastapi import Request as HttpRequest
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.routing import Route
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


def make_app(engine: Engine, stepper: Stepper, options: Options) -> ASGIApp:
    app = FastAPI(openapi_url=None)
    metrics = Metrics(engine)
    card = {"id": options.name, "object": "model", "created": int(time.time()), "owned_by": "tilewright"}
    card["max_model_len"] = engine.max_length

    capacity = engine.max_batch + options.max_queue
    route = functools.partial(
        _Route,
        engine=engine,
        stepper=stepper,
        options=options,
        metrics=metrics,
        lanes=Lanes(),
        queue=Quota(capacity, f"the queue is full: the server holds {capacity:,} completions"),
        bodies=Quota(WAITING_BODIES * options.max_body_bytes, "too many large requests are waiting to be read"),
        buffer=Quota(UNSENT_LOGPROB_BYTES, "too many log-probabilities are waiting to be sent"),
    )
    completion, chat = CompletionFormat(engine.tokenizer.token_bytes), ChatFormat(engine.tokenizer.token_bytes)
    for path, answer in {
        "/v1/completions": route(requests.CompletionRequest, completion, Generation),
        "/v1/chat/completions": route(requests.ChatRequest, chat, Generation),
        "/v1/responses": route(ResponsesRequest, chat, ResponsesGeneration),
        "/tokenize": route(requests.TokenizeRequest, chat, Generation),
        "/detokenize": route(requests.DetokenizeRequest, chat, Generation),
    }.items():
        app.routes.append(Route(path, answer, methods=["POST"]))

    @app.get("/v1/models")
    async def models(http: HttpRequest) -> Response:
        authenticate(http, options.api_keys)
        return json_response({"object": "list", "data": [card]})

    @app.get("/v1/models/{name:path}")
    async def model(http: HttpRequest, name: str) -> Response:
        authenticate(http, options.api_keys)
        require_model(name, options.name)
        return json_response(card)

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        if hang := engine.hang:
            return ApiError(hang, status=503, code="engine_stalled").response()
        return stepper.outage.response() if stepper.outage else json_response({"status": "ok"})

    @app.get("/metrics")
    async def report(http: HttpRequest) -> Response:
        if authenticate(http, options.api_keys)[0] != 0:
            raise ApiError("the metrics tell of every client, so only the first API key may read them", status=403)
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.exception_handler(ApiError)
    async def refuse(_: HttpRequest, error: ApiError) -> Response:
        metrics.refusals.labels(error.status).inc()
        error.__traceback__ = error.__context__ = None  # their frames hold the body, in a cycle
        return error.response()

    @app.exception_handler(HTTPException)
    async def refuse_route(http: HttpRequest, error: HTTPException) -> Response:
        complaint = f"{error.detail}: {http.method} {quoted(http.scope['path'])}"
        return await refuse(http, ApiError(complaint, status=error.status_code, headers=error.headers))

    @app.exception_handler(Exception)
    async def fail(_: HttpRequest, error: Exception) -> Response:
        return ApiError(f"the server met an unexpected {type(error).__name__}", status=500).response()

    if not options.allowed_origins:
        return app
    return CORSMiddleware(app, options.allowed_origins, ("GET", "POST"), ("*",), expose_headers=("Retry-After",))


@dataclass
class _Route:
    kind: type[requests.Request]
    form: CompletionFormat
    generation: type[Generation]
    engine: Engine
    stepper: Stepper
    options: Options
    metrics: Metrics
    lanes: Lanes
    queue: Quota  # completions
    bodies: Quota  # bytes, until they are tokenized
    buffer: Quota  # bytes of log-probabilities, until they are sent

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        arrived, http = time.monotonic(), HttpRequest(scope, receive)
        client = authenticate(http, self.options.api_keys)
        self.stepper.require_up()

        def check() -> None:
            self.stepper.require_up()
            if departure.done():
                raise ApiError("the client has left", status=499)

        with contextlib.ExitStack() as until_sent:
            with contextlib.ExitStack() as until_read:
                body = await self._body(http, client, until_read)
                departure = asyncio.ensure_future(receive())  # after the body, there is nothing else to receive
                until_sent.callback(departure.cancel)
                async with contextlib.AsyncExitStack() as turn:
                    run = await turn.enter_async_context(self.lanes.turn(client, len(body)))
                    check()
                    request: requests.Request = await run(functools.partial(self._parse, body))
                    if not isinstance(request, requests.GenerationRequest):
                        answer = await run(functools.partial(request.answer, self.engine, check))
                        await turn.aclose()
                        return await json_response(answer)(scope, receive, send)
                    caller = caller_of(request, client)
                    until_sent.enter_context(self.queue.holding(caller.client, request.choices))
                    if request.has_grammar:
                        await turn.aclose()
                        run = await turn.enter_async_context(self.lanes.turn(client, len(body), has_grammar=True))
                    jobs, echoes = await run(functools.partial(request.jobs, self.engine, caller, check))
            if jobs[0].params.prompt_logprobs:
                until_sent.enter_context(self.buffer.holding(caller.client, self._bytes_of_scores(jobs)))
            generation = self.generation(
                request,
                jobs,
                echoes,
                form=self.form,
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

    def _parse(self, body: bytes) -> requests.Request:
        request = self.kind.parse(body)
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
