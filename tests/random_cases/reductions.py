"""Random cases of reduce, scan, argmax, sort, topk and sample."""

import math
import os
from unittest import mock

import torch

import monoids
import tilewright as tw
from adjust_calls import adjust_call
from random_cases.case import FLOATS
from random_cases.pool import FEWEST_ELEMENTS
from tilewright.ops.reduce import launcher
from tilewright.ops.sample.adjust import ADJUST
from tilewright.ops.sample.adjust import reference as reference_adjust
from tilewright.runtime.tuning.tunable import Blocking

INTEGERS = (torch.uint8, torch.int16, torch.int32, torch.int64)
LENGTHS = [(1, 8), (9, 32), (33, 128), (129, 512), (513, 2048), (2049, 12000)]  # each has a tile of its own
NAIVE = {  # the total, the prefixes, and the combination of two
    "sum": (torch.sum, torch.cumsum, torch.add),
    "prod": (torch.prod, torch.cumprod, torch.mul),
    "max": (torch.amax, None, torch.maximum),
    "min": (torch.amin, None, torch.minimum),
    "logsumexp": (torch.logsumexp, torch.logcumsumexp, torch.logaddexp),
}


def scan_in_one_pass(case):
    """As rows far longer than these are scanned."""
    if not case.interpreted:
        case.patches.enter_context(mock.patch.multiple(launcher, ONE_PASS_LENGTH=0, ONE_PASS_ELEMENTS=0))
    combine(case, tw.scan, lengths=[(8193, 20000)])


def combine(case, function, lengths=LENGTHS):
    """`function` is `tw.reduce` or `tw.scan`. Floats stay far from cancelling, which has no relative bound."""
    op = case.in_turn(*NAIVE, "sum", "monoid")
    if case.interpreted:  # it calls a combine once for each element, idle ones included
        case.patches.enter_context(mock.patch.object(launcher, "default_blocking", return_value=Blocking(16, 1)))
        case.patches.enter_context(mock.patch.object(launcher, "TOTALS_AT_A_TIME", 2))
    length = case.size(*case.fixed.choice(case.most(lengths, [(1, 8), (9, 40)])))
    if op == "monoid" and (case.interpreted or case.device.type == "cuda"):
        return _compose(case, function, length)
    op = "sum" if op == "monoid" else op
    dtype = case.dtype(FLOATS if op == "logsumexp" or case.chance(0.6) else INTEGERS)
    exact = op in ("max", "min") or dtype in INTEGERS
    # The error of a few totals is a matter of luck.
    rows = _rows(case) if exact else (case.size(*case.most((FEWEST_ELEMENTS, 70), (2, 3))),)
    values = torch.randn(*rows, length)
    if dtype in INTEGERS:
        values = (values * 20).round().long() | (op == "prod")  # odd, so that no product wraps around to zero
    elif not exact:
        values = {"sum": 1 + values / 4, "prod": 1 + values / length**0.5 / 4, "logsumexp": 8 + values}[op]
    x, dim = _with_axis(case, values.to(dtype))
    result, (total, scan, pair) = function(x, op, dim), NAIVE[op]
    last = x.movedim(dim, -1).contiguous()

    def naive(x):
        if function is tw.reduce:
            return total(x, -1)
        # On the CPU torch's scans accumulate in float64, so there the yardstick is a scan by doubling.
        return scan(x, -1) if scan and x.is_cuda else monoids.prefixes(lambda *two: [pair(*two)], [x])[0]

    result = result if function is tw.reduce else result.movedim(dim, -1)
    if exact:
        wide = last.long() if op in ("sum", "prod") else last
        torch.testing.assert_close(result, naive(wide), rtol=0, atol=0)
    else:
        three = result, naive(last.double()), naive(last.float()).to(dtype)
        case.assert_close(op, *(x[:, None] if function is tw.reduce else x for x in three))


def _compose(case, function, length):
    """A monoid that does not commute, on integers that wrap around."""
    scale, shift = torch.randint(-9, 9, (2, *_rows(case), length), dtype=torch.int32)
    expected = monoids.prefixes(monoids.compose, (scale | 1, shift))
    results = function((case.place(scale | 1), case.place(shift)), monoids.monoid(monoids.compose, (1, 0)))
    for result, prefixes in zip(results, expected, strict=True):
        assert torch.equal(result.cpu(), prefixes[..., -1] if function is tw.reduce else prefixes)


def argmax(case):
    length = case.size(*case.in_turn(*LENGTHS[:: case.most(-1, 1)]))
    x, dim = _with_axis(case, _awkward(case, (*_rows(case), length)))
    assert torch.equal(tw.argmax(x, dim).cpu(), x.cpu().double().argmax(dim))


def sort(case):
    ranges = [(4097, 8192), (9, 16), (129, 256), (1, 8), (513, 1024), (33, 64), (257, 512), (17, 32)]
    length = case.size(*case.in_turn(*case.most(ranges, ranges[1::2])))
    x, dim = _with_axis(case, _awkward(case, (*_rows(case), length)))
    descending = case.free.random() < 0.5
    _assert_first_in_order(tw.sort(x, dim, descending=descending), x, dim, descending, length)


def topk(case):
    """Rows that are sorted whole, and rows that are first cut into groups."""
    ranges = [((1030, 1500), 3), ((33, 64), None), ((4100, 6000), 1), ((129, 256), None), ((2060, 3000), 7)]
    lengths, k = case.in_turn(*case.most(ranges, ranges[1::-1]))
    length, largest = case.size(*lengths), case.chance(0.7)
    k = k or case.size(1, lengths[0])
    x, dim = _with_axis(case, _awkward(case, (*_rows(case), length)))
    _assert_first_in_order(tw.topk(x, k, dim, largest=largest), x, dim, largest, k)


def sample(case):
    """The token must pass the filters in float64, and be the one that the reference draws."""
    dtype, rows, free = case.dtype(), _rows(case), case.free
    length = case.size(*case.in_turn((1, 256), (257, case.most(20000, 3000))))
    logits = (3 * torch.randn(*rows, length)).round(decimals=free.choice([0, 1, 4]))
    logits[..., 1:] = logits[..., 1:].masked_fill(torch.rand(*rows, length - 1) < 0.1, -math.inf)
    choices = {
        "temperature": lambda: free.choice([0.0, 1.0, free.uniform(0.2, 2), free.uniform(0.2, 2)]),
        "top_k": lambda: free.choice([0, case.length(1, length + 2)]),
        "top_p": lambda: free.choice([1.0, free.random()]),
        "min_p": lambda: free.choice([0.0, free.random() ** 3]),
        "seeds": lambda: free.getrandbits(62),
        "offsets": lambda: free.getrandbits(40),
    }
    settings = {
        name: torch.tensor([choose() for _ in range(math.prod(rows))]).view(rows) if case.chance(0.5) else choose()
        for name, choose in choices.items()
    }
    placed = {name: case.place(x) if isinstance(x, torch.Tensor) else x for name, x in settings.items()}
    logits = logits.to(dtype)
    tokens = tw.sample(case.place(logits), **placed).cpu()
    kept = _kept(logits.double(), *(torch.as_tensor(x).double()[..., None] for x in list(settings.values())[:4]))
    assert kept.gather(-1, tokens[..., None]).all(), "a token was drawn that the filters drop"
    with mock.patch.dict(os.environ, TRITON_INTERPRET="0"):
        assert torch.equal(tokens, tw.sample(logits, **settings))


def adjust(case):
    """Penalties, biases and masks. Its reference is held to a loop over tokens in test_sample.py."""
    call = adjust_call("cpu", case.dtype(), case.size(1, case.most(20000, 3000)))
    drafts = torch.randint(-1, min(call.logits.shape[1], 9), (4, 3), dtype=torch.int32)
    call = call._replace(drafts=case.in_turn(drafts, None))
    found = ADJUST(*(x if x is None else case.place(x, ["dense"]) for x in call))
    torch.testing.assert_close(found.cpu(), reference_adjust(*call))


def _kept(logits, temperature, top_k, top_p, min_p):
    ordered, order = logits.sort(descending=True, stable=True)
    weights = ((ordered - ordered[..., :1]) / temperature.clamp(min=1e-300)).exp()
    last = (top_k.long() - 1).clamp(max=logits.shape[-1] - 1) % logits.shape[-1]
    weights = weights * (ordered >= ordered.gather(-1, last.expand_as(ordered[..., :1])))
    ahead = weights.cumsum(-1) - weights
    kept = (weights > 0) & (weights >= min_p) & ((top_p == 1) | (ahead < top_p * weights.sum(-1, keepdim=True)))
    return kept.gather(-1, order.argsort())


def _rows(case):
    rank = case.fixed.choice([0, 1, 1, 1, 2])
    return tuple(case.size(1, case.most(4 if axis else 40, 2)) for axis in range(rank))


def _with_axis(case, values):
    """The values on the device with their last axis moved to any place, and that place."""
    dim = case.fixed.randrange(-values.dim(), values.dim())
    return case.place(values.movedim(-1, dim)), dim


def _awkward(case, shape):
    """Many ties and, among floats, both zeros, both infinities and NaN."""
    dtype, x = case.dtype(FLOATS if case.chance(0.7) else INTEGERS), (torch.randn(shape) * shape[-1] ** 0.5).round()
    if dtype in INTEGERS:
        return x.long().to(dtype)
    for special in (-0.0, math.inf, -math.inf, math.nan):
        x[torch.rand(shape) < 0.5 / shape[-1]] = special
    return x.to(dtype)


def _assert_first_in_order(results, x, dim, descending, count):
    values, order = x.cpu().double().sort(stable=True, dim=dim, descending=descending)
    expected = [values.narrow(dim, 0, count).to(x.dtype), order.narrow(dim, 0, count)]
    torch.testing.assert_close([result.cpu() for result in results], expected, rtol=0, atol=0, equal_nan=True)
