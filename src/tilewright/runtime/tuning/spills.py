"""Lets the tuner hear of register spills in whichever kernels a candidate turns out to launch."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_listener: ContextVar[list[int] | None] = ContextVar("spills", default=None)


def report(spill_bytes: int) -> None:
    if (heard := _listener.get()) is not None:
        heard.append(spill_bytes)


@contextmanager
def listen() -> Iterator[list[int]]:
    heard: list[int] = []
    token = _listener.set(heard)
    try:
        yield heard
    finally:
        _listener.reset(token)
