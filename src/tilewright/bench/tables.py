"""Lays each benchmark's run out as tables, beside the roofline of the card that it ran on."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from tilewright import planner
from tilewright.bench.table import MICROSECONDS, OURS, Row, Run, Table

_SPELLINGS = {"cudnn": "cuDNN", "transformers": "transformers, eager"}


def tables(runs: Sequence[Run]) -> list[Table]:
    """Those of one name are joined."""
    if len(devices := {run["device"] for run in runs}) > 1:
        raise ValueError(f"the runs are from several devices: {', '.join(sorted(devices))}")
    joined: dict[str, Table] = {}
    for table in (table for run in runs for table in _LAYOUTS[run["benchmark"]](run)):
        first = joined.setdefault(table.name, table)
        if first.title != table.title:
            raise ValueError(f"one table cannot hold both {first.title!r} and {table.title!r}")
        if first is not table:
            first.rows += table.rows
    return list(joined.values())


def _attention(run: Run) -> Iterator[Table]:
    if (run["dtype"], run["spread"]) != ("bfloat16", 1):
        logits = f"{run['dtype']}, deviation {run['spread']:g}, "
        yield from _paces(run, "attention-logits", "Attention forward on other logits", logits)
        return
    yield from _paces(run, "attention", "Attention forward")
    extra = {"Bytes beyond the output": f"{max(case['extra_bytes'] for case in run['cases']):,}"}
    row = Row("A repeated call", _scaled(run["host_microseconds"], 1), notes=extra)
    yield Table("attention-host", "Attention's host time", MICROSECONDS, [row])


def _backward(run: Run) -> Iterator[Table]:
    return _paces(run, "backward", f"Attention backward, {run['dtype']}")


def _paces(run: Run, name: str, title: str, prefix: str = "") -> Iterator[Table]:
    for pace, suffix in (("burst", ""), ("sustained", "-sustained")):
        rows = [
            Row(
                f"{prefix}dim {case['dim']}, {'causal' if case['causal'] else 'full'}, {_length(case['length'])}",
                _scaled(case[f"{pace}_tflops"], 1),
                _most(run, case["flops"] / 1e12, case),
            )
            for case in run["cases"]
            if f"{pace}_tflops" in case
        ]
        if rows:
            yield Table(name + suffix, f"{title}, {pace}", "TFLOP/s", rows, (OURS, "deterministic"))


def _options(run: Run) -> Iterator[Table]:
    rows = [
        Row(
            cost["case"],
            {"with": cost["tflops"], "without": cost["plain_tflops"]},
            _most(run, 1, {"flops": 1e12}),
            {"Time without / with": f"{cost['speedup']:.2f}"},
        )
        for cost in run["options"]
    ]
    yield Table("options", "Attention with each option", "TFLOP/s", rows, ("with",))
    rows = [
        _timed(run, "{queries:,} x {keys:,}, heads {heads} / {kv_heads}".format(**shape), shape)
        for shape in run["small_shapes"]
    ]
    yield Table("small-shapes", "Attention that does not fill the card", MICROSECONDS, rows)


def _cached(run: Run) -> Iterator[Table]:
    rows = [
        _timed(run, f"{case['batch']} x {_length(case['length'])}", case | {"bytes_moved": case["cache_bytes"]})
        for case in run["cases"]
    ]
    yield Table("cached", "Attention over a KV cache", MICROSECONDS, rows, (OURS, "paged"))


def _ablation(run: Run) -> Iterator[Table]:
    rows = [
        Row(
            step["change"],
            {OURS: step["tflops"], "flash": run["flash_tflops"]},
            _most(run, 1, {"flops": 1e12}),
            {"Registers": str(step["registers"]), "Bytes spilled": str(step["spill_bytes"])},
        )
        for step in run["steps"]
    ]
    yield Table("ablation", "The mma kernel, one change at a time", "TFLOP/s", rows)


def _deformable(run: Run) -> Iterator[Table]:
    rows = [
        _timed(run, f"{shape}, {way}", {"seconds": seconds[way], "bytes_moved": run["bytes_moved"][shape][way]})
        for way in ("forward", "backward")
        for shape, seconds in run["seconds"].items()
    ]
    yield Table("deformable", "Deformable attention", MICROSECONDS, rows, (OURS, "tilewright, TMA forward"))


def _tma(run: Run) -> Iterator[Table]:
    rates = _scaled(run["bytes_per_second"], 1e-12)
    peers = {
        "tma.copy": "torch copy",
        "tma.transpose": "torch transposing copy",
        "tma.gather_tiles": "torch tiling copy",
        "tma.broadcast, multicast": "torch broadcast",
        "tma.broadcast, plain loads": "torch broadcast",
        "tma.reduce": "torch add_",
    }
    rows = [
        Row(name, {OURS: rates[name], "torch": rates[peer]}, _most(run, 1, {"bytes_moved": 1e12}))
        for name, peer in peers.items()
    ]
    yield Table("tma", "TMA operations on 512 MB", "TB/s", rows)


def _ops(run: Run) -> Iterator[Table]:
    titles = {"gemv": "GEMV", "rows": "Row ops", "sampling": "Sampling", "reductions": "Reductions and sorting"}
    for group, title in titles.items():
        rows = [_timed(run, case["case"], case) for case in run["cases"] if case["group"] == group]
        yield Table(group, title, MICROSECONDS, rows)


def _decode(run: Run) -> Iterator[Table]:
    for result in run["models"]:
        rates = dict(result["tokens_per_second"])
        if prefill := rates.pop("prefill", None):
            limit = _most(run, 1, {"flops": result["flops_per_token"]})
            row = Row(f"{result['model']}, {result['prefill']:,} tokens", {OURS: prefill}, limit)
            yield Table("prefill", "Reading a prompt", "tokens/s", [row])
        step = {"flops": result["batch"] * result["flops_per_token"], "bytes_moved": result["bytes_per_step"]}
        row = Row(
            f"{result['model']}, {result['dtype']}, batch {result['batch']}",
            _scaled(rates, 1),
            _most(run, result["batch"], step),
        )
        yield Table("decode", "Decoding", "tokens/s", [row], ("greedy", "sampled"))


def _serve(run: Run) -> Iterator[Table]:
    row = Row(f"{run['model']}, {run['clients']} clients", run["tokens_per_second"])
    yield Table("serve", f"The server's throughput, {run['dtype']}", "tokens/s", [row], ("served",))
    rows = [Row(name.replace("_", " "), _scaled(seconds, 1e3)) for name, seconds in run["seconds"].items()]
    yield Table("serve-latency", "The server's latency", "ms", rows, ("median", "p99"))


def _timed(run: Run, name: str, case: Mapping[str, Any]) -> Row:
    least = _least_seconds(run, case)
    return Row(name, _scaled(case["seconds"], 1e6), least and least * 1e6)


def _most(run: Run, amount: float, work: Mapping[str, Any]) -> float | None:
    """How much a second the card could do, if `amount` takes this work."""
    least = _least_seconds(run, work)
    return least and amount / least


def _least_seconds(run: Run, work: Mapping[str, Any]) -> float | None:
    flops, gpu = work.get("flops", 0), run["gpu"]
    if gpu is None or (flops and gpu["tensor_flops"] is None):
        return None
    card = planner.Gpu(
        **gpu | {"capability": tuple(gpu["capability"]), "tensor_flops": gpu["tensor_flops"] or math.inf}
    )
    return planner.roofline(card, flops=flops, bytes_moved=work.get("bytes_moved", 0)).seconds


def _scaled(values: Mapping[str, float], factor: float) -> dict[str, float]:
    return {_SPELLINGS.get(name, name): value * factor for name, value in values.items()}


def _length(tokens: int) -> str:
    return f"{tokens:,}" if tokens % 1024 else f"{tokens // 1024}k"


_LAYOUTS: dict[str, Callable[[Run], Iterator[Table]]] = {
    "attention": _attention,
    "backward": _backward,
    "options": _options,
    "cached": _cached,
    "ablation": _ablation,
    "deformable": _deformable,
    "tma": _tma,
    "ops": _ops,
    "decode": _decode,
    "serve": _serve,
}
