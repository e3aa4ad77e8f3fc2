"""One query for each sequence against its KV cache, as in decoding."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

import tilewright as tw
from tilewright.bench.attention import peers, require_correct
from tilewright.bench.method import BEYOND_L2, new_run, replayed_seconds
from tilewright.bench.options import paged
from tilewright.bench.table import MICROSECONDS, OURS, Run, Suite, Table, length_label, timed_row
from tilewright.ops.cache.layout import FP8
from tilewright.runtime.terminal import progress
from tilewright.runtime.timing import Work

SUITE: Suite = {"cached attention": {}}
HEADS, KV_HEADS, DIM = 32, 8, 128
SHAPES = [(1, 4096), (1, 32768), (1, 131072), (16, 4096), (64, 4096)]  # batch, length


def measure() -> Run:
    return new_run("cached") | {"cases": [_time(batch, length) for batch, length in progress(SHAPES, "Timing")]}


def tables(run: Run) -> Iterator[Table]:
    rows = []
    for case in run["cases"]:
        name = f"{case['batch']} x {length_label(case['length'])}"
        rows.append(timed_row(run, name, case["seconds"], bytes_moved=case["cache_bytes"]))
    yield Table("cached", "Attention over a KV cache", MICROSECONDS, rows, (OURS, "paged", "FP8", "FP8, paged"))


def _time(batch: int, length: int) -> dict[str, Any]:
    cache_bytes = 2 * batch * length * KV_HEADS * DIM * 2
    lengths = torch.full((batch,), length, dtype=torch.int32, device="cuda")
    contenders: dict[str, list[Work]] = defaultdict(list)
    for _ in range(max(BEYOND_L2 // cache_bytes, 2)):
        q = torch.randn(batch, 1, HEADS, DIM, device="cuda", dtype=torch.bfloat16)
        fp8 = torch.randn(2, batch, length, KV_HEADS, DIM, device="cuda", dtype=torch.bfloat16).to(FP8)
        k, v = fp8.bfloat16()  # the same numbers, so that all have one right answer
        k_pages, v_pages, table = paged(k, v)
        calls: dict[str, Work] = {
            OURS: partial(tw.attention_cached, q, k, v, lengths),
            "paged": partial(tw.attention_cached, q, k_pages, v_pages, lengths, block_table=table),
            "FP8": partial(tw.attention_cached, q, fp8[0], fp8[1], lengths),
            "FP8, paged": partial(tw.attention_cached, q, k_pages.to(FP8), v_pages.to(FP8), lengths, block_table=table),
            **dict(peers(q, k, v, causal=False)),
        }
        for name, work in calls.items():
            require_correct(name, work(), q, k, v, causal=False)
            contenders[name].append(work)
    return {"batch": batch, "length": length, "cache_bytes": cache_bytes, "seconds": replayed_seconds(contenders)}
