"""Overrules the choice of attention's kernel."""

from contextlib import ExitStack, contextmanager
from unittest import mock

from tilewright.ops.attention import dispatch


@contextmanager
def forced(name):
    """Inside, calls take that kernel wherever it is able, whether or not it would be chosen."""
    backends = dispatch.BACKENDS[[backend.NAME for backend in dispatch.BACKENDS].index(name) :]
    with ExitStack() as stack:
        stack.callback(dispatch.attention.forget)
        stack.enter_context(mock.patch.object(dispatch, "BACKENDS", backends))
        for backend in backends:
            stack.enter_context(mock.patch.object(backend, "drawback", return_value=None))
        dispatch.attention.forget()
        yield
