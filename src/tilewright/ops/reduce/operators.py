"""`reduce` and `scan` as torch operators: a pair for each number of tensors that a monoid takes."""

import threading

import torch

from tilewright.ops.reduce import reference
from tilewright.runtime.registration import Operator

REDUCE: dict[int, Operator] = {}
SCAN: dict[int, Operator] = {}
_defining = threading.Lock()


def define(parts: int) -> None:
    others = "".join(f", Tensor x{part}" for part in range(1, parts))
    signature = f"{f'_{parts}' if others else ''}(Tensor x, str op, int dim{others}) -> Tensor[]"
    kernels = "tilewright.ops.reduce.launcher"
    with _defining:
        if parts not in REDUCE:
            REDUCE[parts] = Operator(
                f"reduce{signature}", outputs=new_totals, reference=reference.reduce, kernel=f"{kernels}:reduce"
            )
            SCAN[parts] = Operator(
                f"scan{signature}", outputs=new_prefixes, reference=reference.scan, kernel=f"{kernels}:scan"
            )


def new_totals(x: torch.Tensor, op: str, dim: int, *others: torch.Tensor) -> list[torch.Tensor]:
    shape = (*x.shape[:dim], *x.shape[dim + 1 :])
    return [part.new_empty(shape, dtype=reference.result_dtype(op, part.dtype)) for part in (x, *others)]


def new_prefixes(x: torch.Tensor, op: str, dim: int, *others: torch.Tensor) -> list[torch.Tensor]:
    return [part.new_empty(x.shape, dtype=reference.result_dtype(op, part.dtype)) for part in (x, *others)]


define(1)
