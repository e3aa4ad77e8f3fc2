import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import oracle
import tilewright as tw
from tilewright.ops.linear.api import fused_linear_for
from tilewright.ops.linear.epilogue import Norm, Residual, Rotation, SwiGlu
from tilewright.ops.linear.weight import Weight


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


@pytest.mark.parametrize("tokens", [1, 2, 5])
@pytest.mark.parametrize("has_bias", [False, True])
def test_the_residual_and_swiglu_epilogues(device, tokens, has_bias):
    shapes = (tokens, 200), (96, 200), (96,), (200,), (tokens, 96)
    x, data, bias, scale, residual = (torch.randn(shape, device=device, dtype=torch.float16) / 4 for shape in shapes)
    linear, weight = fused_linear_for(x), Weight(data, bias if has_bias else None)

    def added(x, data, bias, residual):
        return residual + oracle.linear(x, data, bias)

    def gated(x, data, bias, scale):
        return oracle.swiglu(*oracle.linear(oracle.rms_norm(x, scale), data, bias).chunk(2, -1))

    oracle.assert_accurate(linear(x, weight, then=Residual(residual.clone())), added, x, data, weight.bias, residual)
    oracle.assert_accurate(
        linear(x, weight, before=Norm(scale, 1e-6), then=SwiGlu()), gated, x, data, weight.bias, scale
    )


def rotate(device, positions, slots):
    """Two heads of q and one of k and v, into two pages of four that lie between two others."""
    x, data = (torch.randn(rows, 64, device=device, dtype=torch.float16) for rows in (len(slots), 4 * 24))
    angles, guarded = torch.randn(9, 12, device=device), x.new_zeros(2, 4, 4, 1, 24)
    tables = angles.cos(), angles.sin(), torch.tensor(positions, device=device)
    rotation = Rotation(*tables, torch.tensor(slots, device=device), *guarded[:, 1:3])
    return fused_linear_for(x)(x, Weight(data), then=rotation), guarded.view(2, 16, 24), (x, data, *tables)


@pytest.mark.parametrize("slots", [[7], [-1, 2], [0, -1, 7, 3]], ids=str)
def test_the_rotation_caches_k_and_v_in_every_slot_that_is_not_negative(device, slots):
    q, caches, arguments = rotate(device, [8, 0, 3, 5][: len(slots)], slots)
    tokens, places = zip(*((token, 4 + slot) for token, slot in enumerate(slots) if slot >= 0), strict=True)

    def naive(x, data, *tables):
        heads = oracle.linear(x, data).unflatten(1, (4, 24))
        return torch.cat([oracle.rope(heads[:, :3], *tables), heads[:, 3:]], 1)[list(tokens)].flatten(1)

    oracle.assert_accurate(torch.cat([q[list(tokens)], *caches[:, list(places)]], 1), naive, *arguments)
    caches[:, list(places)] = 0
    assert not caches.any()
    tw.swiglu(q, q)  # has nothing to report


@pytest.mark.parametrize("tokens", [2, 3])
@pytest.mark.parametrize(("position", "slot"), [(0, 8), (9, -1), (-1, -1)])
def test_a_rotation_out_of_range_touches_nothing_and_the_next_call_raises(kernel_device, tokens, position, slot):
    q, caches, _ = rotate(kernel_device, [*[0] * (tokens - 1), position], [*[-1] * (tokens - 1), slot])
    assert not caches.any()
    with pytest.raises(ValueError, match="outside the RoPE tables, or a slot past the cache's end"):
        tw.swiglu(q, q)
