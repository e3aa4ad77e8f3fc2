import pytest
import torch
from torch.nn.attention import flex_attention as pytorch

import oracle
from attention_cases import tensors
from tilewright.compat.flex_attention import (
    AuxRequest,
    BlockMask,
    and_masks,
    create_block_mask,
    flex_attention,
    or_masks,
)


def relative(score, b, h, i, j):
    return score + (i - j) / (50 + h)


def causal(b, h, i, j):
    return i >= j


PATTERN = or_masks(lambda b, h, i, j: j < 3 + b, and_masks(causal, lambda b, h, i, j: i - j < 100))


def assert_flex(q, k, v, visible, attend=flex_attention, **options):
    out = attend(*(x.transpose(1, 2) for x in (q, k, v)), relative, enable_gqa=True, **options)
    k, v = (x.expand(len(q), -1, -1, -1) for x in (k, v))
    oracle.assert_accurate(out.transpose(1, 2), oracle.attention, q, k, v, score_mod=relative, mask_mod=visible)


@pytest.mark.parametrize("create", [create_block_mask, pytorch.create_block_mask])
def test_a_mask_of_either_library(device, create):
    q, k, v = tensors(device, torch.float16, 2, 140, 270, heads=2, kv_heads=1, dim=16)
    assert_flex(q, k[:1], v[:1], PATTERN, block_mask=create(PATTERN, 2, None, 140, 270, device, BLOCK_SIZE=64))


def test_a_mask_of_blocks_alone_and_a_change_to_them(fast_device):
    counts, indices = (
        torch.tensor(x, dtype=torch.int32, device=fast_device) for x in ([[[1, 1]]], [[[[1, 0], [0, 1]]]])
    )
    mask = BlockMask.from_kv_blocks(counts, indices, BLOCK_SIZE=32)
    q, k, v = tensors(fast_device, torch.float16, 2, 64, 64)
    assert_flex(q, k, v, lambda b, h, i, j: i // 32 != j // 32, block_mask=mask)
    mask.kv_num_blocks[0, 0, 1] = 2
    assert_flex(q, k, v, lambda b, h, i, j: (i >= 32) | (j >= 32), block_mask=mask)


@pytest.mark.parametrize("create", [create_block_mask, pytorch.create_block_mask])
def test_under_torch_compile(fast_device, create):
    compiled = torch.compile(flex_attention, fullgraph=True, backend="aot_eager")
    mask = create(PATTERN, 2, None, 140, 140, fast_device)
    assert_flex(*tensors(fast_device, torch.float16, 2, 140, 140), PATTERN, compiled, block_mask=mask)


def test_results_and_blocks_are_pytorchs():
    q, k, v = torch.randn(3, 2, 2, 300, 8)
    ours, theirs = (
        create(PATTERN, 2, None, 300, 300, "cpu") for create in (create_block_mask, pytorch.create_block_mask)
    )
    assert ours.shape == theirs.shape
    assert torch.equal(ours.to_dense(), theirs.to_dense().bool())
    assert (ours.seq_lengths, ours.to_string()) == (theirs.seq_lengths, theirs.to_string())
    assert torch.equal(ours[:, :, 1].kv_num_blocks, theirs[:, :, 1].kv_num_blocks)
    assert ours.sparsity() == pytest.approx(100 * 3 / 9)
    out, aux = flex_attention(q, k, v, block_mask=ours, scale=0.2, return_aux=AuxRequest(lse=True))
    truth = oracle.attention(*(x.transpose(1, 2) for x in (q, k, v)), scale=0.2, mask_mod=PATTERN, return_lse=True)
    torch.testing.assert_close((out.transpose(1, 2), aux.lse), truth)
    assert out.is_contiguous()
    assert torch.equal(flex_attention(q, k, v, None, ours, 0.2, return_lse=True)[1], aux.lse)


def test_refusals():
    q, k = torch.randn(1, 4, 8, 8), torch.randn(1, 2, 8, 8)
    with pytest.raises(ValueError, match="enable_gqa"):
        flex_attention(q, k, k)
    with pytest.raises(ValueError, match="mask was made for"):
        flex_attention(q, q, q, block_mask=pytorch.create_block_mask(causal, 1, 1, 9, 9, "cpu"))
    with pytest.raises(NotImplementedError, match="max_scores"):
        flex_attention(q, q, q, return_aux=AuxRequest(max_scores=True))
