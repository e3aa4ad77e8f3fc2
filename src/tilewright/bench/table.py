"""Figures side by side: what a terminal, a Markdown page and a plot all show."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from tilewright import planner

Run = dict[str, Any]
Suite = dict[str, dict[str, Any]]  # the options of each run, by its name
OURS = "tilewright"
MICROSECONDS = "µs"
SPELLINGS = {"cudnn": "cuDNN", "transformers": "transformers, eager"}


@dataclass(frozen=True)
class Row:
    case: str
    values: Mapping[str, float]  # by contender
    limit: float | None = None  # the roofline, in the same unit
    notes: dict[str, str] = field(default_factory=dict)  # further columns


@dataclass
class Table:
    name: str  # of its plot's file
    title: str
    unit: str
    rows: list[Row]
    ours: tuple[str, ...] = (OURS,)  # the first is the one compared; contenders not named here are peers

    @property
    def contenders(self) -> list[str]:
        found = dict.fromkeys(name for row in self.rows for name in row.values)
        return sorted(found, key=lambda name: name not in self.ours)

    @property
    def is_time(self) -> bool:
        return self.unit in (MICROSECONDS, "ms")

    def speed(self, value: float) -> float:
        return 1 / value if self.is_time else value

    def ratio(self, row: Row) -> float | None:
        """Our speed over the fastest peer's."""
        peers = [self.speed(value) for name, value in row.values.items() if name not in self.ours]
        return self.speed(row.values[self.ours[0]]) / max(peers) if peers and self.ours[0] in row.values else None

    def share_of_limit(self, row: Row) -> float | None:
        ours = row.values.get(self.ours[0])
        return None if row.limit is None or ours is None else self.speed(ours) / self.speed(row.limit)

    def add(self, row: Row) -> None:
        """Figures of a case that it has from other contenders join that case's row."""
        for place, own in enumerate(self.rows):
            if own.case == row.case and own.values.keys().isdisjoint(row.values):
                self.rows[place] = replace(own, values={**own.values, **row.values})
                return
        self.rows.append(row)

    def cells(self) -> list[list[str]]:
        """The heading, then the rows. A column with nothing in it is left out."""
        columns = {self.unit: [row.case for row in self.rows]}
        for name in self.contenders:
            columns[name] = [number(row.values.get(name)) for row in self.rows]
        columns["Ratio"] = [_formatted(self.ratio(row), ".2f") for row in self.rows]
        columns["Roofline"] = [number(row.limit) for row in self.rows]
        columns["Share"] = [_formatted(self.share_of_limit(row), ".0%") for row in self.rows]
        for name in dict.fromkeys(name for row in self.rows for name in row.notes):
            columns[name] = [row.notes.get(name, "") for row in self.rows]
        filled = ([heading, *cells] for heading, cells in columns.items() if any(cells))
        return [list(line) for line in zip(*filled, strict=True)]

    def markdown(self) -> str:
        heading, *rows = ("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in self.cells())
        return "\n".join([heading, "|---" + "|--:" * (len(self.cells()[0]) - 1) + "|", *rows])


def timed_row(run: Run, case: str, seconds: Mapping[str, float], *, flops: float = 0, bytes_moved: float = 0) -> Row:
    """In microseconds."""
    rate = roofline(run, 1, flops=flops, bytes_moved=bytes_moved)
    return Row(case, scaled(seconds, 1e6), rate and 1e6 / rate)


def roofline(run: Run, amount: float, *, flops: float = 0, bytes_moved: float = 0) -> float | None:
    """How much a second the run's card could do, if `amount` takes this work."""
    gpu = run["gpu"]
    if gpu is None or (flops and gpu["tensor_flops"] is None):
        return None
    card = gpu | {"capability": tuple(gpu["capability"]), "tensor_flops": gpu["tensor_flops"] or math.inf}
    return amount / planner.roofline(planner.Gpu(**card), flops=flops, bytes_moved=bytes_moved).seconds


def scaled(values: Mapping[str, float], factor: float = 1) -> dict[str, float]:
    """With each contender's name as a table spells it."""
    return {SPELLINGS.get(name, name): value * factor for name, value in values.items()}


def length_label(tokens: int) -> str:
    return f"{tokens:,}" if tokens % 1024 else f"{tokens // 1024}k"


def number(value: float | None) -> str:
    """To three figures, or the nearest whole number."""
    return "" if value is None else f"{value:,.{(value < 99.95) + (value < 9.995)}f}"


def _formatted(value: float | None, style: str) -> str:
    return "" if value is None else format(value, style)
