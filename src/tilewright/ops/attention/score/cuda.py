"""A program as the CUDA functions that device/scores.cuh calls, and the words in which they find what it captures.

They are straight lines of pure operations. So in an unrolled tile, the compiler shares whatever depends only on the
query or only on the key.
"""

import ctypes
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from tilewright.ops.attention.score.operations import OPERATIONS
from tilewright.ops.attention.score.program import INPUTS, Code, Program

if TYPE_CHECKING:
    from tilewright.ops.attention.call import AttentionCall

_TYPES = {"bool": "bool", "int": "int", "long": "i64", "float": "float"}
_WORDS = {"bool": "c.integer({}) != 0", "int": "c.integer({})", "long": "c.wide({})", "float": "c.number({})"}
_ELEMENTS = {
    **{torch.float16: "Float16", torch.bfloat16: "BFloat16", torch.float32: "float", torch.float64: "double"},
    **{torch.int64: "i64", torch.int32: "int", torch.int16: "short", torch.int8: "signed char"},
    **{torch.uint8: "unsigned char", torch.bool: "unsigned char"},
}
# Roughly, for the operations that take more than one.
_INSTRUCTIONS = {"trunc_divide": 30, "pow": 60, "sin": 60, "cos": 60, "erf": 25, "log": 20, "log2": 20, "div": 12}
_INSTRUCTIONS |= {"log1p": 25, "expm1": 20, "sqrt": 10, "exp": 6, "sigmoid": 4, "load": 3, "quotient": 3, "within": 2}
_MOST_UNROLLED = 32  # instructions for each score
_SOURCE = """#include "score/functions.cuh"
namespace tw::attention {{
constexpr bool CHANGES_SCORES = {};
constexpr bool CHANGES_SLOPE = {};
constexpr bool HIDES_SCORES = {};
constexpr bool LEARNS = {};
constexpr bool LONG_CHANGE = {};
constexpr bool LONG_MASK = {};
using Captures = Words<{words}>;
TW_DEVICE float changed_score(Score score, Where at, const Captures& c) {{
{changed}
}}
TW_DEVICE bool is_visible(Where at, const Captures& c) {{
{visible}
}}
TW_DEVICE float score_gradient(Score score, float d, Where at, const Captures& c) {{
{gradient}
}}
}}
"""


def word_count(code: Code) -> int:
    """The numbers come first, then the tensors' addresses, then their gradients'."""
    return _numbers(code) + len(code.dtypes) + max((found.buffer + 1 for found in code.gradients), default=0)


@functools.lru_cache(256)
def source(code: Code) -> str:
    first_buffer = _numbers(code) + len(code.dtypes)
    additions = [
        f"add_gradient({_address(code, 'float', first_buffer + buffer, offsets)}, d * v{slope}, d);"
        for buffer, slope, offsets in code.gradients
    ]
    learned = [number for found in code.gradients for number in (found.slope, *found.offsets)]
    facts = code.changed is not None, code.slope is not None, code.visible is not None, bool(code.gradients)
    lengths = _is_long(code, code.changed), _is_long(code, code.visible)
    slope = "return d;" if code.slope is None else f"return d * v{code.slope};"
    return _SOURCE.format(
        *(str(fact).lower() for fact in (*facts, *lengths)),
        words=word_count(code),
        changed=_body(code, [code.changed], "return score;" if code.changed is None else f"return v{code.changed};"),
        visible=_body(code, [code.visible], "return true;" if code.visible is None else f"return v{code.visible};"),
        gradient=_body(code, [code.slope, *learned], *additions, slope),
    )


def _is_long(code: Code, result: int | None) -> bool:
    """What depends on one side alone is shared by two rows or more, so it counts half."""
    sides: dict[int, set[str]] = {}
    instructions = 0.0
    for number in code.needed(result):
        name, kind, operands, _ = code.nodes[number]
        own = {"query", "key"} if name == "score" else {name} & {"query", "key"}
        sides[number] = own.union(*(sides[operand] for operand in operands))
        instructions += len(sides[number]) / 2 * _INSTRUCTIONS.get(name, 1) * (2 if kind == "long" else 1)
    return instructions > _MOST_UNROLLED


def _body(code: Code, results: list[int | None], *last: str) -> str:
    lines = [f"const {_TYPES[code.nodes[n].kind]} v{n} = {_expression(code, n)};" for n in code.needed(*results)]
    return "\n".join(f"  {line}" for line in (*lines, *last))


def _expression(code: Code, number: int) -> str:
    name, kind, operands, slot = code.nodes[number]
    if name in INPUTS:
        return name if name == "score" else f"at.{name}"
    if name == "number":
        return _WORDS[kind].format(slot)
    if name == "cast":
        return f"v{operands[0]}"
    if name == "load":
        dtype, word = code.dtypes[slot], _numbers(code) + slot
        element = f"const {_ELEMENTS[dtype]}"
        if number == code.paired:
            size = next(code.nodes[n] for n in code.needed(operands[-1]) if code.nodes[n].name == "within").operands[1]
            load = f"load_paired({_address(code, element, word, operands[:-1])}, at, v{size})"
        else:
            load = f"load({_address(code, element, word, operands)})"
        return f"{load}.widened()" if dtype in (torch.float16, torch.bfloat16) else load
    if name == "tanh" and any(code.nodes[n].name == "score" for n in code.needed(number)):
        return f"tanh_of(v{operands[0]})"
    return OPERATIONS[name].cuda.format(*(f"v{operand}" for operand in operands))


def _address(code: Code, element: str, word: int, offsets: Sequence[int]) -> str:
    terms = [f"u32(v{offset})" if code.nodes[offset].kind == "int" else f"v{offset}" for offset in offsets]
    return f"c.pointer<{element}>({word}) + ({' + '.join(terms) or 0})"


def _numbers(code: Code) -> int:
    return sum(node.name == "number" for node in code.nodes)


class Words:
    """Fills in a kernel's `Captures`: the numbers at once, and the addresses at each call."""

    def __init__(self, words: Any, call: "AttentionCall", learned: int = 0) -> None:
        program = Program.of(call, learned)
        words[: len(program.numbers)] = list(map(_word, program.numbers))
        self._words, self._places = words, program.places
        self._addresses = range(len(program.numbers), word_count(program.code))

    def point_at(self, call: "AttentionCall", gradients: Sequence[Tensor] = ()) -> None:
        if self._addresses:
            tensors: Any = call.function_tensors
            for word, tensor in zip(
                self._addresses, [*map(tensors.__getitem__, self._places), *gradients], strict=False
            ):
                self._words[word] = tensor.data_ptr()


def _word(number: Any) -> int:
    return ctypes.c_uint32.from_buffer(ctypes.c_float(number)).value if isinstance(number, float) else int(number)
