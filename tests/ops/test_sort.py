"""`sort` and `topk`, against torch's stable sort of float64 on the CPU."""

from math import inf, nan

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tilewright as tw
from tilewright.ops.sort import launcher


def assert_first_in_order(results, x, dim=-1, descending=False):
    values, indices = (result.cpu() for result in results)
    x = x.cpu()
    order = (x.double() if x.is_floating_point() else x).sort(stable=True, dim=dim, descending=descending).indices
    assert torch.equal(indices, order.narrow(dim, 0, indices.shape[dim]))
    bits = getattr(torch, f"int{8 * x.element_size()}")
    assert values.dtype == x.dtype
    assert torch.equal(values.view(bits), x.view(bits).gather(dim, indices))
    assert values.is_contiguous()


def awkward(shape, device, dtype=torch.float32):
    """Many ties, both zeros, both infinities, and NaNs of either sign."""
    x = (torch.randn(shape) * shape[-1] ** 0.5).round().to(dtype)
    for special in (0.0, inf, nan):
        x[torch.rand(shape) < 3 / max(shape[-1], 30)] = special
    bits = x.view(getattr(torch, f"int{8 * x.element_size()}"))
    bits ^= (torch.rand(shape) < 0.5).to(bits.dtype) * torch.iinfo(bits.dtype).min
    return x.to(device)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_nan_is_largest_and_zeros_tie(device, dtype):
    x = awkward((40, 13), device, dtype)
    for descending in (False, True):
        assert_first_in_order(tw.sort(x, descending=descending), x, descending=descending)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int16, torch.int32, torch.int64], ids=str)
def test_the_extremes_of_integers(device, dtype):
    low, high = (False, True) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    x = torch.tensor([high, low, 1, high, 0, low, 1], device=device, dtype=dtype)
    for descending in (False, True):
        assert_first_in_order(tw.sort(x, descending=descending), x, descending=descending)


@pytest.mark.parametrize("length", [100, 1000])
def test_rows_within_a_tile(kernel_device, length):
    x = awkward((70_001 if kernel_device == "cuda" and length == 100 else 1, length), kernel_device)
    assert_first_in_order(tw.sort(x), x)


@pytest.mark.interpreter
def test_merges_of_several_passes(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr(launcher.Sort, "default", lambda *_: launcher.Network(128, 4))
    monkeypatch.setattr(launcher, "STAGES_PER_PASS", 2)
    monkeypatch.setattr(launcher, "MERGING_THREADS", 128)
    x = awkward((1, 600), "cpu")
    assert_first_in_order(tw.sort(x), x)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_rows_of_many_tiles(dtype):
    for length in (4097, 20_001, 2**17 + 1):
        x = awkward((3, length), "cuda", dtype)
        assert_first_in_order(tw.sort(x, descending=True), x, descending=True)


def test_a_very_long_row_goes_to_torch(kernel_device, monkeypatch):
    monkeypatch.setattr(launcher, "CROSSOVER", 2**13)
    x = awkward((2, 2**13 + 1), kernel_device)
    assert tw.explain(tw.sort, x).config == launcher.TorchRadixSort()
    assert isinstance(tw.explain(tw.sort, x[:, 1:]).config, launcher.Network)
    assert_first_in_order(tw.sort(x), x)


@pytest.mark.parametrize(("dtype", "dim"), [(torch.float16, 0), (torch.float32, 1)], ids=str)
def test_radix_sort_keeps_the_bits_of_nans(kernel_device, dtype, dim, monkeypatch):
    monkeypatch.setattr(launcher.Sort, "choose", lambda *_: launcher.TorchRadixSort())
    x = awkward((3, 5000), kernel_device, dtype).movedim(1, dim).contiguous()
    assert_first_in_order(tw.sort(x, dim), x, dim)


@settings(max_examples=8)
@given(st.lists(st.integers(0, 9), min_size=1, max_size=3), st.randoms())
def test_any_axis_of_a_view(device, shape, random):
    x = awkward((*shape, 2), device)[..., 1].permute(random.sample(range(len(shape)), len(shape)))
    dim = random.randrange(-x.dim(), x.dim())
    assert tw.sort(x, dim).values.shape == x.shape
    assert_first_in_order(tw.sort(x, dim), x, dim)
    assert_first_in_order(tw.topk(x, random.randint(0, x.shape[dim]), dim), x, dim, descending=True)


def test_a_scalar_is_a_row_of_one():
    for values, indices in (tw.sort(torch.tensor(3.0)), tw.topk(torch.tensor(3.0), 1)):
        assert (values.tolist(), indices.tolist()) == (3.0, 0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("largest", [True, False])
def test_topk_finds_crowded_tied_and_trailing_winners(device, dtype, largest):
    x = awkward((4, 1203), device, dtype)
    x[1] = -inf
    x[2] = torch.arange(1203)  # all the winners in the last groups, or the first
    x[3] = torch.randint(2, (1203,))
    results = tw.topk(x, 7, largest=largest)
    assert results.values.shape == (4, 7)
    assert_first_in_order(results, x, descending=largest)


@pytest.mark.gpu
@pytest.mark.parametrize("k", [50, 5000])
def test_topk_of_a_vocabulary(k):
    x = awkward((5, 128_256), "cuda")
    results = tw.topk(x, k)
    assert results.values.shape == (5, k)
    assert_first_in_order(results, x, descending=True)


@given(st.integers(1, 300), st.integers(0, 9), st.sampled_from([2, 30, 1000]), st.booleans())
def test_topk_on_the_cpu_breaks_any_number_of_ties_by_index(length, k, values, largest):
    torch.manual_seed(length)
    x = torch.randint(values, (3, length)).half()
    x[x == 1] = nan
    for rows in (x, x > 0):
        assert_first_in_order(tw.topk(rows, min(k, length), largest=largest), rows, descending=largest)


def test_bad_arguments_are_named():
    x = torch.ones(2, 3)
    for error, message, call in [
        (ValueError, "k is 4; it must be from 0 to 3", lambda: tw.topk(x, 4)),
        (TypeError, "k must be an int", lambda: tw.topk(x, 1.0)),
        (TypeError, "largest must be a bool", lambda: tw.topk(x, 1, largest="no")),
        (TypeError, "descending must be a bool", lambda: tw.sort(x, descending=None)),
        (ValueError, "dim is -3", lambda: tw.sort(x, -3)),
        (TypeError, "x has dtype torch.complex64", lambda: tw.sort(x.cfloat())),
    ]:
        with pytest.raises(error, match=message):
            call()
