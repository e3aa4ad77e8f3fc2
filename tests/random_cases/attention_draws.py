"""The choices that the random cases of attention share."""

from typing import NamedTuple

import torch

import tilewright as tw
from attention_kernels import forced
from random_cases.case import FLOATS, HALVES
from tilewright.ops.attention.call import Variant
from tilewright.ops.attention.hopper import config as hopper_configs
from tilewright.ops.attention.hopper.config import Layout, padded
from tilewright.ops.attention.mma.config import d_head_for, grid
from tilewright.ops.attention.mma.rules import judge
from tilewright.runtime.device import gpu_of

USUAL_DIMS = (32, 64, 64, 64, 96, 128, 128, 192, 256)
ODD_DIMS = (7, 16, 20, 24, 40, 72, 80, 111, 136)
FP8 = torch.float8_e4m3fn
KERNELS = ("hopper", "general", "mma", "pinned hopper", "chosen", "pinned mma")
UNPINNED = ("hopper", "general", "chosen", "mma")


class Problem(NamedTuple):
    dtype: torch.dtype
    batch: int
    queries: int
    keys: int
    heads: int
    kv_heads: int
    dim: int
    v_dim: int

    def tensors(self, case, batch=None):
        sides = (self.queries, self.heads, self.dim), *((self.keys, self.kv_heads, d) for d in (self.dim, self.v_dim))
        return [case.floats((batch or self.batch, *side), self.dtype) for side in sides]


def problem(case, kernel, decoding=0.15, long=0.15):
    """`decoding` is the chance of so few queries that they fill no tile, and `long` of keys enough to be split."""
    dtype = case.dtype(FLOATS if kernel in ("general", "chosen") else HALVES)
    dims = USUAL_DIMS if case.chance(0.7) else ODD_DIMS
    dim = case.fixed.choice(dims)
    v_dim = case.fixed.choice(dims) if case.chance(0.2) else dim
    group = case.fixed.choice(case.most([1, 1, 2, 3, 4, 7], [1, 2, 3]))
    size = case.length if case.tidy and dim % 16 == v_dim % 16 == 0 else case.size
    few, many = case.chance(decoding), case.chance(long)
    queries = size(1, 16 // group) if few else size(17, case.most(80 if many else 400, 40))
    keys = size(*case.most((2048, 2600), (513, 530))) if many else size(1, case.most(500, 100))
    batch, kv_heads = size(1, case.most(2 if many else 4, 2)), size(1, case.most(2 if many else 3, 1 if many else 2))
    return Problem(dtype, batch, queries, keys, group * kv_heads, kv_heads, dim, v_dim)


def config(case, kernel, problem, page_size=0):
    """The one to pin, if any. The case takes that kernel from here on."""
    gpu = gpu_of(case.device)
    if "hopper" in kernel and case.chance(0.6):  # with few blocks, each goes through many tiles
        case.patches.enter_context(tw.reserve_sms(gpu.sm_count - case.free.randint(1, 9)))
    if kernel in ("hopper", "mma", "general") and case.device.type == "cuda":
        case.patches.enter_context(forced(kernel))
    if kernel == "pinned hopper" and not 0 < page_size < 16:
        variant = padded(Variant(problem.dtype, problem.dim, problem.v_dim))
        pinned = case.fixed.choice([config for config in hopper_configs.ALL if not Layout(config, variant).misfit()])
        return pinned if gpu.is_hopper else None
    if kernel.startswith("pinned"):
        configs = grid((problem.dtype,), d_head_for(max(problem.dim, problem.v_dim)))
        return case.fixed.choice([config for config in configs if judge(config, gpu).kind == "kept"])
    return None


def options(case, problem, mask_columns=None, plain=False):
    """The scores stay within a few units of each other, or weights would underflow and PyTorch be no yardstick."""
    free, longest = case.free, max(problem.queries, problem.keys)
    drawn = {"causal": case.chance(0.5), "scale": free.choice([None, free.uniform(0.3, 1.5) * problem.dim**-0.5])}
    if case.chance(0.35):
        drawn["window"] = tuple(case.length(0, longest) if case.chance(0.7) else None for _ in "lr")
    if case.chance(0.25):
        drawn["sinks"] = case.floats([problem.heads], case.fixed.choice([problem.dtype, torch.float32]))
    if plain:
        return drawn
    if case.chance(0.25):
        drawn["softcap"] = free.uniform(1, 30)
    if case.chance(0.25):
        shape = (problem.batch, problem.heads) if case.chance(0.5) else (problem.heads,)
        drawn["alibi_slopes"] = case.place(torch.rand(shape) * 2 / longest)
    if case.chance(0.3) and mask_columns is not None:
        whole = (problem.batch, problem.heads, problem.queries)
        values = torch.randn(*(free.choice([1, size]) for size in whole), mask_columns)
        dtype = case.fixed.choice([torch.bool, problem.dtype, torch.float32])
        mask = values > -0.5 if dtype == torch.bool else values.masked_fill(values < -1, -torch.inf).to(dtype)
        drawn["mask"] = case.place(mask)
    return drawn


def bounds(case, sequences, total):
    """Some sequences may be empty, and some rows may lie before the first or after the last."""
    cuts = sorted(case.length(0, total) for _ in range(sequences + 1))
    return [case.free.choice([cuts[0], 0, 0]), *cuts[1:-1], case.free.choice([cuts[-1], total, total])]


def pages(case, caches, lengths, page_size):
    """The caches cut into shuffled pages, with some to spare, and the table. Its unused entries name no page."""
    batch, capacity = caches[0].shape[:2]
    count = batch * capacity // page_size
    table = torch.randperm(count + 2)[:count]
    pools = [torch.full((count + 2, page_size, *x.shape[2:]), torch.nan, dtype=x.dtype) for x in caches]
    for pool, cache in zip(pools, caches, strict=True):
        pool[table] = cache.reshape(count, *pool.shape[1:])
    unused = torch.arange(0, capacity, page_size) >= torch.tensor(lengths)[:, None]
    return pools, table.view(batch, -1).masked_fill(unused, -7)


def in_fp8(case, caches):
    """The keys and values as stored, some of them saturated; the numbers that those stand for; and the scales."""
    scales = {name: case.free.choice([1.0, 0.006, case.free.uniform(0.01, 0.2)]) for name in ("k_scale", "v_scale")}
    stored = [(x.float() / scale).clamp(-448, 448).to(FP8) for x, scale in zip(caches, scales.values(), strict=True)]
    return stored, [x.double() * scale for x, scale in zip(stored, scales.values(), strict=True)], scales
