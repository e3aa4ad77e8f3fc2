"""SMs that launches leave to others, such as NCCL's kernels."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from tilewright.planner.cards import require_at_least

_reserved = ContextVar("reserved_sms", default=0)
reserved_sms = _reserved.get


@contextmanager
def reserve_sms(count: int) -> Iterator[None]:
    """Inside, this thread's persistent grids and split counts are sized for `count` fewer SMs than the card has."""
    require_at_least(0, count=count)
    token = _reserved.set(int(count))
    try:
        yield
    finally:
        _reserved.reset(token)
