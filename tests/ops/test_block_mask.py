import pytest
import torch

import oracle
import tilewright as tw
from attention_cases import check_gradients, tensors
from score_functions import RandomFunctions

pytestmark = pytest.mark.usefixtures("small_masks_listed")
HALF = torch.float16


def assert_lists(listed, visible, ties):
    """`visible` is (batch, heads, rows, columns), of single pairs. Rows of one length go in the order of `ties`."""
    for b in range(listed.shape[0]):
        for h in range(listed.shape[1]):
            rows = listed[b, h].tolist()
            for row, strip in zip(rows, visible[b, h].split(128), strict=True):
                blocks = enumerate(strip.split(128, 1))
                assert row[2 : 2 + row[0]] == [2 * i + (not block.all()) for i, block in blocks if block.any()]
            assert [row[1] for row in rows] == sorted(ties(range(len(rows))), key=lambda i: -rows[i][0])


@pytest.mark.parametrize("seed", [0, 2])
def test_the_lists_hold_each_visible_block_with_the_longest_rows_first(kernel_device, seed):
    drawn = RandomFunctions(seed, kernel_device, 2, 2).mask_mod

    def function(b, h, i, j):
        return (drawn(b, h, i, j) | (j < 128)) & (i >= j - 100 * h)

    mask = tw.block_mask(function, 2, 2, 390, 300, kernel_device)
    visible = function(*torch.meshgrid(*(torch.arange(n, device=kernel_device) for n in mask.shape), indexing="ij"))
    assert_lists(mask.key_blocks, visible, ties=reversed)
    assert_lists(mask.query_blocks, visible.mT, ties=list)


@pytest.mark.parametrize("kind", ["BlockMask", "boolean", "additive"])
def test_hidden_blocks_are_never_read(attention_device, kind, request):
    if "reference" in request.node.name:
        pytest.skip("it reads every key")
    q, k, v = tensors(attention_device, HALF, 1, 40, 270, heads=1, kv_heads=1)
    index = torch.arange(270, device=attention_device)

    def function(b, h, i, j):
        return (i % 3 <= j // 90) & (j // 128 != 1)

    visible = function(0, 0, index[:40, None], index)
    masks = {"boolean": visible, "additive": visible.half().log()}
    mask = masks[kind] if kind in masks else tw.block_mask(function, None, None, 40, 270, attention_device)
    leaves = [x.clone() for x in (q, k, v)]
    leaves[1][:, 128:256] = leaves[2][:, 128:256] = torch.nan
    out = tw.attention(*(x.requires_grad_() for x in leaves), mask=mask)
    oracle.assert_accurate(out.detach(), oracle.attention, q, k, v, mask=visible)
    assert all(x.isfinite().all() for x in torch.autograd.grad(out, leaves, torch.ones_like(out)))


def test_a_dense_mask_with_a_window_and_rows_that_see_nothing(attention_device):
    q, k, v = tensors(attention_device, HALF, 2, 50, 400, heads=1, kv_heads=1)
    mask = torch.arange(400, device=attention_device) >= torch.tensor([0, 390], device=attention_device)[:, None]
    check_gradients(q, k, v, mask=mask[:, None, None], window=(100, 0))


@pytest.mark.gpu
@pytest.mark.parametrize("hidden", [slice(0), slice(128, 256), slice(0, 384), slice(640, None)], ids=str)
def test_a_causal_call_ends_each_list_at_its_diagonal(hidden):
    q, k, v = tensors("cuda", HALF, 1, 700, 900)
    mask = torch.ones(900, dtype=torch.bool, device="cuda")
    mask[hidden] = False
    check_gradients(q, k, v, mask=mask, causal=True)


def test_the_lists_follow_what_the_function_captures(device):
    q, k, v = tensors(device, HALF, 2, 20, 140, heads=1, kv_heads=1)
    documents, reach = (torch.arange(140, device=device) // 128).repeat(2, 1), 300

    def function(b, h, i, j):
        return (documents[b, i] == documents[b, j]) & (i - j < reach)

    def assert_current(mask):
        oracle.assert_accurate(tw.attention(q, k, v, mask=mask), oracle.attention, q, k, v, mask_mod=function)

    mask = tw.block_mask(function, 2, None, 20, 140)
    assert_current(tw.block_mask(function, None, None, 20, 140))  # whose lists are for a batch of one
    documents[1] = 0
    assert_current(mask)
    documents = documents.flip(0)
    assert_current(mask)
    documents.data[0, 128:] = 1  # which leaves its version as it was, as a fused optimizer does
    assert_current(mask)
    documents.data[0] = 0
    assert_current(mask)
    reach = 5
    assert_current(mask)
    with torch.inference_mode():
        documents = documents.clone()
        assert_current(mask)
        documents[1] = 0
        assert_current(mask)


def test_a_mask_is_not_listed_again_while_nothing_changes(kernel_device):
    documents = torch.arange(140, device=kernel_device) // 50
    mask = tw.block_mask(lambda b, h, i, j: documents[i] == documents[j], None, None, 20, 140)
    mask.key_blocks.zero_()  # so they hide everything, unless they are made again
    q, k, v = tensors(kernel_device, HALF, 1, 20, 140, heads=1, kv_heads=1)
    documents = documents.clone()
    assert not tw.attention(q, k, v, mask=mask).any()


def test_a_mask_made_for_inference_can_be_trained_with(kernel_device):
    documents = torch.arange(140, device=kernel_device) // 50
    with torch.inference_mode():
        mask = tw.block_mask(lambda b, h, i, j: documents[i] == documents[j], None, None, 20, 100)
    q, k, v = tensors(kernel_device, HALF, 1, 20, 100, heads=1, kv_heads=1)
    tw.attention(q.requires_grad_(), k, v, mask=mask).sum().backward()
    assert q.grad.isfinite().all()


def test_a_mask_serves_only_its_own_sizes():
    q, k, v = tensors("cpu", HALF, 2, 5, 7)
    for sizes in [(3, 1, 5, 7), (None, 4, 5, 7), (2, 2, 5, 8)]:
        with pytest.raises(ValueError, match="mask was made for"):
            tw.attention(q, k, v, mask=tw.block_mask(lambda b, h, i, j: i > j, *sizes, "cpu"))
    with pytest.raises(TypeError, match="mask_mod="):
        tw.attention_cached(
            q, k, v, torch.tensor([7, 7]), mask=tw.block_mask(lambda b, h, i, j: i > j, 2, 2, 5, 7, "cpu")
        )


@pytest.mark.gpu
def test_a_mask_is_listed_anew_in_each_replay_of_a_graph():
    q, k, v = tensors("cuda", HALF, 1, 600, 600)
    documents = torch.arange(600, device="cuda") // 128

    def function(b, h, i, j):
        return documents[i] == documents[j]

    mask, graph = tw.block_mask(function, None, None, 600, 600), torch.cuda.CUDAGraph()
    tw.attention(q, k, v, mask=mask)
    with torch.cuda.graph(graph):
        out = tw.attention(q, k, v, mask=mask)
    documents //= 3
    graph.replay()
    oracle.assert_accurate(out, oracle.attention, q, k, v, mask_mod=function)


@pytest.mark.gpu
def test_a_long_mask_takes_little_memory():
    documents = torch.arange(2**17, device="cuda") // 1100
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    mask = tw.block_mask(lambda b, h, i, j: (documents[i] == documents[j]) & (i >= j), None, None, 2**17, 2**17)
    assert torch.cuda.max_memory_allocated() - before < 64e6
    first = torch.arange(0, 2**17, 128, device="cuda")
    assert torch.equal(mask.key_blocks[0, 0, :, 0].long(), first // 128 - first // 1100 * 1100 // 128 + 1)
