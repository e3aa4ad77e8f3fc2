"""All that a call does to its scores, as one list of operations, with its derivatives.

The user's trace is replayed, and softcap, ALiBi and a mask tensor follow as functions like any other. Here the numbers
and the tensors' layouts are known, so loads become offsets, and integers have 32 bits wherever their values fit.
"""

import functools
import json
import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from tilewright.ops.attention.score.operations import OPERATIONS
from tilewright.ops.attention.score.trace import ARGUMENTS, Trace
from tilewright.ops.attention.score.value import Graph, Value, kind_of_dtype

if TYPE_CHECKING:
    from tilewright.ops.attention.call import AttentionCall

MASK, SLOPES, FIRST_CAPTURED = range(3)  # places in `AttentionCall.function_tensors`
INPUTS = (*ARGUMENTS, "shift")  # which is the sequence's keys less its queries
_BY_SCORE = frozenset(["score", "query", "key"])  # those that differ within a block
_ONE: Any = object()  # a slope that needs no product


class Node(NamedTuple):
    name: str  # an operation's, an input's, or "number", "cast" or "load"
    kind: str  # "bool", "int" (32 bits), "long" or "float"
    operands: tuple[int, ...] = ()  # earlier nodes; a load adds them all to its tensor's address
    slot: int = 0  # which of the numbers, or of the tensors


class Gradient(NamedTuple):
    """What one load adds to the contiguous gradient of a learned tensor, for each unit of its score's gradient."""

    buffer: int  # counted among the learned tensors
    slope: int
    offsets: tuple[int, ...]


class Code(NamedTuple):
    """What kernels are compiled for. It has no length and no captured value."""

    nodes: tuple[Node, ...]
    dtypes: tuple[torch.dtype, ...]  # of the tensors
    changed: int | None  # the score, unless it stays as it is
    slope: int | None  # its derivative, unless that is 1
    visible: int | None
    reachable: int | None  # visible, and not at minus infinity by an additive mask
    gradients: tuple[Gradient, ...]
    paired: int | None  # the mask tensor's load, if neighbouring keys can share it

    def needed(self, *results: int | None) -> list[int]:
        return _needed(self.nodes, results)


class Program(NamedTuple):
    code: Code
    numbers: tuple[Any, ...]
    places: tuple[int, ...]  # of its tensors, among the call's `function_tensors`
    hides_by: frozenset[str]  # the inputs on which it depends what is reachable
    learns_by_pair: bool  # no two scores of a row or of a column are bound to add to the same gradient

    @staticmethod
    def of(call: "AttentionCall", learned: int = 0, only_masks: bool = False) -> "Program":
        """`learned` has a bit for each of the `function_tensors`, set if its gradient is wanted."""
        sizes = _Sizes(call.sequences, call.heads, call.queries, call.capacity, call.ragged, call.is_empty)
        return _described(call, call.function_tensors, sizes, call.softcap, learned, only_masks)

    def tensors(self, function_tensors: Sequence[Any]) -> list[Tensor]:
        return [function_tensors[place] for place in self.places]


class _Sizes(NamedTuple):
    batch: int
    heads: int
    queries: int
    keys: int
    ragged: bool
    is_empty: bool


class _Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    starts_a_pair: bool


def of_mask(trace: Trace, sizes: Sequence[int]) -> tuple[Program, list[Tensor | None]]:
    """A mask function's program for (batch, heads, queries, keys), and what would be a call's `function_tensors`."""
    tensors = [None, None, *(trace.captured or ())]
    return _described(trace, tensors, _Sizes._make([*sizes, False, 0 in sizes]), None, 0, only_masks=True), tensors


def _described(
    trace: Any, tensors: Sequence[Tensor | None], sizes: _Sizes, softcap: float | None, learned: int, only_masks: bool
) -> Program:
    layouts = [
        None if x is None else _Layout(x.shape, x.stride(), x.dtype, x.data_ptr() // x.element_size() % 2 == 0)
        for x in tensors
    ]
    numbers = tuple(trace.integers or ()), tuple(trace.floats or ())
    return _compose(trace.functions or "", *numbers, tuple(layouts), sizes, softcap, learned, only_masks)


@functools.lru_cache(256)
def _compose(
    text: str,
    integers: tuple[int, ...],
    floats: tuple[float, ...],
    layouts: tuple[_Layout | None, ...],
    sizes: _Sizes,
    softcap: float | None,
    learned: int,
    only_masks: bool,
) -> Program:
    graph = _Builder(layouts, sizes)
    scaled, batch, head, query, key, shift = graph.inputs
    arguments = [scaled, batch, head, query + shift if sizes.ragged else query, key]
    results = _replay(graph, text, arguments, {"integer": integers, "float": floats})
    score, visible = results.get("changed", scaled), results.get("visible")
    reachable, paired = visible, None

    if softcap is not None:
        score = softcap * (score / softcap).tanh()
    if layouts[SLOPES] is not None:
        score = score - graph.read(SLOPES, [batch, head]) * abs((key - (query + shift)).float())
    if (mask := layouts[MASK]) is not None:
        rows = query if mask.shape[2] == sizes.queries else None
        given = graph.read(MASK, [batch, head, rows, key if mask.shape[3] == sizes.keys else None])
        if given.kind == "bool":
            reachable = visible = given if visible is None else visible & given
        else:
            score = score + given
            reachable = given != -math.inf if visible is None else visible & (given != -math.inf)
        paired = given if _comes_in_pairs(mask) and not sizes.is_empty else None
    if only_masks:
        score = scaled
    return graph.finish(None if score is scaled else score, visible, reachable, learned, paired)


def _replay(graph: "_Builder", text: str, values: list[Any], numbers: dict[str, Any]) -> dict[str, Any]:
    parts = (line.split(maxsplit=2) for line in text.splitlines())
    lines = dict(enumerate(((name, kind, json.loads(fields)) for name, kind, fields in parts), len(values)))
    results, rounded = {}, set()  # those that a step follows, such as a floor or a comparison
    for number, (name, kind, fields) in reversed(lines.items()):
        if name not in (*numbers, "load") and (number in rounded or kind != "float" or name == "floor"):
            rounded.update(fields)
    for number, (name, kind, fields) in lines.items():
        first = fields[0]
        if name in numbers:
            values.append(graph.capture(numbers[name][first], kind))
        elif name == "load":
            values.append(graph.read(FIRST_CAPTURED + first, [values[field] for field in fields[1:]]))
        elif name in ("visible", "changed"):
            results[name] = values[first]
            values.append(None)
        elif name == "div" and number in rounded and "score" not in graph.varies[values[first].number]:
            values.append(graph.operate(name, kind, [values[field] for field in fields]))  # exactly
        else:
            values.append(graph.add(name, kind, [values[field] for field in fields]))
    return results


def _comes_in_pairs(mask: _Layout) -> bool:
    """One row for all queries costs too few loads to be worth a second kernel."""
    steps = [stride for size, stride in zip(mask.shape[:3], mask.strides, strict=False) if size > 1]
    is_plain = mask.starts_a_pair and mask.strides[3] == 1 and mask.shape[2] > 1
    return is_plain and all(step % 2 == 0 for step in (mask.shape[3], *steps))


def _needed(nodes: Sequence[Node], results: Iterable[int | None]) -> list[int]:
    """The nodes that these are computed from, and these, in order."""
    found = {result for result in results if result is not None}
    for number in reversed(range(len(nodes))):
        if number in found:
            found.update(nodes[number].operands)
    return sorted(found)


class _Builder(Graph):
    def __init__(self, layouts: tuple[_Layout | None, ...], sizes: _Sizes) -> None:
        self.layouts, self.sizes = layouts, sizes
        self.nodes: list[Node] = []
        self.values: dict[Node, Any] = {}
        self.bounds: list[int] = []  # of each node's size, if it is an integer
        self.varies: list[frozenset[str]] = []  # with which inputs
        self.numbers: list[Any] = []
        self.indices: dict[int, list[Any]] = {}  # of each load, within its tensor
        bounds = 0, sizes.batch, sizes.heads, sizes.queries, sizes.keys, max(sizes.queries, sizes.keys)
        self.inputs = [
            self._node(Node(name, "float" if name == "score" else "int"), bound, frozenset([name]))
            for name, bound in zip(INPUTS, bounds, strict=True)
        ]

    def capture(self, x: Any, kind: str) -> Any:
        """Equal numbers stay apart, or the code would depend on their values."""
        self.numbers.append({"bool": bool, "int": int, "float": float}[kind](x))
        bound = abs(int(x)) if kind == "int" else 1
        return self._node(Node("number", "long" if bound >= 2**31 else kind, slot=len(self.numbers) - 1), bound)

    def add(self, name: str, kind: str, operands: list[Any]) -> Any:
        first, last = operands[0], operands[-1]
        number = self._number(last)
        if name == "cast":
            if number is not None and kind != "int":
                return self.capture(number, kind)
            if kind == "int" and first.kind == "float":
                return self._node(Node(name, "long", (first.number,)), 2**63)
            return self._node(Node(name, kind, (first.number,)))
        if name == "div" and self.varies[first.number] & _BY_SCORE and not self.varies[last.number] & _BY_SCORE:
            return first * (1 / number if number else 1 / last)
        if name == "floor_divide":
            return self._floor_divide(first, last)
        inner = self.nodes[first.number]
        if name in ("lt", "le") and number is not None and inner[:2] == ("abs", "int") and abs(number) < 2**29:
            reach = number if name == "le" else number - 1  # one unsigned comparison then tests both sides
            return self.apply("below", self._value(inner.operands[0]) + reach, max(2 * reach + 1, 0))
        if name == "tanh" and inner.name == "mul" and inner.operands[0] == self.inputs[0].number:
            factor = self._value(inner.operands[1])
            if 1e-6 <= abs(self._number(factor) or 0) <= 1:  # so its product with the scale stays in float32's range
                operands = [self.operate("score_times", kind, [self.inputs[0], factor])]
        if name == "trunc_divide":
            operands = [first, last + (last == 0)]  # as it may be in a tile's padding
        if name == "right_shift":
            operands = [first, last.minimum(63 if self.nodes[first.number].kind == "long" else 31)]
        return self.operate(name, kind, operands)

    def read(self, place: int, indices: list[Any]) -> Any:
        """An index of None stands for 0."""
        layout = self.layouts[place]
        assert layout is not None
        kind = kind_of_dtype(layout.dtype)
        if 0 in layout.shape:
            if not self.sizes.is_empty:
                raise IndexError(f"a score or mask function indexes an empty tensor, of shape {tuple(layout.shape)}")
            return self.capture(0, kind)
        within = [
            None if index is None else self.apply("within", index, size)
            for index, size in zip(indices, layout.shape, strict=True)
        ]
        offsets = self._offsets(within, layout.shape, layout.strides)
        bound = torch.iinfo(layout.dtype).max if kind == "int" else 1
        node = Node("load", "long" if bound >= 2**31 else kind, offsets, place)
        self.values.pop(node, None)  # two elements of an expanded tensor have one address, but two gradients
        self.indices[len(self.nodes)] = within
        return self._node(node, bound)

    def finish(self, changed: Any, visible: Any, reachable: Any, learned: int, paired: Any) -> Program:
        slope, gradients = _ONE if changed is None else self._slope(changed, self.inputs[0].number), []
        wanted = [place for place in range(len(self.layouts)) if learned >> place & 1]
        for load, indices in list(self.indices.items()):
            place = self.nodes[load].slot
            if changed is not None and place in wanted and (along := self._slope(changed, load)) is not None:
                shape = self.layouts[place].shape  # type: ignore[union-attr]
                strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
                along = self.value(_plain(along), "float").number
                gradients.append(Gradient(wanted.index(place), along, self._offsets(indices, shape, strides)))
        slope = None if slope is _ONE else self.value(0.0 if slope is None else slope, "float")

        results = [None if x is None else x.number for x in (changed, slope, visible, reachable)]
        kept = _needed(self.nodes, [*results, *(n for found in gradients for n in (found.slope, *found.offsets))])
        new: dict[Any, Any] = {old: new for new, old in enumerate(kept)}
        slots: dict[str, list[int]] = {"number": [], "load": []}
        nodes = []
        for name, kind, operands, slot in (self.nodes[old] for old in kept):
            used = slots.get(name, [slot])
            if slot not in used:
                used.append(slot)
            nodes.append(Node(name, kind, tuple(map(new.__getitem__, operands)), used.index(slot)))
        dtypes = tuple(self.layouts[place].dtype for place in slots["load"])  # type: ignore[union-attr]
        gradients = [Gradient(b, new[s], tuple(map(new.__getitem__, o))) for b, s, o in gradients]
        named: list[Any] = [
            *map(new.get, results),
            tuple(gradients),
            None if paired is None else new.get(paired.number),
        ]
        code = Code(tuple(nodes), dtypes, *named)
        return Program(
            code,
            numbers=tuple(self.numbers[slot] for slot in slots["number"]),
            places=tuple(slots["load"]),
            hides_by=frozenset() if reachable is None else self.varies[reachable.number],
            learns_by_pair=all({"query", "key"} <= self._varies(found.offsets) for found in gradients),
        )

    def _slope(self, result: Any, seed: int) -> Any:
        """Forward mode, so the branch that `where` rejects does no harm. None is 0."""
        slopes: dict[int, Any] = {seed: _ONE}
        for number in _needed(self.nodes, [result.number]):
            name, kind, operands, _ = self.nodes[number]
            given = [slopes.get(operand) for operand in operands]
            if kind != "float" or name not in OPERATIONS or all(slope is None for slope in given):
                continue
            values, rule = [self._value(operand) for operand in operands], OPERATIONS[name].slopes
            if name in ("where", "minimum", "maximum"):
                a, b = values[-2:]
                takes_a = values[0] if name == "where" else a <= b if name == "minimum" else a >= b
                either = [0.0 if slope is None else _plain(slope) for slope in given[-2:]]
                if given[-2] is given[-1] is _ONE:
                    slopes[number] = _ONE
                    continue
                if name != "where":  # a tie is shared
                    either[0] = self.apply("where", a == b, (either[0] + either[1]) * 0.5, either[0])
                slopes[number] = self.apply("where", takes_a, *either)
            elif rule is not None:
                pairs = zip(given, rule(self._value(number), *values), strict=True)
                terms = [_chained(name, slope, own) for slope, own in pairs if slope is not None]
                slopes[number] = terms[0] if len(terms) == 1 else _plain(terms[0]) + _plain(terms[1])
        return slopes.get(result.number)

    def _floor_divide(self, x: Any, divisor: Any) -> Any:
        number, bound = self._number(divisor), self.bounds[x.number]
        if number is not None and 0 < number < 2**31 and bound < 2**30:
            # Granlund and Montgomery's product, where a division would take some twenty instructions.
            shift = (number - 1).bit_length()
            multiplier = -(-(2 ** (31 + shift)) // number) - 2**31  # whose top bit is always set
            sign = None if self._is_natural(x.number) else x >> 31  # the bits of a negative number are turned over
            operands = x if sign is None else x ^ sign, self.capture(multiplier, "int"), self.capture(shift, "int")
            quotient = self._node(Node("quotient", "int", tuple(x.number for x in operands)), bound // number + 1)
            return quotient if sign is None else quotient ^ sign
        quotient = self.apply("trunc_divide", x, divisor)
        return quotient - ((quotient * divisor != x) & ((x < 0) ^ (divisor < 0)))

    def _is_natural(self, number: int) -> bool:
        """Whether it is never negative, whatever is captured."""
        name, _, operands, _ = self.nodes[number]
        return name in ("batch", "head", "query", "key", "abs") or (
            name in ("add", "mul", "quotient")
            and all(map(self._is_natural, operands[: 1 if name == "quotient" else 2]))
        )

    def _offsets(self, indices: list[Any], shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
        offsets = []
        for axis, (index, size, stride) in enumerate(zip(indices, shape, strides, strict=True)):
            by_score = index is not None and self.varies[index.number] & _BY_SCORE
            if index is None or (by_score and size > 1 and stride == 0):
                continue
            is_last = axis == len(shape) - 1 and (stride == 1 or size == 1)
            offset = index if is_last and by_score else index * (stride if size > 1 else 0)
            if not by_score and (size == 1 or stride == 0):  # it stays in the code, so a batch of one has no other
                self.varies[offset.number] = frozenset()
            offsets.append(offset)
        fits = sum(self.bounds[offset.number] for offset in offsets) < 2**31
        return tuple((offset if fits else self._as("long", offset)).number for offset in offsets)

    def operate(self, name: str, kind: str, operands: list[Any]) -> Any:
        integers = [x.number for x in operands if x.kind == "int"]
        bound = min(OPERATIONS[name].bound(*(self.bounds[n] for n in integers)), 2**63) if kind == "int" else 1
        if bound < 2**31 and all(self.nodes[n].kind == "int" for n in integers):
            return self._node(Node(name, kind, tuple(x.number for x in operands)), bound)
        wide = tuple(self._as("long", x).number if x.kind == "int" else x.number for x in operands)
        result = self._node(Node(name, "long" if kind == "int" else kind, wide), bound)
        return self._as("int", result) if kind == "int" and bound < 2**31 else result

    def _as(self, width: str, x: Any) -> Any:
        is_so = self.nodes[x.number].kind == width
        return x if is_so else self._node(Node("cast", width, (x.number,)), self.bounds[x.number])

    def _value(self, number: int) -> Any:
        kind = self.nodes[number].kind
        return Value(self, number, "int" if kind == "long" else kind)

    def _number(self, x: Any) -> Any:
        node = self.nodes[x.number]
        return self.numbers[node.slot] if node.name == "number" else None

    def _varies(self, numbers: Iterable[int]) -> frozenset[str]:
        return frozenset().union(*(self.varies[number] for number in numbers))

    def _node(self, node: Node, bound: int = 1, varies: frozenset[str] | None = None) -> Any:
        if node not in self.values:
            self.nodes.append(node)
            self.values[node] = self._value(len(self.nodes) - 1)
            self.bounds.append(bound)
            self.varies.append(self._varies(node.operands) if varies is None else varies)
        return self.values[node]


def _plain(slope: Any) -> Any:
    return 1.0 if slope is _ONE else slope


def _chained(name: str, slope: Any, own: Any) -> Any:
    if type(own) is int:  # of a sum or a difference
        return slope if own == 1 else -_plain(slope)
    if slope is _ONE:
        return own
    if not isinstance(slope, float) and name in ("sqrt", "log", "log2", "pow"):  # infinite at 0, as after a clamp
        return (slope * own).where(slope != 0, 0.0)
    return slope * own
