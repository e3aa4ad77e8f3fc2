"""The routes, and what a request must pass before it reaches the engine."""

import asyncio
import functools
import hmac
import time

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from tilewright.engine.core import Engine
from tilewright.serve.answer import Answer
from tilewright.serve.errors import ApiError, json_response, quoted, shutting_down
from tilewright.serve.formats import ChatFormat, TextFormat
from tilewright.serve.metrics import Metrics
from tilewright.serve.options import Options
from tilewright.serve.order import read_order, require_model
from tilewright.serve.stepper import Stepper

SMALL_BODY = 2048  # bytes; a larger one is read in another thread, which holds no stream up but costs more


def make_app(engine: Engine, stepper: Stepper, options: Options) -> FastAPI:
    app = FastAPI(openapi_url=None)
    metrics = Metrics(engine)
    token_bytes = functools.cache(engine.tokenizer.token_bytes)
    card = {"id": options.name, "object": "model", "created": int(time.time()), "owned_by": "tilewright"}
    card["max_model_len"] = engine.max_length

    async def answer(request: Request, is_chat: bool) -> Response:
        arrived = time.monotonic()
        _require_key(request, options.api_key)
        stepper.require_room(1)
        body = await _body(request, options.max_body_bytes)
        read = functools.partial(read_order, body, engine, options.name, stepper.capacity, is_chat)
        with stepper.reserving():
            order = read() if len(body) <= SMALL_BODY else await asyncio.to_thread(read)
        form = ChatFormat(token_bytes) if is_chat else TextFormat(token_bytes)
        return Answer(order, form, options.name, engine.tokenizer.decode, stepper, metrics, arrived)

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await answer(request, is_chat=False)

    @app.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        return await answer(request, is_chat=True)

    @app.get("/v1/models")
    async def models(request: Request) -> Response:
        _require_key(request, options.api_key)
        return json_response({"object": "list", "data": [card]})

    @app.get("/v1/models/{name:path}")
    async def model(request: Request, name: str) -> Response:
        _require_key(request, options.api_key)
        require_model(name, options.name)
        return json_response(card)

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        return stepper.outage.response() if stepper.outage else json_response({"status": "ok"})

    @app.get("/metrics")
    async def report(request: Request) -> Response:
        _require_key(request, options.api_key)
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.exception_handler(ApiError)
    async def refuse(_: Request, error: ApiError) -> Response:
        metrics.refusals.labels(error.status).inc()
        return error.response()

    @app.exception_handler(HTTPException)
    async def refuse_route(request: Request, error: HTTPException) -> Response:
        complaint = f"{error.detail}: {request.method} {quoted(request.scope['path'])}"
        return await refuse(request, ApiError(complaint, status=error.status_code, headers=error.headers))

    @app.exception_handler(Exception)
    async def fail(_: Request, error: Exception) -> Response:
        return ApiError(f"the server met an unexpected {type(error).__name__}", status=500).response()

    return app


def _require_key(request: Request, key: str | None) -> None:
    if key is None:
        return
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not hmac.compare_digest(given.strip().encode(), key.encode()):
        complaint = "the API key is missing or wrong; send it as 'Authorization: Bearer KEY'"
        raise ApiError(complaint, status=401, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})


async def _body(request: Request, most_bytes: int) -> bytes:
    def require_at_most(size: int) -> None:
        if size > most_bytes:
            raise ApiError(f"the body is over the limit of {most_bytes:,} bytes", status=413, code="body_too_large")

    require_at_most(int(request.headers.get("content-length", 0)))
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            require_at_most(len(body))
    except ClientDisconnect:
        raise ApiError("the body was cut short") from None
    except asyncio.CancelledError:  # by uvicorn, once the drain is over
        raise shutting_down() from None
    return bytes(body)
