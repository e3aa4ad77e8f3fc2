import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import oracle
import tilewright as tw
from op_calls import raises_by_the_next_call
from tilewright.ops.linear.api import fused_linear_for
from tilewright.ops.linear.epilogue import Norm, Residual, SwiGlu
from tilewright.ops.linear.weight import Weight
from tilewright.ops.moe.api import FusedMoe
from tilewright.ops.moe.mixture import Mixture, Routing
from tilewright.runtime.graph import Recorder

FORMATS = ["fp8", "fp8-block", "int8", "int4", "mxfp4"]


def naive_route(logits, top_k, sigmoid=False, renormalize=True, selection_bias=None, groups=1, top_groups=1, scale=1):
    scores = logits.sigmoid() if sigmoid else logits.softmax(1)
    keys = scores if selection_bias is None else scores + selection_bias
    if groups > 1:
        sums = keys.unflatten(1, (groups, -1)).topk(2)[0].sum(2)
        lost = sums < sums.topk(top_groups)[0][:, -1:]
        keys = keys.masked_fill(lost.repeat_interleave(keys.shape[1] // groups, 1), -torch.inf)
    experts = keys.topk(top_k)[1]
    weights = scores.gather(1, experts)
    return experts, scale * weights / (weights.sum(1, True) if renormalize else 1)


def floats(device, *shapes, dtype=torch.float16):
    return [torch.randn(shape, device=device, dtype=dtype) / 4 for shape in shapes]


def arguments(device, tokens, hidden, inner, count, top_k, dtype=torch.float16):
    """The first experts are the likeliest, and a token may name one twice."""
    tensors = floats(device, (tokens, hidden), (count, 2 * inner, hidden), (count, hidden, inner), dtype=dtype)
    experts = (torch.rand(tokens, top_k, device=device) ** 2 * count).long()
    return *tensors, experts, torch.rand(tokens, top_k, device=device)


def check(x, gate_up, down, experts, weights, **options):
    def naive(dtype):
        stacks = (each.to(dtype) if torch.is_tensor(each) else each.dequantize(dtype) for each in (gate_up, down))
        cast = {name: value.to(dtype) if torch.is_tensor(value) else value for name, value in options.items()}
        return oracle.moe(x.to(dtype), *stacks, experts, weights.double(), **cast)

    result = tw.moe(x, gate_up, down, experts, weights, **options)
    oracle.assert_within_twice(result, naive(torch.float64), naive(x.dtype))
    assert result.is_cpu or all(
        torch.equal(result, tw.moe(x, gate_up, down, experts, weights, **options)) for _ in range(20)
    )


@pytest.mark.parametrize("tokens", [1, 7, 90])
def test_matches_the_oracle(device, dtype, tokens):
    check(*arguments(device, tokens, 136, 40, 5, 3, dtype))


@pytest.mark.parametrize(("format", "tokens"), [*zip(FORMATS, [1, 9, 40, 20, 5], strict=True), ("mxfp4", 70)])
def test_each_format_with_biases(device, format, tokens):
    dtype = torch.bfloat16 if device == "cuda" else torch.float16
    x, gate_up, down, *routed = arguments(device, tokens, 160, 96, 4, 2, dtype)
    gate_up_bias, down_bias = floats(device, (4, 192), (4, 160), dtype=dtype)
    stacks = tw.quantize(gate_up, format), tw.quantize(down, format)
    check(x, *stacks, *routed, gate_up_bias=gate_up_bias, down_bias=down_bias, limit=0.75)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("format", "tokens"),
    [(None, 1), (None, 48), (None, 1500), ("mxfp4", 1), ("int4", 100), ("int4", 900), ("fp8", 900)],
)
def test_many_tiles_to_a_block(format, tokens):
    x, *stacks, experts, weights = arguments("cuda", tokens, 1440, 736, 40, 4, torch.bfloat16)
    check(x / 4, *(tw.quantize(stack, format) if format else stack for stack in stacks), experts, weights)


@settings(max_examples=10)
@given(st.integers(0, 20), st.integers(0, 9), st.integers(1, 6), st.integers(0, 3), st.booleans())
def test_any_sizes_and_strides(device, tokens, inner, count, top_k, gelu):
    torch.manual_seed(0)
    if device == "cuda":  # which compiles for each
        inner, count, top_k = 9 * (inner > 0), 5, 3 * (top_k > 0)
    tensors = [each.mT.contiguous().mT for each in arguments(device, tokens, 50, inner, count, top_k, torch.float32)]
    result = tw.moe(*tensors, activation=(activation := "gelu_tanh" if gelu else "silu"))
    torch.testing.assert_close(result, oracle.moe(*oracle.widened(tensors), activation=activation).float())


def test_no_token_is_dropped_when_all_take_one_expert(device):
    *tensors, experts, weights = arguments(device, 140, 32, 16, 3, 4)
    check(*tensors, torch.full_like(experts, 1, dtype=torch.int32), weights)


def test_a_nan_stays_in_its_token_and_in_its_experts_tokens(device):
    x, gate_up, down, experts, weights = arguments(device, 12, 136, 40, 5, 3)
    x[3], down[4] = torch.nan, torch.nan
    spoiled = (experts == 4).any(1) | x.isnan().any(1)
    assert torch.equal(tw.moe(x, gate_up, down, experts, weights).isnan(), spoiled[:, None].expand_as(x))


@pytest.mark.parametrize(("tokens", "index"), [(1, -1), (1, 5), (7, -1), (7, 5), (7, 2**32 + 1)])
def test_a_bad_expert_is_an_error(device, tokens, index):
    *tensors, experts, weights = arguments(device, tokens, 136, 40, 5, 3)
    experts[-1, 1] = index
    with raises_by_the_next_call(device, "experts"):
        tw.moe(*tensors, experts, weights)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"down": torch.ones(5, 8, 3)}, r"gate_up has shape \(5, 8, 8\); it must be .*features=6"),
        ({"down": torch.ones(8, 4)}, r"down has shape \(8, 4\)"),
        ({"gate_up": torch.ones(5, 8, 8).half()}, "gate_up has dtype torch.float16"),
        ({"experts": torch.ones(3, 2)}, "experts has dtype torch.float32"),
        ({"weights": torch.ones(3, 1)}, r"weights has shape \(3, 1\)"),
        ({"down_bias": torch.ones(8)}, r"down_bias has shape \(8,\)"),
        ({"activation": "relu"}, "activation is 'relu'"),
        ({"activation": "gelu_tanh", "limit": 7}, "with a limit"),
    ],
)
def test_bad_arguments_are_named(change, message):
    names = "x", "gate_up", "down", "experts", "weights"
    with pytest.raises((TypeError, ValueError), match=message):
        tw.moe(**dict(zip(names, arguments("cpu", 3, 8, 4, 5, 2, torch.float32), strict=True)) | change)


@pytest.mark.parametrize(
    ("count", "options"),
    [
        (128, {}),
        (60, {"renormalize": False}),
        (60, {"sigmoid": True, "groups": 6, "top_groups": 2, "scale": 2.5, "selection_bias": True}),
        (600, {"selection_bias": True}),
    ],
    ids=str,
)
def test_routing(device, count, options):
    logits = torch.randn(count, 9, device=device).T
    if "selection_bias" in options:
        options = options | {"selection_bias": torch.randn(count, device=device) / count**0.5 - 1}
    experts, weights = tw.route(logits, 6, **options)
    true_experts, true_weights = naive_route(logits.double(), 6, **options)
    assert torch.equal(experts, true_experts.int())
    torch.testing.assert_close(weights, true_weights.float(), rtol=1e-6, atol=0)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_ties_go_to_the_first_and_any_logits_give_distinct_experts(device):
    rows = [
        [0, -0.0, 0, 0, 0],
        [1, 2, 2, 1, 2],
        [-torch.inf] * 5,
        [0, 0, 0, -torch.nan, torch.inf],
        [0, -300, -200, 0, -400],
    ]
    experts, _ = tw.route(torch.tensor(rows, device=device), 3)
    assert experts.tolist() == [[0, 1, 2], [1, 2, 4], [0, 1, 2], [3, 4, 0], [0, 3, 2]]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"top_k": 9}, "top_k is 9"), ({"groups": 3}, "must divide the 8"), ({"groups": 4, "top_k": 3}, "from 1 to 2")],
)
def test_bad_routing_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        tw.route(torch.ones(2, 8), **{"top_k": 2} | options)


@pytest.mark.parametrize(("tokens", "format"), [(1, None), (1, "mxfp4"), (6, None)])
def test_a_decoders_mixture(device, tokens, format):
    x, *stacks, _, _ = arguments(device, tokens, 160, 96, 4, 2)
    router, scale, router_scale, *shared = floats(device, (5, 160), (160,), (160,), (48, 160), (160, 24))
    scales, biases = torch.rand(4, device=device), floats(device, (4, 192), (4, 160))
    talls = [tw.quantize(each.flatten(0, 1), format) if format else each.flatten(0, 1) for each in stacks]
    mixture = Mixture(
        Weight(router.float()),
        Routing(4, 2),
        *(Weight(tall, bias.flatten()) for tall, bias in zip(talls, biases, strict=True)),
        router_norm=Norm(router_scale, 1e-6),
        expert_scales=scales,
        shared=tuple(map(Weight, shared)),
    )

    def naive(dtype):
        logits = oracle.linear(oracle.rms_norm(x.double(), router_scale), router.double())
        experts, weights = naive_route(logits[:, :4], 2)
        normed = oracle.rms_norm(x.to(dtype), scale)
        values = [(tall.dequantize(dtype) if format else tall.to(dtype)).unflatten(0, (4, -1)) for tall in talls]
        routed = oracle.moe(normed, *values, experts, weights * scales[experts], *(bias.to(dtype) for bias in biases))
        own = oracle.linear(oracle.gated(oracle.linear(normed, shared[0].to(dtype))), shared[1].to(dtype))
        return x + (routed + own * logits[:, 4:].sigmoid().to(dtype))

    residual = x.clone()
    result = FusedMoe(x)(residual, mixture, before=Norm(scale, 1e-6), then=Residual(residual))
    oracle.assert_within_twice(result, naive(torch.float64), naive(x.dtype))


@pytest.mark.parametrize(("format", "renormalize"), [(None, True), (None, False), ("mxfp4", True)])
def test_one_token_from_its_norm_to_its_residual(device, format, renormalize):
    dtype = torch.bfloat16 if device == "cuda" else torch.float16
    x, *stacks, _, _ = arguments(device, 1, 1000, 40, 5, 3, dtype)
    router, scale, *biases = floats(device, (5, 1000), (1000,), (5, 80), (5, 1000), dtype=dtype)
    talls = [tw.quantize(each.flatten(0, 1), format) if format else each.flatten(0, 1) for each in stacks]
    projections = (Weight(tall, bias.flatten()) for tall, bias in zip(talls, biases, strict=True))
    mixture = Mixture(Weight(router.float()), Routing(5, 3, renormalize=renormalize, scale=1.5), *projections)

    def naive(dtype):
        logits = oracle.linear(oracle.rms_norm(x.double(), scale), router.double())
        routed = naive_route(logits, 3, renormalize=renormalize, scale=1.5)
        values = [(tall.dequantize(dtype) if format else tall.to(dtype)).unflatten(0, (5, -1)) for tall in talls]
        return x + oracle.moe(oracle.rms_norm(x.to(dtype), scale), *values, *routed, *(b.to(dtype) for b in biases))

    result = FusedMoe(x)(x, mixture, before=Norm(scale, 1e-6), then=Residual(x.clone()))
    oracle.assert_within_twice(result, naive(torch.float64), naive(dtype))


def plain_mixture(device, tokens, dtype):
    x, *stacks, _, _ = arguments(device, tokens, 160, 96, 12, 2, dtype)
    (router,) = floats(device, (12, 160), dtype=torch.float32)

    def naive(x, dtype):
        routed = naive_route(oracle.linear(x.double(), router.double()), 2)
        return oracle.moe(x.to(dtype), *(stack.to(dtype) for stack in stacks), *routed)

    return x, Mixture(Weight(router), Routing(12, 2), *(Weight(stack.flatten(0, 1)) for stack in stacks)), naive


@pytest.mark.parametrize("slots", [[-1, 3, -1, 0, 9, -1], [-1] * 6], ids=str)
def test_padding_takes_no_experts(kernel_device, slots):
    x, mixture, naive = plain_mixture(kernel_device, 6, torch.float16)
    slots = torch.tensor(slots, dtype=torch.int32, device=kernel_device)
    result, is_real = FusedMoe(x)(x, mixture, slots=slots), (slots >= 0)[:, None]
    oracle.assert_within_twice(result, naive(x, torch.float64) * is_real, naive(x, x.dtype) * is_real)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 6, 200])
def test_each_replay_of_a_graph_takes_its_own_experts(tokens):
    x, mixture, naive = plain_mixture("cuda", tokens, torch.bfloat16)
    graph, result = Recorder(x.device).capture(lambda: FusedMoe(x)(x, mixture))
    for _ in range(5):
        x.normal_()
        graph.replay()
        oracle.assert_within_twice(result, naive(x, torch.float64), naive(x, x.dtype))


@pytest.mark.parametrize("tokens", [1, 5, 130])
@pytest.mark.parametrize("options", [{"activation": "gelu_tanh"}, {"limit": 0.75}], ids=str)
def test_a_projection_has_the_same_gates(device, tokens, options):
    x, data = floats(device, (tokens, 160), (96, 160))
    result = fused_linear_for(x)(x, Weight(data), then=SwiGlu("activation" in options, options.get("limit")))
    oracle.assert_accurate(result, lambda x, data: oracle.gated(oracle.linear(x, data), **options), x, data)
