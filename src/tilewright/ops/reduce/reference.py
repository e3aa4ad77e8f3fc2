"""The built-in monoids in plain PyTorch, and the dtypes and identities that the kernels share with them."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

aten = torch.ops.aten  # which stays torch's own when someone patches one of our functions over torch's


class BuiltIn(NamedTuple):
    reduce: Callable[[torch.Tensor, int], torch.Tensor]
    scan: Callable[[torch.Tensor, int], torch.Tensor]
    identity: float


BUILT_INS = {
    "sum": BuiltIn(aten.sum, aten.cumsum, 0),
    "prod": BuiltIn(aten.prod, aten.cumprod, 1),
    "max": BuiltIn(aten.amax, lambda x, dim: aten.cummax(x, dim)[0], -math.inf),
    "min": BuiltIn(aten.amin, lambda x, dim: aten.cummin(x, dim)[0], math.inf),
    "logsumexp": BuiltIn(aten.logsumexp, aten.logcumsumexp, -math.inf),
}


def result_dtype(op: str, dtype: torch.dtype) -> torch.dtype:
    return torch.int64 if op in ("sum", "prod") and not dtype.is_floating_point else dtype


def accumulator_dtype(op: str, dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else result_dtype(op, dtype)


def nearest_in(dtype: torch.dtype, number: float) -> float:
    """An integer type's extremes stand in for the infinities."""
    if dtype.is_floating_point:
        return float(number)
    least, most = (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return int(min(max(number, least), most))


def reduce(x: torch.Tensor, op: str, dim: int, *others: torch.Tensor) -> list[torch.Tensor]:
    built_in, wide = _built_in(op, x), x.to(accumulator_dtype(op, x.dtype))
    if x.shape[dim] == 0:
        wide = wide.new_full((*x.shape[:dim], 1, *x.shape[dim + 1 :]), nearest_in(wide.dtype, built_in.identity))
    return [built_in.reduce(wide, dim).to(result_dtype(op, x.dtype)).contiguous()]


def scan(x: torch.Tensor, op: str, dim: int, *others: torch.Tensor) -> list[torch.Tensor]:
    prefixes = _built_in(op, x).scan(x.to(accumulator_dtype(op, x.dtype)), dim)
    return [prefixes.to(result_dtype(op, x.dtype)).contiguous()]


def _built_in(op: str, x: torch.Tensor) -> BuiltIn:
    if op not in BUILT_INS:
        raise ValueError(
            f"op is a Monoid and x is on {x.device}; its combine needs a GPU, or TRITON_INTERPRET=1 set before Triton "
            "is imported"
        )
    return BUILT_INS[op]
