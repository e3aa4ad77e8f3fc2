"""The four projections of an 8B model for a small batch, plain beside cuBLAS, and quantized beside vLLM's kernels."""

import copy
from collections.abc import Iterator
from functools import partial
from typing import Annotated, Any

import torch
import torch.nn.functional as F
import typer

import tilewright as tw
from tilewright.bench import vllm_kernels
from tilewright.bench.method import BEYOND_L2, LARGEST_ERROR, new_run, replayed_seconds, require_close
from tilewright.bench.table import MICROSECONDS, OURS, Run, Suite, Table, timed_row
from tilewright.bench.vllm_kernels import Projection
from tilewright.ops.linear.rounding import round_to_nearest
from tilewright.runtime.terminal import progress
from tilewright.runtime.timing import Pace

SUITE: Suite = {"linear": {}}
PROJECTIONS = [(4096, 6144), (4096, 4096), (4096, 28672), (14336, 4096)]  # in and out
ROWS = [1, 3, 8, 16, 32, 64]
FORMATS = ("fp8", "int4")
PACE = Pace(run_seconds=0.002, rest_seconds=0.004, rounds=5)
LARGEST_FP8_ERROR = 0.05  # of a kernel that rounds x to FP8 too


def measure(
    rows: Annotated[list[int] | None, typer.Option(min=1, help="Of x. May repeat.  [default: 1 to 64]")] = None,
) -> Run:
    run = new_run("linear")
    return run | {"cases": [case for shape in progress(PROJECTIONS, "Timing") for case in _time(*shape, rows or ROWS)]}


def tables(run: Run) -> Iterator[Table]:
    """The ratio and the roofline are bfloat16's."""
    rows = [timed_row(run, case["case"], case["seconds"], bytes_moved=case["bytes_moved"]) for case in run["cases"]]
    yield Table("linear", "Linear layers: in x out, and rows", MICROSECONDS, rows, ("bfloat16", *FORMATS))
    for case in run["cases"]:
        for format, found in case.get("beside_peers", {}).items():
            row = timed_row(run, case["case"], found["seconds"], bytes_moved=found["bytes_moved"])
            yield Table(f"linear-{format}", f"Linear layers in {format}", MICROSECONDS, [row])


def _time(width: int, features: int, counts: list[int]) -> Iterator[dict[str, Any]]:
    plain = torch.randn(features, width, device="cuda", dtype=torch.bfloat16)
    # As GPTQ leaves it, without zero points, which the peers then need not read.
    quantized = {"fp8": tw.quantize(plain, "fp8"), "int4": round_to_nearest(plain, "int4", 128, symmetric=True)}
    values = {"bfloat16": plain} | {format: weight.dequantize(plain.dtype) for format, weight in quantized.items()}
    peers = {format: vllm_kernels.projections(weight, plain.dtype) for format, weight in quantized.items()}
    kernels = {"bfloat16": {"bfloat16": Projection((plain,), tw.linear), "cuBLAS": Projection((plain,), F.linear)}}
    kernels |= {format: {format: Projection((quantized[format],), tw.linear)} | peers[format] for format in FORMATS}
    copies = {name: _beyond_l2(kernel.weight) for each in kernels.values() for name, kernel in each.items()}
    for count in counts:
        x, case = torch.randn(count, width, device="cuda", dtype=plain.dtype), f"{width:,} x {features:,}, {count}"
        contenders = {}
        for format, each in kernels.items():
            for name, (weight, product, prepare) in each.items():
                inputs = prepare(x)
                bound = LARGEST_ERROR if inputs[0].dtype == x.dtype else LARGEST_FP8_ERROR
                require_close(f"{name} on {case}", product(*inputs, *weight), F.linear(x, values[format]), bound)
                contenders[name] = [partial(product, *inputs, *weight) for weight in copies[name]]
        seconds = replayed_seconds(contenders, PACE)
        beside_peers = {
            format: {
                "bytes_moved": quantized[format].nbytes,
                "seconds": {OURS: seconds[format]} | {name: seconds.pop(name) for name in peers[format]},
            }
            for format in FORMATS
            if peers[format]
        }
        yield {"case": case, "bytes_moved": plain.nbytes, "seconds": seconds, "beside_peers": beside_peers}


def _beyond_l2(weight: tuple[Any, ...]) -> list[tuple[Any, ...]]:
    return [copy.deepcopy(weight) for _ in range(BEYOND_L2 // sum(part.nbytes for part in weight) + 1)]
