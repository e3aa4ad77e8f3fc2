"""What tuning returns."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from tilewright.runtime import terminal

SHOWN = 10


@dataclass(frozen=True)
class Timed:
    config: Any
    seconds: float


@dataclass(frozen=True)
class Dropped:
    config: Any
    reason: str  # "name: explanation"


class Ranking(list[Timed]):
    """The candidates that ran and were right, fastest first. Prints as a table."""

    def __init__(self, timed: Iterable[Timed], dropped: list[Dropped], default: Any, path: Path) -> None:
        super().__init__(sorted(timed, key=lambda candidate: candidate.seconds))
        self.dropped, self.default, self.path = dropped, default, path

    def __str__(self) -> str:
        return self.table(SHOWN)

    def table(self, shown: int) -> str:
        """The first few, and the default wherever it came."""
        rows = [
            (
                f"{rank}{' (default)' * (timed.config == self.default)}",
                f"{timed.seconds * 1e6:,.1f}",
                terminal.bar(self[0].seconds, timed.seconds),
                _label(timed.config),
            )
            for rank, timed in enumerate(self, 1)
            if rank <= shown or timed.config == self.default
        ]
        reasons = Counter(dropped.reason.partition(":")[0] for dropped in self.dropped)
        counts = ", ".join(f"{count} by {name}" for name, count in reasons.most_common()) or "none"
        return f"{terminal.table(('rank', 'µs', 'speed', 'config'), rows)}\nTimed {len(self)}; dropped {counts}."


def _label(config: Any) -> str:
    """As it would be typed in Python."""
    fields = asdict(config)
    return f"{type(config).__name__}({', '.join(map(str, fields.values()))})" if len(fields) > 4 else str(config)
