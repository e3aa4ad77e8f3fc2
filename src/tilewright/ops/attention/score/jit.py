"""A program as one Triton function, and the tuple in which it finds what it captures.

The function is `functions(PART, score, d, index, captured)`. `index` is the program's other inputs, each a scalar or a
block that broadcasts against the score. A PART is "changed", "visible", "reachable" or "gradient". The last turns `d`,
the changed score's gradient, into the score's, and adds to those of the learned tensors.
"""

import functools
import hashlib
import linecache
from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from tilewright.ops.attention.score.operations import OPERATIONS
from tilewright.ops.attention.score.program import INPUTS, Code, Program
from tilewright.runtime.triton_kernel import INTERPRETED

_TYPES = {"int": "tl.int32", "long": "tl.int64", "float": "tl.float32"}


def captured(program: Program, function_tensors: Sequence[Any], buffers: Sequence[Tensor] = ()) -> tuple[Any, ...]:
    """The numbers, the tensors, and the learned ones' gradients.

    Triton compiles for whether a tuple's integer is 1, divides by 16 or fits 32 bits. So an integer goes in halves,
    each made odd and wide. A half lies 8 bits up, since one bit up takes a shift by 31, which ptxas can get wrong.
    """
    kinds = {node.slot: node.kind for node in program.code.nodes if node.name == "number"}
    numbers = [
        x if kinds[slot] == "float" else tuple(2**48 + (x >> bits) % 2**32 * 256 + 1 for bits in _halves(kinds[slot]))
        for slot, x in enumerate(program.numbers)
    ]
    return (*numbers, *program.tensors(function_tensors), *buffers)


def _halves(kind: str) -> tuple[int, ...]:
    return (0, 32) if kind == "long" else (0,)


@functools.lru_cache(256)
def function(code: Code) -> Any:
    first_buffer = _numbers(code) + len(code.dtypes)
    additions = [
        f"add_gradient({_address(first_buffer + buffer, offsets)}, tl.where(d == 0, 0.0, d * v{slope}))"
        for buffer, slope, offsets in code.gradients
    ]
    learned = [number for found in code.gradients for number in (found.slope, *found.offsets)]
    slope = "d" if code.slope is None else f"tl.where(d == 0, 0.0, d * v{code.slope})"
    parts = {"gradient": [*_lines(code, code.slope, *learned), *additions, f"result = {slope}"]}
    for part, otherwise in (("changed", "score"), ("visible", "True"), ("reachable", "True")):
        result = getattr(code, part)
        parts[part] = [*_lines(code, result), f"result = {otherwise if result is None else f'v{result}'}"]
    lines = ["def functions(PART: tl.constexpr, score, d, index, captured):"]
    for part, body in parts.items():
        lines += [f"    if PART == {part!r}:", *(f"        {line}" for line in body)]
    return _jit("\n".join([*lines, "    return result", ""]))


@functools.cache
def _jit(text: str) -> Any:
    """Triton reads a function's source, which it finds by way of `linecache`."""
    name = f"<score functions {hashlib.sha256(text.encode()).hexdigest()[:16]}>"
    linecache.cache[name] = (len(text), None, text.splitlines(keepends=True), name)
    scope = dict(globals())
    exec(compile(text, name, "exec"), scope)
    with triton.knobs.runtime.scope():
        triton.knobs.runtime.interpret = bool(INTERPRETED)
        return triton.jit(scope["functions"])


def _lines(code: Code, *results: int | None) -> list[str]:
    return [f"v{number} = {_expression(code, number)}" for number in code.needed(*results)]


def _expression(code: Code, number: int) -> str:
    name, kind, operands, slot = code.nodes[number]
    if name in OPERATIONS:
        return OPERATIONS[name].triton.format(*(f"v{operand}" for operand in operands))
    if name == "score":
        return name
    if name == "number":
        value = f"captured[{slot}]" if kind == "float" else f"joined(captured[{slot}])"
    elif name == "load":
        value = f"tl.load({_address(_numbers(code) + slot, operands)})"
    else:
        value = f"v{operands[0]}" if name == "cast" else f"index[{INPUTS.index(name) - 1}]"
    return f"{value} != 0" if kind == "bool" else f"tl.cast({value}, {_TYPES[kind]})"


def _address(place: int, offsets: Sequence[int]) -> str:
    return f"captured[{place}] + ({' + '.join(f'v{offset}' for offset in offsets) or 0})"


def _numbers(code: Code) -> int:
    return sum(node.name == "number" for node in code.nodes)


@triton.jit
def joined(halves: tl.tuple) -> tl.tensor:
    number = (halves[0] >> 8).to(tl.int32)
    if len(halves) > 1:
        number = halves[1] >> 8 << 32 | number.to(tl.uint32).to(tl.int64)
    return number


@triton.jit
def within(index: tl.tensor, size: tl.tensor) -> tl.tensor:
    index = tl.where(index < 0, index + size, index)
    return tl.where(index < 0, size - 1, tl.minimum(index, size - 1))


@triton.jit
def quotient(x: tl.tensor, multiplier: tl.tensor, shift: tl.tensor) -> tl.tensor:
    return (x.to(tl.int64) * (multiplier.to(tl.int64) + 2**31) >> 31 + shift).to(tl.int32)


@triton.jit
def below(x: tl.tensor, end: tl.tensor) -> tl.tensor:
    return (x >= 0) & (x < end)


@triton.jit
def divided(x: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    x, divisor = tl.broadcast(x, divisor)
    return tl.div_rn(x, divisor)


@triton.jit
def power(base: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    size = tl.where(exponent == 0, 1.0, tl.exp2(exponent * tl.log2(tl.abs(base))))
    signed = tl.where(tl.floor(exponent / 2) * 2 == exponent, size, -size)
    return tl.where(base >= 0, size, tl.where(tl.floor(exponent) == exponent, signed, tl.sqrt_rn(base)))


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp(-x))


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    """Kahan's: the quotient makes up for what the sum has rounded away."""
    kept = (1 + x) - 1
    return tl.where(kept == 0, x, tl.log(1 + x) * tl.where(kept == x, 1.0, x / kept))


@triton.jit
def expm1(x: tl.tensor) -> tl.tensor:
    series = 1 / 24 + x * (1 / 120 + x * (1 / 720 + x * (1 / 5040 + x / 40320)))
    return tl.where(tl.abs(x) < 0.5, x + x * x * (1 / 2 + x * (1 / 6 + x * series)), tl.exp(x) - 1)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """As accurate as PyTorch's. Near 0, where the quotient would lose its digits, by the series."""
    square, decay = x * x, tl.exp(-2 * tl.abs(x))
    series = 21844 / 6081075 + square * (-929569 / 638512875)
    series = 62 / 2835 + square * (-1382 / 155925 + square * series)
    series = -1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * series))
    ratio = (1 - decay) / (1 + decay)
    return tl.where(square < 0.25, x + x * square * series, tl.where(x < 0, -ratio, ratio))


@triton.jit
def add_gradient(pointers: tl.tensor, terms: tl.tensor) -> None:
    """The terms of a row or a column that share an address are summed first."""
    pointers += tl.zeros([1, 1], tl.int32)
    for axis in tl.static_range(2):
        if pointers.shape[axis] == 1:
            terms = tl.sum(terms, axis, keep_dims=True)
    tl.atomic_add(pointers, terms, terms != 0, sem="relaxed")
