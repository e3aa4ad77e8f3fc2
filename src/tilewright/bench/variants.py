"""Six variants of attention, each written as mask and score functions, beside PyTorch's compiled FlexAttention."""

import math
import random
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Annotated, Any, NamedTuple

import torch
import typer
from torch import Tensor
from torch.nn.attention import flex_attention as flex

import tilewright as tw
from tilewright.bench.method import new_run, require_close
from tilewright.bench.table import MICROSECONDS, OURS, Row, Run, Suite, Table, scaled
from tilewright.runtime import timing
from tilewright.runtime.terminal import progress

Function = Callable[..., Tensor]

SUITE: Suite = {"variants of attention": {}}
FLEX, DENSE = "FlexAttention", "tilewright, mask as a tensor"
BATCH, LENGTH, HEADS, DIM = 2, 8192, 16, 128
DOCUMENT, PREFIX, WINDOW, SINKS, WIDTH, REACH, CAP = 1100, 1000, 1024, 4, 128, 6, 30
LONG = 2**17  # tokens, for the mask's memory
PASSES = {"forward": "forward", "both": "forward and backward"}
PACE = timing.Pace(run_seconds=0.008, rest_seconds=0.016, rounds=5)


class Variant(NamedTuple):
    mask_mod: Function
    score_mod: Function | None = None


def documents(length: int) -> Function:
    document = torch.arange(length, device="cuda", dtype=torch.int32) // DOCUMENT
    return lambda b, h, i, j: (document[i] == document[j]) & (i >= j)


def causal(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
    return i >= j


def neighbours(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
    return ((i // WIDTH - j // WIDTH).abs() <= REACH) & ((i % WIDTH - j % WIDTH).abs() <= REACH)


def variants() -> dict[str, Variant]:
    table = torch.randn(HEADS, 2 * LENGTH, device="cuda")
    return {
        "Documents": Variant(documents(LENGTH)),
        "Prefix": Variant(lambda b, h, i, j: (j < PREFIX) | (i >= j)),
        "Window": Variant(lambda b, h, i, j: (i >= j) & ((i - j < WINDOW) | (j < SINKS))),
        "Neighbourhood": Variant(neighbours),
        "Softcap": Variant(causal, lambda s, b, h, i, j: CAP * torch.tanh(s / CAP)),
        "Relative bias": Variant(causal, lambda s, b, h, i, j: s + table[h, i - j + LENGTH]),
    }


def measure(
    peer: Annotated[bool, typer.Option(help="Time FlexAttention too, which is slow to compile.")] = True,
) -> Run:
    run = new_run("variants")
    inputs = torch.randn(4, BATCH, LENGTH, HEADS, DIM, device="cuda", dtype=torch.bfloat16).unbind()
    cases = {name: _time(name, variant, inputs, peer) for name, variant in progress(list(variants().items()), "Timing")}
    return run | {"cases": cases, "building": _building(peer), "first_call_seconds": _first_call_seconds(inputs)}


def tables(run: Run) -> Iterator[Table]:
    for passes, what in PASSES.items():
        rows = [Row(name, scaled(seconds[passes], 1e3)) for name, seconds in run["cases"].items()]
        in_all = (name for name in rows[0].values if name != DENSE)
        means = {name: statistics.geometric_mean(row.values[name] for row in rows) for name in in_all}
        title = f"Variants of attention, {what}"
        yield Table(f"variants-{passes}", title, "ms", [*rows, Row("Geometric mean", means)], (OURS, DENSE))
    building = run["building"]
    notes = {
        f"MB at {LONG:,} tokens": f"{building['long_bytes'] / 1e6:.1f}",
        "A new variant's first call, s": f"{run['first_call_seconds']:.1f}",
    }
    rows = [Row("Documents", scaled(building["seconds"], 1e6), notes=notes)]
    yield Table("variants-mask", f"Building a block mask of {LENGTH:,} tokens", MICROSECONDS, rows)


def contenders(name: str, variant: Variant, peer: bool) -> dict[str, Function]:
    """Each takes q, k and v with the sequence before the heads."""
    masks = {OURS: tw.block_mask(variant.mask_mod, None, None, LENGTH, LENGTH, "cuda")}
    found: dict[str, Function] = {OURS: partial(tw.attention, mask=masks[OURS], score_mod=variant.score_mod)}
    if name == "Documents":
        found[DENSE] = partial(tw.attention, mask=_on_every_pair(variant.mask_mod))
    if peer:
        mask = flex.create_block_mask(variant.mask_mod, None, None, LENGTH, LENGTH, "cuda")
        torch.compiler.reset()  # or it would count the variants against its limit on recompiling
        compiled = partial(
            torch.compile(flex.flex_attention, dynamic=False), score_mod=variant.score_mod, block_mask=mask
        )
        found[FLEX] = lambda *qkv: compiled(*(x.transpose(1, 2) for x in qkv)).transpose(1, 2)
    return found


def _time(name: str, variant: Variant, inputs: Sequence[Tensor], peer: bool) -> dict[str, dict[str, float]]:
    """Seconds by passes and contender."""
    expected = _call(partial(_plainly, variant), [x[-1:, :, -1:].float() for x in inputs], "both")()
    attends, seconds = contenders(name, variant, peer), {}
    for passes in PASSES:
        calls = {contender: _call(attend, inputs, passes) for contender, attend in attends.items()}
        for contender, call in calls.items():
            for of, found, truth in zip(("output", "dq", "dk", "dv"), call(), expected, strict=False):
                require_close(f"{contender}'s {of} on {name}", found[-1:, :, -1:].detach().flatten(), truth.flatten())
        seconds[passes] = timing.gpu_seconds(calls, PACE)
    return seconds


def _call(attend: Function, inputs: Sequence[Tensor], passes: str) -> Callable[[], Sequence[Tensor]]:
    """It gives the output and any gradients."""
    leaves, d_out = [x.detach().requires_grad_(passes == "both") for x in inputs[:3]], inputs[3]

    def call() -> Sequence[Tensor]:
        out = attend(*leaves)
        return (out.detach(), *torch.autograd.grad(out, leaves, d_out)) if passes == "both" else (out,)

    return call


def _on_every_pair(function: Function) -> Tensor:
    """Of the last sequence's last head."""
    tokens = torch.arange(LENGTH, device="cuda")
    return function(BATCH - 1, HEADS - 1, tokens[:, None], tokens)


def _plainly(variant: Variant, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    scores = q.squeeze() @ k.squeeze().T / math.sqrt(DIM)
    if variant.score_mod:
        scores = _on_every_pair(partial(variant.score_mod, scores))
    return (scores.where(_on_every_pair(variant.mask_mod), -math.inf).softmax(-1) @ v.squeeze()).view(q.shape)


def _building(peer: bool) -> dict[str, Any]:
    """Eagerly, so the slower of the host and the GPU counts."""
    builders: dict[str, Callable[..., Any]] = {OURS: tw.block_mask}
    if peer:
        builders[FLEX] = torch.compile(flex.create_block_mask, dynamic=False)
    arguments = documents(LENGTH), None, None, LENGTH, LENGTH, "cuda"
    seconds = timing.gpu_seconds({name: partial(build, *arguments) for name, build in builders.items()}, PACE)
    long = documents(LONG)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    tw.block_mask(long, None, None, LONG, LONG, "cuda")
    return {"seconds": seconds, "long_bytes": torch.cuda.max_memory_allocated() - before}


def _first_call_seconds(inputs: Sequence[Tensor]) -> float:
    """From tracing to the result, of functions drawn at random so that no cache has them."""
    steps = random.choices((torch.minimum, torch.maximum, torch.add, torch.sub), k=12)

    def reach(h: Tensor, i: Tensor) -> Tensor:
        for number, step in enumerate(steps):
            i = step(i, h + number)
        return i

    start = time.perf_counter()
    mask = tw.block_mask(lambda b, h, i, j: j <= reach(h, i), None, HEADS, LENGTH, LENGTH, "cuda")
    tw.attention(*inputs[:3], mask=mask, score_mod=lambda s, b, h, i, j: s + (j - i) / LENGTH)
    torch.cuda.synchronize()
    return time.perf_counter() - start
