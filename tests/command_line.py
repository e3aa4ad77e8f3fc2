"""Runs the command line in this process, which has already paid for its imports."""

import contextlib
import io
from typing import NamedTuple

from tilewright.cli import main


class Result(NamedTuple):
    code: int
    out: str
    err: str


def run(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            main([str(argument) for argument in arguments])
        except SystemExit as end:
            return Result(end.code, out.getvalue(), err.getvalue())
