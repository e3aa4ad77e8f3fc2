"""Random cases of routing, and of the experts."""

import torch

import oracle
import tilewright as tw
from random_cases.case import HALVES
from random_cases.layers import check
from random_cases.projections import values_of, weights


def moe(case):
    """The `whole` variants are made of aligned groups of columns, as the Hopper GEMM needs."""
    fixed, format = case.fixed, case.in_turn(None, "mxfp4", None, "int4", "fp8-block", "int8", "fp8")
    whole = case.chance(0.5)
    case.tidy |= whole
    dtype = case.dtype(HALVES) if whole else case.dtype()
    tokens = case.length(*fixed.choice([(1, 1), (5, 8), (17, 32), case.most((257, 400), (41, 50))]))
    hidden = fixed.choice([128, case.most(384, 64)] if whole else [33, 64, case.most(520, 72)])
    inner = fixed.choice([32, case.most(256, 64)] if whole else [7, 32, case.most(264, 40)])
    count, top_k = fixed.choice([1, 3, case.most(20, 4)]), fixed.choice([1, 2, 3])
    x = case.floats((tokens, hidden), dtype)
    stacks = [weights(case, (count, *shape), dtype, format) for shape in ((2 * inner, hidden), (hidden, inner))]
    routed = case.indices((torch.rand(tokens, top_k) ** 2 * count).long()), case.place(0.1 + torch.rand(tokens, top_k))
    options = fixed.choice([{}, {"activation": "gelu_tanh"}, {"limit": 1.5}])
    if case.chance(0.3):
        sizes = {"gate_up_bias": 2 * inner, "down_bias": hidden}
        options |= {name: case.floats((count, size), dtype) for name, size in sizes.items()}

    def naive(x):
        return oracle.moe(x, *(values_of(each, x.dtype) for each in stacks), routed[0], routed[1].double(), **options)

    check(case, lambda x: tw.moe(x, *stacks, *routed, **options), naive, [x], backward=False)


def route(case):
    """Rounding may decide between experts that nearly tie, so the choice is judged by its keys."""
    fixed, groups = case.fixed, case.in_turn(1, 4, 1, 3)
    count, top_groups = groups * fixed.choice([2, 8, 15, 64, case.most(200, 20)]), fixed.randint(1, groups)
    top_k, tokens = fixed.randint(1, min(count // groups * top_groups, 10)), case.size(1, case.most(300, 5))
    logits, sigmoid, renormalize = case.floats((tokens, count), case.dtype()), case.chance(0.5), case.chance(0.5)
    bias, scale = case.place(torch.randn(count) / count) if case.chance(0.5) else None, case.free.uniform(0.5, 3)
    options = {"sigmoid": sigmoid, "renormalize": renormalize, "groups": groups, "top_groups": top_groups}
    experts, found = (x.cpu() for x in tw.route(logits, top_k, selection_bias=bias, scale=scale, **options))

    logits, experts, near = logits.cpu().double(), experts.long(), 8 * torch.finfo(torch.float32).eps
    scores = logits.sigmoid() if sigmoid else logits.softmax(1)
    keys = scores if bias is None else scores + bias.cpu()
    sums = torch.cat([keys.unflatten(1, (groups, -1)).topk(2)[0].sum(2), torch.full((tokens, 1), -torch.inf)], 1)
    last_in, first_out = sums.topk(top_groups + 1)[0][:, -2:].unbind(1)
    keys = keys.masked_fill((sums[:, :-1] < last_in[:, None]).repeat_interleave(count // groups, 1), -torch.inf)
    clear = last_in - first_out > near
    torch.testing.assert_close(keys.gather(1, experts)[clear], keys.topk(top_k)[0][clear], rtol=0, atol=near)
    assert experts.sort()[0].diff().all(), "an expert was chosen twice"
    chosen = scores.gather(1, experts)
    truth = scale * chosen / (chosen.sum(1, True) if renormalize else 1)
    torch.testing.assert_close(found, truth.float(), rtol=near, atol=0)
