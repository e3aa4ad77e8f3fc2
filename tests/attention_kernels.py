"""Overrules the choice of attention's kernel."""

from contextlib import contextmanager
from unittest import mock

from tilewright.ops.attention import choice, dispatch


@contextmanager
def forced(name):
    """Inside, calls take that kernel wherever it is able, whether or not it would be chosen."""

    def best_kernel(call):
        kernel = "general" if choice.refusal(call) else name
        return "mma" if kernel == "hopper" and choice.hopper.refusal(call) else kernel, "forced"

    with mock.patch.object(choice, "best_kernel", best_kernel):
        dispatch.attention.forget()
        try:
            yield
        finally:
            dispatch.attention.forget()
