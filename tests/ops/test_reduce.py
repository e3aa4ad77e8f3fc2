from math import inf, nan

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import monoids
import oracle
import tilewright as tw
from tilewright.ops.reduce import launcher
from tilewright.runtime.tuning.tunable import Blocking

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, for infinities in the interpreter

NAIVE = {
    "sum": (torch.sum, torch.cumsum),
    "prod": (torch.prod, torch.cumprod),
    "max": (torch.amax, lambda x, dim: x.cummax(dim).values),
    "min": (torch.amin, lambda x, dim: x.cummin(dim).values),
    "logsumexp": (torch.logsumexp, torch.logcumsumexp),
}


@pytest.fixture(autouse=True)
def _small_tiles_in_the_interpreter(request, monkeypatch):
    """It calls a combine once for each element, idle ones included."""
    if request.node.get_closest_marker("interpreter"):
        monkeypatch.setattr(launcher, "default_blocking", lambda monoid: Blocking(16, 1))
        monkeypatch.setattr(launcher, "TOTALS_AT_A_TIME", 2)
        monkeypatch.setattr(launcher.planner, "split_count", lambda *_, most, **__: min(most, 3))


def shapes(device):
    """Many short rows, rows of a few tiles, and a long one."""
    return [(1000, 7), (1500, 5000), (1, 3_000_001)] if device == "cuda" else [(6, 3), (1, 50)]


@pytest.mark.parametrize("op", NAIVE)
def test_built_ins_are_accurate(device, op):
    reduce, scan = NAIVE[op]
    pair = {"sum": torch.add, "prod": torch.mul, "max": torch.maximum, "min": torch.minimum}.get(op, torch.logaddexp)
    for count, length in shapes(device):
        x = torch.randn(max(count, 12), length, device=device)  # one row's error would be a matter of luck
        x = 1 + x / length**0.5 / 4 if op == "prod" else x + 8  # far from cancelling, which has no relative bound
        prefixes, totals = (torch.cat([ours(rows, op) for rows in x.split(count)]) for ours in (tw.scan, tw.reduce))
        # On the CPU torch's scans accumulate in float64, so there the yardstick is a float32 scan by doubling.
        own = scan(x, -1) if x.is_cuda else monoids.prefixes(lambda *two: [pair(*two)], [x])[0]
        oracle.assert_within_twice(prefixes, scan(x.double(), -1), own)
        oracle.assert_accurate(totals[:, None], lambda x: reduce(x, -1)[:, None], x)


def test_halves_accumulate_in_float32(device, dtype):
    x = torch.ones(41, device=device, dtype=dtype)
    x[0] = 4096  # adding one to it changes nothing in half precision
    assert torch.equal(tw.scan(x, "sum"), x.double().cumsum(0).to(dtype))
    assert tw.reduce(x, "sum") == x.double().sum().to(dtype)


@pytest.mark.parametrize("op", ["max", "min", "logsumexp"])
def test_infinities_and_nan(device, op):
    rows = [[-inf] * 3, [-inf, 1, inf], [inf, inf, 1], [1, nan, inf], [-3e38, -3e38, 3e38], [-3, -1, -2]]
    x = torch.tensor(rows, device=device)
    reduce, scan = NAIVE[op]
    torch.testing.assert_close(tw.reduce(x, op).cpu(), reduce(x.cpu(), -1), equal_nan=True)
    torch.testing.assert_close(tw.scan(x, op).cpu(), scan(x.cpu(), -1), equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int8, torch.int64, torch.float64], ids=str)
@pytest.mark.parametrize("op", ["sum", "min"])
def test_other_dtypes_give_torchs_results(device, dtype, op):
    x = torch.tensor([[100, 120, 0, 110], [-1, -2, -3, -100]], device=device).to(dtype)
    for ours, naive in zip((tw.reduce, tw.scan), NAIVE[op], strict=True):
        torch.testing.assert_close(ours(x, op), naive(x, -1), rtol=0, atol=0)


@settings(max_examples=12)
@given(st.lists(st.integers(0, 9), max_size=3), st.randoms())
def test_any_axis_of_any_view(device, shape, random):
    x = torch.randint(-9, 9, [2 * size for size in shape], device=device, dtype=torch.int32)
    x = x[tuple(random.choice([slice(size, None), slice(None, None, 2)]) for size in shape)]
    x, dim = x.permute(random.sample(range(x.dim()), x.dim())), random.randrange(-max(x.dim(), 1), max(x.dim(), 1))
    for ours, naive in zip((tw.reduce, tw.scan), NAIVE["sum"], strict=True):
        assert torch.equal(result := ours(x, "sum", dim), naive(x, dim))
        assert result.is_contiguous()


def test_an_empty_axis_gives_the_identity(device):
    x = torch.ones(1, 0, device=device)
    assert [tw.reduce(x, op).item() for op in NAIVE] == [0, 1, -inf, inf, -inf]
    assert tw.reduce(x.to(torch.int8), "max").item() == -128


@pytest.mark.parametrize("dim", [-1, 0])
def test_matrices_multiply_in_order(kernel_device, dim):
    """Their determinant is 1, so no product decays to zero as the integers wrap around."""
    monoid = monoids.monoid(monoids.multiply, (1, 0, 0, 1))
    for shape in shapes(kernel_device):
        up, down = torch.randint(-3, 4, (2, *shape), device=kernel_device, dtype=torch.int32)
        parts = (1 + up * down, up, down, torch.ones_like(up))
        expected = torch.stack(monoids.prefixes(monoids.multiply, parts))
        parts = tuple(part.movedim(-1, dim).contiguous() for part in parts)
        assert torch.equal(torch.stack([part.movedim(dim, -1) for part in tw.scan(parts, monoid, dim)]), expected)
        assert torch.equal(torch.stack(tw.reduce(parts, monoid, dim)), expected[..., -1])


def test_long_rows_are_scanned_in_order_and_alike_each_time(kernel_device, monkeypatch):
    shape = (3, 3_000_001)
    if kernel_device == "cpu":
        shape = (2, 70)
        for name, value in {"ONE_PASS_LENGTH": 0, "ONE_PASS_ELEMENTS": 0, "HELD_BYTES": 32, "WARP_SIZE": 2}.items():
            monkeypatch.setattr(launcher, name, value)
    scale, shift = torch.randint(-3, 4, (2, *shape), device=kernel_device, dtype=torch.int32)
    parts = (scale | 1, shift)  # odd, so that no product decays to zero as the integers wrap around
    found = tw.scan(parts, monoids.monoid(monoids.compose, (1, 0)))
    assert torch.equal(torch.stack(found), torch.stack(monoids.prefixes(monoids.compose, parts)))
    x = torch.randn(shape, device=kernel_device)
    assert torch.equal(tw.scan(x, "sum"), tw.scan(x, "sum"))


def test_a_linear_recurrence(kernel_device):
    scale, shift = torch.rand(2, *shapes(kernel_device)[1], device=kernel_device)
    _, states = tw.scan((scale, shift), monoids.monoid(monoids.compose, (1, 0)))
    oracle.assert_accurate(states, lambda *parts: monoids.prefixes(monoids.compose, parts)[1], scale, shift)


def test_a_combine_may_branch(kernel_device):
    monoid = monoids.monoid(monoids.last_nonzero, 0)
    for shape in shapes(kernel_device):
        x = torch.randn(shape, device=kernel_device).half() * (torch.rand(shape, device=kernel_device) < 9 / shape[1])
        (expected,) = monoids.prefixes(lambda a, b: (torch.where(b != 0, b, a),), [x])
        assert torch.equal(tw.scan(x, monoid), expected)
        assert torch.equal(tw.reduce(x, monoid), expected[:, -1])


def test_parts_keep_their_own_dtypes(kernel_device):
    x = torch.ones(50, device=kernel_device).half()
    starts = torch.arange(50, device=kernel_device) % 20 == 3
    totals, started = tw.scan((x, starts), monoids.monoid(monoids.add_within_segments, (0, False)))
    assert (totals.dtype, totals.tolist()) == (torch.half, [1, 2, 3, *range(1, 21), *range(1, 21), *range(1, 8)])
    assert (started.dtype, started.tolist()) == (torch.bool, [False] * 3 + [True] * 47)


def test_a_monoid_compiles_and_refuses_a_gradient(kernel_device):
    monoid = monoids.monoid(monoids.compose, (1, 0))
    scale, shift = torch.rand(2, 3, 4, device=kernel_device)

    def both(scale, shift):
        return tw.scan((scale, shift), monoid)[1] + tw.reduce((scale, shift), monoid)[1][:, None]

    assert torch.equal(torch.compile(both, fullgraph=True, backend="aot_eager")(scale, shift), both(scale, shift))
    with pytest.raises(NotImplementedError, match="has no gradient"):
        both(scale, shift.requires_grad_()).sum().backward()


@pytest.mark.gpu
def test_past_2_to_the_31_columns():
    x = torch.zeros(2**31 + 5, device="cuda", dtype=torch.int8)
    x[-2] = 7
    assert tw.reduce(x, "sum") == 7
    assert tw.scan(x, "max")[-3:].tolist() == [0, 7, 7]


def test_bad_arguments_are_named():
    x, pair = torch.ones(2, 3), monoids.monoid(monoids.compose, (1, 0))
    halves = tw.Monoid(pair.combine, (0.5, 0))
    for error, message, call in [
        (ValueError, "op is 'mean'; .* 'sum'", lambda: tw.reduce(x, "mean")),
        (TypeError, "op must be a name or a tilewright.Monoid", lambda: tw.scan(x, max)),
        (TypeError, "x has dtype torch.int32", lambda: tw.reduce(x.int(), "logsumexp")),
        (ValueError, "dim is 2", lambda: tw.scan(x, "sum", 2)),
        (TypeError, "x must be a tuple of 2 tensors", lambda: tw.reduce(x, pair)),
        (ValueError, r"x\[1\] has shape \(3,\)", lambda: tw.reduce((x, x[0]), pair)),
        (ValueError, r"x\[0\] has dtype torch.int32; .* 0.5", lambda: tw.reduce((x.int(), x), halves)),
        (ValueError, "needs a GPU, or TRITON_INTERPRET=1", lambda: tw.reduce((x, x), pair)),
        (TypeError, "combine is .* @triton.jit", lambda: tw.Monoid(monoids.compose, (1, 0))),
        (TypeError, "identity is None", lambda: tw.Monoid(pair.combine, None)),
        (ValueError, "combine takes 4 arguments; .* must take 2", lambda: tw.Monoid(pair.combine, 0)),
    ]:
        with pytest.raises(error, match=message):
            call()
