"""Inputs and checks that the tests of every attention kernel share."""

import torch

import oracle
import tilewright as tw

VIEWS = {
    "fused": lambda q, k, v: torch.stack([q, k, v], 2).unbind(2),
    "heads first": lambda *qkv: [x.transpose(1, 2).contiguous().transpose(1, 2) for x in qkv],
    "v transposed": lambda q, k, v: (q, k, v.transpose(1, 3).contiguous().transpose(1, 3)),
    "off alignment": lambda q, k, v: (q, torch.cat([k.new_ones(1), k.flatten()])[1:].view(k.shape), v),
    "broadcast": lambda q, k, v: (q, k[:1].expand_as(k), v[:, :, :1].expand_as(v)),
}


def tensors(device, dtype, batch, queries, keys, heads=2, kv_heads=2, dim=64, v_dim=None):
    shapes = (queries, heads, dim), (keys, kv_heads, dim), (keys, kv_heads, v_dim or dim)
    return [torch.randn(batch, *shape, device=device, dtype=dtype) for shape in shapes]


def integers(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def paged(k, v, lengths, page_size):
    """The caches cut into shuffled pages. Table entries past a sequence's length name no page."""
    batch, capacity = k.shape[:2]
    table = torch.randperm(batch * capacity // page_size, device=k.device)
    k, v = (x.reshape(-1, page_size, *x.shape[2:])[table.argsort()] for x in (k, v))
    unused = torch.arange(0, capacity, page_size, device=k.device) >= lengths[:, None]
    return k, v, table.view(batch, -1).masked_fill(unused, -7).int()


def score_options(q):
    heads = q.shape[-2]
    slopes = torch.rand(heads, device=q.device) / 16
    return {"softcap": 2.0, "alibi_slopes": slopes, "sinks": torch.randn(heads, device=q.device)}


def check(q, k, v, config=None, **options):
    out, lse = tw.attention(q, k, v, **options, return_lse=True, config=config)
    oracle.assert_accurate(out, oracle.attention, q, k, v, **options)
    oracle.assert_lse_accurate(lse, q, k, v, **options)


def kernels_launched(work):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        work()
        torch.cuda.synchronize()
    names = [event.name for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    return [name for name in names if "FillFunctor" not in name]  # the tests' own poisoning of outputs
