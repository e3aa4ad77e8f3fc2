"""The four projections of an 8B model for a small batch, plain beside cuBLAS, and quantized."""

import copy
from collections.abc import Iterator
from functools import partial
from typing import Annotated, Any

import torch
import torch.nn.functional as F
import typer

import tilewright as tw
from tilewright.bench.method import BEYOND_L2, new_run, replayed_seconds, require_close
from tilewright.bench.table import MICROSECONDS, Run, Suite, Table, timed_row
from tilewright.runtime.terminal import progress
from tilewright.runtime.timing import Pace

SUITE: Suite = {"linear": {}}
PROJECTIONS = [(4096, 6144), (4096, 4096), (4096, 28672), (14336, 4096)]  # in and out
ROWS = [1, 3, 8, 16, 32, 64]
FORMATS = ("fp8", "int4")
PACE = Pace(run_seconds=0.004, rest_seconds=0.01, rounds=5)


def measure(
    rows: Annotated[list[int] | None, typer.Option(min=1, help="Of x. May repeat.  [default: 1 to 64]")] = None,
) -> Run:
    run = new_run("linear")
    return run | {"cases": [case for shape in progress(PROJECTIONS, "Timing") for case in _time(*shape, rows or ROWS)]}


def tables(run: Run) -> Iterator[Table]:
    """The ratio and the roofline are bfloat16's."""
    rows = [timed_row(run, case["case"], case["seconds"], bytes_moved=case["bytes_moved"]) for case in run["cases"]]
    yield Table("linear", "Linear layers: in x out, and rows", MICROSECONDS, rows, ("bfloat16", *FORMATS))


def _time(width: int, features: int, counts: list[int]) -> Iterator[dict[str, Any]]:
    plain = torch.randn(features, width, device="cuda", dtype=torch.bfloat16)
    weights: dict[str, Any] = {"bfloat16": plain} | {format: tw.quantize(plain, format) for format in FORMATS}
    copies = {name: [copy.deepcopy(one) for _ in range(BEYOND_L2 // one.nbytes + 1)] for name, one in weights.items()}
    for count in counts:
        x, case = torch.randn(count, width, device="cuda", dtype=plain.dtype), f"{width:,} x {features:,}, {count}"
        for name, weight in weights.items():
            values = weight if weight is plain else weight.dequantize(x.dtype)
            require_close(f"{case} in {name}", tw.linear(x, weight), F.linear(x, values))
        contenders = {name: [partial(tw.linear, x, weight) for weight in each] for name, each in copies.items()}
        contenders["cuBLAS"] = [partial(F.linear, x, weight) for weight in copies["bfloat16"]]
        yield {"case": case, "bytes_moved": plain.nbytes, "seconds": replayed_seconds(contenders, PACE)}
