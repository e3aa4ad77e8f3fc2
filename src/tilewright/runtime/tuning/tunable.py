"""What an op hands the tuner, how a call gets its config (a stored winner, or else the default), and `explain`."""

import functools
import inspect
import itertools
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from tilewright.runtime import cache
from tilewright.runtime.device import gpu_of
from tilewright.runtime.registration import intercept
from tilewright.runtime.tuning import store

Config = Any  # a frozen dataclass; the store records its class name and its fields
Bucket = dict[str, Any]
MOST_BUCKETS = 4096  # whose winners, or lack of one, an op remembers
PACKAGE = Path(__file__).parents[2]
_spills: ContextVar[list[int] | None] = ContextVar("spills", default=None)


@dataclass(frozen=True)
class Explanation:
    kernel: str
    config: Any  # None if the kernel has nothing to choose
    reasons: tuple[str, ...]

    def __str__(self) -> str:
        heading = self.kernel if self.config is None else f"{self.kernel}, with {self.config}"
        return "\n".join([heading, *(f"  - {reason}" for reason in self.reasons)])


def explain(op: Callable[..., Any], /, *arguments: Any, **options: Any) -> Explanation:
    """For `op(*arguments, **options)`. The arguments are checked, but the op is not run."""
    operator, operator_arguments = intercept(op, *arguments, **options)
    first = operator_arguments[0]
    if not operator.takes_kernel(first):
        return Explanation("reference", None, (f"the tensors are on {first.device}, where plain PyTorch serves them",))
    implementation: Any = operator.implementation(first)
    if not hasattr(implementation, "explain"):
        return Explanation(operator.name, None, ("it is this op's only kernel, and has one config",))
    return implementation.explain(implementation.describe(*operator_arguments))


class Winner(NamedTuple):
    config: Config
    record: store.Record


class Tunable(ABC):
    """Calling it launches the op. A `call` is a named tuple of the op's arguments, a tensor first."""

    def __init__(self, name: str, describe: Callable[..., Any]) -> None:
        self.name, self.describe = name, describe
        self._folder = Path(inspect.getfile(type(self))).parent
        self._records: list[store.Record] | None = None
        self._unsaved: list[store.Record] = []
        self._winners: dict[tuple[Any, ...], Winner | None] = {}

    @abstractmethod
    def bucket(self, call: Any) -> Bucket:
        """Plain data that calls share when one config suits them all. It must settle which configs can run.

        Stored winners are found by it, so a changed key or value loses users' tuning.
        """

    @abstractmethod
    def default(self, call: Any) -> Config: ...

    @abstractmethod
    def candidates(self, call: Any) -> Sequence[Config]: ...

    @abstractmethod
    def run(self, call: Any, config: Config) -> Any: ...

    def pruned(self, call: Any, config: Config) -> str | None:
        """Why a candidate is not worth compiling, as "name: reason", if it is not."""
        return None

    def is_legal(self, call: Any, config: Config) -> bool:
        """Whether a stored config can run this call. Override it if the search leaves out legal configs."""
        return config in self.candidates(call) and not self.pruned(call, config)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        call = self.describe(*arguments, **keywords)
        return self.run(call, self.choose(call))

    def choose(self, call: Any) -> Config:
        winner = self._winner(call)
        return winner.config if winner else self.default(call)

    def explain(self, call: Any) -> Explanation:
        return Explanation(self.name, self.choose(call), (self.origin(call),))

    def origin(self, call: Any) -> str:
        """Of the config that a call takes when none is pinned."""
        winner = self._winner(call)
        if winner is None:
            return "the config is the default for these shapes; tw.tune may find a faster one"
        where = winner.record.path or "not stored"
        if winner.record.key.source == self._source_digest:
            return f"the config won when such a call was tuned ({where})"
        return f"the config won when such a call was tuned on an older kernel ({where}); tw.tune may find a faster one"

    def key(self, call: Any) -> store.Key:
        gpu = gpu_of(call[0].device).name
        return store.Key(op=self.name, gpu=gpu, source=self._source_digest, bucket=self.bucket(call))

    def keep(self, call: Any, config: Config, seconds: float) -> Path | None:
        """Makes `config` the winner for calls like this one. Returns its file, if it could be stored."""
        record = store.Record(key := self.key(call), as_data(config), key.path)
        self._unsaved = [other for other in self._unsaved if other.key != key]
        try:
            store.save(key, record.config, seconds)
        except OSError as error:
            store.log.warning("Cannot store the winner, %s (%s); only this process will use it.", config, error)
            self._unsaved.append(record := replace(record, path=None))
        self.forget()
        return record.path

    def forget(self) -> None:
        """Makes later calls look in the store again."""
        self._records, self._winners = None, {}

    @functools.cached_property
    def _source_digest(self) -> str:
        return cache.digest([path.read_bytes() for path in kernel_sources(self._folder)])

    def _winner(self, call: Any) -> Winner | None:
        seen = (call[0].device, *self.bucket(call).values())
        winners = self._winners  # which another thread may replace, but never empties
        if seen not in winners:
            if len(winners) >= MOST_BUCKETS:
                winners = self._winners = {}
            winners[seen] = self._stored_winner(call)
        return winners[seen]

    def _stored_winner(self, call: Any) -> Winner | None:
        """The one for today's kernel if there is one, or else the newest that is still legal."""
        if (records := self._records) is None:
            records = self._records = self._unsaved + store.load(self.name)
        wanted = gpu_of(call[0].device).name, self.bucket(call)
        matching = [record for record in records if (record.key.gpu, record.key.bucket) == wanted]
        for record in sorted(matching, key=lambda record: record.key.source != self._source_digest):
            default = self.default(call)
            config = _from_data(record.config, [default, *self.candidates(call)])
            if config is not None and (config == default or self.is_legal(call, config)):
                return Winner(config, record)
            store.log.warning("Ignoring %s, whose config cannot serve this call.", record.path)
        return None


def kernel_sources(folder: Path) -> list[Path]:
    """All the code in an op's folder and in those of the ops that it imports, and the device code that ops share."""
    ops, folders = PACKAGE / "ops", [folder]
    sources = {*ops.glob("*.py"), *PACKAGE.glob("**/include/**/*.cuh")}
    sources |= {path for path in PACKAGE.glob("runtime/*.py") if b"@triton.jit" in path.read_bytes()}
    for current in folders:  # which grows
        found = [path for path in current.rglob("*") if path.suffix in (".py", ".cu", ".cuh")]
        names = re.findall(r"tilewright\.ops\.(\w+)", "".join(path.read_text(encoding="utf-8") for path in found))
        folders += {ops / name for name in names}.difference(folders)
        sources.update(found)
    return sorted(sources)


def as_data(config: Config) -> dict[str, Any]:
    fields = {name: value if isinstance(value, int) else str(value) for name, value in asdict(config).items()}
    return {"kind": type(config).__name__, **fields}


def _from_data(data: dict[str, Any], examples: Sequence[Config]) -> Config | None:
    """Undoes `as_data`, by changing the fields of the first example of the same class."""
    for example in examples:
        if type(example).__name__ == data.get("kind"):
            known = as_data(example)
            changes = {name: value for name, value in data.items() if value != known.get(name)}
            if all(type(value) is type(getattr(example, name, None)) for name, value in changes.items()):
                with suppress(TypeError, ValueError):  # the class refuses the values
                    return replace(example, **changes)
    return None


def report_spills(spill_bytes: int | None) -> None:
    """Launchers call it, so that the tuner hears of spills in whichever kernels a candidate turns out to launch."""
    if spill_bytes and (heard := _spills.get()) is not None:
        heard.append(spill_bytes)


@contextmanager
def reported_spills() -> Iterator[list[int]]:
    heard: list[int] = []
    token = _spills.set(heard)
    try:
        yield heard
    finally:
        _spills.reset(token)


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
        describe: Callable[..., Any],
        run: Callable[[Any, Blocking], Any],
        default: Callable[[Any], Blocking],
    ) -> None:
        super().__init__(name, describe)
        self._folder = Path(inspect.getfile(run)).parent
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
