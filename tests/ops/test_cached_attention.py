import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import oracle
import tilewright as tw
from attention_cases import tensors


def integers(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def paged(k, v, lengths, page_size):
    """The caches cut into shuffled pages. Table entries past a sequence's length name no page."""
    batch, capacity = k.shape[:2]
    table = torch.randperm(batch * capacity // page_size, device=k.device)
    k, v = (x.reshape(-1, page_size, *x.shape[2:])[table.argsort()] for x in (k, v))
    unused = torch.arange(0, capacity, page_size, device=k.device) >= lengths[:, None]
    return k, v, table.view(batch, -1).masked_fill(unused, -7).int()


def check(q, k, v, lengths, page_size=None, **options):
    k_cache, v_cache, table = k.clone(), v.clone(), None
    for b, length in enumerate(lengths):
        k_cache[b, length:] = v_cache[b, length:] = torch.nan
    on_device = integers(lengths, q.device)
    if page_size:
        k_cache, v_cache, table = paged(k_cache, v_cache, on_device, page_size)
    out, lse = tw.attention_cached(q, k_cache, v_cache, on_device, block_table=table, return_lse=True, **options)

    def each_sequence(q, k, v):
        parts = (oracle.attention(q[[b]], k[[b], :n], v[[b], :n], **options) for b, n in enumerate(lengths))
        return torch.cat(list(parts))

    oracle.assert_accurate(out, each_sequence, q, k, v)
    for b, n in enumerate(lengths):
        oracle.assert_lse_accurate(lse[[b]], q[[b]], k[[b], :n], v[[b], :n], **options)


@pytest.mark.parametrize("page_size", [None, 16])
@pytest.mark.parametrize("queries", [1, 11])
def test_what_lies_beyond_the_length_never_matters(device, dtype, queries, page_size):
    check(*tensors(device, dtype, 4, queries, 128, heads=4), [32, 64, 96, 48], page_size, causal=True)


@pytest.mark.parametrize("page_size", [1, 4, 256])
def test_any_page_size(device, page_size):
    check(*tensors(device, torch.float16, 2, 1, 256), [13, 256], page_size)


@pytest.mark.parametrize("window", [None, (200, 0)])
def test_long_contexts_split_across_programs(device, dtype, window):
    check(*tensors(device, dtype, 3, 2, 768, heads=3, kv_heads=1), [768, 0, 130], 16, causal=True, window=window)


@pytest.mark.gpu
def test_a_context_of_128k():
    check(*tensors("cuda", torch.bfloat16, 2, 1, 2**17, heads=8, dim=128), [2**17, 70001], 16)


@given(st.lists(st.integers(0, 320), min_size=1, max_size=3), st.integers(1, 9), st.sampled_from([None, 16]))
def test_random_lengths(device, lengths, queries, page_size):
    torch.manual_seed(0)
    q, k, v = tensors(device, torch.float16, len(lengths), queries, 320, kv_heads=1, dim=32)
    check(q, k, v, lengths, page_size, causal=True)


def test_kernels_stay_inside_the_cache_whatever_the_indices(kernel_device):
    q, k, v = tensors(kernel_device, torch.float16, 3, 1, 16)
    out = tw.attention_cached(q, k, v, integers([2**31 - 1, -5, 16], kernel_device))
    assert torch.equal(out, tw.attention_cached(q, k, v, integers([16, 0, 16], kernel_device)))
    table = integers([[2**31 - 1], [-(2**31)], [3]], kernel_device)
    assert not tw.attention_cached(q, k, v, integers([16] * 3, kernel_device), block_table=table).any()


def test_bad_indices_on_the_host_are_refused():
    q, k, v = tensors("cpu", torch.float32, 1, 1, 16)
    with pytest.raises(ValueError, match="lengths holds 17; it must be from 0 to 16"):
        tw.attention_cached(q, k, v, integers([17], "cpu"))
    with pytest.raises(ValueError, match="block_table holds -1"):
        tw.attention_cached(q, k, v, integers([3], "cpu"), block_table=integers([[-1]], "cpu"))
    with pytest.raises(ValueError, match="pages of 12 tokens; the page size must be a power of two"):
        tw.attention_cached(q, k[:, :12], v[:, :12], integers([3], "cpu"), block_table=integers([[0]], "cpu"))
