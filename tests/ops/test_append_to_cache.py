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
    ("start", "indices", "written"),
    [
        (8, {}, []),
        (7, {}, [7]),
        (2**31 - 1, {}, []),
        (2**63 - 1, {}, []),
        (0, {"block_table": [[1]]}, []),
        (0, {"block_table": [[-1]]}, []),
        (7, {"block_table": [[0, 1]]}, [7]),
        (0, {"cache_indices": [1]}, []),
    ],
    ids=str,
)
def test_the_kernel_never_writes_outside_and_the_next_call_raises(kernel_device, start, indices, written):
    guarded = torch.zeros(2, 3, 8, 1, 16, device=kernel_device)
    tokens = torch.ones(1, 2, 1, 16, device=kernel_device)
    starts = torch.tensor([start], dtype=torch.int32 if start < 2**31 else torch.int64, device=kernel_device)
    indices = {name: torch.tensor(value, device=kernel_device) for name, value in indices.items()}
    tw.append_to_cache(*guarded[:, 1:2], tokens, tokens, starts, **indices)
    expected = torch.zeros_like(guarded)
    expected[:, 1, written] = 1
    assert torch.equal(guarded, expected)
    with pytest.raises(ValueError, match="append_to_cache dropped a token"):
        tw.swiglu(tokens, tokens)
    tw.swiglu(tokens, tokens)


@pytest.mark.parametrize("indices", [{}, {"block_table": [[-1, 99], [1, 99]]}, {"cache_indices": [-1, 1]}], ids=str)
def test_a_negative_start_pads_its_sequence(device, indices):
    caches, tokens = torch.zeros(2, 2, 8, 1, 16, device=device), torch.ones(2, 3, 1, 16, device=device)
    indices = {name: torch.tensor(value, device=device) for name, value in indices.items()}
    tw.append_to_cache(*caches, tokens, tokens, torch.tensor([-1, 5], device=device), **indices)
    expected = torch.zeros_like(caches)
    expected[:, 1, 5:] = 1
    assert torch.equal(caches, expected)
    tw.swiglu(tokens, tokens)  # has nothing to report


@pytest.mark.parametrize("indices", [{"block_table": [[0, 2]]}, {"cache_indices": [-1]}], ids=str)
def test_a_page_or_row_that_does_not_exist_is_an_error_on_the_cpu(indices):
    caches, tokens = torch.zeros(2, 2, 8, 1, 16), torch.ones(1, 2, 1, 16)
    ((name, value),) = indices.items()
    with pytest.raises(ValueError, match=name):
        tw.append_to_cache(*caches, tokens, tokens, 7 if name == "block_table" else 0, **{name: torch.tensor(value)})
    assert not caches.any()


@pytest.mark.gpu
def test_a_graph_that_overflows_the_cache_is_reported():
    caches, token = torch.zeros(2, 1, 2, 1, 16, device="cuda"), torch.ones(1, 1, 1, 16, device="cuda")
    starts, graph = torch.zeros(1, dtype=torch.int32, device="cuda"), torch.cuda.CUDAGraph()
    tw.append_to_cache(*caches, token, token, starts)
    with torch.cuda.graph(graph):  # where a wait for the GPU would be an error
        tw.append_to_cache(*caches, token, token, starts)
        starts += 1
    for _ in range(3):
        graph.replay()
    torch.cuda.synchronize()
    with pytest.raises(ValueError, match="append_to_cache dropped a token"):
        tw.swiglu(token, token)
