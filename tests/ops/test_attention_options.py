import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import oracle
import tilewright as tw
from attention_cases import check, integers, score_options, tensors
from tilewright.ops.attention.call import AttentionCall

MASKS = {
    "boolean": lambda noise: noise > -0.5,
    "padding": lambda noise: noise[:, :1, :1] > 0,
    "one for all": lambda noise: noise[0, 0] > 0,
    "whole rows": lambda noise: noise[..., :1] > 0,
    "transposed": lambda noise: (noise > 0).mT.contiguous().mT,
    "additive": lambda noise: noise.half(),
    "float32 by head": lambda noise: noise[0].masked_fill(noise[0] < -1, -torch.inf),
    "off alignment": lambda noise: noise.half().flatten()[1 : 1 + noise.shape[3]],
}


@pytest.mark.parametrize("window", [(0, 0), (70, 0), (5, 140), (200, None), (None, 3)])
def test_windows(attention_device, window):
    for queries, keys in [(260, 390), (200, 70)]:
        check(*tensors(attention_device, torch.float16, 1, queries, keys, 1, 1), window=window)


@pytest.mark.parametrize("name", ["softcap", "alibi_slopes", "sinks"])
def test_score_changes(attention_device, dtype, name):
    q, k, v = tensors(attention_device, dtype, 2, 70, 150, heads=4)
    options = {name: score_options(q)[name], "causal": name != "alibi_slopes"}
    check(q, k, v, **options)
    oracle.assert_accurate(tw.attention(q, k, v, **options), oracle.attention, q, k, v, **options)


def test_a_softcap_as_in_gemma_2(attention_device):
    q, k, v = tensors(attention_device, torch.float16, 1, 130, 130, dim=256)
    options = {"softcap": 50.0, "scale": 1.0, "causal": True, "window": (40, 0)}
    oracle.assert_accurate(tw.attention(q, k, v, **options), oracle.attention, q, k, v, **options)


@pytest.mark.parametrize(("softcap", "scale"), [(1e30, None), (1e-30, 1e9), (1e5, 1e-30), (0.5, 1e-4), (3.0, 1e4)])
def test_a_softcap_and_a_scale_of_any_size(attention_device, softcap, scale):
    q, k, v = tensors(attention_device, torch.float16, 1, 20, 140, heads=1, kv_heads=1)
    q[:, 0], options = 0, {"softcap": softcap, "scale": scale}
    oracle.assert_accurate(tw.attention(q, k, v, **options), oracle.attention, q, k, v, **options)


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "shape"), [("mask", (2, 8, 256, 256)), ("alibi_slopes", (2, 8))])
def test_an_option_that_the_previous_kernel_writes(monkeypatch, name, shape):
    monkeypatch.undo()  # poisoning would put a kernel between the two
    q, k, v = tensors("cuda", torch.float16, 2, 256, 256, heads=8)
    gate, graph = torch.randn(2**13, 2**11, device="cuda"), torch.cuda.CUDAGraph()

    def attend(wait):
        written_last = tw.swiglu(gate, gate).flatten()[-math.prod(shape) :].view(shape)
        wait()
        return tw.attention(q, k, v, **{name: written_last})

    attend(torch.cuda.synchronize)
    with torch.cuda.graph(graph):
        result = attend(lambda: None)
    for _ in range(5):
        gate.normal_()
        graph.replay()
        assert torch.equal(result, attend(torch.cuda.synchronize))


@pytest.mark.parametrize("name", ["sinks", "alibi_slopes", "mask"])
def test_a_bad_tensor_is_not_blamed_on_a_good_option(device, name):
    q, k, v = tensors(device, torch.float16, 1, 5, 7, heads=2, kv_heads=2)
    options = {name: q.new_zeros((2, 5, 7) if name == "mask" else 2)}
    with pytest.raises(ValueError, match="the last three axes are sequence, heads, dim"):
        tw.attention(q.transpose(1, 2), k, v, **options)
    with pytest.raises(ValueError, match="q has shape"):
        tw.attention(q[0, 0], k, v, **options)


def test_only_a_large_mask_is_listed():
    def is_listed(heads, length):
        q, mask = torch.empty(1, length, heads, 64, device="meta"), torch.empty(1, 1, 1, length, dtype=torch.bool)
        return AttentionCall(q, q, q, mask=mask).sparse

    sizes = [(64, 512), (1, 4096), (12, 512), (4096, 256)]
    assert [is_listed(*size) for size in sizes] == [True, True, False, False]


def test_slopes_for_each_sequence(attention_device):
    q, k, v = tensors(attention_device, torch.float16, 3, 40, 40)
    check(q, k, v, alibi_slopes=torch.rand(2, 3, device=attention_device, dtype=torch.float16).T)


def test_a_row_that_sees_only_its_sink(attention_device):
    q, k, v = tensors(attention_device, torch.float16, 1, 5, 2, heads=4)
    sinks = torch.tensor([1.5, -torch.inf, 1000, -1000], device=attention_device)
    out, lse = tw.attention(q, k, v, causal=True, sinks=sinks, return_lse=True)
    assert not out[0, :3].any()
    assert not out[0, :, 2].any()
    assert torch.equal(lse[0, :, 0], sinks)
    assert torch.equal(out[:, :, 1], tw.attention(q, k, v, causal=True)[:, :, 1])


@pytest.mark.parametrize("kind", MASKS)
def test_masks(attention_device, kind):
    for keys in (140, 133):
        mask = MASKS[kind](torch.randn(2, 2, 70, keys, device=attention_device))
        check(*tensors(attention_device, torch.float16, 2, 70, keys), mask=mask)


@pytest.mark.parametrize("lowest", [-1e9, torch.finfo(torch.float32).min])
def test_a_finite_mask_hides_nothing_from_a_row_that_has_no_better(attention_device, lowest):
    q, k, v = tensors(attention_device, torch.float16, 1, 3, 300)
    mask = torch.full((3, 300), lowest, device=attention_device)
    mask[1, 0] = mask[2, 299] = 0
    out = tw.attention(q, k, v, mask=mask)
    assert torch.equal(out[:, 1:], v[:, [0, 299]])
    torch.testing.assert_close(out[:, 0], v.float().mean(1).half())


@pytest.mark.parametrize("causal", [False, True])
def test_few_tiles_share_out_long_keys(attention_device, causal):
    q, k, v = tensors(attention_device, torch.float16, 1, 40, 2300, heads=2, kv_heads=1, dim=72)
    check(q, k, v, causal=causal, sinks=torch.tensor([6.0, 0.0], device=attention_device))


@given(st.integers(1, 150), st.integers(0, 300), st.integers(0, 200), st.integers(0, 200))
def test_random_lengths_with_every_option(attention_device, queries, keys, left, right):
    torch.manual_seed(0)
    q, k, v = tensors(attention_device, torch.float16, 1, queries, keys, kv_heads=1, dim=32)
    mask = torch.randn(queries, keys, device=q.device, dtype=q.dtype)
    check(q, k, v, window=(left, right), mask=mask, **score_options(q))


@pytest.mark.gpu
def test_128k_tokens_take_no_memory_beyond_the_output():
    q, k, v = tensors("cuda", torch.bfloat16, 1, 2**17, 2**17, dim=128)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = tw.attention(q, k, v, causal=True)
    assert torch.cuda.max_memory_allocated() - before <= out.nbytes
    oracle.assert_accurate(out[:, -200:], oracle.attention, q[:, -200:], k, v, causal=True)


def test_a_nan_in_one_query_stays_in_its_row(attention_device):
    q, k, v = tensors(attention_device, torch.float16, 1, 32, 200)
    q[:, 8, :, 0], k[..., 0] = 8, 0
    k[:, 20, :, 0], q[:, :8] = 40, torch.nan
    oracle.assert_accurate(tw.attention(q, k, v)[:, 8:], oracle.attention, q[:, 8:], k, v)


def test_a_window_that_follows_the_length_is_traced_once():
    torch.compiler.reset()
    function = torch.compile(
        lambda q: tw.attention(q, q, q, window=(q.shape[1] - 3, 0)), fullgraph=True, dynamic=True, backend="aot_eager"
    )
    for length in range(5, 17):
        q = torch.randn(2, length, 2, 8)
        assert torch.equal(function(q), tw.attention(q, q, q, window=(length - 3, 0)))


@pytest.mark.gpu
def test_under_the_graphs_of_torch_compile(monkeypatch):
    monkeypatch.undo()
    function = torch.compile(lambda q: tw.attention(q, q, q, causal=True), mode="reduce-overhead")
    for _ in range(3):
        q = torch.randn(2, 2048, 16, 128, device="cuda", dtype=torch.bfloat16)
        assert torch.equal(function(q), tw.attention(q, q, q, causal=True))


@pytest.mark.gpu
def test_a_hundred_lengths_compile_nothing_new(monkeypatch):
    def run(length):
        q, k, v = tensors("cuda", torch.bfloat16, 4, length, length, 16, 4, dim=128)
        bounds, lengths = integers([0, 7, length], "cuda"), integers([length] * 4, "cuda")
        tw.attention(q, k, v, causal=True, mask=q[:, None, None, :, 0, 0] > 0)
        tw.attention_varlen(q[0], k[0], v[0], bounds, bounds, causal=True)
        tw.attention_cached(q[:, :1], k, v, lengths)

    run(1100)
    monkeypatch.setattr("tilewright.runtime.cache.entry", lambda name, *_: pytest.fail(f"{name} was compiled again"))
    for length in range(1101, 1801, 7):
        run(length)
