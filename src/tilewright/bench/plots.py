"""Draws tables as bars, with the roofline as a mark on each row."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from tilewright.bench.table import Table, number

OUR_COLOURS, PEER_COLOURS = ("#0b66c3", "#8dbbea", "#0f8a6c", "#8fd3c0"), ("#7a7a7a", "#c4c4c4", "#d99a3d")
INCHES_PER_BAR, INCHES_AROUND, WIDTH, DPI = 0.13, 1.3, 8, 110
HEADLINE = {"attention": "dim 128", "backward": "dim 128", "decode": "batch 1$"}  # tables, and which of their rows
WIDE_RANGE = 8  # of lengths that one axis can show
FASTEST = "fastest"
SNUG = {"borderaxespad": 0, "columnspacing": 0.8, "handlelength": 1, "handletextpad": 0.4}  # a legend in one line


def draw(tables: Sequence[Table], device: str, folder: Path) -> None:
    """A PNG for each table, and one of the headline figures."""
    for table in tables:
        figure = Figure((WIDTH, _height(table)), layout="constrained")
        _bars(figure.subplots(), table, f"{table.title}, {device}")
        figure.savefig(folder / f"{table.name}.png", dpi=DPI)
    panels = [
        replace(table, rows=rows)
        for table in tables
        if table.name in HEADLINE and (rows := [row for row in table.rows if re.search(HEADLINE[table.name], row.case)])
    ]
    if panels:
        figure = Figure((WIDTH * 0.6 * len(panels), max(map(_height, panels)) + 0.3), layout="constrained")
        figure.suptitle(device, parse_math=False)
        for axes, panel in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
            _bars(axes, panel, panel.title)
        figure.savefig(folder / "headline.png", dpi=DPI)


def _height(table: Table) -> float:
    return INCHES_AROUND + INCHES_PER_BAR * len(table.rows) * (len(table.contenders) + 1)


def _scale(table: Table) -> tuple[str | None, list[float]]:
    """What each row's bars are shares of, unless all rows can be drawn in the table's unit with longer as faster."""
    limits = [table.speed(row.limit) for row in table.rows if row.limit]
    if len(limits) < len(table.rows) or (not table.is_time and max(limits) <= WIDE_RANGE * min(limits)):
        return None, []
    fastest = [max(map(table.speed, row.values.values())) for row in table.rows]
    is_visible = all(WIDE_RANGE * speed >= limit for speed, limit in zip(fastest, limits, strict=True))
    return ("roofline", limits) if is_visible else (FASTEST, fastest)


def _bars(axes: Any, table: Table, title: str) -> None:
    """A bar's label is always its figure, in the table's unit."""
    scale, full_lengths = _scale(table)

    def length(value: float, at: int) -> float:
        return 100 * table.speed(value) / full_lengths[at] if full_lengths else value

    thickness = 1 / (len(table.contenders) + 1)
    colours = iter(OUR_COLOURS), iter(PEER_COLOURS)
    for place, name in enumerate(table.contenders):
        rows = {at: row for at, row in enumerate(table.rows) if name in row.values}
        bars = axes.barh(
            [at - 0.5 + (place + 1) * thickness for at in rows],
            [length(row.values[name], at) for at, row in rows.items()],
            thickness,
            color=next(colours[name not in table.ours]),
            label=name,
        )
        axes.bar_label(bars, [number(row.values[name]) for row in rows.values()], padding=2, fontsize=7)
    marks = {at: length(row.limit, at) for at, row in enumerate(table.rows) if row.limit and scale != FASTEST}
    if marks:
        ends = ([at + side for at in marks] for side in (-0.45, 0.45))
        axes.vlines(list(marks.values()), *ends, "#c23b22", label="roofline")
    axes.set_yticks(range(len(table.rows)), [row.case for row in table.rows], fontsize=8, parse_math=False)
    axes.set_ylim(len(table.rows) - 0.5, -0.5)
    unit = f"{table.unit}; shorter is better" if table.is_time else table.unit
    axes.set_xlabel(f"% of the {scale}'s speed; labels in {table.unit}" if scale else unit)
    axes.set_title(title, fontsize=10, pad=22, parse_math=False)
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=5, fontsize=8, frameon=False, **SNUG)
    axes.margins(x=0.06)
    axes.spines[["top", "right"]].set_visible(False)
