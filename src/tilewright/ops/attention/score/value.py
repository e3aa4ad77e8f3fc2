"""What a user's function gets in place of scalars: values that write down what is done to them.

`torch.compile` follows this code into the function, so it is plain Python that never looks at a captured number.
"""

import linecache
import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tilewright.ops.attention.score.operations import OPERATIONS

KINDS = ("bool", "int", "float")  # each is promoted to the later ones
_DTYPES = {"bool": torch.bool, "int": torch.int64, "float": torch.float32}
_LIBRARIES = (str(Path(__file__).parent), str(Path(torch.__file__).parent) + "/")


def refusal(what: str, remedy: str = "") -> NotImplementedError:
    message = f"a score or mask function cannot use {what}{remedy and '; '}{remedy}"
    if not torch.compiler.is_dynamo_compiling():  # which shows the line itself
        frame = sys._getframe()
        while frame.f_back and frame.f_code.co_filename.startswith(_LIBRARIES):
            frame = frame.f_back
        line = linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip()
        message += f"\n  {frame.f_code.co_filename}, line {frame.f_lineno}: {line}"
    return NotImplementedError(message)


def kind_of(x: Any) -> str:
    if isinstance(x, Value):
        return x.kind
    if isinstance(x, Tensor):
        return kind_of_dtype(x.dtype)
    if isinstance(x, (bool, torch.SymBool, np.bool_)):
        return "bool"
    if isinstance(x, (int, torch.SymInt, np.integer)):
        return "int"
    if isinstance(x, (float, torch.SymFloat, np.floating)):
        return "float"
    raise refusal(f"a {type(x).__name__} as a number")


def kind_of_dtype(dtype: torch.dtype) -> str:
    if dtype in (torch.float32, torch.bfloat16, torch.float16, torch.float64):
        return "float"
    if dtype in (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8):
        return "int"
    if dtype != torch.bool:
        raise refusal(f"the dtype {dtype}")
    return "bool"


def common_kind(*operands: Any) -> str:
    kinds = [kind_of(x) for x in operands]
    return "float" if "float" in kinds else "int" if "int" in kinds else "bool"


def values_among(args: Any, kwargs: dict[str, Any]) -> list["Value"]:
    given = [part for x in (*args, *kwargs.values()) for part in (x if isinstance(x, (tuple, list)) else (x,))]
    return [x for x in given if isinstance(x, Value)]


class Graph:
    """Where values write. An operation's operands all come to one kind first."""

    def add(self, name: str, kind: str, operands: list["Value"]) -> "Value":
        raise NotImplementedError

    def capture(self, x: Any, kind: str) -> "Value":
        """A number, or a tensor of one element."""
        raise NotImplementedError

    def load(self, tensor: Tensor, indices: list["Value"]) -> "Value":
        raise NotImplementedError

    def value(self, x: Any, kind: str | None = None) -> "Value":
        if isinstance(x, Row):
            raise refusal("a part of a tensor as a number", "give it an index for each axis")
        value = x if isinstance(x, Value) else self.capture(x, kind_of(x))
        return value if kind is None or kind == value.kind else self.add("cast", kind, [value])

    def apply(self, name: str, *operands: Any) -> "Value":
        operation, condition = OPERATIONS[name], []
        if name == "where":
            condition, operands = [self.value(operands[0], "bool")], operands[1:]
        kind = common_kind(*operands)
        if kind not in operation.kinds:
            if kind == "float":
                raise refusal(f"{name} on floats")
            kind = operation.kinds[0]
        values = condition + [self.value(x, kind) for x in operands]
        return self.add(name, "bool" if operation.compares else kind, values)


class Value:
    """A scalar, with the operators and the elementwise methods of a tensor."""

    shape, ndim, requires_grad = torch.Size(), 0, False
    __array_ufunc__ = None  # so that a NumPy number leaves its operators to ours

    def __init__(self, graph: Any, number: int, kind: str) -> None:
        self.graph, self.number, self.kind = graph, number, kind

    @property
    def dtype(self) -> torch.dtype:
        return _DTYPES[self.kind]

    @property
    def device(self) -> torch.device:
        return self.graph.device

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = function.__name__, kwargs or {}
        if name == "__getitem__" and type(args[1]) is Value and args[1].kind == "int" and args[0].ndim == 1:
            return args[1].graph.load(args[0], [args[1]])  # the commonest, by the shortest way
        graph = values_among(args, kwargs)[0].graph
        if name == "__getitem__":
            indexed = args[0] if isinstance(args[0], Value) else Row(graph, args[0], [None] * args[0].dim())
            return indexed.__getitem__(args[1])
        if name == "where" and function is not torch.where:
            name = "where_self"
        if name not in FUNCTIONS and name not in _SPECIAL:
            raise refusal(name)
        first = graph.value(args[0] if args else kwargs.pop("condition" if name == "where" else "input"))
        return (FUNCTIONS[name] if name in FUNCTIONS else _SPECIAL[name])(first, *args[1:], **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"a scalar has no attribute {name!r}")
        raise refusal(name)

    def __bool__(self) -> bool:
        raise refusal("if, and, or, not, min or max on its arguments", "use torch.where, &, |, ~ or torch.minimum")

    def __hash__(self) -> int:
        raise refusal("an argument as a key of a dict or a set", "index a tensor with it")

    def __index__(self) -> int:
        raise refusal("an argument as a Python int", "it can index a tensor, but not a list or a slice")

    def __float__(self) -> float:
        raise refusal("an argument as a Python float", "use torch's functions in place of math's")

    def __getitem__(self, index: Any) -> "Value":
        raise refusal("an index into a scalar")


class Row(Value):
    """A captured tensor that lacks the indices that are None, as `table[h]` does in `table[h][i]`."""

    def __init__(self, graph: Any, tensor: Tensor, indices: list[Any]) -> None:
        super().__init__(graph, -1, kind_of(tensor))
        self.tensor, self.indices = tensor, indices

    def __getitem__(self, index: Any) -> Value:
        indices, given = list(self.indices), index if isinstance(index, tuple) else (index,)
        open_axes = [axis for axis, x in enumerate(indices) if x is None]
        if given and given[0] is ...:
            given = (slice(None),) * (len(open_axes) - len(given) + 1) + given[1:]
        if len(given) > len(open_axes):
            raise refusal(f"more indices than a tensor's {len(indices)} axes")
        for axis, x in zip(open_axes, given, strict=False):
            if isinstance(x, slice):
                if not (x.start is None and x.stop is None and x.step is None):
                    raise refusal("a slice beside an index", "slice the tensor first")
            elif kind_of(x) != "int":
                raise refusal(f"a {kind_of(x)} as an index", "convert it with .long()")
            else:
                indices[axis] = self.graph.value(x)
        if any(x is None for x in indices):
            return Row(self.graph, self.tensor, indices)
        return self.graph.load(self.tensor, indices)


# The functions below are made of the operations. The first operand of each is a `Value`.


def _unary(name: str) -> Callable[..., Any]:
    return lambda x: x.graph.apply(name, x)


def _binary(name: str) -> Callable[..., Any]:
    kinds, compares = OPERATIONS[name].kinds, OPERATIONS[name].compares

    def apply(x: Any, other: Any) -> Any:
        """A function is traced at every call, so the commonest operands take the shortest way."""
        if type(x) is Value and x.kind in kinds:
            if type(other) is int and x.kind == "int":
                other = x.graph.capture(other, "int")
            if type(other) is Value and other.kind == x.kind:
                return x.graph.add(name, "bool" if compares else x.kind, [x, other])
        return x.graph.apply(name, x, other)

    return apply


_BINARY = {name: _binary(name) for name in OPERATIONS}


def _logical(name: str) -> Callable[..., Any]:
    return lambda x, other: x.graph.apply(name, x.bool(), x.graph.value(other, "bool"))


def _cast(kind: str) -> Callable[..., Any]:
    return lambda x: x.graph.value(x, kind)


def _to(x: Any, *targets: Any, dtype: Any = None, **_: Any) -> Any:
    for target in (*targets, dtype):
        if isinstance(target, (torch.dtype, Value, Tensor)):
            return x.graph.value(x, kind_of_dtype(target if isinstance(target, torch.dtype) else target.dtype))
    return x


def _full(x: Any, fill_value: Any, dtype: Any = None, **_: Any) -> Any:
    return x.graph.value(fill_value, x.kind if dtype is None else kind_of_dtype(dtype))


def _new_full(x: Any, size: Any, fill_value: Any, **options: Any) -> Any:
    if size not in ((), [], (1,), [1], 1):
        raise refusal(f"a new tensor of size {size}")
    return _full(x, fill_value, **options)


def _add(x: Any, other: Any, alpha: Any = None) -> Any:
    other = other if alpha is None else other * alpha
    return _BINARY["or" if x.kind == "bool" == kind_of(other) else "add"](x, other)


def _sub(x: Any, other: Any, alpha: Any = None) -> Any:
    return _BINARY["sub"](x, other if alpha is None else other * alpha)


def _div(x: Any, other: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode is not None and x.kind != "float" != kind_of(other):
        return _BINARY["floor_divide" if rounding_mode == "floor" else "trunc_divide"](x, other)
    quotient = x.graph.apply("div", x, other)
    return quotient if rounding_mode is None else quotient.floor() if rounding_mode == "floor" else quotient.trunc()


def _pow(x: Any, exponent: Any) -> Any:
    if type(exponent) is int and exponent == 2:
        return x * x
    if common_kind(x, exponent) == "float":
        return x.graph.apply("pow", x, exponent)
    exponent, power = x.graph.value(exponent, "int"), x.graph.value(1)
    vanishes = (exponent < 0) & (abs(x) > 1)
    for bit in range(6):  # higher powers do not fit 64 bits
        power, x = (power * x).where(exponent >> bit & 1, power), x * x
    return power.where(~vanishes, 0)


def _clamp(x: Any, min: Any = None, max: Any = None) -> Any:
    """Not by `maximum`, which gives each side half of the gradient at a tie."""
    if min is not None:
        x = x.graph.apply("where", x < min, min, x) if x.kind == "float" else x.maximum(min)
    if max is not None:
        x = x.graph.apply("where", x > max, max, x) if x.kind == "float" else x.minimum(max)
    return x


def _extreme(name: str, of_bools: str) -> Callable[..., Any]:
    def apply(x: Any, other: Any = None) -> Any:
        """Of one scalar, `max` is that scalar."""
        return x if other is None else _BINARY[of_bools if x.kind == "bool" == kind_of(other) else name](x, other)

    return apply


def _round(x: Any, decimals: int = 0) -> Any:
    if decimals:
        return _round(x * 10.0**decimals) / 10.0**decimals
    nearest = (x + 0.5).floor()
    return nearest - ((nearest - x >= 0.5) & (nearest % 2 != 0))


def _rounding(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, **options: function(x, **options) if x.kind == "float" else x


def _softplus(x: Any, beta: Any = 1.0, threshold: Any = 20.0) -> Any:
    return x.where(x * beta > threshold, (x * beta).clamp(max=threshold).exp().log1p() / beta)


def _gelu(x: Any, approximate: str = "none") -> Any:
    if approximate == "tanh":
        return x / 2 * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)).tanh())
    return x / 2 * (1 + (x / math.sqrt(2)).erf())


FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: _BINARY[name] for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{name: _unary(name) for name in ("neg", "abs", "exp", "exp2", "log", "log2", "sqrt", "tanh", "sigmoid")},
    **{name: _unary(name) for name in ("expm1", "log1p", "sin", "cos", "erf", "detach")},
    **{f"bitwise_{name}": _BINARY[name] for name in ("and", "or", "xor", "left_shift", "right_shift")},
    **{f"logical_{name}": _logical(name) for name in ("and", "or", "xor")},
    **{name: _cast("float") for name in ("float", "double", "half", "bfloat16")},
    **{name: _cast("int") for name in ("int", "long", "short")},
    "bool": _cast("bool"),
    "to": _to,
    "add": _add,
    "sub": _sub,
    "mul": lambda x, other: _BINARY["and" if x.kind == "bool" == kind_of(other) else "mul"](x, other),
    "div": _div,
    "floor_divide": lambda x, other: _div(x, other, "floor"),
    "remainder": lambda x, other: x - _div(x, other, "floor") * other,
    "fmod": lambda x, other: x - _div(x, other, "trunc") * other,
    "pow": _pow,
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / x.sqrt(),
    "hypot": lambda x, other: (x * x + other * other).sqrt(),
    "lerp": lambda x, end, weight: x + weight * (end - x),
    "log10": lambda x: x.log() / math.log(10),
    "sign": lambda x: (x > 0).to(x) - (x < 0).to(x),
    "floor": _rounding(_unary("floor")),
    "ceil": _rounding(lambda x: -(-x).floor()),
    "trunc": _rounding(lambda x: x.floor().where(x >= 0, x.ceil())),
    "round": _rounding(_round),
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, max: _clamp(x, max=max),
    **dict.fromkeys(("min", "minimum"), _extreme("minimum", "and")),
    **dict.fromkeys(("max", "maximum"), _extreme("maximum", "or")),
    "relu": lambda x, inplace=False: x.where(x > 0, 0),
    "leaky_relu": lambda x, negative_slope=0.01, inplace=False: x.where(x > 0, x * negative_slope),
    "silu": lambda x, inplace=False: x * x.sigmoid(),
    "elu": lambda x, alpha=1.0, inplace=False: x.where(x > 0, alpha * x.expm1()),
    "gelu": _gelu,
    "softplus": _softplus,
    "log_sigmoid": lambda x: -_softplus(-x),
    "bitwise_not": lambda x: x ^ (True if x.kind == "bool" else -1),
    "logical_not": lambda x: ~x.bool(),
    "isnan": lambda x: x != x,
    "isinf": lambda x: abs(x) == math.inf,
    "isfinite": lambda x: abs(x) < math.inf,
    "masked_fill": lambda x, mask, value: x.graph.apply("where", mask, _full(x, value), x),
    "full_like": _full,
    "zeros_like": lambda x, **options: _full(x, 0, **options),
    "ones_like": lambda x, **options: _full(x, 1, **options),
    "new_full": _new_full,
    "new_zeros": lambda x, size=(), **options: _new_full(x, size, 0, **options),
    "new_ones": lambda x, size=(), **options: _new_full(x, size, 1, **options),
    "clone": lambda x: x,
}
_SYNONYMS = {
    **{"subtract": "sub", "multiply": "mul", "divide": "div", "true_divide": "div", "negative": "neg", "clip": "clamp"},
    **{"less": "lt", "less_equal": "le", "greater": "gt", "greater_equal": "ge", "not_equal": "ne", "absolute": "abs"},
    **{
        "type": "to",
        "type_as": "to",
        "__neg__": "neg",
        "__abs__": "abs",
        "__invert__": "bitwise_not",
        "__pos__": "clone",
        "__round__": "round",
    },
    **{f"__{name}__": name for name in ("eq", "ne", "lt", "le", "gt", "ge")},
}
_OPERATORS = {
    **{"add": "add", "sub": "sub", "mul": "mul", "truediv": "div", "floordiv": "floor_divide", "mod": "remainder"},
    **{"pow": "pow", "and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor"},
    **{"lshift": "bitwise_left_shift", "rshift": "bitwise_right_shift"},
}


def _reflected(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, other: function(x.graph.value(other), x)


def _where(x: Any, condition: Any, other: Any) -> Any:
    return x.graph.apply("where", condition, x, other)


FUNCTIONS |= {name: FUNCTIONS[meaning] for name, meaning in _SYNONYMS.items()}
FUNCTIONS |= {f"__{name}__": FUNCTIONS[meaning] for name, meaning in _OPERATORS.items()}
FUNCTIONS |= {f"__r{name}__": _reflected(FUNCTIONS[meaning]) for name, meaning in _OPERATORS.items()}
for _name, _function in (FUNCTIONS | {"where": _where}).items():
    setattr(Value, _name, _function)
# As a method, `where` has its first two operands the other way round.
_SPECIAL: dict[str, Callable[..., Any]] = {
    "where": lambda condition, input, other: condition.graph.apply("where", condition, input, other),
    "where_self": _where,
}
