"""Two ranks on the CPU compare results and gradients on DTensors with those on whole tensors."""

import functools
import os
import sys
from datetime import timedelta

os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}

import torch
import torch._dynamo  # DTensor needs it, and the ranks then share one import
import torch.distributed as dist
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

import tilewright as tw
from tilewright.compat.sdpa import scaled_dot_product_attention

SDPA = functools.partial(scaled_dot_product_attention, enable_gqa=True)
CAUSAL = functools.partial(SDPA, is_causal=True)
WHOLE, Q, KV = Replicate(), (3, 4, 6, 8), (3, 2, 6, 8)
CASES = [  # the op, the inputs' shapes and placements, and the result's placement
    (CAUSAL, [(Q, Shard(0)), (KV, Shard(0)), (KV, Shard(0))], Shard(0)),
    (CAUSAL, [(Q, Shard(1)), (KV, Shard(1)), (KV, WHOLE)], Shard(1)),
    (SDPA, [(Q, Shard(1)), ((3, 1, 6, 8), WHOLE), ((3, 1, 6, 8), WHOLE), ((6, 6), WHOLE)], Shard(1)),
    (SDPA, [((1, 6, 6, 8), Shard(1)), ((1, 3, 6, 8), WHOLE), ((1, 3, 6, 8), WHOLE)], WHOLE),
    (CAUSAL, [(Q, Shard(2)), (KV, Shard(2)), (KV, Shard(2))], WHOLE),
    (SDPA, [((1, 4, 6, 8), Shard(1)), (KV, Shard(1)), (KV, Shard(1))], Shard(1)),
    (tw.rms_norm, [((2, 5, 8), Shard(0)), ((8,), WHOLE)], Shard(0)),
    (
        lambda x, w, r: sum(tw.rms_norm(x, w, residual=r)),
        [((2, 5, 8), Shard(1)), ((8,), WHOLE), ((2, 5, 8), WHOLE)],
        Shard(1),
    ),
    (tw.rms_norm, [((2, 5, 8), Shard(2)), ((8,), Shard(0))], WHOLE),
]


def compare(rank):
    dist.init_process_group("gloo", f"file://{sys.argv[1]}", timedelta(seconds=60), world_size=2, rank=rank)
    mesh = init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    for op, inputs, placement in CASES:
        whole = [torch.randn(shape, requires_grad=True) for shape, _ in inputs]
        sharded = [distribute_tensor(x, mesh, [each]) for x, (_, each) in zip(whole, inputs, strict=True)]
        out, expected = op(*sharded), op(*whole)
        assert (out.placements, out.shape, out.stride()) == ((placement,), expected.shape, expected.stride())
        gradients = torch.autograd.grad(out.full_tensor().sin().sum(), sharded)
        torch.testing.assert_close(
            [x.full_tensor() for x in (out, *gradients)], [expected, *torch.autograd.grad(expected.sin().sum(), whole)]
        )
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(compare, nprocs=2, start_method="fork")
