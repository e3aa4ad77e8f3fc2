"""Random cases of the gated delta rule, and of its step."""

from itertools import pairwise

import torch

import delta_cases
import oracle
import tilewright as tw


def _sizes(case):
    key_heads, dims = case.fixed.choice(case.most([1, 2, 3], [1])), [16, 40, 64, 128, 128, 256][: case.most(6, 2)]
    heads = key_heads * case.fixed.choice([1, 2, 3])
    return {
        "key_heads": key_heads,
        "heads": heads,
        "dim": case.fixed.choice(dims),
        "v_dim": case.fixed.choice(dims[1:]),
    }


def rule(case):
    is_packed, dtype, sizes = case.in_turn(True, False), case.dtype(), _sizes(case)
    sequences, tokens = case.length(1, case.most(4, 2)), case.size(2, case.most(400, 70))
    kind, normalize = case.free.choice(delta_cases.KINDS), case.chance(0.5)
    inputs = delta_cases.rule_inputs("cpu", dtype, tokens, batch=1 if is_packed else sequences, kind=kind, **sizes)
    inputs[1] = inputs[1] if normalize else delta_cases.unit(inputs[1])
    inputs = list(map(case.place, inputs))
    bounds = [0, *sorted(case.length(0, tokens) for _ in range(sequences - 1)), tokens]
    shape = sequences, sizes["heads"], sizes["dim"], sizes["v_dim"]
    initial = case.place(torch.randn(shape).to(dtype).float()) if case.chance(0.5) else None
    out, final = tw.gated_delta_rule(
        *inputs,
        initial_state=initial,
        output_final_state=True,
        use_qk_l2norm_in_kernel=normalize,
        cu_seqlens=case.indices(bounds) if is_packed else None,
    )
    for i, span in enumerate(pairwise(bounds) if is_packed else [(0, tokens)] * sequences):
        index = None, 0 if is_packed else i, slice(*span)
        own = [x[index].cpu() for x in inputs] + [None if initial is None else initial[None, i].cpu()]
        truth, naive = (delta_cases.rule(*each, normalize=normalize) for each in (oracle.widened(own), own))
        case.assert_close("out", out[index].cpu(), truth[0], naive[0])
        case.assert_close("state", final[i].to(dtype).flatten(1).cpu(), truth[1][0].flatten(1), naive[1][0].flatten(1))


def step(case):
    dtype, batch, sizes = case.dtype(), case.length(1, case.most(9, 2)), _sizes(case)
    slots = case.free.sample(range(batch + 2), batch) if case.in_turn(True, False) else None
    width = case.fixed.choice([1, 2, 4, 4, 5])
    given = delta_cases.layer_inputs("cpu", dtype, batch, batch + 2 * bool(slots), width=width, **sizes)
    placed = {name: case.place(x, written=name.endswith("state")) for name, x in given.items()}
    out = tw.gated_delta_step(**placed, state_indices=slots and case.indices(slots))
    used = slots or list(range(batch))
    given |= {name: given[name][:, None] for name in ("qkv", "z", "a", "b")}
    given |= {name: given[name][used] for name in ("state", "conv_state")}
    truth, naive = delta_cases.layer(*oracle.widened(given.values())), delta_cases.layer(*given.values())
    case.assert_close("out", out.flatten(1).cpu(), truth[0].flatten(1), naive[0].flatten(1))
    case.assert_close(
        "state", placed["state"].cpu()[used].to(dtype).flatten(2), truth[1].flatten(2), naive[1].flatten(2)
    )
    assert torch.equal(placed["conv_state"].cpu()[used], naive[2])
