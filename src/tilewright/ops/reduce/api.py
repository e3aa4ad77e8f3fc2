import math
from typing import Any, Literal, overload

import torch

from tilewright.ops import axes, checks
from tilewright.ops.reduce.monoid import Monoid
from tilewright.ops.reduce.operators import REDUCE, SCAN
from tilewright.ops.reduce.reference import BUILT_INS, nearest_in
from tilewright.runtime.registration import Operator

Op = Literal["sum", "prod", "max", "min", "logsumexp"] | Monoid
Tensors = tuple[torch.Tensor, ...]


@overload
def reduce(x: torch.Tensor, op: Op, dim: int = ...) -> torch.Tensor: ...
@overload
def reduce(x: Tensors, op: Monoid, dim: int = ...) -> Tensors: ...
def reduce(x: torch.Tensor | Tensors, op: Op, dim: int = -1) -> torch.Tensor | Tensors:
    """Combines the elements along `dim`, which the result lacks. An empty axis gives the identity."""
    results = _apply(REDUCE, _parts(x, op), op, dim)
    return results[0] if isinstance(x, torch.Tensor) else tuple(results)


@overload
def scan(x: torch.Tensor, op: Op, dim: int = ...) -> torch.Tensor: ...
@overload
def scan(x: Tensors, op: Monoid, dim: int = ...) -> Tensors: ...
def scan(x: torch.Tensor | Tensors, op: Op, dim: int = -1) -> torch.Tensor | Tensors:
    """Each element combined with all those before it along `dim`."""
    parts = _parts(x, op)
    results = _apply(SCAN, parts, op, dim)
    if parts[0].dim() == 0:
        results = [result.squeeze() for result in results]
    return results[0] if isinstance(x, torch.Tensor) else tuple(results)


def _apply(operators: dict[int, Operator], parts: Tensors, op: Op, dim: int) -> list[torch.Tensor]:
    first, *others = (axes.with_an_axis(part) for part in parts)
    return operators[len(parts)](first, op if isinstance(op, str) else op.name, axes.checked(first, dim), *others)


def _parts(x: Any, op: Op) -> Tensors:
    """The tensors of x, checked against what `op` takes."""
    if not isinstance(op, str | Monoid):
        raise TypeError(f"op must be a name or a tilewright.Monoid, not {type(op).__name__}")
    if isinstance(op, str) and op not in BUILT_INS:
        raise ValueError(f"op is {op!r}; it must be a tilewright.Monoid or one of {', '.join(map(repr, BUILT_INS))}")
    if isinstance(op, str):
        checks.require_tensor("x", x, axes.FLOATS if op == "logsumexp" else axes.DTYPES)
        return (x,)
    count = len(op.identity_parts)
    parts: Tensors
    if not isinstance(op.identity, tuple):
        names, parts = ["x"], (x,)
    elif isinstance(x, tuple | list) and len(x) == count:
        names, parts = [f"x[{i}]" for i in range(count)], tuple(x)
    else:
        found = f"{len(x)}" if isinstance(x, tuple | list) else f"a {type(x).__name__}"
        raise TypeError(f"x must be a tuple of {count} tensors, one for each part of the identity, not {found}")
    for name, part, identity in zip(names, parts, op.identity_parts, strict=True):
        checks.require_tensor(name, part, axes.DTYPES)
        checks.require_beside(name, part, names[0], parts[0], axes.DTYPES)
        checks.require_same_shape(name, part, names[0], parts[0])
        if not part.is_floating_point() and not _holds(part.dtype, identity):
            raise ValueError(f"{name} has dtype {part.dtype}; it must have one that holds the identity {identity}")
    return parts


def _holds(dtype: torch.dtype, number: float) -> bool:
    return abs(number) == math.inf or (number == number and nearest_in(dtype, number) == number)
