import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import oracle
import tilewright as tw


def check(*arguments):
    oracle.assert_accurate(tw.linear(*arguments), oracle.linear, *arguments)


@pytest.mark.parametrize("leading", [(), (1, 1), (2,), (3,), (8, 5), (0,)])
def test_matches_the_oracle(device, dtype, leading):
    x, weight, bias = (torch.randn(s, device=device, dtype=dtype) for s in ((*leading, 2576), (65, 2576), (65,)))
    check(x, weight, bias)


def test_all_ones_give_the_width(device):
    features = 4096 if device == "cuda" else 3
    for width in [*range(200, 1593, 8), 1, 7, 255, 1001, 2047]:
        x, weight = (torch.ones(rows, width, device=device, dtype=torch.float16) for rows in (1, features))
        assert (tw.linear(x, weight) == width).all()


@given(st.integers(1, 3), st.integers(30, 70), st.integers(1, 300), st.integers(0, 3), st.booleans())
def test_rows_that_start_anywhere(device, tokens, features, width, offset, transposed):
    torch.manual_seed(0)
    x = torch.randn(tokens, width, 2, device=device, dtype=torch.float16)[..., 1]
    weight = torch.randn(features, width + offset, device=device, dtype=torch.float16)[:, offset:]
    check(x, weight.T.contiguous().T if transposed else weight)


def test_no_width_gives_the_bias(device):
    bias = torch.randn(3, device=device)
    assert torch.equal(tw.linear(bias.new_zeros(0), bias.new_zeros(3, 0), bias), bias)


@pytest.mark.gpu
def test_a_weight_past_2_to_the_31_elements():
    x, weight = (torch.randn(rows, 8192, device="cuda", dtype=torch.bfloat16) for rows in (1, 2**18 + 64))
    oracle.assert_accurate(tw.linear(x, weight)[:, -64:], oracle.linear, x, weight[-64:])


@pytest.mark.gpu
def test_a_weight_that_the_previous_kernel_writes(monkeypatch):
    monkeypatch.undo()  # poisoning would put a kernel between the two
    x, gate, up = torch.randn(2048, device="cuda"), *torch.randn(2, 4096, 2048, device="cuda")
    graph = torch.cuda.CUDAGraph()
    tw.linear(x, tw.swiglu(gate, up))
    with torch.cuda.graph(graph):
        result = tw.linear(x, tw.swiglu(gate, up))
    for _ in range(5):
        gate.normal_()
        graph.replay()
        weight = tw.swiglu(gate, up)
        torch.cuda.synchronize()
        assert torch.equal(result, tw.linear(x, weight))


def test_a_mismatched_width_is_named():
    with pytest.raises(ValueError, match=r"weight has shape \(3, 5\); it must be \(features, width=4\)"):
        tw.linear(torch.ones(4), torch.ones(3, 5))
