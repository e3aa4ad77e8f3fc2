from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

from op_calls import NAMES, WITH_GRADIENTS, calls

pytestmark = pytest.mark.parametrize("name", NAMES)


def fresh(tensors):
    return [tensor.clone() for tensor in tensors]


def operators_called(function, tensors):
    found = []

    class Listener(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator.namespace == "tilewright":
                found.append((operator, args))
            return operator(*args, **kwargs or {})

    with Listener():
        function(*tensors)
    assert found
    return found


def test_compiles_to_one_graph(fast_device, name, monkeypatch):
    monkeypatch.undo()
    torch.compiler.reset()
    function, tensors = calls(fast_device)[name]
    compiled = torch.compile(function, fullgraph=True, backend="inductor" if fast_device == "cuda" else "aot_eager")
    eager_inputs = fresh(tensors)
    assert torch.equal(compiled(*tensors), function(*eager_inputs))
    assert torch.equal(tensors[0], eager_inputs[0])


@pytest.mark.parametrize("options", [{"pre_dispatch": True}, {"tracing_mode": "symbolic"}], ids=str)
def test_is_one_node_to_a_tracer(fast_device, name, options):
    function, tensors = calls(fast_device)[name]
    graph = make_fx(function, **options)(*tensors).graph
    assert sum(str(node.target).startswith(f"tilewright.{name}.") for node in graph.nodes) == 1


def test_passes_opcheck(fast_device, name, monkeypatch):
    monkeypatch.undo()
    function, tensors = calls(fast_device)[name]
    for node, arguments in operators_called(function, tensors):
        assert set(torch.library.opcheck(node, arguments).values()) == {"SUCCESS"}


def test_meta_tensors_give_the_shape(name):
    (function, tensors), (_, on_meta) = calls("cpu")[name], calls("meta")[name]
    assert function(*on_meta).shape == function(*tensors).shape


def test_a_lazily_negated_view_counts_as_negated(device, name):
    function, tensors = calls(device, length=4)[name]
    negated = fresh(tensors)
    last = max(i for i, tensor in enumerate(tensors) if tensor.is_floating_point())
    negated[last] = torch._neg_view(-tensors[last])
    assert torch.equal(function(*negated), function(*tensors))


class Program(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *tensors):
        return self.function(*tensors)


def gradients_or_refusal(function, tensors):
    """Of the first tensor, through the op and beside it: an op that autograd skipped would leave the second part."""
    leaf = tensors[0].detach().requires_grad_()
    try:
        loss = function(leaf.clone(), *fresh(tensors[1:])).float().square().sum() + leaf.sum()
        return torch.autograd.grad(loss, leaf)[0]
    except NotImplementedError as error:
        return str(error)


@pytest.mark.filterwarnings("error:.*autograd kernel")
def test_has_the_same_gradients_or_refusal_however_it_is_reached(fast_device, name):
    """A traced graph calls the bare `torch.ops.tilewright` operators."""
    function, tensors = calls(fast_device, length=4)[name]
    expected = gradients_or_refusal(function, tensors)
    if name in WITH_GRADIENTS:
        assert (expected != 1).any()
    elif name not in ("argmax", "sample"):  # an index has no gradient to lose
        assert f"{name} has no gradient" in expected
    exported = torch.export.export(Program(function), tuple(fresh(tensors))).module()
    for traced in (exported, make_fx(function)(*fresh(tensors))):
        found = gradients_or_refusal(traced, tensors)
        if isinstance(expected, str):
            assert found == expected
        else:
            torch.testing.assert_close(found, expected)


def test_takes_inputs_that_require_a_gradient_but_refuses_forward_mode(name):
    function, (first, *others) = calls("cpu")[name]
    expected = function(first.clone(), *fresh(others))
    with torch.no_grad():
        assert torch.equal(function(first.clone().requires_grad_(), *fresh(others)), expected)
    if name not in ("argmax", "sample"):
        with pytest.raises(NotImplementedError, match=f"{name} has no .*gradient"):
            torch.func.jvp(lambda x: function(x, *others), (first,), (first,))


def test_ignores_autocast(fast_device, name):
    function, tensors = calls(fast_device, torch.float32)[name]
    expected = function(*fresh(tensors))
    with torch.autocast(fast_device):
        assert torch.equal(function(*tensors), expected)


@pytest.mark.gpu
def test_a_graph_replays_on_new_inputs(name):
    function, tensors = calls("cuda")[name]
    graph = torch.cuda.CUDAGraph()
    function(*tensors)
    with torch.cuda.graph(graph):
        result = function(*tensors)
    for _ in range(2):
        new = calls("cuda")[name][1]
        for tensor, values in zip(tensors, new, strict=True):
            tensor.copy_(values)
        graph.replay()
        assert torch.equal(result, function(*new))


@pytest.mark.gpu
def test_runs_in_order_on_a_side_stream(name):
    (function, tensors), (_, new) = calls("cuda")[name], calls("cuda")[name]
    expected = function(*fresh(new))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)  # a launch on any other stream would overtake the copies
        for tensor, values in zip(tensors, new, strict=True):
            tensor.copy_(values)
        assert torch.equal(function(*tensors), expected)


@pytest.mark.gpu
def test_runs_from_new_threads(name, monkeypatch):
    monkeypatch.undo()  # poisoning would give the thread a context before the op needs one
    cases = [calls("cuda")[name] for _ in range(16)]
    expected = [function(*fresh(tensors)) for function, tensors in cases]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda case: case[0](*case[1]), cases))
    assert all(map(torch.equal, results, expected))


@pytest.mark.gpu
def test_never_waits_for_the_gpu(name):
    function, tensors = calls("cuda")[name]
    function(*tensors)
    torch.cuda._sleep(2_000_000_000)
    function(*tensors)
    assert not torch.cuda.current_stream().query()
    torch.cuda.synchronize()
