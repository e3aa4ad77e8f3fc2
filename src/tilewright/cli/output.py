"""Results go to standard output; progress and statistics to standard error."""

import json
import sys
from collections.abc import Iterable, Sequence
from typing import Annotated, TypeVar

import typer

Item = TypeVar("Item")
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")]


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def print_json(content: object) -> None:
    print(json.dumps(content, indent=2))


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]], title: str = "") -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table

    table = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, show_header=any(columns))
    for column in table.columns:
        column.overflow = "fold"
    for row in rows:
        table.add_row(*map(str, row))
    if title:
        print(title)
    # Cells may hold users' text, which is not markup. A file or pipe has no width to fit.
    Console(markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else 200).print(table)


def progress(items: Sequence[Item], doing: str) -> Iterable[Item]:
    from rich.console import Console
    from rich.progress import track

    # No refresh thread: it would take turns with the launches being timed.
    return track(
        items, doing, console=Console(stderr=True), transient=True, auto_refresh=False, disable=not sys.stderr.isatty()
    )
