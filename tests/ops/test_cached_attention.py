import os

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import oracle
import tilewright as tw
from attention_cases import assert_reported, integers, paged, score_options, tensors


def check(q, k, v, lengths, page_size=None, **options):
    k_cache, v_cache, table = k.clone(), v.clone(), None
    for b, length in enumerate(lengths):
        k_cache[b, length:] = v_cache[b, length:] = torch.nan
    on_device = integers(lengths, q.device)
    if page_size:
        k_cache, v_cache, table = paged(k_cache, v_cache, on_device, page_size)
    out, lse = tw.attention_cached(q, k_cache, v_cache, on_device, block_table=table, return_lse=True, **options)

    def own(b, n):
        return options | {name: options[name][[b]][..., :n] for name in ["mask"] if name in options}

    def each_sequence(q, k, v):
        parts = (oracle.attention(q[[b]], k[[b], :n], v[[b], :n], **own(b, n)) for b, n in enumerate(lengths))
        return torch.cat(list(parts))

    oracle.assert_accurate(out, each_sequence, q, k, v)
    for b, n in enumerate(lengths):
        oracle.assert_lse_accurate(lse[[b]], q[[b]], k[[b], :n], v[[b], :n], **own(b, n))


@pytest.mark.parametrize("page_size", [None, 16])
@pytest.mark.parametrize("queries", [1, 11])
def test_what_lies_beyond_the_length_never_matters(attention_device, dtype, queries, page_size):
    check(*tensors(attention_device, dtype, 4, queries, 128, heads=4), [32, 64, 96, 48], page_size, causal=True)


@pytest.mark.parametrize("page_size", [1, 4, 256])
def test_any_page_size(attention_device, page_size):
    check(*tensors(attention_device, torch.float16, 2, 1, 256), [13, 256], page_size)


@pytest.mark.parametrize("window", [None, (200, 0)])
def test_long_contexts_split_across_programs(attention_device, dtype, window):
    check(
        *tensors(attention_device, dtype, 3, 2, 768, heads=3, kv_heads=1), [768, 0, 130], 16, causal=True, window=window
    )


@pytest.mark.parametrize("page_size", [None, 16, 64])
def test_a_chunk_of_a_prompt_with_every_option(attention_device, page_size):
    q, k, v = tensors(attention_device, torch.float16, 3, 70, 320, heads=4)
    options = score_options(q) | {"mask": torch.rand(3, 1, 70, 320, device=attention_device) < 0.7}
    check(q, k, v, [320, 75, 201], page_size, causal=True, window=(150, None), **options)


@pytest.mark.parametrize("capacity", [150, 256])
@pytest.mark.parametrize("queries", [1, 30])
def test_sequences_in_any_row_and_from_any_slot(attention_device, queries, capacity):
    q, k, v = tensors(attention_device, torch.float16, 3, queries, 101)
    rows, starts = integers([4, 0, 2], q.device), integers([0, 49, 7], q.device)
    k_cache, v_cache = torch.full((2, 5, capacity, 2, 64), torch.nan, device=q.device, dtype=q.dtype)
    tw.append_to_cache(k_cache, v_cache, k, v, starts, cache_indices=rows)
    assert k_cache[[1, 3]].isnan().all()
    out = tw.attention_cached(q, k_cache, v_cache, starts + 101, cache_indices=rows, starts=starts, causal=True)
    oracle.assert_accurate(out, oracle.attention, q, k, v, causal=True)
    out = tw.attention_cached(q, k_cache[rows], v_cache[rows], starts.long() + 101, starts=starts.long())
    oracle.assert_accurate(out, oracle.attention, q, k, v)


@pytest.mark.gpu
def test_a_context_of_128k():
    check(*tensors("cuda", torch.bfloat16, 2, 1, 2**17, heads=8, dim=128), [2**17, 70001], 16)


@given(st.lists(st.integers(0, 320), min_size=1, max_size=3), st.integers(1, 9), st.sampled_from([None, 16]))
def test_random_lengths(attention_device, lengths, queries, page_size):
    torch.manual_seed(0)
    q, k, v = tensors(attention_device, torch.float16, len(lengths), queries, 320, kv_heads=1, dim=32)
    check(q, k, v, lengths, page_size, causal=True)


def test_kernels_stay_inside_the_cache_whatever_the_indices(attention_device):
    if attention_device == "cpu" and not os.environ.get("TRITON_INTERPRET"):
        pytest.skip("the reference refuses them")
    q, k, v = tensors(attention_device, torch.float16, 3, 1, 16)
    expected, whole = tw.attention_cached(q, k, v, integers([16, 0, 16], q.device)), integers([16] * 3, q.device)
    assert torch.equal(tw.attention_cached(q, k, v, integers([2**31 - 1, -5, 16], q.device)), expected)
    assert_reported(q)
    table = integers([[2**31 - 1], [-(2**31)], [3]], q.device)
    assert not tw.attention_cached(q, k, v, whole, block_table=table).any()
    assert_reported(q)
    tw.attention_cached(q, k, v, whole, starts=integers([0, 17, 0], q.device)).cpu()
    assert_reported(q)


def test_bad_indices_on_the_host_are_refused():
    q, k, v = tensors("cpu", torch.float32, 1, 1, 16)
    with pytest.raises(ValueError, match="lengths holds 17; it must be from 0 to 16"):
        tw.attention_cached(q, k, v, integers([17], "cpu"))
    with pytest.raises(ValueError, match="block_table holds -1"):
        tw.attention_cached(q, k, v, integers([3], "cpu"), block_table=integers([[-1]], "cpu"))
    with pytest.raises(ValueError, match="pages of 12 tokens; the page size must be a power of two"):
        tw.attention_cached(q, k[:, :12], v[:, :12], integers([3], "cpu"), block_table=integers([[0]], "cpu"))
    with pytest.raises(ValueError, match="cache_indices or block_table holds 1"):
        tw.attention_cached(q, k, v, integers([3], "cpu"), cache_indices=integers([1], "cpu"))
    with pytest.raises(ValueError, match="starts cannot go with block_table"):
        tw.attention_cached(
            q, k, v, *integers([[3]], "cpu"), block_table=integers([[0]], "cpu"), starts=integers([0], "cpu")
        )
