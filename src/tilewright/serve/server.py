"""Runs the routes under uvicorn beside the stepper, until told to drain."""

import asyncio
import contextlib
import gc
import socket
import sys
import threading
import time
from collections.abc import Iterator
from types import FrameType

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from tilewright.engine.core import Engine
from tilewright.serve.app import make_app
from tilewright.serve.options import BACKLOG, Options
from tilewright.serve.stepper import Stepper

KEEP_ALIVE_SECONDS = 75  # longer than clients and proxies keep theirs, or they would send into a closing connection
LAST_WRITES_SECONDS = 2  # after the drain, for clients that are slow to read
POLL_SECONDS = 0.05
MOST_HEADER_BYTES = 2**16
SWITCH_SECONDS = 0.0001  # the longest that the stepper waits for the GIL; Python's default is longer than a step


class Server(uvicorn.Server):
    def __init__(self, engine: Engine, options: Options) -> None:
        self.stepper = Stepper(engine)
        self._drain_seconds, self._deadline = options.drain_seconds, float("inf")
        config = uvicorn.Config(
            make_app(engine, self.stepper, options),
            lifespan="off",
            http=_BoundedHttp,
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            backlog=BACKLOG,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=LAST_WRITES_SECONDS,
        )
        super().__init__(config)

    def run_on(self, listener: socket.socket) -> None:
        with _short_pauses():
            asyncio.run(self._serve_until_drained(listener))

    @contextlib.contextmanager
    def in_background(self, listener: socket.socket) -> Iterator[None]:
        thread = threading.Thread(target=self.run_on, args=(listener,), name="server")
        thread.start()
        try:
            yield
        finally:
            self.drain(0)
            thread.join()

    def drain(self, seconds: float) -> None:
        """Refuses new requests, and ends once the open ones have, or fails them after so long. For any thread."""
        self._deadline = time.monotonic() + seconds
        self.stepper.draining = True

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """uvicorn's hook for SIGTERM and Ctrl-C. A second signal ends the wait."""
        self.drain(0 if self.stepper.draining else self._drain_seconds)

    async def _serve_until_drained(self, listener: socket.socket) -> None:
        with self.stepper.stepping():
            exit_when_drained = asyncio.create_task(self._exit_when_drained())
            await self.serve([listener])
            exit_when_drained.cancel()

    async def _exit_when_drained(self) -> None:
        stepper = self.stepper
        while not (self.started and stepper.draining) or (stepper.open and time.monotonic() < self._deadline):
            await asyncio.sleep(POLL_SECONDS)
        stepper.fail_all()
        self.should_exit = True


class _BoundedHttp(HttpToolsProtocol):
    """uvicorn's own would buffer headers without end, and before any key is checked."""

    _pending = 0  # bytes since the last that led anywhere

    def data_received(self, data: bytes) -> None:
        self._pending += len(data)
        super().data_received(data)
        if self._pending > MOST_HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The headers are over the limit of {MOST_HEADER_BYTES:,} bytes.")

    def on_headers_complete(self) -> None:
        self._pending = 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._pending = 0
        super().on_body(body)


@contextlib.contextmanager
def _short_pauses() -> Iterator[None]:
    before = sys.getswitchinterval()
    sys.setswitchinterval(SWITCH_SECONDS)
    gc.freeze()  # a full collection would walk all of torch and transformers, with the model standing still
    try:
        yield
    finally:
        gc.unfreeze()
        sys.setswitchinterval(before)
