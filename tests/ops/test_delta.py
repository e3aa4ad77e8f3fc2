from importlib import import_module
from itertools import pairwise

import pytest
import torch

import delta_cases
import tilewright as tw
from delta_cases import KINDS, layer_inputs, rule_inputs
from op_calls import raises_by_the_next_call
from oracle import assert_within_twice, row_errors, widened
from tilewright.ops.delta.api import mix_for


def assert_rule(results, inputs, state=None, **options):
    truth = delta_cases.rule(*widened([*inputs, state]), **options)
    own = delta_cases.rule(*inputs, state, **options)
    assert_within_twice(results[0], truth[0], own[0])
    assert results[1].dtype == torch.float32
    assert_within_twice(results[1].to(own[1].dtype).flatten(2), truth[1].flatten(2), own[1].flatten(2))


def rule(*inputs, **options):
    return tw.gated_delta_rule(*inputs, output_final_state=True, **{"use_qk_l2norm_in_kernel": True} | options)


@pytest.mark.parametrize("kind", KINDS)
def test_the_rule_equals_the_recurrence(device, dtype, kind):
    inputs = rule_inputs(device, dtype, 12 if dtype == torch.float32 else 150, kind=kind)
    assert_rule(rule(*inputs), inputs)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_the_rule_equals_the_recurrence_at_32k_tokens(dtype):
    """Each kind is a row of one batch. The oracle runs on the CPU, for a few of one head's independent columns."""
    kinds = [rule_inputs("cuda", dtype, 32768, dim=128, v_dim=128, kind=kind) for kind in KINDS]
    q, k, v, g, beta = (torch.cat(rows) for rows in zip(*kinds, strict=True))
    out, state = rule(q, k, v, g, beta)
    out, state = out[:, :, 1:, ::7].cpu(), state[:, 1:, :, ::7].cpu()
    inputs = [x.cpu() for x in (q, k, v[:, :, 1:, ::7], g[..., 1:], beta[..., 1:])]
    truth, own = delta_cases.rule(*widened(inputs)), delta_cases.rule(*inputs)
    for row in range(len(KINDS)):
        assert_within_twice(out[row], truth[0][row], own[0][row])
        assert_within_twice(state[row].to(dtype).flatten(1), truth[1][row].flatten(1), own[1][row].flatten(1))
    if dtype != torch.float32:  # PyTorch's error has piled up in its state, and ours must stay a few roundings
        for ours, true in ((out, truth[0]), (state, truth[1])):
            runs = (x.reshape(-1, state[0].numel()) for x in (ours, true))  # of 128 tokens, or a whole state
            assert row_errors(*runs).max() < 2 * torch.finfo(dtype).eps


@pytest.mark.parametrize("rate", [1, 2**-30])
def test_columns_of_v_may_be_of_any_size_in_bfloat16(kernel_device, rate):
    """The rule is linear in each column of v, and a power of two changes no rounding."""
    q, k, v, g, beta = rule_inputs(kernel_device, torch.bfloat16, 150)
    sizes = 2.0 ** torch.arange(-48, 48, 3, device=kernel_device)
    plain, scaled = (rule(q, k, values, g, beta * rate) for values in (v, v * sizes.bfloat16()))
    assert all(torch.equal(found, sizes * expected) for found, expected in zip(scaled, plain, strict=True))
    truth = delta_cases.rule(*widened([q, k, v, g, beta * rate]))[1]
    assert row_errors(plain[1].flatten(2) / rate, truth.flatten(2) / rate).max() < 2 * torch.finfo(v.dtype).eps


@pytest.mark.parametrize(("rate", "length"), [(1e-5, 1), (1, 1e-4)])
def test_small_rates_and_queries_do_not_underflow_in_float16(device, rate, length):
    q, k, v, g, beta = rule_inputs(device, torch.float16, 100)
    inputs = q * length, delta_cases.unit(k), v * 1000, g, beta * rate
    assert_rule(rule(*inputs, use_qk_l2norm_in_kernel=False), inputs, normalize=False)


@pytest.mark.parametrize(("dtype", "spike"), [(torch.bfloat16, 1e15), (torch.float16, 6e4)], ids=str)
def test_a_later_token_changes_no_earlier_output(kernel_device, dtype, spike):
    q, k, v, g, beta = rule_inputs(kernel_device, dtype, 100)
    q, beta = q * 1000, beta * 1e-5
    before = rule(q, k, v, g, beta, use_qk_l2norm_in_kernel=False)[0]
    v[:, 90], beta[:, 90], q[:, 90:] = spike, 1, 0
    assert torch.equal(rule(q, k, v, g, beta, use_qk_l2norm_in_kernel=False)[0][:, :90], before[:, :90])


def test_a_long_key_changes_no_earlier_output_in_float16(kernel_device):
    q, k, v, g, beta = rule_inputs(kernel_device, torch.float16, 100)
    k, beta[:, 90] = delta_cases.unit(k), 0
    inputs = q, k, v * 1000, g, beta
    before = rule(*inputs, use_qk_l2norm_in_kernel=False)[0]
    k[:, 90] *= 1000
    assert torch.equal(rule(*inputs, use_qk_l2norm_in_kernel=False)[0][:, :90], before[:, :90])


def test_values_that_swing_across_the_range_of_float16(kernel_device):
    """PyTorch overflows here, so the yardstick is the rounding of such values."""
    q, k, v, g, beta = rule_inputs(kernel_device, torch.float16, 100)
    v[:, :64], v[:, 64:] = 6e4, -6e4
    inputs = q, k[:, :1].expand_as(k), v, g * 0, torch.ones_like(beta)
    truth = delta_cases.rule(*widened(inputs))[0]
    assert (rule(*inputs)[0] - truth).abs().max() < 2 * torch.finfo(v.dtype).eps * truth.abs().max()


def test_odd_sizes_and_strides_with_keys_of_any_length(device):
    q, k, v, g, beta = rule_inputs(device, torch.float16, 70, batch=2, key_heads=2, heads=6, dim=24, v_dim=72)
    inputs = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in (q * 100, k, v, g, beta / 40)]
    state = torch.randn(2, 6, 72, 24, device=device).mT / 10
    results = rule(*inputs, initial_state=state, scale=0.01, use_qk_l2norm_in_kernel=False)
    assert_rule(results, inputs, state, scale=0.01, normalize=False)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_packed_sequences_go_on_from_their_own_states(device, dtype):
    bounds = [0, 1, 1, 66, 128, 131] if dtype == torch.float16 else [0, 1, 1, 9]
    inputs = rule_inputs(device, dtype, bounds[-1])
    initial = torch.randn(len(bounds) - 1, 2, 32, 32, device=device)
    out, final = rule(*inputs, initial_state=initial, cu_seqlens=torch.tensor(bounds, device=device))
    for i, (start, stop) in enumerate(pairwise(bounds)):
        own = [x[:, start:stop] for x in inputs]
        assert_rule((out[:, start:stop], final[i : i + 1]), own, initial[i : i + 1])
    assert torch.equal(final[1], initial[1])


def test_a_nan_stays_in_its_sequence(device):
    inputs = rule_inputs(device, torch.float16, 20)
    for x in inputs:
        x[:, 10:] = torch.nan
    out, final = rule(*inputs, cu_seqlens=torch.tensor([0, 10, 20], device=device))
    assert_rule((out[:, :10], final[:1]), [x[:, :10] for x in inputs])
    assert out[:, 10:].isnan().all()


@pytest.mark.parametrize("bounds", [[0, 9, 5, 20], [0, 5, 9, 900], [-70, 5, 9, 20], [0, 5, 9, 19]], ids=str)
def test_bad_bounds_are_reported(device, bounds):
    with raises_by_the_next_call(device, "cu_seqlens"):
        rule(*rule_inputs(device, torch.float16, 20), cu_seqlens=torch.tensor(bounds, device=device))


def test_bad_arguments_are_named():
    q, k, v, g, beta = inputs = rule_inputs("cpu", torch.float16, 3, batch=2, key_heads=2)
    assert tw.gated_delta_rule(*inputs)[1] is None
    with pytest.raises(ValueError, match="1 heads of v; that must be a multiple of the 2"):
        rule(q, k, v[:, :, :1], g, beta)
    with pytest.raises(TypeError, match=r"initial_state has dtype torch\.float16"):
        rule(*inputs, initial_state=torch.zeros(2, 2, 32, 32).half())
    with pytest.raises(ValueError, match="batch=1"):
        rule(*inputs, cu_seqlens=torch.tensor([0, 3]))
    step = layer_inputs("cpu", torch.float16, 2, 2)
    with pytest.raises(ValueError, match="qkv has 255 channels"):
        tw.gated_delta_step(**step | {"qkv": step["qkv"][:, 1:]})
    with pytest.raises(ValueError, match="slot 1 more than once"):
        tw.gated_delta_step(**step, state_indices=torch.tensor([1, 1]))


def assert_layer(out, after, before, tokens, source, target):
    """Of one sequence, whose `tokens` took it from one slot to another."""
    inputs = dict(before)
    for name in ("qkv", "z", "a", "b"):
        inputs[name] = before[name][None, tokens]
    for name in ("state", "conv_state"):
        inputs[name] = before[name][None, source] * (source >= 0)
    truth, own = delta_cases.layer(*widened(inputs.values())), delta_cases.layer(*inputs.values())
    assert_within_twice(out[None, tokens].flatten(2), truth[0].flatten(2), own[0].flatten(2))
    assert_within_twice(after["state"][target].to(out.dtype).flatten(), truth[1].flatten(), own[1].flatten())
    assert torch.equal(after["conv_state"][target], own[2][0])


@pytest.mark.parametrize("sizes", [{}, {"key_heads": 3, "heads": 3, "dim": 24, "v_dim": 40, "width": 3}], ids=len)
def test_a_step_updates_its_slots_alone(fast_device, dtype, sizes):
    before = layer_inputs(fast_device, dtype, 3, 4, **sizes)
    after = {name: x.clone() for name, x in before.items()}
    out = tw.gated_delta_step(**after, state_indices=torch.tensor([3, -1, 0], device=fast_device))
    assert_layer(out, after, before, slice(0, 1), 3, 3)
    assert_layer(out, after, before, slice(2, 3), 0, 0)
    assert not out[1].any()
    assert all(torch.equal(after[name][1:3], before[name][1:3]) for name in ("state", "conv_state"))


def test_a_slot_that_does_not_exist_is_reported(fast_device):
    with raises_by_the_next_call(fast_device, "state_indices"):
        tw.gated_delta_step(
            **layer_inputs(fast_device, torch.float16, 1, 2), state_indices=torch.tensor([2], device=fast_device)
        )


@pytest.mark.gpu
def test_steps_of_more_programs_than_fit_at_once_follow_the_recurrence():
    """A group's heads then run at different times, and all must see the convolution's inputs as they were."""
    batch, steps = 61, 5
    inputs = layer_inputs("cuda", torch.bfloat16, batch * steps, batch, key_heads=16, heads=48, dim=128, v_dim=128)
    inputs |= {name: inputs[name].unflatten(0, (batch, steps)) for name in ("qkv", "z", "a", "b")}
    truth, own = delta_cases.layer(*widened(inputs.values())), delta_cases.layer(*inputs.values())
    for step in range(steps):
        out = tw.gated_delta_step(**inputs | {name: inputs[name][:, step] for name in ("qkv", "z", "a", "b")})
        assert_within_twice(out.flatten(1), truth[0][:, step].flatten(1), own[0][:, step].flatten(1))
    assert torch.equal(inputs["conv_state"], own[2])


def test_a_models_step_of_drafts_and_chunks(device, request):
    call, mix = delta_cases.mix_call(device, torch.float16), mix_for(torch.empty(0, device=device))
    # The tokens of each sequence or chunk, and the slots that they go from and to.
    drafts = [(0, 1, 0, 0), (0, 2, 0, 3), (0, 3, 0, 4), (4, 6, 1, 5)]
    moves, after = [(6, 8, 2, 2), (8, 11, -1, 6), (11, 281, 1, 7)], call._asdict()
    before = {name: after[name].clone() for name in layer_inputs("meta", torch.float16, 1, 1)}
    if request.node.get_closest_marker("interpreter"):  # which can run only the kernels of prefill
        chunks = {name: after[name][6:] for name in ("qkv", "z", "a", "b", "targets")}
        out = torch.cat([call.z[:6], import_module("tilewright.ops.delta.mixer").mix(call._replace(**chunks))])
    else:
        out, moves = mix(call), drafts + moves
    for start, stop, source, target in moves:
        assert_layer(out, after, before, slice(start, stop), source, target)
    assert all(torch.equal(after[name][[1, 8]], before[name][[1, 8]]) for name in ("state", "conv_state"))
    assert not call.tickets.any()
