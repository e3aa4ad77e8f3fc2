"""The gradients of rms_norm, rope, swiglu and linear."""

import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.autograd import forward_ad

import oracle
import tilewright as tw
from op_calls import calls
from oracle_gradients import assert_accurate_gradients, gradients

each_op = pytest.mark.parametrize("name", ["linear", "rms_norm", "rope", "swiglu"])
on_the_cpu = pytest.mark.parametrize(
    "device", ["reference", pytest.param("interpreter", marks=pytest.mark.interpreter)], indirect=True
)


def add_and_norm(x, weight, residual):
    return tw.rms_norm(x, weight, residual=residual)


def naive_add_and_norm(x, weight, residual):
    total = x + residual
    return oracle.rms_norm(total, weight), total


def rotations(x, pairs, **options):
    """Ours and the oracle's, as functions of x alone."""
    angles, positions = torch.randn(50, pairs, device=x.device), torch.randint(50, x.shape[:-2], device=x.device)
    options |= {"cos": angles.cos(), "sin": angles.sin(), "positions": positions}
    return functools.partial(tw.rope, **options), functools.partial(oracle.rope, **options)


def trainable(name, device="cpu", dtype=torch.float32, **sizes):
    """The op as a function of the tensors that it has gradients for, and those."""
    function, tensors = calls(device, dtype, **sizes)[name]
    count = 1 if name == "rope" else len(tensors)
    return lambda *inputs: function(*inputs, *tensors[count:]), tensors[:count]


def test_rms_norm(device, dtype):
    x, weight = torch.randn(2, 11, 111, device=device, dtype=dtype), torch.randn(111, device=device, dtype=dtype)
    assert_accurate_gradients(*(functools.partial(norm, eps=0.1) for norm in (tw.rms_norm, oracle.rms_norm)), x, weight)


@pytest.mark.parametrize("width", [3584, 20000])
def test_rms_norm_with_a_residual(device, dtype, width):
    x, residual = torch.randn(2, 5, width, device=device, dtype=dtype)
    weight = torch.randn(width, device=device, dtype=dtype)
    assert_accurate_gradients(add_and_norm, naive_add_and_norm, x, weight, residual)


@pytest.mark.parametrize("result", [0, 1])
def test_either_result_of_rms_norm_alone(result):
    x, residual = torch.randn(2, 5, 48, dtype=torch.float16)
    ours, naive = (
        lambda x, residual, f=f: f(x, torch.ones(48), residual)[result] for f in (add_and_norm, naive_add_and_norm)
    )
    assert_accurate_gradients(ours, naive, x, residual)


def test_rms_norm_adds_up_many_rows_in_one_order(kernel_device, monkeypatch):
    if kernel_device == "cpu":  # so that a few rows are several tiles
        monkeypatch.setattr("tilewright.ops.norm.kernel.MOST_SHARES", 3)
    x = torch.randn(53 if kernel_device == "cpu" else 50001, 128, device=kernel_device, dtype=torch.float16)
    weight = torch.randn(128, device=kernel_device)
    ours, naive = (functools.partial(norm, eps=0) for norm in (tw.rms_norm, oracle.rms_norm))
    assert_accurate_gradients(ours, naive, x, weight)
    assert all(map(torch.equal, gradients(ours, [x, weight], [x]), gradients(ours, [x, weight], [x])))


def test_rms_norm_squares_in_float32(device):
    x = torch.randn(4, 128, device=device, dtype=torch.float16) * 500
    assert_accurate_gradients(tw.rms_norm, oracle.rms_norm, x, torch.randn(128, device=device) * 500)


@pytest.mark.parametrize(("heads", "dim", "pairs", "interleaved"), [(40, 64, 32, False), (3, 80, 12, True)])
def test_rope(device, dtype, heads, dim, pairs, interleaved):
    x = torch.randn(2, 3, heads, dim, device=device, dtype=dtype)
    assert_accurate_gradients(*rotations(x, pairs, interleaved=interleaved), x)


@pytest.mark.parametrize(("place", "table", "compiled"), [(1, "cos", False), (2, "sin", False), (2, "sin", True)])
def test_ropes_tables_refuse_a_gradient(place, table, compiled):
    function, tensors = calls("cpu")["rope"]
    tensors[place].requires_grad_()
    out = (torch.compile(function, fullgraph=True, backend="aot_eager") if compiled else function)(*tensors)
    with pytest.raises(NotImplementedError, match=f"rope's {table} has no gradient"):
        out.sum().backward()


def test_rope_trains_on_tables_made_under_inference_mode(fast_device):
    function, (x, *tables) = calls(fast_device)["rope"]
    with torch.inference_mode():
        cached = [table.clone() for table in tables]
    found, expected = (gradients(lambda x, t=t: function(x, *t), [x], [x]) for t in (cached, tables))
    assert torch.equal(found[0], expected[0])


def test_swiglu(device, dtype):
    gate, up = (torch.randn(3, 2 * 1536, device=device, dtype=dtype) * 4).chunk(2, -1)
    gate[0, :2] = torch.tensor([-200, 200])
    assert_accurate_gradients(tw.swiglu, oracle.swiglu, gate, up)


@pytest.mark.parametrize("tokens", [(), (0,), (3, 11)], ids=str)
def test_linear(fast_device, dtype, tokens):
    x, weight, bias = (torch.randn(shape, device=fast_device, dtype=dtype) for shape in ((*tokens, 512), (96, 512), 96))
    assert_accurate_gradients(tw.linear, oracle.linear, x, weight, bias)


def test_a_frozen_linear_keeps_no_activations():
    x, weight, saved = torch.randn(5, 8, requires_grad=True), torch.randn(3, 8), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.shape), lambda _: None):
        tw.linear(x, weight)
    assert saved == [weight.shape]


def assert_all_accurate(make):
    x, other = make(), make()
    weight = torch.randn(x.shape[-1], 40, device=x.device, dtype=x.dtype).T
    assert_accurate_gradients(add_and_norm, naive_add_and_norm, x, weight[0], other, upstream=[make(), make()])
    assert_accurate_gradients(tw.swiglu, oracle.swiglu, x, other, upstream=[make()])
    assert_accurate_gradients(*rotations(x, 8), x, upstream=[make()])
    assert_accurate_gradients(tw.linear, oracle.linear, x, weight)


def test_views_with_no_unit_stride(device):
    assert_all_accurate(lambda: torch.randn(25, 4, 3, device=device, dtype=torch.float16)[1:, 1:, 1:].permute(2, 1, 0))


@on_the_cpu  # each layout would be a compile
@settings(max_examples=8)
@given(st.data())
def test_any_shape_and_strides(device, data):
    torch.manual_seed(0)
    shape = [*data.draw(st.lists(st.integers(0, 3), min_size=1, max_size=3)), data.draw(st.integers(16, 80))]

    def make():
        order = data.draw(st.permutations(range(len(shape))))
        stored = torch.randn([shape[axis] + 1 for axis in order], dtype=torch.float16)
        return stored[(slice(1, None),) * len(shape)].permute(*map(order.index, range(len(shape))))

    assert_all_accurate(make)


@on_the_cpu
@each_op
def test_the_gradient_of_a_sum_has_no_strides(device, name):
    function, inputs = trainable(name, dtype=torch.float16, length=4)
    ones = torch.ones((), dtype=torch.float16).expand(function(*inputs).shape)
    assert all(map(torch.equal, gradients(function, inputs, [ones]), gradients(function, inputs, [ones.contiguous()])))


@each_op
def test_any_one_input_can_train_alone(name):
    function, inputs = trainable(name)
    upstream = torch.randn_like(function(*inputs))
    for place, expected in enumerate(gradients(function, inputs, [upstream])):
        alone = [x.detach().requires_grad_(i == place) for i, x in enumerate(inputs)]
        function(*alone).backward(upstream)
        assert torch.equal(alone[place].grad, expected)


@each_op
def test_autocast_and_compiling_leave_the_gradients_alone(name):
    torch.compiler.reset()
    function, inputs = trainable(name)
    upstream = [torch.randn_like(function(*inputs))]
    expected = gradients(function, inputs, upstream)
    with torch.autocast("cpu"):
        for variant in (function, torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")):
            assert all(map(torch.equal, gradients(variant, inputs, upstream), expected))


def test_a_result_can_be_changed_in_place(fast_device):
    x, weight, bias = (torch.randn(shape, device=fast_device).half() for shape in ((2, 3, 64), (32, 64), 32))
    assert_accurate_gradients(
        *(lambda *inputs, f=f: f(*inputs).mul_(2) for f in (tw.linear, oracle.linear)), x, weight, bias
    )


def test_one_tensor_can_be_two_arguments_of_a_compiled_call():
    def twice(x, weight):
        return add_and_norm(x, weight, x)[0] + tw.swiglu(x, x) + tw.linear(x, x)

    inputs, upstream = [torch.randn(8, 8), torch.randn(8)], [torch.randn(8, 8)]
    compiled = torch.compile(twice, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(gradients(compiled, inputs, upstream), gradients(twice, inputs, upstream))


def test_autocast_casts_what_would_be_refused():
    x, weight, bias = torch.randn(5, 8).half(), torch.randn(8, 8), torch.randn(8)
    with pytest.raises(TypeError, match=r"weight has dtype torch\.float32"):
        tw.linear(x, weight, bias)
    with pytest.raises(TypeError, match=r"residual has dtype torch\.float32"):
        add_and_norm(x, bias, weight[:5])
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(tw.linear(x, weight, bias), tw.linear(x, weight.half(), bias.half()))
        assert all(map(torch.equal, add_and_norm(x, bias, weight[:5]), add_and_norm(x.float(), bias, weight[:5])))
        with pytest.raises(TypeError, match=r"weight has dtype torch\.int32"):
            tw.linear(x, weight.int())


def test_forward_mode_raises_also_where_backward_mode_would_work():
    function, (x, *others) = trainable("swiglu")
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="no gradient in forward mode"):
        function(forward_ad.make_dual(x.requires_grad_(), x.detach()), *others)


def first_derivative(function):
    return lambda x, *others: torch.autograd.grad(function(x, *others).square().sum(), x, create_graph=True)[0]


def test_linear_and_rope_have_second_derivatives():
    x, weight = torch.randn(4, 3, 64).half(), torch.randn(32, 64).half() / 8
    assert_accurate_gradients(*map(first_derivative, (tw.linear, oracle.linear)), x, weight)
    assert_accurate_gradients(*map(first_derivative, rotations(x, 32)), x)


@pytest.mark.parametrize("name", ["rms_norm", "swiglu"])
def test_the_others_refuse_a_second_derivative(name):
    function, (x, *others) = trainable(name)
    (gradient,) = torch.autograd.grad(function(x.requires_grad_(), *others).sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match=f"{name}_backward has no gradient"):
        gradient.sum().backward()


def test_the_backward_operators_pass_opcheck(monkeypatch):
    monkeypatch.undo()
    a, b, c = torch.randn(3, 16, 5).half().mT
    for operator, arguments in [
        (torch.ops.tilewright.rms_norm_backward, (a, b, c, torch.randn(16), 1e-6)),
        (torch.ops.tilewright.rms_norm_backward, (a, None, c, torch.randn(16), 1e-6)),
        (torch.ops.tilewright.swiglu_backward, (a, b, c)),
    ]:
        assert set(torch.library.opcheck(operator.default, arguments).values()) == {"SUCCESS"}


@pytest.mark.gpu
def test_past_2_to_the_31_elements():
    x = torch.randn(2**19 + 2, 4096, device="cuda", dtype=torch.bfloat16)
    for ours, naive, other in ((tw.rms_norm, oracle.rms_norm, x[0]), (tw.swiglu, oracle.swiglu, x)):
        last = [x[-2:], other if other.dim() == 1 else other[-2:]]
        truth, own = gradients(naive, oracle.widened(last), [x[-2:].double()]), gradients(naive, last, [x[-2:]])
        oracle.assert_within_twice(gradients(ours, [x, other], [x])[0][-2:], truth[0], own[0])
