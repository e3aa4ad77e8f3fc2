"""What an op hands the tuner, and how its calls come by their config: a stored winner, or else its default."""

import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from tilewright.runtime import cache
from tilewright.runtime.device import gpu_of
from tilewright.runtime.explanation import Explanation
from tilewright.runtime.tuning import store

Config = Any  # a frozen dataclass
Bucket = dict[str, Any]
MOST_BUCKETS = 4096  # whose winners, or lack of one, an op remembers


class Tunable(ABC):
    """Calling it launches the op. A `call` is a named tuple of the op's arguments, a tensor first."""

    def __init__(self, name: str, call_type: Callable[..., Any], sources: Sequence[Path]) -> None:
        self.name, self.describe, self._sources = name, call_type, sources
        self._winners: dict[tuple[Any, ...], Config | None] = {}

    @abstractmethod
    def bucket(self, call: Any) -> Bucket:
        """Plain data that calls share when one config suits them all. It must settle which candidates can run."""

    @abstractmethod
    def default(self, call: Any) -> Config: ...

    @abstractmethod
    def candidates(self, call: Any) -> Sequence[Config]: ...

    @abstractmethod
    def run(self, call: Any, config: Config) -> Any: ...

    def pruned(self, call: Any, config: Config) -> str | None:
        """Why a candidate is not worth compiling, as "name: reason", if it is not."""
        return None

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        call = self.describe(*arguments, **keywords)
        return self.run(call, self.choose(call))

    def choose(self, call: Any) -> Config:
        return self._winner(call) or self.default(call)

    def explain(self, call: Any) -> Explanation:
        return Explanation(self.name, self.choose(call), (self.origin(call),))

    def origin(self, call: Any) -> str:
        """Of the config that a call takes when none is pinned."""
        if self._winner(call):
            return f"the config won when such a call was tuned ({self.key(call).path})"
        return "the config is the default for these shapes; tw.tune may find a faster one"

    def forget(self) -> None:
        """Makes later calls look in the store again."""
        self._winners = {}

    def key(self, call: Any) -> store.Key:
        return store.Key(self.name, gpu_of(call[0].device).name, self._source_digest, self.bucket(call))

    @functools.cached_property
    def _source_digest(self) -> str:
        return cache.digest([path.read_bytes() for path in self._sources])

    def _winner(self, call: Any) -> Config | None:
        seen = (call[0].device, *self.bucket(call).values())
        winners = self._winners  # which another thread may replace, but never empties
        if seen not in winners:
            if len(winners) >= MOST_BUCKETS:
                winners = self._winners = {}
            winners[seen] = self._stored_winner(call)
        return winners[seen]

    def _stored_winner(self, call: Any) -> Config | None:
        """Matched against the candidates, so that no file can make a call take a config that it must not."""
        stored = store.load(self.key(call))
        if stored is None:
            return None
        for config in (self.default(call), *self.candidates(call)):
            if as_data(config) == stored and not self.pruned(call, config):
                return config
        store.log.warning("Ignoring %s, whose config cannot serve this call.", self.key(call).path)
        return None


def as_data(config: Config) -> dict[str, Any]:
    fields = {name: value if isinstance(value, int) else str(value) for name, value in asdict(config).items()}
    return {"kind": type(config).__name__, **fields}


def rounded(size: int) -> int:
    """Up to a power of two."""
    return 1 << max(size - 1, 0).bit_length()


@dataclass(frozen=True)
class Blocking:
    elements: int  # that a program takes at a time
    warps: int


class RowTunable(Tunable):
    """For the kernels that go once through the rows of their first argument, and have only their blocking to choose."""

    def __init__(
        self,
        name: str,
        call_type: Callable[..., Any],
        run: Callable[[Any, Blocking], Any],
        default: Callable[[Any], Blocking],
    ) -> None:
        super().__init__(name, call_type, [Path(run.__code__.co_filename)])
        self._run, self._default = run, default

    def bucket(self, call: Any) -> Bucket:
        x = call[0]
        return {"dtype": str(x.dtype), "rows": rounded(x.shape[:-1].numel()), "width": rounded(x.shape[-1])}

    def default(self, call: Any) -> Blocking:
        return self._default(call)

    def candidates(self, call: Any) -> list[Blocking]:
        shapes = itertools.product((256, 512, 1024, 2048, 4096, 8192), (1, 2, 4, 8, 16))
        return [Blocking(elements, warps) for elements, warps in shapes if 4 <= elements // (32 * warps) <= 32]

    def run(self, call: Any, config: Blocking) -> Any:
        return self._run(call, config)
