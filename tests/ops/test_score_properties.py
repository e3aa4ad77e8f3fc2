"""Properties of traced functions: any integer expression means what it does in torch, in the bits that it is given."""

import operator

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tilewright.ops.attention.score.program import of_mask
from tilewright.ops.attention.score.reference import Evaluation
from tilewright.ops.attention.score.trace import trace

SIZES = (3, 70, 2**20, 2**24)  # batch, heads, queries, keys
TABLES = [
    torch.tensor([torch.iinfo(t).min + 1, torch.iinfo(t).max, 3, 0, 1], dtype=t)
    for t in (torch.uint8, torch.int16, torch.int32)
]
EDGES = st.sampled_from([2**power + step for power in (7, 15, 29, 30, 31, 32) for step in (-1, 0, 1)])
NUMBERS = st.integers(-9, 9) | EDGES | EDGES.map(operator.neg)

BINARY = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "and_", "or_", "xor")},
    "floordiv": lambda x, y: x // (y | 1),
    "mod": lambda x, y: x % (y | 1),
    "fmod": lambda x, y: torch.fmod(x, y | 1),
    "lshift": lambda x, y: x << (y & 15),
    "rshift": lambda x, y: x >> (y & 63),
    "clamp": lambda x, y: x.clamp(max=y),
    "near": lambda x, y: (abs(x) < y) + 2 * (abs(x) <= y),
    "where": lambda x, y: torch.where(x > y, -x, ~x),
    "square": lambda x, y: x**2 - y,
    "load": lambda x, y: TABLES[0][x % 5].long() + TABLES[1][x % 9 - 4].long() * y,
    "load 32": lambda x, y: TABLES[2][x % 5].long() - y,
}
LEAVES = st.sampled_from("bhij")
TREES = st.recursive(
    LEAVES, lambda inner: st.tuples(st.sampled_from(list(BINARY)), inner, inner | NUMBERS), max_leaves=6
)


def evaluated(tree, index):
    if isinstance(tree, tuple):
        return BINARY[tree[0]](*(evaluated(part, index) for part in tree[1:]))
    return index["bhij".index(tree)] if isinstance(tree, str) else tree


def places():
    """The ends of every axis, and others between."""
    torch.manual_seed(0)
    ends = torch.cartesian_prod(*(torch.tensor([0, 1, size - 1]) for size in SIZES))
    return torch.cat([ends, torch.stack([torch.randint(size, [60]) for size in SIZES], 1)]).unbind(1)


@settings(max_examples=150)
@given(TREES)
def test_any_integer_expression_is_torchs_and_its_narrow_values_fit(tree):
    """The reference computes in 64 bits, so it would hide a value that overflows in a kernel."""
    index = places()
    traced = trace(None, lambda *index: evaluated(tree, index) != 2**62 + 1, torch.device("cpu"))
    program, tensors = of_mask(traced, SIZES)
    nodes = program.code.nodes
    values = Evaluation(program, tensors, [*index, torch.tensor(0)], torch.float32)._run(None, *range(len(nodes)))
    assert torch.equal(values[nodes[program.code.visible].operands[0]], evaluated(tree, index))
    for node, value in zip(nodes, values, strict=True):
        assert node.kind != "int" or torch.equal(value.int().long(), value), f"{node} overflows"
