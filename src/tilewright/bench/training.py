"""Attention as models train with it, in bfloat16, beside the fastest of SDPA's backends on each shape."""

import math
import statistics
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Annotated, Any

import torch
import torch.nn.functional as F
import typer
from torch.nn.attention import SDPBackend, sdpa_kernel

import tilewright as tw
from tilewright.bench.attention import BACKENDS, DETERMINISTIC
from tilewright.bench.method import LARGEST_ERROR, new_run, replayer, require_close
from tilewright.bench.table import MICROSECONDS, OURS, SPELLINGS, Row, Run, Suite, Table, scaled, timed_row
from tilewright.runtime import timing
from tilewright.runtime.graph import Recorder
from tilewright.runtime.terminal import progress

Tensors = Sequence[torch.Tensor]

SUITE: Suite = {"attention in training": {}}
FALLBACK = "efficient"  # where neither of the faster backends takes the shape
SDPA = BACKENDS | {FALLBACK: SDPBackend.EFFICIENT_ATTENTION, "math": SDPBackend.MATH}
PASSES = {"forward": "forward", "both": "forward and backward"}
MODES = {"graph": "GPU time", "eager": "eager"}
PACE = timing.Pace(run_seconds=0.008, rest_seconds=0.008, rounds=7)
SMALL_FLOPS, SMALL_CALLS = 1e11, 4  # a graph holds several small calls, so that the gap between replays counts little


@dataclass(frozen=True)
class Model:
    title: str
    batch: int
    length: int
    heads: int
    kv_heads: int
    dim: int
    v_dim: int
    causal: bool = False
    dropout: float = 0.0

    def inputs(self, device: torch.device) -> list[torch.Tensor]:
        """q, k, v and the output's gradient."""
        sides = (self.heads, self.dim), (self.kv_heads, self.dim), (self.kv_heads, self.v_dim), (self.heads, self.v_dim)
        return [torch.randn(self.batch, self.length, *side, device=device, dtype=torch.bfloat16) for side in sides]

    def work(self, passes: str) -> dict[str, float]:
        """The backward pass has five products, three of them as deep as dim, and moves each tensor and its gradient."""
        scores = self.batch * self.heads * self.length**2 / (2 if self.causal else 1)
        depth = self.dim + self.v_dim + (3 * self.dim + 2 * self.v_dim if passes == "both" else 0)
        elements = self.batch * self.length * (self.heads + self.kv_heads) * (self.dim + self.v_dim)
        return {"flops": 2 * scores * depth, "bytes_moved": 2 * elements * (3 if passes == "both" else 1)}


MODELS = {
    "vit": Model("ViT-B", 64, 197, heads=12, kv_heads=12, dim=64, v_dim=64),
    "gpt2": Model("GPT-2", 16, 1024, heads=12, kv_heads=12, dim=64, v_dim=64, causal=True),
    "gpt2-dropout": Model(
        "GPT-2, dropout", 16, 1024, heads=12, kv_heads=12, dim=64, v_dim=64, causal=True, dropout=0.1
    ),
    "bert": Model("BERT, dropout", 32, 512, heads=12, kv_heads=12, dim=64, v_dim=64, dropout=0.1),
    "llama": Model("Llama 8B", 2, 8192, heads=32, kv_heads=8, dim=128, v_dim=128, causal=True),
    "gemma": Model("Gemma", 2, 4096, heads=16, kv_heads=8, dim=256, v_dim=256, causal=True),
    "deepseek": Model("DeepSeek", 1, 4096, heads=32, kv_heads=32, dim=192, v_dim=128, causal=True),
    "dit": Model("DiT", 32, 256, heads=16, kv_heads=16, dim=72, v_dim=72),
    "flux": Model("Flux", 1, 4608, heads=24, kv_heads=24, dim=128, v_dim=128),
}
TINY = Model("tiny", 1, 128, heads=2, kv_heads=2, dim=128, v_dim=128)  # its kernels end before the host's next launch


def measure(
    only: Annotated[list[str] | None, typer.Option(help=f"Of {', '.join(MODELS)}. May repeat.  [default: all]")] = None,
) -> Run:
    if unknown := [name for name in only or () if name not in MODELS]:
        raise ValueError(f"no model is called {', '.join(unknown)}; there are {', '.join(MODELS)}")
    run, device = new_run("training"), torch.device("cuda", torch.cuda.current_device())
    chosen = progress([model for name, model in MODELS.items() if not only or name in only], "Timing")
    cases = [{"model": asdict(model), "seconds": _time(model, device)} for model in chosen]
    return run | {"cases": cases, "host_microseconds": _host_microseconds(device)}


def tables(run: Run) -> Iterator[Table]:
    for passes, what in PASSES.items():
        for mode, how in MODES.items():
            rows = [_row(run, case, passes, mode) for case in run["cases"]]
            rows.append(_geometric_mean(rows))
            if (passes, mode) == ("both", "graph"):
                speeds = [_deterministic_speed(case["seconds"]) for case in run["cases"]]
                for row, speed in zip(rows, [*speeds, statistics.geometric_mean(speeds)], strict=True):
                    row.notes["Deterministic backward's speed"] = f"{speed:.2f}"
            title = f"Attention in training, {what}, {how}"
            yield Table(f"training-{passes}-{mode}", title, MICROSECONDS, rows, (OURS, DETERMINISTIC))
    row = Row("Forward and backward", scaled(run["host_microseconds"]))
    yield Table("training-host", "Attention's host time in training", MICROSECONDS, [row])


def _row(run: Run, case: dict[str, Any], passes: str, mode: str) -> Row:
    model, seconds = Model(**case["model"]), case["seconds"][passes][mode]
    best = min(seconds.keys() & SDPA, key=seconds.__getitem__)
    shown = {name: taken for name, taken in seconds.items() if name not in SDPA} | {"SDPA": seconds[best]}
    row = timed_row(run, model.title, shown, **model.work(passes))
    row.notes["Backend"] = SPELLINGS.get(best, best)
    return row


def _geometric_mean(rows: list[Row]) -> Row:
    values = {name: statistics.geometric_mean(row.values[name] for row in rows) for name in rows[0].values}
    limits = [row.limit for row in rows if row.limit]
    return Row("Geometric mean", values, statistics.geometric_mean(limits) if limits else None)


def _deterministic_speed(seconds: dict[str, Any]) -> float:
    """As a share of the other backward pass's, each being what it adds to the forward."""
    forward, both = seconds["forward"]["graph"][OURS], seconds["both"]["graph"]
    return (both[OURS] - forward) / (both[DETERMINISTIC] - forward)


def _time(model: Model, device: torch.device) -> dict[str, dict[str, dict[str, float]]]:
    """Seconds by passes, mode and contender. All take turns, so that clocks and heat treat them alike."""
    inputs, recorder = model.inputs(device), Recorder(device)
    in_graph = SMALL_CALLS if model.work("forward")["flops"] < SMALL_FLOPS else 1
    expected, works = _expected(model, inputs), {}
    for passes in PASSES:
        for name in _contenders(model, inputs, passes, expected):
            # A graph gets leaves of its own, since autograd ties a leaf to the stream that first used it.
            with _backend(name):
                works[passes, "graph", name] = replayer(recorder, [_call(name, model, inputs, passes)] * in_graph)
            works[passes, "eager", name] = _call(name, model, inputs, passes)

    def seconds(key: tuple[str, str, str], calls: int) -> float:
        time.sleep(PACE.rest_seconds)
        with _backend(key[2]):
            return timing.time_on_gpu(works[key], calls)

    calls = {key: max(2, round(PACE.run_seconds / seconds(key, calls=2))) for key in works}
    medians = timing.medians(list(works), lambda key: seconds(key, calls[key]), PACE.rounds)
    result: dict[str, dict[str, dict[str, float]]] = {passes: {mode: {} for mode in MODES} for passes in PASSES}
    for (passes, mode, name), taken in medians.items():
        result[passes][mode][name] = taken / (in_graph if mode == "graph" else 1)
    return result


def _host_microseconds(device: torch.device) -> dict[str, float]:
    inputs = TINY.inputs(device)
    names = [name for name in _contenders(TINY, inputs, "both", _expected(TINY, inputs)) if name != DETERMINISTIC]

    def seconds(name: str) -> float:
        with _backend(name):
            return timing.host_seconds(_call(name, TINY, inputs, "both"), calls=100)

    return {name: taken * 1e6 for name, taken in timing.medians(names, seconds, rounds=11).items()}


def _contenders(model: Model, inputs: Tensors, passes: str, expected: Tensors) -> list[str]:
    """Ours and the backends that take this shape, once their results are checked."""
    peers = [name for name in BACKENDS if _takes(name, model, inputs, passes)] or [FALLBACK]
    names = [OURS, DETERMINISTIC, *peers] if passes == "both" else [OURS, *peers]
    # Dropout adds noise of a known size, whose mask is each contender's own.
    bound = LARGEST_ERROR + 2 * math.sqrt(model.dropout / (1 - model.dropout))
    for name in names:
        with _backend(name):
            results = _call(name, model, inputs, passes)()
        for of, found, truth in zip(("output", "dq", "dk", "dv"), results, expected, strict=False):
            last = (found if name in SDPA else found.transpose(1, 2))[-1:, -truth.shape[1] :]
            require_close(f"{name}'s {of} on {model.title}", last.detach().flatten(), truth.flatten(), bound)
    return names


def _takes(name: str, model: Model, inputs: Tensors, passes: str) -> bool:
    try:
        with _backend(name), warnings.catch_warnings(action="ignore"):
            _call(name, model, inputs, passes)()
    except RuntimeError:
        return False
    return True


def _expected(model: Model, inputs: Tensors) -> Tensors:
    """The output and gradients of the last sequence's last group of heads, in float32 and without dropout."""
    group = model.heads // model.kv_heads
    last = [x[-1:, :, -heads:].float() for x, heads in zip(inputs, (group, 1, 1, group), strict=True)]
    with _backend("math"):
        return [x.detach() for x in _call("math", replace(model, dropout=0.0), last, "both")()]


def _backend(name: str) -> AbstractContextManager[Any]:
    """Entered outside the timed calls, as a model would choose its backend once."""
    return sdpa_kernel(SDPA[name]) if name in SDPA else nullcontext()


def _call(name: str, model: Model, inputs: Tensors, passes: str) -> Callable[[], Tensors]:
    """It gives the output and any gradients. SDPA gets views with heads first, made outside the timed calls."""
    attend: Callable[..., torch.Tensor]
    if name in SDPA:
        inputs, grouped = [x.transpose(1, 2) for x in inputs], model.heads != model.kv_heads
        attend = partial(
            F.scaled_dot_product_attention, is_causal=model.causal, dropout_p=model.dropout, enable_gqa=grouped
        )
    else:
        attend = partial(tw.attention, causal=model.causal, dropout=model.dropout, deterministic=name == DETERMINISTIC)
    leaves, d_out = [x.detach().requires_grad_(passes == "both") for x in inputs[:3]], inputs[3]

    def call() -> Tensors:
        out = attend(*leaves)
        return (out, *torch.autograd.grad(out, leaves, d_out)) if passes == "both" else (out,)

    return call
