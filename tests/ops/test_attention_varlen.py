import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import oracle
import tilewright as tw
from attention_cases import assert_reported, integers, naive_attention, paged, score_options, tensors


def bounds(lengths, device):
    return integers([0, *itertools.accumulate(lengths)], device)


def packed(x, lengths):
    return torch.cat([row[:length] for row, length in zip(x, lengths, strict=True)])


def check(q, k, v, queries, keys, page_size=None, hints=(None, None), **options):
    """q, k and v have a row for each sequence, of which so many `queries` and `keys` count."""
    cu_q, cu_k, table = bounds(queries, q.device), bounds(keys, q.device), None
    k_given, v_given = packed(k, keys), packed(v, keys)
    if page_size:
        unused = torch.arange(k.shape[1], device=k.device) >= cu_k.diff()[:, None]
        spoiled = (x.masked_fill(unused[..., None, None], torch.nan) for x in (k, v))
        k_given, v_given, table = paged(*spoiled, cu_k.diff(), page_size)
    out, lse = tw.attention_varlen(
        *(packed(q, queries), k_given, v_given, cu_q, cu_k),
        **{"max_seqlen_q": hints[0], "max_seqlen_k": hints[1], "block_table": table, "return_lse": True},
        **options,
    )

    def sequences(q, k, v):
        return [(q[[b], :n], k[[b], :m], v[[b], :m]) for b, (n, m) in enumerate(zip(queries, keys, strict=True))]

    def each_sequence(*qkv):
        return torch.cat([oracle.attention(*one, **options)[0] for one in sequences(*qkv)])

    oracle.assert_accurate(out, each_sequence, q, k, v)
    for part, one in zip(lse.split(queries, 1), sequences(q, k, v), strict=True):
        oracle.assert_lse_accurate(part[None], *one, **options)


@pytest.mark.parametrize("page_size", [None, 16])
def test_matches_the_oracle(attention_device, dtype, page_size):
    causal = (dtype == torch.float32) == bool(page_size) or dtype == torch.bfloat16
    q, k, v = tensors(attention_device, dtype, 6, 140, 192, heads=4)
    check(q, k, v, [140, 0, 1, 65, 30, 128], [140, 9, 192, 0, 17, 129], page_size, causal=causal)


@pytest.mark.parametrize("page_size", [None, 4, 32, 256])
def test_every_option(attention_device, page_size):
    q, k, v = tensors(attention_device, torch.float16, 3, 70, 256, heads=3, kv_heads=1, dim=96, v_dim=64)
    check(q, k, v, [70, 3, 41], [256, 100, 41], page_size, window=(90, 2), **score_options(q))


@pytest.mark.parametrize("hints", [(1, 1), (10**9, 10**9)])
def test_wrong_longest_lengths_change_nothing(device, hints):
    check(*tensors(device, torch.float16, 2, 70, 300), [70, 20], [300, 150], hints=hints, causal=True)


@pytest.mark.gpu
@pytest.mark.parametrize(("dim", "page_size"), [(64, None), (128, None), (128, 16), (256, 64)])
def test_more_tiles_than_the_card_takes_at_once(dim, page_size):
    queries = [1500, 1, 700, 129, 2048, 64, 333, 1025]
    keys = [1500, 2000, 1999, 129, 2048, 1, 2047, 1025]
    check(*tensors("cuda", torch.bfloat16, 8, 2048, 2048, 16, 4, dim), queries, keys, page_size, causal=True)


@pytest.mark.gpu
def test_one_chunk_against_a_long_paged_prefix():
    check(*tensors("cuda", torch.bfloat16, 2, 100, 8192, 4, 2, 128), [100, 77], [8191, 300], 16, causal=True)


@given(st.lists(st.tuples(st.integers(0, 140), st.integers(0, 160)), min_size=1, max_size=4))
def test_random_lengths(attention_device, lengths):
    torch.manual_seed(0)
    q, k, v = tensors(attention_device, torch.float16, len(lengths), 140, 160, heads=1, kv_heads=1, dim=32)
    check(q, k, v, *map(list, zip(*lengths, strict=True)), causal=True)


def test_80000_sequences(attention_device):
    if attention_device == "cpu":
        pytest.skip("only a GPU limits a grid")
    q, k, v = tensors(attention_device, torch.float16, 80_000, 3, 3, heads=1, kv_heads=1, dim=16)
    cu = bounds([3] * 80_000, q.device)
    out = tw.attention_varlen(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), cu, cu, causal=True)
    oracle.assert_accurate(out.view_as(q), oracle.attention, q, k, v, causal=True)


def test_sequences_never_touch_and_rows_after_the_last_are_zeros(attention_device):
    q, k, v = (x[0] for x in tensors(attention_device, torch.float16, 1, 200, 200))
    k[:30] = v[:30] = k[80:] = v[80:] = torch.nan
    cu, slopes = bounds([30, 50, 20], q.device).long(), torch.rand(3, 2, device=q.device)
    out, lse = tw.attention_varlen(q, k, v, cu, cu, alibi_slopes=slopes, return_lse=True)
    second = (x[None, 30:80] for x in (q, k, v))
    oracle.assert_accurate(out[None, 30:80], oracle.attention, *second, alibi_slopes=slopes[1])
    assert not out[100:].any()
    assert lse[:, 100:].isneginf().all()


def test_bounds_that_are_a_slice_of_longer_ones(attention_device):
    q, k, v = tensors(attention_device, torch.float16, 1, 300, 300)
    k[:, :140] = v[:, :140] = torch.nan
    sliced = integers([0, 140, 200, 290], q.device)[1:]
    out = tw.attention_varlen(q[0], k[0], v[0], sliced, sliced)
    oracle.assert_accurate(out[None], lambda *qkv: naive_attention(*qkv, [sliced.tolist()] * 2)[0], q, k, v)


def test_sequences_that_use_only_some_of_their_keys(attention_device):
    q, k, v = tensors(attention_device, torch.float16, 3, 40, 150)
    used, results = [150, 0, 77], []
    spoiled = [x.clone() for x in (k, v)]
    for b, count in enumerate(used):
        spoiled[0][b, count:] = spoiled[1][b, count:] = torch.nan
    leaves = [x.requires_grad_() for x in (q.clone(), *spoiled)]
    cu_q, d_out = bounds([40] * 3, q.device), torch.randn_like(q).flatten(0, 1)
    for keys, seqused_k in (([150] * 3, integers(used, q.device)), (used, None)):
        tensors_and_bounds = (
            leaves[0].flatten(0, 1),
            *(packed(x, keys) for x in leaves[1:]),
            cu_q,
            bounds(keys, q.device),
        )
        out = tw.attention_varlen(*tensors_and_bounds, seqused_k=seqused_k, causal=True, deterministic=True)
        results.append([out, *torch.autograd.grad(out, leaves, d_out)])
    assert all(map(torch.equal, *results))


def test_no_sequences(device):
    q, none = torch.ones(5, 2, 16, device=device, dtype=torch.float16), bounds([], device)
    assert not tw.attention_varlen(q, q, q, none, none).any()


@pytest.mark.parametrize("wild", [[0, 2**31 - 1, 5, 60], [-9, 70, -(2**31), 3], [50, 40, 30, 2**31 - 1]])
def test_kernels_stay_inside_the_tensors_whatever_the_bounds(attention_device, request, wild):
    if "reference" in request.node.name:
        pytest.skip("it refuses them")
    surrounded = torch.full((3, 400, 2, 64), torch.nan, device=attention_device, dtype=torch.float16)
    q, k, v = surrounded[:, 170:230].normal_()
    wild, sound = integers(wild, q.device), bounds([20] * 3, q.device)
    assert tw.attention_varlen(q, k, v, sound, wild).isfinite().all()
    assert_reported(q)
    tw.attention_varlen(q, k, v, wild, sound).cpu()  # which would report a stray access
    assert_reported(q)
    tw.attention_varlen(q, k, v, sound, sound, seqused_k=integers([20, 21, 0], q.device)).cpu()
    assert_reported(q)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": torch.zeros(1, 9, 2, 8)}, ValueError, r"q has shape \(1, 9, 2, 8\); it must be \(total, heads, dim\)"),
        ({"cu_seqlens_q": [0, 4, 9]}, TypeError, "cu_seqlens_q must be a torch.Tensor"),
        ({"cu_seqlens_k": torch.tensor([0, 9])}, ValueError, r"cu_seqlens_k has shape \(2,\); it must be \(bounds=3"),
        ({"cu_seqlens_q": torch.tensor([4, 5, 0])}, ValueError, "must never fall"),
        ({"cu_seqlens_k": torch.tensor([0, 4, 10])}, ValueError, "cu_seqlens_k holds 10; it must be from 0 to 9"),
        ({"max_seqlen_q": 4.0}, TypeError, "max_seqlen_q must be an int"),
        ({"block_table": torch.tensor([[0], [1]])}, ValueError, r"k has shape .* \(pages, page_size"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    q, cu = torch.zeros(9, 2, 8), torch.tensor([0, 4, 9])
    with pytest.raises(error, match=message):
        tw.attention_varlen(**{"q": q, "k": q, "v": q, "cu_seqlens_q": cu, "cu_seqlens_k": cu, **change})
