"""Results go to standard output; progress and statistics to standard error."""

import importlib.util
import json
import shutil
import sys
from collections.abc import Iterable, Sequence
from typing import Annotated

import typer

from tilewright.runtime import terminal

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")]
PIPE_WIDTH = 180
EXTRAS = {
    "plots": ["matplotlib"],
    "serve": ["starlette", "pydantic", "uvicorn", "httptools", "prometheus_client"],
}  # and their modules


def note(text: str) -> None:
    print(terminal.visible(text), file=sys.stderr, flush=True)


def require_extra(*extras: str) -> None:
    if missing := [module for extra in extras for module in EXTRAS[extra] if importlib.util.find_spec(module) is None]:
        raise ValueError(f"this needs tilewright[{','.join(extras)}]; run: pip install {' '.join(missing)}")


def print_json(content: object) -> None:
    print(json.dumps(content, indent=2))


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]], title: str = "") -> None:
    if title:
        print(terminal.visible(title))
    print(terminal.table(columns, rows, shutil.get_terminal_size().columns if sys.stdout.isatty() else PIPE_WIDTH))
