"""How the CUDA kernels follow a block mask's lists."""

import pytest
import torch

import tilewright as tw
from attention_cases import check, check_gradients, kernels_launched, tensors

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("small_masks_listed")]
BLOCK = 128
HALF = torch.float16
CONFIGS = {
    "hopper": pytest.param(tw.HopperAttentionConfig(), marks=pytest.mark.hopper),
    "hopper, half blocks": pytest.param(tw.HopperAttentionConfig(block_m=64, block_n=64), marks=pytest.mark.hopper),
    "mma": tw.FlashForwardKernelConfig(HALF, 64, 64, 32, 4, True, True, True, 2, 2, 2, False, True),
}


def patchwork(batch, heads, queries, keys):
    """Hidden, partial and full blocks at random, with a row and a column of blocks that are all hidden."""
    shares = torch.randint(3, (batch, heads, -(-queries // BLOCK), -(-keys // BLOCK)), device="cuda") / 2
    shares[:, :, 1] = shares[..., 2] = 0
    shares = shares.repeat_interleave(BLOCK, 2).repeat_interleave(BLOCK, 3)[:, :, :queries, :keys]
    return torch.rand(shares.shape, device="cuda") < shares


@pytest.mark.parametrize("window", [None, (300, 70)])
@pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)
def test_forward(config, window):
    # The last block is less than half there, then more; and then come few queries, whose keys are split.
    for batch, queries, keys, heads in [(3, 1050, 1180, 20), (2, 1130, 1000, 4), (1, 300, 4200, 2)]:
        q, k, v = tensors("cuda", HALF, batch, queries, keys, heads, heads // 2)
        check(q, k, v, config, mask=patchwork(batch, heads, queries, keys), window=window)


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("dim", "mask_heads", "options"),
    [
        (64, 4, {"softcap": 2.0, "dropout": 0.2}),
        (128, 1, {}),
        (128, 4, {"softcap": 2.0, "causal": True}),
        (256, 1, {"window": (300, 70)}),
    ],
    ids=str,
)
def test_backward(dim, mask_heads, options):
    for queries, keys in [(1050, 1180), (1130, 1000)]:
        q, k, v = tensors("cuda", HALF, 2, queries, keys, 4, 2, dim)
        check_gradients(q, k, v, mask=patchwork(2, mask_heads, queries, keys), **options)


@pytest.mark.hopper
def test_hidden_blocks_are_never_read():
    q, k, v = tensors("cuda", HALF, 2, 1050, 1180, 4, 2, 128)
    k[:, 2 * BLOCK : 3 * BLOCK] = v[:, 2 * BLOCK : 3 * BLOCK] = torch.nan
    leaves, mask, results = [x.requires_grad_() for x in (q, k, v)], patchwork(2, 1, 1050, 1180), []

    def both_passes():
        out = tw.attention(*leaves, mask=mask)
        results.extend([out, *torch.autograd.grad(out, leaves, out.detach())])

    assert {"hopper_attention", "hopper_attention_backward"} <= set(kernels_launched(both_passes))
    assert all(x.isfinite().all() for x in results)


@pytest.mark.hopper
def test_packed_documents_with_a_learned_bias():
    """Unlike most random functions, these are short enough to be written out for every score."""
    q, k, v = tensors("cuda", torch.bfloat16, 2, 1050, 1180, 4, 2, 128)
    documents, table = torch.arange(1180, device="cuda") // 400, torch.randn(4, 2300, device="cuda")
    functions = {
        "mask_mod": lambda b, h, i, j: (documents[i] == documents[j]) & (i > j),
        "score_mod": lambda s, b, h, i, j, table: s + table[h, i - j + 1180] - (i - j) / 300,
    }
    check_gradients(q, k, v, captured={"table": table}, **functions)
