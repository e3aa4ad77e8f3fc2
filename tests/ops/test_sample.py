from math import inf, nan

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

import tilewright as tw
from adjust_calls import adjust_call
from op_calls import raises_by_the_next_call
from tilewright.ops.sample import shortlist
from tilewright.ops.sample.adjust import ADJUST
from tilewright.ops.sample.reference import SampleCall

PROBABILITIES = torch.tensor([0.15, 0.5, 0.05, 0.3])


def draws(logits, count, **options):
    return tw.sample(logits.expand(count, -1), seeds=0, offsets=torch.arange(count, device=logits.device), **options)


def their_distribution(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    warpers = [TemperatureLogitsWarper(temperature), TopKLogitsWarper(top_k or len(logits)), TopPLogitsWarper(top_p)]
    scores = logits[None].double().cpu()
    for warper in [*warpers, MinPLogitsWarper(min_p)]:
        scores = warper(None, scores)
    return scores[0].softmax(0)


def assert_fits(counts, expected):
    """By chi-squared, within four of its standard deviations; rare outcomes are pooled."""
    assert not counts[expected == 0].any()
    common = expected >= 5
    counts, expected = (torch.cat([x[common], x[~common].sum()[None]]) for x in (counts.double(), expected))
    counts, expected = counts[expected > 0], expected[expected > 0]
    assert ((counts - expected) ** 2 / expected).sum() < len(counts) + 4 * (2 * len(counts)) ** 0.5


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"top_p": 0}, 1),
        ({"top_p": 0.6}, 2),
        ({"top_p": 0.9}, 3),
        ({"top_p": 1}, 4),
        ({"top_k": 3}, 3),
        ({"min_p": 0.5}, 2),
        ({"min_p": 1}, 1),
        ({"top_k": 2, "top_p": 0.6}, 1),
        ({"top_p": 0.55, "min_p": 0.5}, 2),  # top-p counts what min-p later drops
        ({"temperature": 0}, 1),
        ({"temperature": 1e-300}, 1),
        ({"temperature": 1e300}, 4),
    ],
    ids=str,
)
def test_filters_keep_the_likeliest(fast_device, options, kept):
    assert set(draws(PROBABILITIES.log().to(fast_device), 300, **options).tolist()) == set([1, 3, 0, 2][:kept])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.6},
        {"top_k": 40},
        {"top_p": 0.3},
        {"temperature": 1.5, "top_k": 90, "top_p": 0.9, "min_p": 0.1},
    ],
    ids=str,
)
@pytest.mark.parametrize("length", [200, 9000])  # within the kernel's lanes, and past them
def test_the_distribution_is_transformers(fast_device, length, options):
    logits = torch.randn(length, device=fast_device) * (1 if length == 200 else 4)
    count = 100_000 if fast_device == "cuda" else 1_800_000 // length
    counts = draws(logits, count, **options).cpu().bincount(minlength=length)
    assert_fits(counts, count * their_distribution(logits, **options))


def test_neighbouring_seeds_and_offsets_are_independent(fast_device):
    logits, counter = torch.zeros(20000, 8, device=fast_device), torch.arange(20000, device=fast_device)
    for tokens in (tw.sample(logits, seeds=counter), tw.sample(logits, seeds=7, offsets=counter)):
        assert_fits((tokens[::2] * 8 + tokens[1::2]).cpu().bincount(minlength=64), torch.full((64,), 10000 / 64))


def test_top_k_keeps_ties_and_top_p_cuts_them_by_index(fast_device):
    logits = torch.tensor([0.0, 1, 0, 0, -1], device=fast_device)
    assert set(draws(logits, 200, top_k=2).tolist()) == {0, 1, 2, 3}
    assert set(draws(logits, 200, top_p=0.7).tolist()) == {0, 1, 2}


@given(
    st.sampled_from([1, 5, 256, 300, 20000]),
    st.sampled_from([0, 0.3, 1, 2]),
    st.sampled_from([0, 1, 7, 250, 9000]),
    st.sampled_from([0, 0.2, 0.9, 1]),
    st.sampled_from([0, 0.05]),
    st.sampled_from([torch.float16, torch.float32]),
)
def test_the_kernel_draws_what_the_reference_does(kernel_device, length, temperature, top_k, top_p, min_p, dtype):
    torch.manual_seed(length)
    logits = (3 * torch.randn(1 if kernel_device == "cpu" else 16, length, dtype=dtype)).round(decimals=1)
    options = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    seeds = torch.randint(-(2**62), 2**62, (len(logits),))
    found = tw.sample(logits.to(kernel_device), seeds=seeds.to(kernel_device), offsets=3, **options)
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("TRITON_INTERPRET", raising=False)
        assert torch.equal(found.cpu(), tw.sample(logits, seeds=seeds, offsets=3, **options))


@pytest.mark.gpu
@pytest.mark.parametrize(("length", "dtype"), [(300_001, torch.float32), (50_257, torch.float16)], ids=str)
def test_top_k_wherever_the_likeliest_lie(length, dtype):
    """Apart, in one lane, with one thread, at either end, tied, and fewer than k; in rows of every alignment."""
    logits = torch.randn(7, length)
    logits[1, 5::8192] += 4
    logits[2, 255::4096] += 4
    logits[3, -300:] += 4
    logits[4, :3] += 6
    logits[5] = logits[5].round().clamp(max=2)
    logits[6, 9:] = -inf
    logits, rows = logits.repeat(12, 1).to(dtype), torch.arange(84)
    options = {"top_k": torch.tensor([2, 50, 240, 241])[rows % 4], "top_p": torch.tensor([0.3, 0.9, 1])[rows % 3]}
    options |= {"min_p": (rows % 5 == 0) * 0.3, "offsets": rows}
    found = tw.sample(logits.cuda(), temperature=2, seeds=1, **{name: each.cuda() for name, each in options.items()})
    assert torch.equal(found.cpu(), tw.sample(logits, temperature=2, seeds=1, **options))


@pytest.mark.gpu
def test_the_shortlist_takes_a_small_top_k_and_leaves_the_rest():
    logits, out = torch.randn(4, 128256, device="cuda"), torch.empty(4, dtype=torch.int64, device="cuda")
    logits[3] = 0
    top_ks = torch.tensor([50, 200, 0, 50], device="cuda")
    shortlist.draw(SampleCall(logits, top_ks, None, None, top_ks, None, None), out)
    assert (out >= 0).tolist() == [True, True, False, False]


def test_a_row_depends_on_nothing_but_its_own(device):
    logits = torch.randn(600, 2, 2, device=device).permute(1, 2, 0)
    values = {
        "temperature": [0.0, 1, 2, 1],
        "top_k": [0, 5, 0, 9],
        "top_p": [1, 1, 0.5, 0.9],
        "min_p": [0, 0.1, 0, 0.2],
    }
    values |= {"seeds": [1, -2, 3, 2**62], "offsets": [0, 5, 2**40, 1]}
    together = tw.sample(
        logits, **{name: torch.tensor(each, device=device).view(2, 2) for name, each in values.items()}
    )
    for i, row in enumerate(logits.flatten(0, 1)):
        assert tw.sample(row, **{name: each[i] for name, each in values.items()}) == together.flatten()[i]


def test_degenerate_rows(device):
    logits = torch.full((5, 32000), -inf, device=device)
    logits[0], logits[1, 1] = nan, 0
    logits[3, 9000], logits[3, 17], logits[4, 20], logits[4, 5] = inf, 0, nan, inf
    assert tw.sample(logits, top_k=2**30, top_p=0.9).tolist() == [0, 1, 0, 9000, 20]
    assert tw.sample(logits, top_k=50).tolist() == [0, 1, 0, 9000, 20]


@pytest.mark.parametrize(
    ("name", "value"),
    [("temperature", -1), ("temperature", nan), ("top_k", -1), ("top_p", 1.5), ("top_p", -0.1), ("min_p", inf)],
)
def test_a_tensor_of_settings_out_of_range_is_an_error(device, name, value):
    tokens = torch.zeros(1)
    with raises_by_the_next_call(device, f"{name} holds|sample: a tensor held"):
        tokens = tw.sample(torch.randn(2, 9, device=device), **{name: torch.tensor([1, value], device=device)})
    assert ((tokens >= 0) & (tokens < 9)).all()


def test_without_seeds_it_follows_torch(fast_device):
    logits = torch.zeros(50, 1000, device=fast_device)
    torch.manual_seed(1)
    first, second = tw.sample(logits), tw.sample(logits)
    torch.manual_seed(1)
    assert torch.equal(tw.sample(logits), first)
    assert (first != second).sum() > 40
    assert len(first.unique()) > 40


@pytest.mark.gpu
def test_each_replay_of_a_graph_draws_afresh():
    logits, graph = torch.zeros(50, 1000, device="cuda"), torch.cuda.CUDAGraph()
    tw.sample(logits)
    with torch.cuda.graph(graph):
        tokens = tw.sample(logits)
    graph.replay()
    first = tokens.clone()
    graph.replay()
    assert (first != tokens).sum() > 40


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"temperature": -1}, ValueError, "temperature is -1"),
        ({"top_p": 1.5}, ValueError, "top_p is 1.5; it must be from 0 to 1"),
        ({"top_k": 0.5}, TypeError, "top_k must be an int"),
        ({"seeds": torch.zeros(3, dtype=torch.int64)}, ValueError, r"seeds has shape \(3,\); it must be \(2,\)"),
        ({"seeds": [1, 2]}, TypeError, "seeds must be an int or a tensor"),
        ({"offsets": 2**64}, ValueError, "must fit 64 bits"),
    ],
)
def test_bad_arguments_are_named(options, error, message):
    with pytest.raises(error, match=message):
        tw.sample(torch.zeros(2, 5), **options)


@pytest.mark.parametrize("length", [31, 2077])
def test_penalties_biases_and_masks(device, dtype, length):
    call = adjust_call(device, dtype, length)
    found = ADJUST(*call)
    logits, seats, mask_rows, penalties, seen, biases, masks, drafts = (part.tolist() for part in call)

    def expected(row, token):
        logit, (repetition, presence, frequency) = logits[row][token], penalties[row]
        written, in_prompt = divmod(seen[seats[row]][token], 2)
        written += drafts[row].count(token)
        if mask_rows[row] >= 0 and not masks[mask_rows[row]][token // 32] >> token % 32 & 1:
            return -torch.inf
        if written or in_prompt:
            logit = logit / repetition if logit > 0 else logit * repetition
        return logit + biases[seats[row]][token] - presence * (written > 0) - frequency * written

    truth = torch.tensor([[expected(row, token) for token in range(length)] for row in range(4)], dtype=torch.float64)
    torch.testing.assert_close(found.cpu(), truth.float())
    assert torch.equal(found[0], call.logits[0].float())
