"""Heads wider than 256, and latent attention, whose values are a view of its keys."""

from itertools import accumulate

import pytest
import torch

import oracle
import tilewright as tw
from attention_cases import assert_reported, check, check_gradients, integers, kernels_launched, paged, tensors
from latent_calls import store_call
from tilewright.ops.attention.latent.store import STORE_LATENT


def latents(device, dtype, queries, heads, lengths, capacity, page_size=None):
    """q, the latent of each sequence, the cache and its keywords. The cache's unused slots hold NaN."""
    q, latent, _ = tensors(device, dtype, len(lengths), queries, capacity, heads, kv_heads=1, dim=576, v_dim=1)
    on_device = integers(lengths, device)
    cache = latent.masked_fill(
        (torch.arange(capacity, device=device) >= on_device[:, None])[..., None, None], torch.nan
    )
    cache, _, table = paged(cache, cache, on_device, page_size) if page_size else (cache, None, None)
    return q, latent, cache, {"lengths": on_device, "block_table": table}


def assert_right(out, lse, q, latent, lengths, **options):
    for b, length in enumerate(lengths):
        inputs = q[b][None], latent[[b], :length], latent[[b], :length, :, :512]
        oracle.assert_accurate(out[b][None], oracle.attention, *inputs, **options)
        oracle.assert_lse_accurate(lse[b][None], *inputs, **options)


def check_cached(device, dtype, queries, heads, lengths, capacity, page_size=None, **options):
    q, latent, cache, where = latents(device, dtype, queries, heads, lengths, capacity, page_size)
    out, lse = tw.attention_cached(q, cache, cache[..., :512], **where, return_lse=True, **options)
    assert_right(out, lse, q, latent, lengths, **options)


@pytest.mark.parametrize(("dim", "queries", "keys"), [(512, 1, 600), (512, 20, 40), (540, 3, 40)])
def test_wide_heads(device, dim, queries, keys):
    q, k, v = tensors(device, torch.float16, 1, queries, keys, heads=4, kv_heads=1, dim=dim, v_dim=512)
    check(q, k, v, causal=True)


def test_wide_heads_have_gradients(device):
    check_gradients(*tensors(device, torch.float16, 1, 20, 40, heads=4, kv_heads=1, dim=512), causal=True)


def test_a_latent_on_any_card(device):
    check_cached(device, torch.float16, 2, 4, [70, 0, 33], 80, page_size=8, causal=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float8_e4m3fn], ids=str)
def test_a_latent_is_written_alone(device, dtype):
    q, latent, _ = tensors(device, torch.float16, 2, 1, 5, heads=4, kv_heads=1, dim=576)
    cache, table = torch.full((3, 16, 1, 576), torch.nan, device=device).to(dtype), integers([[2], [0]], device)
    tw.append_to_cache(cache, None, latent, None, 0, block_table=table)
    out = tw.attention_cached(q, cache, cache[..., :512], integers([5, 5], device), block_table=table)
    stored = latent.to(dtype).half()
    oracle.assert_accurate(out, oracle.attention, q, stored, stored[..., :512])
    with pytest.raises(TypeError, match="v_cache and v go together"):
        tw.append_to_cache(cache, None, latent, latent[..., :512], 0, block_table=table)


@pytest.mark.parametrize(("rank", "tail", "interleaved"), [(512, 64, True), (24, 6, False)])
def test_a_model_norms_rotates_and_stores_its_latent(device, rank, tail, interleaved):
    call = store_call(device, torch.float16, rank, tail, interleaved)
    pages, q, wide_q, latent, norm, positions, _, cos, sin = (x.clone() for x in call[:9])
    STORE_LATENT(*call)
    stored, rotation, kept = call[0].flatten(0, 2), (cos, sin, positions, interleaved), [0, 2, 3]
    tails = torch.cat([call[2][..., rank:], call[1][2:, :, 8:]])
    oracle.assert_accurate(tails, oracle.rope, q[..., 8:], *rotation)
    oracle.assert_accurate(stored[[7, 0, 2], :rank], oracle.rms_norm, latent[kept, :rank], norm)
    oracle.assert_accurate(
        stored[[7, 0, 2], rank:], lambda x: oracle.rope(x, *rotation)[kept, 0], latent[:, None, rank:]
    )
    assert torch.equal(stored[[1, 3, 4, 5, 6]], pages.flatten(0, 2)[[1, 3, 4, 5, 6]])
    assert torch.equal(call[1][..., :8], q[..., :8])
    assert torch.equal(call[2][..., :rank], wide_q[..., :rank])


@pytest.mark.gpu
@pytest.mark.hopper
class TestHopper:
    @pytest.mark.parametrize(
        ("dtype", "queries", "heads", "lengths", "capacity", "page_size", "window"),
        [
            (torch.bfloat16, 1, 16, [4096, 1, 0, 1777], 4096, 16, None),
            (torch.bfloat16, 1, 128, [513, 64, 1000] * 23, 1024, 16, None),
            (torch.bfloat16, 1, 16, [130, 0, 4000, 1] + [257] * 40, 4096, 16, None),
            (torch.bfloat16, 2, 128, [3000, 70, 900], 3072, 16, None),
            (torch.float16, 4, 20, [2, 65, 130, 700], 768, 64, None),
            (torch.bfloat16, 3, 32, [200, 3, 129], 201, None, None),
            (torch.float16, 2, 72, [900, 301], 1024, 256, (300, 0)),
        ],
    )
    def test_decoding(self, dtype, queries, heads, lengths, capacity, page_size, window):
        check_cached("cuda", dtype, queries, heads, lengths, capacity, page_size, causal=True, window=window)

    def test_packed_chunks(self):
        queries, lengths = [37, 0, 1, 150], [37, 9, 500, 333]
        _, latent, cache, where = latents("cuda", torch.bfloat16, 1, 16, lengths, 512, 16)
        q = torch.randn(sum(queries), 16, 576, device="cuda", dtype=torch.bfloat16)
        bounds = [integers([0, *accumulate(counts)], "cuda") for counts in (queries, lengths)]
        out, lse = tw.attention_varlen(
            q, cache, cache[..., :512], *bounds, block_table=where["block_table"], causal=True, return_lse=True
        )
        assert_right(out.split(queries), lse.split(queries, 1), q.split(queries), latent, lengths, causal=True)

    def test_scores_that_keep_growing(self):
        q, latent, cache, where = latents("cuda", torch.bfloat16, 1, 128, [1024] * 67, 1024, 16)
        latent[..., 575] = torch.arange(1024, device="cuda")[:, None] / 2
        tw.append_to_cache(cache, None, latent, None, 0, block_table=where["block_table"])
        out, lse = tw.attention_cached(q, cache, cache[..., :512], **where, causal=True, return_lse=True)
        assert_right(out, lse, q, latent, [1024] * 3, causal=True)

    def test_a_graph_follows_the_lengths(self):
        q, latent, cache, where = latents("cuda", torch.bfloat16, 1, 16, [4096] * 4, 4096, 16)

        def attend():
            return tw.attention_cached(q, cache, cache[..., :512], **where, causal=True, return_lse=True)

        assert kernels_launched(attend) == ["latent_attention", "merge_splits"]
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out, lse = attend()
        for lengths in ([4096, 5, 0, 2049], [1, 3000, 64, 65]):
            where["lengths"].copy_(integers(lengths, "cuda"))
            graph.replay()
            assert_right(out, lse, q, latent, lengths, causal=True)

    def test_values_that_only_lie_like_a_view(self):
        q, latent, cache, where = latents("cuda", torch.bfloat16, 3, 32, [201], 201)
        for values in (cache, torch.randn_like(cache)):
            out = tw.attention_cached(q, cache, values[..., :512], **where, causal=True)
            oracle.assert_accurate(out, oracle.attention, q, latent, values[..., :512], causal=True)

    def test_it_stays_inside_the_cache_whatever_the_indices(self):
        q, _, cache, where = latents("cuda", torch.bfloat16, 1, 16, [4096] * 4, 4096, 16)
        where["block_table"][:] = integers([[2**31 - 1], [-(2**31)], [len(cache)], [-1]], "cuda")
        where["lengths"][:2] = integers([2**31 - 1, -5], "cuda")
        assert not tw.attention_cached(q, cache, cache[..., :512], **where, causal=True).any()
        assert_reported(q)
