"""Decoding with latent attention: 576 channels to a token, of which the first 512 are its value."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch

import tilewright as tw
from tilewright.bench.method import BEYOND_L2, new_run, replayed_seconds, require_close
from tilewright.bench.options import paged
from tilewright.bench.table import MICROSECONDS, OURS, Run, Suite, Table, length_label, number, timed_row
from tilewright.runtime.terminal import progress
from tilewright.runtime.timing import Work

SUITE: Suite = {"latent attention": {}}
DIM, V_DIM = 576, 512
SCALE = 192**-0.5  # as DeepSeek's


class Shape(NamedTuple):
    batch: int
    length: int
    heads: int
    queries: int = 1
    ragged: bool = False  # the lengths rise evenly, from next to nothing to twice `length`

    def __str__(self) -> str:
        name = f"{self.batch} x {length_label(self.length)}, {self.heads} heads"
        return name + f", {self.queries} queries" * (self.queries > 1) + ", ragged" * self.ragged


SHAPES = [
    Shape(64, 4096, 16),
    Shape(64, 4096, 16, ragged=True),
    Shape(64, 4096, 16, queries=4),
    Shape(64, 4096, 128),
    Shape(64, 4096, 128, queries=2),
    Shape(1, 4096, 16),
    Shape(1, 131072, 16),
]


def measure() -> Run:
    return new_run("latent") | {"cases": [_time(shape) for shape in progress(SHAPES, "Timing")]}


def tables(run: Run) -> Iterator[Table]:
    rows = []
    for case in run["cases"]:
        rows.append(timed_row(run, case["name"], case["seconds"], flops=case["flops"], bytes_moved=case["cache_bytes"]))
        for unit, amount in {"TB/s": case["cache_bytes"], "TFLOP/s": case["flops"]}.items():
            rows[-1].notes[unit] = number(amount / case["seconds"][OURS] / 1e12)
    yield Table("latent", "Latent attention over pages of 16 tokens", MICROSECONDS, rows, (OURS, "unpaged"))


def _time(shape: Shape) -> dict[str, Any]:
    batch, length, heads, queries, ragged = shape
    lengths = (2 * torch.arange(batch) + 1) * length // batch if ragged else torch.full((batch,), length)
    keys, last, lengths = int(lengths.sum()), int(lengths[-1]), lengths.int().cuda()
    cache_bytes, flops = keys * DIM * 2, 2 * keys * queries * heads * (DIM + V_DIM)
    attend = partial(tw.attention_cached, lengths=lengths, scale=SCALE, causal=True)
    contenders: dict[str, list[Work]] = defaultdict(list)
    for _ in range(max(BEYOND_L2 // cache_bytes, 2)):
        q = torch.randn(batch, queries, heads, DIM, device="cuda", dtype=torch.bfloat16)
        cache = torch.randn(batch, length * (1 + ragged), 1, DIM, device="cuda", dtype=torch.bfloat16)
        pages, _, table = paged(cache, cache)
        calls = {
            OURS: partial(attend, q, pages, pages[..., :V_DIM], block_table=table),
            "unpaged": partial(attend, q, cache, cache[..., :V_DIM]),
        }
        latent = cache[-1, :last, 0].float()
        expected = (q[-1, -1].float() @ latent.T * SCALE).softmax(1) @ latent[:, :V_DIM]
        for name, work in calls.items():
            require_close(name, work()[-1, -1], expected)
            contenders[name].append(work)
    return {"name": str(shape), "cache_bytes": cache_bytes, "flops": flops, "seconds": replayed_seconds(contenders)}
