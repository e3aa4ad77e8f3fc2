"""What every benchmark does alike: head its run, refuse a wrong result, and time small kernels."""

import datetime
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import partial

import torch

from tilewright.bench import machine
from tilewright.bench.table import Run
from tilewright.runtime import timing
from tilewright.runtime.device import gpu_of
from tilewright.runtime.graph import Recorder
from tilewright.runtime.timing import Work

BEYOND_L2 = 2**28  # bytes; a memory-bound kernel takes copies of its input in turn, so that none is found in L2
LARGEST_ERROR = 0.02  # relative; a few roundings of bfloat16


def new_run(benchmark: str, device: torch.device | None = None) -> Run:
    """On the current GPU, unless a device is given."""
    device = device or machine.require_gpu(benchmark)
    return {
        "benchmark": benchmark,
        "date": datetime.date.today().isoformat(),
        "device": machine.device_name(device),
        "gpu": asdict(gpu_of(device)) if device.type == "cuda" else None,
        "versions": machine.versions(),
    }


def require_close(what: str, found: torch.Tensor, expected: torch.Tensor, bound: float = LARGEST_ERROR) -> None:
    """Row by row."""
    error = float(((found - expected).norm(dim=-1) / expected.norm(dim=-1)).max())
    if not error < bound:
        raise AssertionError(f"{what} is wrong by {error:.3g}, so its time would mean nothing")


def replayed_seconds(contenders: Mapping[str, Sequence[Work]], pace: timing.Pace = timing.BURST) -> dict[str, float]:
    """Of one of each contender's calls. A graph leaves out the launches, which take longer than a small kernel."""
    recorder = Recorder(torch.device("cuda", torch.cuda.current_device()))
    seconds = timing.gpu_seconds({name: replayer(recorder, calls) for name, calls in contenders.items()}, pace)
    return {name: seconds[name] / len(calls) for name, calls in contenders.items()}


def replayer(recorder: Recorder, calls: Sequence[Work]) -> Work:
    graph, _ = recorder.capture(partial(_call_each, calls))
    return graph.replay


def _call_each(calls: Sequence[Work]) -> None:
    for call in calls:
        call()
