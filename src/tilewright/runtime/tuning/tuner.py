"""Prunes, compiles, checks and times an op's candidates, and stores the winner."""

import functools
import logging
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from tilewright.runtime import terminal, timing
from tilewright.runtime.device import reserve_sms
from tilewright.runtime.graph import Graphs
from tilewright.runtime.registration import intercept
from tilewright.runtime.tuning import store
from tilewright.runtime.tuning.tunable import Config, Tunable, reported_spills

PACE = timing.Pace(run_seconds=0.004, rest_seconds=0.02, rounds=3)
MOST_LAUNCHES = 32  # in a graph
SHORT_SECONDS = 200e-6
SHOWN = 10
log = logging.getLogger("tilewright")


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

    def __init__(self, timed: Iterable[Timed], dropped: list[Dropped], default: Any, path: Path | None) -> None:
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


def tune(op: Callable[..., Any], /, *arguments: Any, **options: Any) -> Ranking:
    """Finds the fastest config for `op(*arguments, **options)` and stores it; later calls like this one use it."""
    if options.get("config") is not None:
        raise ValueError("config pins a kernel, which leaves nothing to tune; leave it out")
    operator, operator_arguments = intercept(op, *arguments, **options)
    device = operator_arguments[0].device
    if device.type != "cuda":
        raise ValueError(f"the tensors are on {device}; tuning times kernels, so they must be on a GPU")
    if operator_arguments[0].numel() == 0:
        raise ValueError("the first tensor is empty, so there is nothing to time")
    tunable = operator.implementation(operator_arguments[0])
    if not isinstance(tunable, Tunable):
        raise ValueError(f"{operator.name} has one config only, so there is nothing to tune")
    with torch.cuda.device(device), torch.no_grad(), reserve_sms(0):
        return search(tunable, tunable.describe(*operator_arguments), _time_by_replay)


def search(tunable: Tunable, call: Any, time: Callable[[Tunable, Any, list[Config]], dict[Config, float]]) -> Ranking:
    store.require_writable(tunable.key(call))
    default = tunable.default(call)
    others = [config for config in tunable.candidates(call) if config != default]
    dropped: list[Dropped] = []

    def survivors(configs: Sequence[Config], reasons: Any) -> list[Config]:
        verdicts = list(zip(configs, reasons, strict=True))
        dropped.extend(Dropped(config, reason) for config, reason in verdicts if reason)
        return [config for config, reason in verdicts if not reason]

    others = survivors(others, (tunable.pruned(call, config) for config in others))
    log.warning("Tuning %s: compiling and timing %d candidates", tunable.name, 1 + len(others))
    with _unannounced_compiles(), _compiling_threads(call[0].device) as pool:
        expected = _as_list(tunable.run(call, default))
        failures = pool.map(functools.partial(_compile, tunable, call), others)
        others = survivors(others, terminal.progress(failures, "Compiling", len(others)))
    others = survivors(others, (_check(tunable.run(call, config), expected) for config in others))

    seconds = time(tunable, call, [default, *others])
    best = min(seconds, key=seconds.__getitem__)
    path = tunable.keep(call, best, seconds[best])
    return Ranking(map(Timed, seconds, seconds.values()), dropped=dropped, default=default, path=path)


def _compile(tunable: Tunable, call: Any, config: Config) -> str | None:
    """By running it once."""
    try:
        with reported_spills() as heard:
            _spoil(tunable.run(call, config))
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # the compilers' and the driver's errors share no other base
        return f"failure: {error}"
    return f"spill: {max(heard):,} bytes a thread" if heard else None


def _check(result: Any, expected: list[torch.Tensor]) -> str | None:
    """Compares with the default config's result, row by row."""
    wrong = not all(map(_agree, _as_list(result), expected))
    _spoil(result)
    return "wrong-result: it disagrees with the default config" if wrong else None


def _agree(found: torch.Tensor, expected: torch.Tensor) -> bool:
    if not expected.is_floating_point():
        return torch.equal(found, expected)
    # Two right answers differ by their roundings and, in float32, by the order of their sums.
    tolerance = max(2 * torch.finfo(expected.dtype).eps, 1e-5)
    same = (found == expected) | (found.isnan() & expected.isnan())
    error = (found.float() - expected).masked_fill_(same, 0).norm(dim=-1)
    size = expected.float().nan_to_num(0, 0, 0).norm(dim=-1)
    return bool((error <= tolerance * size).all())


def _spoil(result: Any) -> None:
    """The next candidate gets this memory, and must not pass on what was left in it."""
    for tensor in _as_list(result):
        tensor.fill_(torch.nan if tensor.is_floating_point() else -1)


def _time_by_replay(tunable: Tunable, call: Any, configs: list[Config]) -> dict[Config, float]:
    """A graph leaves out the host's time, and copies of the tensors that together exceed L2 leave out its help."""
    tensors = [argument for argument in call if isinstance(argument, torch.Tensor)]
    storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage() for tensor in tensors}
    enough = -(-2 * torch.cuda.get_device_properties().L2_cache_size // sum(tensor.nbytes for tensor in tensors))
    affordable = torch.cuda.mem_get_info()[0] // 4 // sum(storage.nbytes() for storage in storages.values())
    calls = [call, *(_copy(call, storages) for _ in range(min(enough, affordable, MOST_LAUNCHES) - 1))]
    if timing.time_on_gpu(lambda: tunable.run(call, configs[0]), calls=2) < SHORT_SECONDS:
        calls *= MOST_LAUNCHES // len(calls)  # or the replay's own launch would be what is timed

    def run_each(config: Config) -> None:
        for one in calls:
            tunable.run(one, config)

    graphs = Graphs(call[0].device)  # each is captured by its first run, which is never timed
    replays = {config: functools.partial(graphs.run, config, run_each, config) for config in configs}
    seconds = timing.gpu_seconds(replays, PACE, doing="Timing")
    return {config: taken / len(calls) for config, taken in seconds.items()}


def _copy(call: Any, storages: dict[int, torch.UntypedStorage]) -> Any:
    """Whole storages are copied, so that views keep their strides, alignment and overlaps."""
    copies = {address: storage.clone() for address, storage in storages.items()}

    def moved(x: torch.Tensor) -> torch.Tensor:
        return x.new_empty(0).set_(copies[x.untyped_storage().data_ptr()], x.storage_offset(), x.shape, x.stride())

    return call._make(moved(argument) if isinstance(argument, torch.Tensor) else argument for argument in call)


def _as_list(result: Any) -> list[torch.Tensor]:
    return [result] if isinstance(result, torch.Tensor) else list(result)


@contextmanager
def _compiling_threads(device: torch.device) -> Iterator[ThreadPoolExecutor]:
    # Waiting for the device gives a thread its context, and is right besides: each launches on its default stream.
    enter = functools.partial(torch.cuda.synchronize, device) if device.type == "cuda" else None
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, 16), initializer=enter)
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)  # so that Ctrl-C does not wait for the queue


@contextmanager
def _unannounced_compiles() -> Iterator[None]:
    def keep(record: logging.LogRecord) -> bool:
        return not str(record.msg).startswith("Compiling")

    log.addFilter(keep)
    try:
        yield
    finally:
        log.removeFilter(keep)
