"""The gated delta rule in bfloat16, at 32 heads of 128, beside flash-linear-attention."""

import importlib
import importlib.util
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

import tilewright as tw
from tilewright.bench import machine
from tilewright.bench.method import BEYOND_L2, new_run, replayed_seconds, require_close
from tilewright.bench.table import MICROSECONDS, OURS, Run, Suite, Table, length_label, timed_row
from tilewright.runtime.terminal import progress

SUITE: Suite = {"delta rule": {}}
HEADS, DIM, WIDTH, CHECKED_TOKENS = 32, 128, 4, 200
PREFILLS = [(1, 8192, False), (1, 8192, True), (1, 2048, True), (8, 1024, True)]  # batch, tokens, normalized here
BATCHES = [1, 8, 64]
floats = partial(torch.randn, device="cuda", dtype=torch.bfloat16)


def measure() -> Run:
    run, rules = new_run("delta"), dict[str, Callable[..., Any]]({OURS: tw.gated_delta_rule})
    run["versions"]["fla"] = machine.version_of("fla-core")
    if importlib.util.find_spec("fla"):
        rules["fla"] = importlib.import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule
    cases = [partial(_prefill, rules, *shape) for shape in PREFILLS] + [partial(_step, batch) for batch in BATCHES]
    return run | {"cases": [case() for case in progress(cases, "Timing")]}


def tables(run: Run) -> Iterator[Table]:
    rows = [timed_row(run, case["case"], case["seconds"], bytes_moved=case["bytes_moved"]) for case in run["cases"]]
    yield Table("delta", "The gated delta rule", MICROSECONDS, rows)


def _prefill(rules: dict[str, Callable[..., Any]], batch: int, tokens: int, normalize: bool) -> dict[str, Any]:
    q, k, v = floats(3, batch, tokens, HEADS, DIM)
    q, k = (q, k) if normalize else (F.normalize(q, dim=-1), F.normalize(k, dim=-1))
    inputs = q, k, v, F.logsigmoid(floats(batch, tokens, HEADS).float() + 4), floats(batch, tokens, HEADS).sigmoid()
    options: dict[str, Any] = {"output_final_state": True, "use_qk_l2norm_in_kernel": normalize}
    expected, _ = tw.gated_delta_rule(*(x[:1, :CHECKED_TOKENS].cpu() for x in inputs), **options)
    for name, rule in rules.items():
        require_close(name, rule(*inputs, **options)[0][:1, :CHECKED_TOKENS].flatten(2).cpu(), expected.flatten(2))
    return {
        "case": f"Prefill, {batch} x {length_label(tokens)}" + ", normalizing" * normalize,
        "bytes_moved": 4 * v.nbytes,
        "seconds": replayed_seconds({name: [partial(rule, *inputs, **options)] for name, rule in rules.items()}),
    }


def _step(batch: int) -> dict[str, Any]:
    channels = 2 * HEADS * DIM  # with a key head for every two
    inputs: dict[str, Any] = {"qkv": floats(batch, channels), "z": floats(batch, HEADS, DIM)}
    inputs |= {"a": floats(batch, HEADS), "b": floats(batch, HEADS), "state": floats(batch, HEADS, DIM, DIM).float()}
    inputs |= {"conv_state": floats(batch, channels, WIDTH), "conv_weight": floats(channels, WIDTH)}
    inputs |= {"A_log": floats(HEADS), "dt_bias": floats(HEADS), "norm_weight": floats(DIM)}
    on_host: dict[str, Any] = {name: x.cpu() for name, x in inputs.items()}
    require_close("a step", tw.gated_delta_step(**inputs).flatten(1).cpu(), tw.gated_delta_step(**on_host).flatten(1))
    state = inputs.pop("state")
    steps = [partial(tw.gated_delta_step, **inputs, state=state.clone()) for _ in range(BEYOND_L2 // state.nbytes)]
    return {"case": f"Step, batch {batch}", "bytes_moved": 2 * state.nbytes, "seconds": replayed_seconds({OURS: steps})}
