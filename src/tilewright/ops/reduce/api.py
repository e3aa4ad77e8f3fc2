"""`reduce`, `scan` and `argmax`, with the `Monoid` that users define and the operators beneath them."""

import inspect
import math
import threading
from typing import Any, Literal, overload

import torch

from tilewright.ops import checks
from tilewright.ops.reduce import reference
from tilewright.runtime.registration import Operator

DTYPES = (*checks.NUMBERS, torch.bool)
Number = bool | int | float

# An operator's arguments cannot hold a function, so they hold its name here. A traced graph may look one up at any
# later time, so none is ever removed.
BY_NAME: dict[str, "Monoid"] = {}
# A pair of operators for each number of tensors that a monoid takes.
REDUCE: dict[int, Operator] = {}
SCAN: dict[int, Operator] = {}
_defining = threading.Lock()


class Monoid:
    """An associative `combine` with its `identity`, for `reduce` and `scan`. It need not commute.

    `combine` is a `@triton.jit` function, as `tl.associative_scan` takes it: the parts of the earlier element, then
    those of the later one. With a tuple `identity`, an element has that many parts, each from its own tensor.
    """

    def __init__(self, combine: Any, identity: Number | tuple[Number, ...]) -> None:
        parts = identity if isinstance(identity, tuple) else (identity,)
        if not (hasattr(combine, "arg_names") and inspect.isfunction(getattr(combine, "fn", None))):
            raise TypeError(f"combine is {combine!r}; it must be a @triton.jit function")
        if not parts or not all(isinstance(part, Number) for part in parts):
            raise TypeError(f"identity is {identity!r}; it must be a number or a tuple of numbers")
        if (count := len(combine.arg_names)) != 2 * len(parts):
            raise ValueError(f"combine takes {count} arguments; with identity {identity} it must take {2 * len(parts)}")
        self.combine, self.identity, self.identity_parts = combine, identity, parts
        self.name = f"{combine.__name__}{parts} at {id(combine):#x}"
        BY_NAME.setdefault(self.name, self)
        _define_operators(len(parts))

    def __repr__(self) -> str:
        return f"Monoid({self.combine.__name__}, {self.identity!r})"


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


def argmax(x: torch.Tensor, dim: int | None = -1, keepdim: bool = False) -> torch.Tensor:
    """The index of the first maximum along `dim`, or in all of x if it is None. NaN counts as largest."""
    checks.require_tensor("x", x, checks.NUMBERS)
    rows, axis = (x.flatten(), 0) if dim is None else checks.with_axis(x, dim)
    if rows.shape[axis] == 0:
        raise ValueError(f"x has shape {tuple(x.shape)}; axis {dim} must not be empty")
    indices = ARGMAX(rows.detach().movedim(axis, -1))
    if keepdim:
        return indices.view([1 if dim is None or i == axis else size for i, size in enumerate(x.shape)])
    return indices


def _apply(operators: dict[int, Operator], parts: Tensors, op: Op, dim: int) -> list[torch.Tensor]:
    first, axis = checks.with_axis(parts[0], dim)
    others = [checks.with_axis(part, dim)[0] for part in parts[1:]]
    return operators[len(parts)](first, op if isinstance(op, str) else op.name, axis, *others)


def _parts(x: Any, op: Op) -> Tensors:
    """The tensors of x, checked against what `op` takes."""
    if not isinstance(op, str | Monoid):
        raise TypeError(f"op must be a name or a tilewright.Monoid, not {type(op).__name__}")
    if isinstance(op, str) and op not in reference.BUILT_INS:
        raise ValueError(
            f"op is {op!r}; it must be a tilewright.Monoid or one of {', '.join(map(repr, reference.BUILT_INS))}"
        )
    if isinstance(op, str):
        checks.require_tensor("x", x, (*checks.FLOATS, torch.float64) if op == "logsumexp" else DTYPES)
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
        checks.require_tensor(name, part, DTYPES)
        checks.require_beside(name, part, names[0], parts[0], DTYPES)
        checks.require_same_shape(name, part, names[0], parts[0])
        if not part.is_floating_point() and not _holds(part.dtype, identity):
            raise ValueError(f"{name} has dtype {part.dtype}; it must have one that holds the identity {identity}")
    return parts


def _holds(dtype: torch.dtype, number: float) -> bool:
    return abs(number) == math.inf or (number == number and reference.nearest_in(dtype, number) == number)


def _define_operators(parts: int) -> None:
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


_define_operators(1)
ARGMAX = Operator(
    "argmax(Tensor x) -> Tensor",
    outputs=lambda x: x.new_empty(x.shape[:-1], dtype=torch.int64),
    reference=lambda x: torch.ops.aten.argmax.default(x, -1).contiguous(),
    kernel="tilewright.ops.reduce.launcher:argmax",
)
