import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tilewright as tw


@given(st.lists(st.integers(0, 27), min_size=1, max_size=3), st.integers(0, 5), st.booleans())
def test_writes_the_slots_and_nothing_else(device, dtype, starts, tokens, is_paged):
    batch = len(starts)
    expected = [torch.randn(batch, 32, 3, dim, device=device, dtype=dtype) for dim in (24, 16)]
    new = [torch.randn(batch, 3, tokens, dim, device=device, dtype=dtype).transpose(1, 2) for dim in (24, 16)]
    table = torch.randperm(batch * 8, device=device)
    caches = [x.view(-1, 4, *x.shape[2:])[table.argsort()] if is_paged else x.clone() for x in expected]
    block_table = table.view(batch, 8).int() if is_paged else None
    tw.append_to_cache(*caches, *new, torch.tensor(starts, device=device), block_table=block_table)
    for cache, whole, part in zip(caches, expected, new, strict=True):
        for b, start in enumerate(starts):
            whole[b, start : start + tokens] = part[b]
        assert torch.equal(cache[table].view_as(whole) if is_paged else cache, whole)


def test_a_batch_stride_of_2_to_the_30(device):
    storage = torch.empty(4 * 2**30 + 256, device=device, dtype=torch.float16)  # on a CPU, only touched pages exist
    k_cache, v_cache = (storage.as_strided((5, 4, 2, 16), (2**30, 32, 16, 1), offset).zero_() for offset in (0, 128))
    k, v = torch.randn(2, 4, 1, 2, 16, device=device, dtype=torch.float16)
    tw.append_to_cache(k_cache[1:], v_cache[1:], k, v, 2)
    assert not k_cache[0].any()
    assert not v_cache[0].any()
    assert torch.equal(k_cache[1:, 2:3], k)
    assert torch.equal(v_cache[1:, 2:3], v)


def test_autograd_notices_the_write(device):
    k_cache, v_cache, token = (torch.ones(1, 1, 1, 16, device=device) for _ in range(3))
    loss = (torch.ones(16, device=device, requires_grad=True) * k_cache).sum()
    tw.append_to_cache(k_cache, v_cache, token, token, 0)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_full_cache_is_an_error_for_a_host_length(device):
    k_cache, v_cache = torch.zeros(2, 1, 8, 1, 16, device=device)
    token = torch.ones(1, 1, 1, 16, device=device)
    with pytest.raises(ValueError, match=r"starts holds 8; .* capacity 8"):
        tw.append_to_cache(k_cache, v_cache, token, token, 8)
    assert not k_cache.any()


def test_one_overflowing_sequence_on_the_cpu_leaves_all_unwritten():
    k_cache, v_cache = torch.zeros(2, 2, 8, 1, 16)
    with pytest.raises(ValueError, match="starts holds 8"):
        tw.append_to_cache(k_cache, v_cache, *torch.ones(2, 2, 1, 1, 16), torch.tensor([0, 8]))
    assert not k_cache.any()


@pytest.mark.parametrize(
    ("start", "table", "written"),
    [(8, None, []), (7, None, [7]), (-1, None, [0]), (2**31 - 1, None, []), (0, [[1]], []), (0, [[-1]], [])],
)
def test_the_kernel_never_writes_outside(kernel_device, start, table, written):
    guarded = torch.zeros(2, 3, 8, 1, 16, device=kernel_device)
    tokens = torch.ones(1, 2, 1, 16, device=kernel_device)
    starts = torch.tensor([start], dtype=torch.int32, device=kernel_device)
    table = table and torch.tensor(table, dtype=torch.int32, device=kernel_device)
    tw.append_to_cache(*guarded[:, 1:2], tokens, tokens, starts, block_table=table)
    expected = torch.zeros_like(guarded)
    expected[:, 1, written] = 1
    assert torch.equal(guarded, expected)
