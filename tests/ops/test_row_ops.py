"""rms_norm, rope and swiglu."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import oracle
import tilewright as tw
from op_calls import raises_by_the_next_call


@st.composite
def strided(draw, last_axes):
    """A function that makes tensors of one random shape, each with its axes in a random order in memory."""
    shape = [*draw(st.lists(st.integers(0, 3), max_size=3)), *last_axes]

    def make(device):
        order = draw(st.permutations(range(len(shape))))
        stored = torch.randn([shape[axis] + 1 for axis in order], device=device, dtype=torch.float16)
        return stored[(slice(1, None),) * len(shape)].permute(*map(order.index, range(len(shape))))

    return make


@pytest.mark.parametrize("width", [111, 576, 3584, 20000])
def test_rms_norm(device, dtype, width):
    x, residual = torch.randn(2, 3, width, device=device, dtype=dtype)
    weight = torch.randn(width, device=device, dtype=dtype)
    oracle.assert_accurate(tw.rms_norm(x, weight, 0.1), oracle.rms_norm, x, weight, 0.1)
    normed, total = tw.rms_norm(x, weight, residual=residual)
    assert torch.equal(total, x + residual)
    oracle.assert_accurate(normed, oracle.rms_norm, total, weight)


def test_rms_norm_of_a_slice(fast_device):
    x = torch.randn(2, 257, 3600, device=fast_device, dtype=torch.float16)[..., :1200]
    assert x.stride() == (925200, 3600, 1)
    weight = torch.randn(1200, device=fast_device)
    oracle.assert_accurate(tw.rms_norm(x, weight), oracle.rms_norm, x, weight)


def test_rms_norm_squares_in_float32(device):
    x = torch.full((1, 64), 60000.0, device=device, dtype=torch.float16)
    assert (tw.rms_norm(x, torch.ones_like(x[0])) == 1).all()


@settings(max_examples=8)
@given(st.data())
def test_any_strides(device, data):
    torch.manual_seed(0)
    make = data.draw(strided((2, 24)))
    x, other = make(device), make(device)
    weight, angles = torch.randn(48, device=device)[::2], torch.randn(12, 5, device=device).T
    tables = (angles.cos(), angles.sin(), torch.randint(5, x.shape[:-2], device=device))
    oracle.assert_accurate(tw.rms_norm(x, weight, residual=other)[0], oracle.rms_norm, x + other, weight)
    oracle.assert_accurate(tw.swiglu(x, other), oracle.swiglu, x, other)
    oracle.assert_accurate(tw.rope(x, *tables), oracle.rope, x, *tables)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("heads", "dim", "pairs"), [(40, 64, 32), (3, 80, 12)])
def test_rope(device, dtype, heads, dim, pairs, interleaved):
    x, angles = torch.randn(2, 3, heads, dim, device=device, dtype=dtype), torch.randn(50, pairs, device=device)
    arguments = (x, angles.cos(), angles.sin(), torch.tensor([49, 0, 7], dtype=torch.int32, device=device))
    out = tw.rope(*arguments, interleaved=interleaved)
    oracle.assert_accurate(out, oracle.rope, *arguments, interleaved=interleaved)


@pytest.mark.parametrize("position", [5, -1, 2**40])
def test_a_position_outside_the_tables_is_an_error(device, position):
    x, table = torch.randn(2, 1, 8, device=device), torch.randn(5, 4, device=device)
    for _ in range(2):  # the second is a prepared call
        with raises_by_the_next_call(device, "positions"):
            tw.rope(x, table, table, torch.tensor([0, position], device=device))


@pytest.mark.gpu
def test_a_replayed_graph_reports_a_bad_position_without_a_stall():
    x, table = torch.randn(2, 1, 8, device="cuda"), torch.randn(5, 4, device="cuda")
    positions, graph = torch.tensor([0, 4], device="cuda"), torch.cuda.CUDAGraph()
    expected = tw.rope(x, table, table, positions)
    with torch.cuda.graph(graph):
        out = tw.rope(x, table, table, positions)
    positions[1] = 2**40
    with raises_by_the_next_call("cuda", "positions"):
        graph.replay()
    assert torch.equal(out, expected)  # it stayed inside the tables


@pytest.mark.parametrize(
    ("table_shape", "positions", "message"),
    [((5, 8), [0, 1], "1 to 4 columns"), ((5, 4), [0, 1, 2], "must broadcast")],
)
def test_rope_refuses(table_shape, positions, message):
    with pytest.raises(ValueError, match=message):
        tw.rope(torch.ones(2, 1, 8), torch.ones(table_shape), torch.ones(table_shape), torch.tensor(positions))


@pytest.mark.parametrize("width", [33, 1536])
def test_swiglu(device, dtype, width):
    gate, up = (torch.randn(3, 2 * width, device=device, dtype=dtype) * 4).chunk(2, -1)
    gate[0, :2] = torch.tensor([-200, 200])
    oracle.assert_accurate(tw.swiglu(gate, up), oracle.swiglu, gate, up)


@pytest.mark.gpu
def test_past_2_to_the_31_elements():
    x = torch.randn(2**19 + 2, 4096, device="cuda", dtype=torch.bfloat16)
    oracle.assert_accurate(tw.rms_norm(x, x[0])[-2:], oracle.rms_norm, x[-2:], x[0])
    oracle.assert_accurate(tw.swiglu(x.flatten(), x.flatten())[-4096:], oracle.swiglu, x[-1], x[-1])
    x[-1, -1] = 100
    assert tw.argmax(x.flatten()) == x.numel() - 1
