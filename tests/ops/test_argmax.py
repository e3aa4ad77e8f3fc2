from math import inf, nan

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tilewright as tw


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(
    ("row", "index"),
    [([-inf] * 3, 0), ([nan] * 3, 0), ([1, inf, nan, nan], 2), ([-3, -1, -2], 1), ([-1, -0.0, 0.0], 1), ([1, -nan], 1)],
)
def test_special_values(kernel_device, dtype, row, index):
    assert tw.argmax(torch.tensor(row, device=kernel_device, dtype=dtype)) == index


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int32, torch.int64], ids=str)
def test_the_extremes_of_integers(device, dtype):
    low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    x = torch.tensor([[low, low, low], [high - 1, high, high]], device=device, dtype=dtype)
    assert tw.argmax(x).tolist() == [0, 1]


@settings(max_examples=8)
@given(st.integers(1, 20000), st.integers(0, 3), st.sampled_from([0, -1]))
def test_the_first_of_many_equal_maxima(device, length, count, dim):
    torch.manual_seed(length)
    x = -torch.randint(1, 2000, (count, length), device=device).float()
    x = x.T.contiguous() if dim == 0 else x
    assert torch.equal(tw.argmax(x, dim), x.argmax(dim))


def test_a_vocabulary(fast_device):
    x = torch.randn(2, 128256, device=fast_device).bfloat16()
    x[1] = -inf
    assert torch.equal(tw.argmax(x), x.argmax(-1))


@pytest.mark.parametrize(("dim", "keepdim"), [(None, False), (None, True), (0, True), (-1, True)])
def test_it_takes_torchs_arguments(dim, keepdim):
    x = torch.randn(3, 4, 5)
    assert torch.equal(tw.argmax(x, dim, keepdim), torch.argmax(x, dim, keepdim))


def test_bad_axes_are_named():
    with pytest.raises(ValueError, match=r"dim is 2; .* from -2 to 1"):
        tw.argmax(torch.ones(2, 3), 2)
    with pytest.raises(ValueError, match="axis -1 must not be empty"):
        tw.argmax(torch.ones(2, 0))
