import inspect
from typing import Any

from tilewright.ops.reduce import operators

Number = bool | int | float

# An operator's arguments cannot hold a function, so they hold its name here. A traced graph may look one up at any
# later time, so none is ever removed.
BY_NAME: dict[str, "Monoid"] = {}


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
        operators.define(len(parts))

    def __repr__(self) -> str:
        return f"Monoid({self.combine.__name__}, {self.identity!r})"
