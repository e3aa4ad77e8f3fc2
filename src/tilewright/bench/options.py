"""What each option of attention costs, and how it fares on shapes that do not fill the card."""

import itertools
import random
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch

import tilewright as tw
from tilewright.bench.attention import HIDDEN, TOKENS, peers, require_correct
from tilewright.bench.method import new_run, replayed_seconds
from tilewright.bench.table import MICROSECONDS, OURS, Row, Run, Suite, Table, roofline, timed_row
from tilewright.runtime import timing
from tilewright.runtime.timing import Work

SUITE: Suite = {"attention's options": {}}
DIM, PAGE_SIZE, WINDOW = 128, 16, 1024
HEADS = HIDDEN // DIM
LAUNCHES = 10  # in a graph
# (batch, queries, keys, heads, kv_heads, causal)
SMALL = [(1, queries, 32768, 32, 8, False) for queries in (16, 64, 256)]
SMALL += [(1, length, length, heads, heads, True) for length, heads in ((512, 8), (2048, 4), (2048, 16))]


class Pair(NamedTuple):
    name: str
    ours: Work
    pairs: float  # of a query and a key that it sees, in one head
    plain: Work  # the dense call that it is held against
    plain_pairs: float


def measure() -> Run:
    return new_run("options") | {"options": list(_costs()), "small_shapes": list(_small_shapes())}


def tables(run: Run) -> Iterator[Table]:
    rows = [
        Row(
            cost["case"],
            {"with": cost["tflops"], "without": cost["plain_tflops"]},
            roofline(run, 1, flops=1e12),
            {"Time without / with": f"{cost['speedup']:.2f}"},
        )
        for cost in run["options"]
    ]
    yield Table("options", "Attention with each option", "TFLOP/s", rows, ("with",))
    name = "{queries:,} x {keys:,}, heads {heads} / {kv_heads}"
    rows = [
        timed_row(run, name.format(**case), case["seconds"], flops=case["flops"], bytes_moved=case["bytes_moved"])
        for case in run["small_shapes"]
    ]
    yield Table("small-shapes", "Attention that does not fill the card", MICROSECONDS, rows)


def _costs() -> Iterator[dict[str, Any]]:
    """TFLOP/s of useful work, with the option and without."""
    for pair in itertools.chain(_ragged(), _paged(), _windowed(), _changed_scores()):
        seconds = timing.gpu_seconds({"ours": pair.ours, "plain": pair.plain})
        rates = {"tflops": pair.pairs / seconds["ours"], "plain_tflops": pair.plain_pairs / seconds["plain"]}
        yield {
            "case": pair.name,
            **{name: 4 * HIDDEN * rate / 1e12 for name, rate in rates.items()},
            "speedup": seconds["plain"] / seconds["ours"],
        }


def _small_shapes() -> Iterator[dict[str, Any]]:
    for batch, queries, keys, heads, kv_heads, causal in SMALL:
        q, k, v = _random(batch, queries, heads), _random(batch, keys, kv_heads), _random(batch, keys, kv_heads)
        contenders: dict[str, Work] = {OURS: partial(tw.attention, q, k, v, causal=causal)}
        contenders.update(peers(q, k, v, causal))
        for name, work in contenders.items():
            require_correct(name, work(), q, k, v, causal)
        seconds = replayed_seconds({name: [work] * LAUNCHES for name, work in contenders.items()})
        flops = 4 * q.numel() * keys / (2 if causal else 1)
        shape = {"queries": queries, "keys": keys, "heads": heads, "kv_heads": kv_heads}
        yield shape | {"flops": flops, "bytes_moved": 2 * (q.nbytes + k.nbytes), "seconds": seconds}


def paged(k: torch.Tensor, v: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The same keys and values on shuffled pages, and their table."""
    table = torch.randperm(k.shape[0] * k.shape[1] // PAGE_SIZE, device=k.device)
    k_pages, v_pages = (x.view(-1, PAGE_SIZE, *x.shape[2:])[table.argsort()] for x in (k, v))
    return k_pages, v_pages, table.view(k.shape[0], -1).int()


def _ragged() -> Iterator[Pair]:
    """Lengths are uniform from 1 to twice the dense one."""
    for length, causal in itertools.product((1024, 4096), (False, True)):
        q, k, v = (_random(2 * TOKENS // length, length) for _ in range(3))
        lengths: list[int] = []
        draw = random.Random(0)
        while (left := 2 * TOKENS - sum(lengths)) > 0:
            lengths.append(min(draw.randint(1, 2 * length), left))
        bounds = _integers([0, *itertools.accumulate(lengths)])
        flat = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
        ours = partial(tw.attention_varlen, *flat, bounds, bounds, causal=causal)
        last_out, last_q, last_k, last_v = (x[None, -lengths[-1] :] for x in (ours(), *flat))
        require_correct("varlen", last_out, last_q, last_k, last_v, causal)
        share = 0.5 if causal else 1
        name = f"ragged, {'causal' if causal else 'full'}, mean length {length:,}"
        plain = partial(tw.attention, q, k, v, causal=causal)
        yield Pair(name, ours, share * sum(n * n for n in lengths), plain, share * len(q) * length**2)


def _paged() -> Iterator[Pair]:
    for batch, queries, keys in ((4, 4096, 4096), (8, 1024, 8192)):
        q, k, v = _random(batch, queries), _random(batch, keys), _random(batch, keys)
        k_pages, v_pages, table = paged(k, v)
        ours = partial(
            tw.attention_cached, q, k_pages, v_pages, _integers([keys] * batch), block_table=table, causal=True
        )
        require_correct("paged", ours(), q, k, v, causal=True)
        pairs = batch * queries * (keys - queries / 2)
        name = f"pages of {PAGE_SIZE}, causal, {queries:,} queries of {keys:,}"
        yield Pair(name, ours, pairs, partial(tw.attention, q, k, v, causal=True), pairs)


def _windowed() -> Iterator[Pair]:
    q, k, v = (_random(1, TOKENS) for _ in range(3))
    plain = partial(tw.attention, q, k, v, causal=True)
    name = f"window of {WINDOW:,} over {TOKENS:,}"
    yield Pair(name, partial(plain, window=(WINDOW - 1, 0)), WINDOW * (TOKENS - WINDOW / 2), plain, TOKENS**2 / 2)


def _changed_scores() -> Iterator[Pair]:
    batch, length = 4, 4096
    q, k, v = (_random(batch, length) for _ in range(3))
    plain = partial(tw.attention, q, k, v, causal=True)
    noise = torch.randn(length, length, device="cuda")
    options: dict[str, dict[str, Any]] = {
        "softcap": {"softcap": 50.0},
        "ALiBi": {"alibi_slopes": 0.5 ** torch.linspace(0.5, 8, HEADS, device="cuda")},
        "sinks": {"sinks": noise[0, :HEADS]},
        "padding mask": {"mask": noise[:batch, None, None] > -1},
        "boolean mask": {"mask": noise > -1},
        "additive mask": {"mask": noise.bfloat16()},
    }
    pairs = batch * length**2 / 2
    for name, option in options.items():
        yield Pair(f"{name}, causal, {length:,}", partial(plain, **option), pairs, plain, pairs)


def _random(batch: int, length: int, heads: int = HEADS) -> torch.Tensor:
    return torch.randn(batch, length, heads, DIM, device="cuda", dtype=torch.bfloat16)


def _integers(values: list[int]) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.int32, device="cuda")
