import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

import oracle
import tilewright as tw
from attention_cases import check_gradients, integers, naive_attention, next_dropout_factors, tensors

HALF = torch.float16


@pytest.mark.parametrize(("queries", "keys"), [(70, 200), (2, 2100)], ids=["whole", "split"])
def test_the_forward_pass_drops_what_the_hash_says(attention_device, queries, keys):
    q, k, v = tensors(attention_device, HALF, 2, queries, keys, kv_heads=1)
    factors = next_dropout_factors(q, k, 0.25)
    out, lse = tw.attention(q, k, v, causal=True, dropout=0.25, return_lse=True)
    oracle.assert_accurate(out, oracle.attention, q, k, v, causal=True, factors=factors)
    oracle.assert_lse_accurate(lse, q, k, v, causal=True)


@settings(max_examples=4)
@given(st.integers(1, 50), st.integers(1, 50), st.sampled_from([0.25, 0.5]), st.booleans())
def test_the_backward_pass_drops_the_same(device, queries, keys, chance, causal):
    torch.manual_seed(0)
    check_gradients(*tensors(device, HALF, 2, queries, keys, kv_heads=1), causal=causal, dropout=chance)


def test_packed_sequences(device, dtype):
    q, k, v = tensors(device, dtype, 1, 50, 60, kv_heads=1)
    bounds = [0, 20, 20, 45], [0, 25, 30, 60]
    factors = next_dropout_factors(q, k, 0.25, bounds)
    out = tw.attention_varlen(q[0], k[0], v[0], *(integers(side, device) for side in bounds), dropout=0.25)
    oracle.assert_accurate(out[None], lambda *qkv: naive_attention(*qkv, bounds, factors)[0], q, k, v)
    check_gradients(q, k, v, bounds, dropout=0.25, alibi_slopes=torch.rand(3, 2, device=device) / 16)


def test_a_cache_drops_as_a_batch_does(device):
    q, k, v = tensors(device, HALF, 2, 3, 40)
    factors = next_dropout_factors(q, k, 0.25)
    out = tw.attention_cached(q, k, v, integers([40, 40], device), dropout=0.25)
    oracle.assert_accurate(out, oracle.attention, q, k, v, factors=factors)


def test_a_chance_of_one_drops_everything(device):
    inputs = [x.requires_grad_() for x in tensors(device, HALF, 1, 20, 20)]
    out = tw.attention(*inputs, dropout=1)
    assert not any(x.any() for x in (out, *torch.autograd.grad(out.sum(), inputs)))


@pytest.mark.parametrize("chance", [0.1, 0.5])
def test_draws_are_fair_and_independent(chance):
    q, k, _ = tensors("cpu", HALF, 4, 256, 256, 4, 4, dim=1)
    first = next_dropout_factors(q, k, chance)
    torch.manual_seed(1)
    draws = torch.stack([first, next_dropout_factors(q, k, chance)])
    draws = ((draws == 0).double() - chance) / (chance * (1 - chance)) ** 0.5
    neighbours = [draws * draws.roll(1, axis) for axis in range(draws.dim())]
    for standardized in (draws, draws * draws.mT.roll(1, 0), *neighbours, neighbours[4] * neighbours[4].roll(1, 3)):
        assert standardized.mean().abs() < 6 / draws.numel() ** 0.5
    for axis in (3, 4):  # no row or column is favoured
        assert draws.sum(axis).std() / 16 == pytest.approx(1, abs=0.05)


def test_it_follows_the_seed_and_draws_nothing_at_zero(fast_device):
    qkv = tensors(fast_device, HALF, 1, 20, 20)
    torch.manual_seed(5)
    first, second = (tw.attention(*qkv, dropout=0.25) for _ in range(2))
    torch.manual_seed(5)
    tw.attention(*qkv, dropout=0.0)
    assert torch.equal(tw.attention(*qkv, dropout=0.25), first)
    assert not torch.equal(first, second)


@pytest.mark.parametrize("how", ["checkpointed", "compiled"])
def test_the_gradients_stay_the_same_when(fast_device, how, monkeypatch):
    monkeypatch.undo()
    torch.compiler.reset()
    inputs = [x.requires_grad_() for x in tensors(fast_device, HALF, 1, 20, 20)]

    def layer(*qkv):
        return tw.attention(*qkv, dropout=0.25)

    def gradients(function):
        torch.manual_seed(3)
        return torch.autograd.grad(function(*inputs).sum(), inputs)

    variants = {
        "checkpointed": lambda *qkv: checkpoint(layer, *qkv, use_reentrant=False),
        "compiled": torch.compile(layer, fullgraph=True, backend="aot_eager"),
    }
    assert all(map(torch.equal, gradients(variants[how]), gradients(layer)))


@pytest.mark.gpu
def test_each_replay_of_a_graph_draws_anew():
    qkv, graph = tensors("cuda", HALF, 1, 20, 20), torch.cuda.CUDAGraph()
    tw.attention(*qkv, dropout=0.25)
    with torch.cuda.graph(graph):
        out = tw.attention(*qkv, dropout=0.25)
    graph.replay()
    first = out.clone()
    graph.replay()
    assert not torch.equal(out, first)


def test_a_given_seed_decides(fast_device):
    qkv, seed = tensors(fast_device, HALF, 1, 20, 20), torch.tensor([-5], device=fast_device)
    first, again, other = (tw.attention(*qkv, dropout=0.25, seed=given) for given in (seed, seed, seed + 1))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


def test_no_two_keys_or_queries_are_dropped_alike():
    q, k, _ = tensors("cpu", HALF, 1, 1024, 1024, 1, 1, dim=1)
    signs = next_dropout_factors(q, k, 0.5)[0, 0] - 1
    for products in (signs @ signs.T, signs.T @ signs):
        assert products.fill_diagonal_(0).abs().max() < 6 * 1024**0.5
