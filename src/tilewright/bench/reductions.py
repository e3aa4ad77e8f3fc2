"""Reductions, scans and sorts of float32 rows, beside torch's."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from tilewright.bench.replay import BEYOND_L2, replayed_seconds
from tilewright.bench.small_ops import VOCABULARY
from tilewright.ops.argmax.api import argmax
from tilewright.ops.reduce.api import reduce, scan
from tilewright.ops.sort.api import sort
from tilewright.ops.topk.api import topk

Function = Callable[[torch.Tensor], Any]

LONG_AND_SHORT = [(1, 2**25), (2**19, 64)]
SORTED = [(4096, 256), (4096, 1024), (1024, 4096), (256, 16384), (1, 2**16), (16, 2**18), (16, 2**19)]
CASES: dict[str, tuple[Function, Function, list[tuple[int, int]]]] = {  # ours, torch's, shapes
    "argmax": (argmax, partial(torch.argmax, dim=-1), [(1, VOCABULARY), (64, VOCABULARY)]),
    "top-50": (lambda x: topk(x, 50).values, lambda x: x.topk(50).values, [(1, VOCABULARY), (64, VOCABULARY)]),
    "sort": (sort, partial(torch.sort, stable=True), SORTED),
    "reduce sum": (partial(reduce, op="sum"), partial(torch.sum, dim=-1), LONG_AND_SHORT),
    "reduce logsumexp": (partial(reduce, op="logsumexp"), partial(torch.logsumexp, dim=-1), LONG_AND_SHORT),
    "scan sum": (partial(scan, op="sum"), partial(torch.cumsum, dim=-1), LONG_AND_SHORT),
}
MOST_COPIES = 128


def measure() -> list[dict[str, Any]]:
    return [_measure(name, ours, theirs, shape) for name, (ours, theirs, shapes) in CASES.items() for shape in shapes]


def _measure(name: str, ours: Function, theirs: Function, shape: tuple[int, int]) -> dict[str, Any]:
    case = f"{name} {shape[0]}x{shape[1]}"
    copies = min(max(BEYOND_L2 // (4 * shape[0] * shape[1]), 2), MOST_COPIES)
    inputs = torch.randn(copies, *shape, device="cuda") + 1  # so that no sum cancels
    results = ours(inputs[0])
    torch.testing.assert_close(
        results, theirs(inputs[0].double()), rtol=1e-5, atol=1e-5, check_dtype=False, msg=f"{case} is wrong"
    )
    contenders = {"tilewright": ours, "torch": theirs}
    seconds = replayed_seconds({who: [partial(function, x) for x in inputs] for who, function in contenders.items()})
    moved = inputs[0].nbytes + sum(result.nbytes for result in (results if isinstance(results, tuple) else [results]))
    return {"case": case, "group": "reductions", "bytes_moved": moved, "seconds": seconds}
