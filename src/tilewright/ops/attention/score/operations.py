"""The operations that score and mask functions come down to. Each has its three spellings and its derivative here."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

ANY, NUMBERS, BITS, INTS, FLOATS = ("bool", "int", "float"), ("int", "float"), ("bool", "int"), ("int",), ("float",)


class Operation(NamedTuple):
    kinds: tuple[str, ...]  # of its operands; lesser ones become the first
    torch: Callable[..., Tensor]
    cuda: str
    triton: str
    slopes: Callable[..., tuple[Any, ...]] | None = None  # from the result and the operands: its slope along each
    bound: Callable[..., int] = lambda *sizes: max(sizes)  # of an integer result's size, from those of the operands
    compares: bool = False


def _infix(sign: str, kinds: tuple[str, ...], function: Callable[..., Tensor], **others: Any) -> Operation:
    return Operation(kinds, function, f"{{}} {sign} {{}}", f"{{}} {sign} {{}}", **others)


def _smooth(name: str, slope: Callable[[Any, Any], Any], cuda: str = "", triton: str = "") -> Operation:
    cuda, triton = cuda or f"{name}f", triton or f"tl.{name}"
    return Operation(FLOATS, getattr(torch, name), cuda + "({})", triton + "({})", lambda y, x: (slope(y, x),))


def _pow_slopes(y: Any, base: Any, exponent: Any) -> tuple[Any, ...]:
    along_base = (exponent * base ** (exponent - 1)).where(exponent != 0, 0)
    return along_base, (y * base.log()).where(base != 0, 0)


def _quotient(x: Tensor, multiplier: Tensor, shift: Tensor) -> Tensor:
    return x * (multiplier + 2**31) >> 31 + shift


def _within(index: Tensor, size: Tensor) -> Tensor:
    index = index.where(index >= 0, index + size)
    return index.where((index >= 0) & (index < size), size - 1)


_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_BITWISE = {"and": "&", "or": "|", "xor": "^"}

# The helpers that these name are in functions.cuh and jit.py. `program.py` differentiates those that select.
OPERATIONS = {
    **{name: _infix(sign, NUMBERS, getattr(torch, name), compares=True) for name, sign in _COMPARISONS.items()},
    **{
        name: _infix(sign, BITS, getattr(torch, f"bitwise_{name}"), bound=lambda a, b: 1 << max(a, b).bit_length())
        for name, sign in _BITWISE.items()
    },
    "left_shift": _infix("<<", INTS, torch.bitwise_left_shift, bound=lambda a, b: a << min(b, 64)),
    "right_shift": _infix(">>", INTS, torch.bitwise_right_shift, bound=lambda a, b: a),
    "add": _infix("+", NUMBERS, torch.add, slopes=lambda y, a, b: (1, 1), bound=int.__add__),
    "sub": _infix("-", NUMBERS, torch.sub, slopes=lambda y, a, b: (1, -1), bound=int.__add__),
    "mul": _infix("*", NUMBERS, torch.mul, slopes=lambda y, a, b: (b, a), bound=int.__mul__),
    "div": Operation(FLOATS, torch.div, "{} / {}", "divided({}, {})", lambda y, a, b: (1 / b, -y / b)),
    "neg": Operation(NUMBERS, torch.neg, "-{}", "-{}", lambda y, x: (-1,)),
    "abs": Operation(NUMBERS, torch.abs, "abs({})", "tl.abs({})", lambda y, x: (x.sign(),)),
    "minimum": Operation(NUMBERS, torch.minimum, "min({}, {})", "tl.minimum({}, {})"),
    "maximum": Operation(NUMBERS, torch.maximum, "max({}, {})", "tl.maximum({}, {})"),
    "where": Operation(ANY, torch.where, "{} ? {} : {}", "tl.where({}, {}, {})"),
    "detach": Operation(ANY, torch.detach, "{}", "{}"),
    "floor": Operation(FLOATS, torch.floor, "floorf({})", "tl.floor({})"),
    "pow": Operation(FLOATS, torch.pow, "powf({}, {})", "power({}, {})", _pow_slopes),
    "exp": _smooth("exp", lambda y, x: y),
    "exp2": _smooth("exp2", lambda y, x: y * math.log(2)),
    "log": _smooth("log", lambda y, x: 1 / x),
    "expm1": _smooth("expm1", lambda y, x: x.exp(), triton="expm1"),
    "log1p": _smooth("log1p", lambda y, x: 1 / (1 + x), triton="log1p"),
    "log2": _smooth("log2", lambda y, x: math.log2(math.e) / x),
    "sqrt": _smooth("sqrt", lambda y, x: 0.5 / y, triton="tl.sqrt_rn"),
    "tanh": _smooth("tanh", lambda y, x: 1 - y * y, triton="tanh"),
    "sigmoid": _smooth("sigmoid", lambda y, x: y * (1 - y), cuda="sigmoid", triton="sigmoid"),
    "sin": _smooth("sin", lambda y, x: x.cos()),
    "cos": _smooth("cos", lambda y, x: -x.sin()),
    "erf": _smooth("erf", lambda y, x: (-x * x).exp() * (2 / math.sqrt(math.pi))),
    "trunc_divide": Operation(
        INTS, lambda a, b: a.div(b, rounding_mode="trunc"), "{} / {}", "{} // {}", bound=lambda a, b: a
    ),
    # `program.py` rewrites the first of these, and it alone makes the others.
    "floor_divide": Operation(INTS, torch.floor_divide, "", ""),
    "score_times": Operation(FLOATS, torch.mul, "score.times({1})", "{} * {}", lambda y, a, b: (b, a)),
    "quotient": Operation(INTS, _quotient, "quotient({}, {}, {})", "quotient({}, {}, {})"),
    "below": Operation(INTS, lambda x, end: (x >= 0) & (x < end), "below({}, {})", "below({}, {})", compares=True),
    "within": Operation(INTS, _within, "within({}, {})", "within({}, {})", bound=lambda index, size: size),
}
