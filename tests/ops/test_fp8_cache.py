from itertools import accumulate, pairwise

import pytest
import torch
import triton
import triton.language as tl
from hypothesis import given
from hypothesis import strategies as st

import oracle
import tilewright as tw
from attention_cases import assert_reported, integers, paged, score_options, tensors
from tilewright.ops.attention import reference, widening
from tilewright.ops.attention.call import AttentionCall
from tilewright.ops.cache import fp8
from tilewright.ops.linear.api import fused_linear_for
from tilewright.ops.linear.epilogue import Rotation
from tilewright.ops.linear.weight import Weight

FP8 = torch.float8_e4m3fn
SCALES = {"k_scale": 0.037, "v_scale": 0.11}
EVERY_NUMBER = torch.arange(256, dtype=torch.uint8).view(FP8)


def rounded(x, scale=1.0):
    return (x.cpu().float() / scale).clamp(-448, 448).to(FP8).to(x.device)


def caches(k, v, lengths, page_size):
    """In FP8, with NaN in every unused slot; then the table; then the keys and values that they stand for."""
    stored = [rounded(x, scale).float() for x, scale in zip((k, v), SCALES.values(), strict=True)]
    exact = [x.double() * scale for x, scale in zip(stored, SCALES.values(), strict=True)]
    for b, length in enumerate(lengths):
        stored[0][b, length:] = stored[1][b, length:] = torch.nan
    *stored, table = paged(*stored, integers(lengths, k.device), page_size) if page_size else (*stored, None)
    return *(x.to(FP8) for x in stored), table, *exact


def assert_accurate(out, q, k, v, **options):
    truth, own = (oracle.attention(*(x.to(dtype) for x in (q, k, v)), **options) for dtype in (k.dtype, q.dtype))
    oracle.assert_within_twice(out, truth, own)


def check(q, k, v, lengths, page_size=None, **options):
    k_cache, v_cache, table, k, v = caches(k, v, lengths, page_size)
    given = options | SCALES | {"block_table": table, "return_lse": True}
    out, lse = tw.attention_cached(q, k_cache, v_cache, integers(lengths, q.device), **given)
    for b, n in enumerate(lengths):
        assert_accurate(out[[b]], q[[b]], k[[b], :n], v[[b], :n], **options)
        oracle.assert_lse_accurate(lse[[b]], q[[b]], k[[b], :n], v[[b], :n], **options)


@pytest.mark.parametrize("page_size", [None, 16])
def test_decode(device, dtype, page_size):
    check(*tensors(device, dtype, 3, 1, 768, heads=8, dim=128), [768, 0, 130], page_size)


@pytest.mark.parametrize(("dim", "v_dim"), [(16, 16), (80, 48), (128, 64), (48, 128), (192, 128), (256, 256)])
def test_a_chunk_of_a_prompt_with_every_option(attention_device, dim, v_dim):
    q, k, v = tensors(attention_device, torch.float16, 2, 40, 160, heads=4, dim=dim, v_dim=v_dim)
    check(q, k, v, [160, 75], 16, causal=True, window=(90, None), **score_options(q))


def test_paged_prefill(attention_device, dtype):
    chunks, lengths = [70, 0, 3, 30], [200, 5, 3, 30]
    q, k, v = tensors(attention_device, dtype, 4, sum(chunks), 256, heads=4)
    k_cache, v_cache, table, k, v = caches(k, v, lengths, 16)
    bounds = [integers([0, *accumulate(sizes)], q.device) for sizes in (chunks, lengths)]
    for _ in range(2):  # a repeat takes the prepared launch
        out = tw.attention_varlen(q[0], k_cache, v_cache, *bounds, block_table=table, causal=True, **SCALES)
        for b, (start, end) in enumerate(pairwise(bounds[0].tolist())):
            own = k[[b], : lengths[b]], v[[b], : lengths[b]]
            assert_accurate(out[None, start:end], q[:1, start:end], *own, causal=True)


@given(st.lists(st.integers(0, 192), min_size=1, max_size=3), st.integers(1, 9), st.sampled_from([None, 4]))
def test_random_lengths(device, lengths, queries, page_size):
    torch.manual_seed(0)
    check(*tensors(device, torch.float16, len(lengths), queries, 192, kv_heads=1, dim=32), lengths, page_size)


@pytest.mark.gpu
@pytest.mark.parametrize("count", [1, 512])  # with the keys split, and whole
def test_a_context_of_128k(count):
    """One key has nearly half of the weight, and the others share the rest."""
    q, k, v = tensors("cuda", torch.bfloat16, 1, 1, 2**17, heads=4, kv_heads=1, dim=128)
    k[0, 0, 0] = q[0, 0, 0] * 12 * 128**0.5 / q[0, 0, 0].square().sum()
    k_cache, v_cache, table, k, v = caches(k, v + 1, [2**17], 16)
    lengths, table = integers([2**17] * count, "cuda"), table.expand(count, -1)
    out = tw.attention_cached(q.expand(count, -1, -1, -1), k_cache, v_cache, lengths, block_table=table, **SCALES)
    assert_accurate(out[-1:], q, k, v)


@pytest.mark.parametrize("power", [-40, 40])
def test_queries_outside_the_range_of_float16(kernel_device, power):
    q, k, v = tensors(kernel_device, torch.bfloat16, 1, 1, 64, heads=4)
    check(q * 2.0**power, k, v, [64], scale=2.0 ** (-power - 3))


def test_every_number_widens_exactly(attention_device):
    v = EVERY_NUMBER.to(attention_device).view(1, 1, 2, 128)
    q, one = torch.ones(1, 1, 2, 128, device=v.device, dtype=torch.float16), integers([1], v.device)
    out = tw.attention_cached(q, torch.zeros_like(v), v, one)
    torch.testing.assert_close(out, v.half(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.gpu
def test_the_widening_for_older_cards_is_exact_on_any():
    @triton.jit
    def widen(pairs, out):
        place = tl.program_id(0) * 1024 + tl.arange(0, 1024)
        even, odd = fp8.assembled(tl.load(pairs + place), fp8.BY_SHIFTS)
        tl.store(out + 2 * place, even)
        tl.store(out + 2 * place + 1, odd)

    pairs = torch.randperm(2**16).short()
    out = torch.zeros(2**17, dtype=torch.float16, device="cuda")
    widen[64,](pairs.cuda(), out)
    torch.testing.assert_close(out.cpu(), pairs.view(FP8).half(), rtol=0, atol=0, equal_nan=True)


def test_the_temporary_of_prefill_holds_the_keys_in_use(kernel_device, monkeypatch):
    monkeypatch.setattr(widening, "MOST_PROGRAMS", 8)  # so that a program takes several steps
    q, k, v = tensors(kernel_device, torch.float16, 2, 30, 96, dim=48, v_dim=32)
    k_cache, v_cache, table, k, v = caches(k, v, [70, 33], 16)
    bounds = {"query_bounds": integers([0, 9, 30], q.device), "key_bounds": integers([4, 74, 107], q.device)}
    call = AttentionCall(q[0], k_cache, v_cache, block_table=table, **bounds, **SCALES)
    launch = widening.prepare(call.normalized(), lambda wide: reference.attention)
    (out,) = launch(*call)
    assert_accurate(out[None, :9], q[:1, :9], k[:1, :70], v[:1, :70])
    assert_accurate(out[None, 9:], q[:1, 9:], k[1:, :33], v[1:, :33])
    table[1, 2] = len(k_cache)
    assert launch(*call)[0].isfinite().all()
    assert_reported(q)


@pytest.mark.gpu
def test_prefill_takes_a_cuda_kernel_unless_the_temporary_would_be_too_large():
    q, k, v = tensors("cuda", torch.bfloat16, 1, 64, 16, heads=8, kv_heads=8, dim=128)
    arguments = tw.attention_cached, q, k.to(FP8), v.to(FP8), integers([16], "cuda")
    narrow, wide = (tw.explain(*arguments, block_table=integers([[0] * pages], "cuda")) for pages in (64, 2**18))
    assert narrow.kernel != "general"
    assert wide.kernel == "general"


def test_a_cache_that_is_not_made_of_pairs(device):
    check(*tensors(device, torch.float16, 1, 1, 32, dim=33), [20])


@pytest.mark.parametrize("scale", [1.0, 0.037])
def test_a_write_rounds_to_nearest_and_saturates(device, scale):
    numbers = EVERY_NUMBER.float()
    ties = (numbers[1:] + numbers[:-1]) / 2
    extremes = torch.tensor([449, 464, 465, 1e30, torch.inf, 1e-30])
    x = torch.cat([numbers, ties, ties.nextafter(2 * ties), ties.nextafter(0 * ties), extremes, -extremes]) * scale
    x = torch.nn.functional.pad(x, (0, -len(x) % 64)).to(device).view(1, -1, 1, 64)
    k_cache, v_cache = torch.zeros(2, *x.shape, device=device).to(FP8)
    tw.append_to_cache(k_cache, v_cache, x, x, 0, k_scale=scale, v_scale=2 * scale)
    for cache, expected in ((k_cache, rounded(x, scale)), (v_cache, rounded(x, 2 * scale))):
        torch.testing.assert_close(cache.float(), expected.float(), rtol=0, atol=0, equal_nan=True)
        assert torch.equal(cache.float().isnan(), x.isnan())


@pytest.mark.parametrize("tokens", [1, 5])
def test_the_decoders_write(device, tokens):
    """Small integers and quarter turns are exact in any dtype, so only the write rounds."""
    x, data = (torch.randint(-3, 4, (rows, 64), device=device).half() for rows in (tokens, 4 * 32))
    sin = torch.randint(2, (8, 16), device=device).float()
    places = torch.arange(tokens, device=device)
    cache = torch.zeros(2, 2, 4, 1, 32, device=device).to(FP8)
    fused_linear_for(x)(x, Weight(data), then=Rotation(1 - sin, sin, places, places, *cache, **SCALES))
    _, _, k, v = oracle.linear(x, data).view(tokens, 4, 1, 32).unbind(1)
    expected = rounded(oracle.rope(k, 1 - sin, sin, places), SCALES["k_scale"]), rounded(v, SCALES["v_scale"])
    for written, wanted in zip(cache.float().flatten(1, 2), expected, strict=True):
        assert torch.equal(written[:tokens], wanted.float())
        assert not written[tokens:].any()


def test_a_write_and_a_read_compile_whole(fast_device):
    q, k, v = tensors(fast_device, torch.float16, 2, 1, 8)
    lengths = integers([8, 5], q.device)

    def step(k_cache, v_cache):
        tw.append_to_cache(k_cache, v_cache, k, v, 0, **SCALES)
        return tw.attention_cached(q, k_cache, v_cache, lengths, **SCALES)

    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    assert torch.equal(*(run(*(torch.zeros_like(x, dtype=FP8) for x in (k, v))) for run in (compiled, step)))


def test_bad_dtypes_and_scales_are_named():
    q, k, v = tensors("cpu", torch.float16, 1, 1, 16)
    one = integers([1], "cpu")
    with pytest.raises(TypeError, match=r"v_cache has dtype torch\.float16; it must be torch\.float8_e4m3fn"):
        tw.attention_cached(q, k.to(FP8), v, one)
    with pytest.raises(TypeError, match=r"k has dtype torch\.float8_e4m3fn"):
        tw.attention(q, k.to(FP8), v.to(FP8))
    with pytest.raises(ValueError, match=r"k_scale is 2\.0, but only a cache in"):
        tw.attention_cached(q, k, v, one, k_scale=2)
    with pytest.raises(ValueError, match="v_scale is 0; it must be from"):
        tw.append_to_cache(k.to(FP8), v.to(FP8), k, v, 0, v_scale=0)
