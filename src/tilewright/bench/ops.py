"""The small ops beside eager torch: the GEMV, the row ops, sampling, reductions and sorting."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

import tilewright as tw
from tilewright.bench.method import BEYOND_L2, new_run, replayed_seconds
from tilewright.bench.table import MICROSECONDS, OURS, Run, Suite, Table, timed_row

Function = Callable[[torch.Tensor], Any]
RowOp = tuple[str, Callable[[], torch.Tensor], Callable[[], torch.Tensor], int]  # its name, ours, torch's, bytes moved

SUITE: Suite = {"the small ops": {}}
TITLES = {"gemv": "GEMV", "rows": "Row ops", "sampling": "Sampling", "reductions": "Reductions and sorting"}
TOKENS, HIDDEN, MLP, HEADS, KV_HEADS, DIM, VOCABULARY = 16384, 4096, 14336, 32, 8, 128, 128256  # Llama-3.1-8B's
WEIGHTS = [(2048, 2048), (4096, 4096), (4096, 14336), (28672, 4096), (128256, 4096)]
TOP_P, TOP_K = 0.9, 50
SAMPLES, MOST_COPIES = 8, 128  # in a graph
LOGITS, LONG_AND_SHORT = [(1, VOCABULARY), (64, VOCABULARY)], [(1, 2**25), (2**19, 64)]
SORTED = [(4096, 256), (4096, 1024), (1024, 4096), (256, 16384), (1, 2**16), (16, 2**18), (16, 2**19)]
REDUCTIONS: dict[str, tuple[Function, Function, list[tuple[int, int]]]] = {  # ours, torch's, shapes
    "argmax": (tw.argmax, partial(torch.argmax, dim=-1), LOGITS),
    "top-50": (lambda x: tw.topk(x, 50).values, lambda x: x.topk(50).values, LOGITS),
    "sort": (tw.sort, partial(torch.sort, stable=True), SORTED),
    "reduce sum": (partial(tw.reduce, op="sum"), partial(torch.sum, dim=-1), LONG_AND_SHORT),
    "reduce logsumexp": (partial(tw.reduce, op="logsumexp"), partial(torch.logsumexp, dim=-1), LONG_AND_SHORT),
    "scan sum": (partial(tw.scan, op="sum"), partial(torch.cumsum, dim=-1), LONG_AND_SHORT),
}


def measure() -> Run:
    run = new_run("ops")
    groups = {"gemv": _gemv(), "rows": _row_ops(), "sampling": _sampling(), "reductions": _reductions()}
    return run | {"cases": [case | {"group": group} for group, cases in groups.items() for case in cases]}


def tables(run: Run) -> Iterator[Table]:
    for group, title in TITLES.items():
        cases = [case for case in run["cases"] if case["group"] == group]
        rows = [timed_row(run, case["case"], case["seconds"], bytes_moved=case["bytes_moved"]) for case in cases]
        yield Table(group, title, MICROSECONDS, rows)


def _time(case: str, ours: Function, theirs: Function, inputs: torch.Tensor, bytes_moved: int) -> dict[str, Any]:
    """Each contender takes the inputs in turn."""
    contenders = {OURS: [partial(ours, x) for x in inputs], "torch": [partial(theirs, x) for x in inputs]}
    return {"case": case, "bytes_moved": bytes_moved, "seconds": replayed_seconds(contenders)}


def _gemv() -> Iterator[dict[str, Any]]:
    for dtype, (features, width) in itertools.product((torch.bfloat16, torch.float32), WEIGHTS):
        copies = max(BEYOND_L2 // (features * width * dtype.itemsize), 2)
        x, weights = (torch.randn(shape, device="cuda", dtype=dtype) for shape in (width, (copies, features, width)))
        ours, theirs = partial(tw.linear, x), partial(F.linear, x)
        torch.testing.assert_close(ours(weights[0]), theirs(weights[0]), rtol=0.02, atol=0.02 * width**0.5)
        case = f"GEMV, {features}x{width}, {str(dtype).removeprefix('torch.')}"
        yield _time(case, ours, theirs, weights, weights[0].nbytes)


def _reductions() -> Iterator[dict[str, Any]]:
    for name, (ours, theirs, shapes) in REDUCTIONS.items():
        for rows, length in shapes:
            case, copies = f"{name} {rows}x{length}", min(max(BEYOND_L2 // (4 * rows * length), 2), MOST_COPIES)
            inputs = torch.randn(copies, rows, length, device="cuda") + 1  # so that no sum cancels
            found, expected = ours(inputs[0]), theirs(inputs[0].double())
            torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-5, check_dtype=False, msg=f"{case} is wrong")
            written = sum(result.nbytes for result in (found if isinstance(found, tuple) else [found]))
            yield _time(case, ours, theirs, inputs, inputs[0].nbytes + written)


def _sampling() -> Iterator[dict[str, Any]]:
    for batch, top_k in itertools.product((1, 64), (0, TOP_K)):
        logits = torch.randn(SAMPLES, batch, VOCABULARY, device="cuda")
        ours = partial(tw.sample, top_k=top_k, top_p=TOP_P)
        if not _kept(logits[0], top_k)[0].gather(1, _ranks(logits[0], ours(logits[0]))).all():
            raise AssertionError("sample drew a token that the filters drop, so its time would mean nothing")
        case = f"sample, {f'top-k {top_k} and ' if top_k else ''}top-p {TOP_P}, {batch}x{VOCABULARY}"
        yield _time(case, ours, partial(_by_sorting, top_k=top_k), logits, logits[0].nbytes)


def _kept(logits: torch.Tensor, top_k: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The probabilities from the largest down, with 0 for those dropped, and their tokens."""
    ranked, tokens = logits.topk(top_k) if top_k else logits.sort(descending=True)
    probabilities = ranked.softmax(-1)
    return probabilities * (probabilities.cumsum(-1) - probabilities < TOP_P), tokens


def _ranks(logits: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    return (logits > logits.gather(1, tokens[:, None])).sum(1, keepdim=True)


def _by_sorting(logits: torch.Tensor, top_k: int) -> torch.Tensor:
    """Ends with what `torch.multinomial` does, less the check that makes it wait for the GPU."""
    probabilities, tokens = _kept(logits, top_k)
    return tokens.gather(1, (probabilities / torch.empty_like(probabilities).exponential_()).argmax(1, keepdim=True))


def _row_ops() -> Iterator[dict[str, Any]]:
    """Those that go once through a prompt's activations."""
    for name, ours, theirs, bytes_moved in itertools.chain(_norm(), _rope(), _swiglu(), _append()):
        torch.testing.assert_close(ours(), theirs(), rtol=0.02, atol=0.05, msg=f"{name} is wrong")
        seconds = replayed_seconds({OURS: [ours] * 2, "torch": [theirs] * 2})
        yield {"case": name, "bytes_moved": bytes_moved, "seconds": seconds}


def _norm() -> Iterator[RowOp]:
    x, residual, weight = _random(TOKENS, HIDDEN), _random(TOKENS, HIDDEN), _random(HIDDEN)
    theirs = partial(F.rms_norm, normalized_shape=(HIDDEN,), weight=weight, eps=1e-6)
    yield "rms_norm", lambda: tw.rms_norm(x, weight), lambda: theirs(x), 2 * x.nbytes
    yield (
        "rms_norm with a residual",
        lambda: tw.rms_norm(x, weight, residual=residual)[0],
        lambda: theirs(x + residual),
        4 * x.nbytes,
    )


def _rope() -> Iterator[RowOp]:
    x, angles = _random(TOKENS, HEADS, DIM), _random(TOKENS, DIM // 2)
    cos, sin, positions = angles.cos(), angles.sin(), torch.arange(TOKENS, device="cuda")
    wide_cos, wide_sin = (table.repeat(1, 2)[:, None] for table in (cos, sin))

    def theirs() -> torch.Tensor:
        first, second = x.chunk(2, -1)
        return x * wide_cos + torch.cat([-second, first], -1) * wide_sin

    yield "rope", lambda: tw.rope(x, cos, sin, positions), theirs, 2 * x.nbytes


def _swiglu() -> Iterator[RowOp]:
    gate, up = _random(TOKENS, MLP), _random(TOKENS, MLP)
    yield "swiglu", lambda: tw.swiglu(gate, up), lambda: F.silu(gate) * up, 3 * gate.nbytes


def _append() -> Iterator[RowOp]:
    new, starts = _random(2, 2, TOKENS, KV_HEADS, DIM), torch.tensor([0, 7], device="cuda", dtype=torch.int32)
    our_cache, their_cache = new.new_zeros(2, 2, 2, TOKENS + 7, KV_HEADS, DIM)
    sequences, slots = torch.arange(2, device="cuda")[:, None], starts[:, None] + torch.arange(TOKENS, device="cuda")

    def ours() -> torch.Tensor:
        tw.append_to_cache(our_cache[0], our_cache[1], new[0], new[1], starts)
        return our_cache

    def theirs() -> torch.Tensor:
        their_cache[:, sequences, slots] = new
        return their_cache

    yield "append_to_cache", ours, theirs, 2 * new.nbytes


def _random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)
