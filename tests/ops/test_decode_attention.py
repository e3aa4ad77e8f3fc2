import random

import pytest
import torch

import oracle
from tilewright.ops.attention.call import AttentionCall
from tilewright.ops.attention.decode import forward

pytestmark = [pytest.mark.gpu, pytest.mark.hopper]


def paged_call(lengths, heads, kv_heads, dim, dtype, width=None, **options):
    """Its pages are shuffled, and hold NaNs wherever no key is. Also each sequence's k and v."""
    width, counts = width or -(-max(lengths) // 16), [-(-length // 16) for length in lengths]
    cache = torch.full((2, sum(counts) + 1, 16, kv_heads, dim), torch.nan, device="cuda", dtype=dtype)
    table, sequences = torch.zeros(len(lengths), width, dtype=torch.int32), []
    for row, pages, length in zip(table, (torch.randperm(sum(counts)) + 1).split(counts), lengths, strict=True):
        row[: len(pages)] = pages
        sequences.append(torch.randn(2, length, kv_heads, dim, device="cuda", dtype=dtype))
        slots = (pages[:, None] * 16 + torch.arange(16)).flatten()[:length]
        cache.flatten(1, 2)[:, slots.cuda()] = sequences[-1]
    q = 3 * torch.randn(len(lengths), 1, heads, dim, device="cuda", dtype=dtype)
    paging = {"block_table": table.cuda(), "lengths": torch.tensor(lengths, dtype=torch.int32, device="cuda")}
    return AttentionCall(q=q, k=cache[0], v=cache[1], right=0, **paging, **options), sequences


def check(result, call, sequences, **options):
    def naive(dtype):
        each = zip(call.q.to(dtype), (kv.to(dtype) for kv in sequences), strict=True)
        return torch.cat(
            [oracle.attention(q[None], *kv[:, None], **options) if kv.numel() else 0 * q[None] for q, kv in each]
        )

    oracle.assert_within_twice(result, naive(torch.float64), naive(call.q.dtype))


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "dtype"),
    [
        (32, 8, 128, torch.bfloat16),
        (9, 3, 64, torch.float16),
        (32, 2, 128, torch.float16),
        (40, 40, 64, torch.bfloat16),
    ],
    ids=str,
)
def test_sequences_of_any_lengths_are_shared_out(heads, kv_heads, dim, dtype):
    draw, attention = random.Random(0), forward.for_decoder()
    many = [draw.choice([0, 1, 15, 16, 17, draw.randint(1, 700)]) for _ in range(70)]
    for lengths in ([1], [500], [9001], [256] * 16, [3, 20_000, 0, 0, 129], many):
        call, sequences = paged_call(lengths, heads, kv_heads, dim, dtype, scale=0.1)
        assert forward.suits(call)
        attention(*call)[0].fill_(torch.nan)
        check(result := attention(*call)[0], call, sequences, scale=0.1)
        assert all(torch.equal(result, attention(*call)[0]) for _ in range(20))  # a race would be rare


def test_a_block_takes_more_pages_than_its_warps_look_up_at_once():
    call, sequences = paged_call([70_000, 5, 70_001], 32, 8, 128, torch.bfloat16)
    check(forward.for_decoder()(*call)[0], call, sequences)


def test_short_sequences_in_a_wide_table_leave_blocks_idle():
    call, sequences = paged_call([20, 0, 33], 32, 8, 128, torch.bfloat16, width=512)
    check(forward.for_decoder()(*call)[0], call, sequences)


@pytest.mark.parametrize("lengths", [[0] * 5, [300] * 7 + [0] * 185, [0] * 100 + [17]], ids=len)
def test_spare_rows_get_zeros(lengths):
    call, sequences = paged_call(lengths, 32, 8, 128, torch.bfloat16, width=32)
    attention = forward.for_decoder()
    attention(*call)[0].fill_(torch.nan)
    check(result := attention(*call)[0], call, sequences)
    assert not result[call.lengths == 0].any()


@pytest.mark.parametrize("option", [{"softcap": 2.0}, {"left": 9}, {"sinks": torch.zeros(8)}], ids=str)
def test_it_leaves_an_option_that_it_lacks_to_another_kernel(option):
    assert not forward.suits(paged_call([40, 300], 8, 2, 64, torch.bfloat16, **option)[0])
