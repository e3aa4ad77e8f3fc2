"""Text, tables and progress bars for a terminal. rich is imported on use, to keep `--help` instant."""

import io
import os
import sys
from collections.abc import Iterable, Sequence
from typing import TypeVar

Item = TypeVar("Item")
BAR_WIDTH = 20
_ESCAPES = {code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\n\t"}


def visible(text: str) -> str:
    r"""Spells out control characters (ESC as `\x1b`), which a terminal would obey. Newlines and tabs stay.

    It works character by character, so a stream can pass through it in pieces.
    """
    return text.translate(_ESCAPES)


def table(columns: Sequence[str], rows: Iterable[Sequence[object]], width: int = 1000) -> str:
    from rich import box
    from rich.console import Console
    from rich.table import Table

    layout = Table(
        *map(visible, columns), box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, show_header=any(columns)
    )
    for column in layout.columns:
        column.overflow = "fold"
    for row in rows:
        layout.add_row(*(visible(str(cell)) for cell in row))
    text = io.StringIO()
    # Cells may hold users' text, which is not markup.
    Console(file=text, markup=False, highlight=False, emoji=False, color_system=None, width=width).print(layout)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def bar(used: float, limit: float) -> str:
    filled = min(round(BAR_WIDTH * used / limit), BAR_WIDTH)
    return f"{'█' * filled}{'░' * (BAR_WIDTH - filled)} {used / limit:4.0%}"


def is_interactive() -> bool:
    """Not while a bar is showing, which takes over `sys.stderr`."""
    return sys.stderr is sys.__stderr__ and os.isatty(2) and os.environ.get("TERM") != "dumb"


def show_status(text: str) -> None:
    """In place of the last. It stands after the cursor, which stays put, so it spares a line that is half written."""
    save, no_wrap, clear, wrap, restore = "\x1b7", "\x1b[?7l", "\x1b[K", "\x1b[?7h", "\x1b8"
    print(save, no_wrap, clear, visible(text), wrap, restore, sep="", end="", file=sys.stderr, flush=True)


def progress(items: Iterable[Item], doing: str, total: int | None = None) -> Iterable[Item]:
    """A bar on standard error, if that is a terminal."""
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import track

    # No refresh thread: it would take turns with the launches being timed.
    label, hidden = escape(visible(doing)), not sys.stderr.isatty()
    return track(items, label, total, console=Console(stderr=True), transient=True, auto_refresh=False, disable=hidden)
