"""`tw.attention` beside each backend of PyTorch's SDPA, and FlashAttention-3 if vLLM is installed."""

import itertools
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Annotated, Any, Literal

import torch
import torch.nn.functional as F
import typer
from torch.nn.attention import SDPBackend, sdpa_kernel

import tilewright as tw
from tilewright.bench import vllm_kernels
from tilewright.bench.method import new_run, require_close
from tilewright.bench.table import MICROSECONDS, OURS, Row, Run, Suite, Table, length_label, roofline, scaled
from tilewright.runtime import timing
from tilewright.runtime.terminal import progress
from tilewright.runtime.timing import Work

TOKENS, HIDDEN = 16384, 2048
BACKENDS = {"cudnn": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}
CHECKED_ROWS = 256
DETERMINISTIC = "deterministic"
_ONE_SHAPE = {"dim": [128], "length": [4096], "sustained": False}
SUITE: Suite = {
    "attention": {},
    "attention on wide logits": _ONE_SHAPE | {"spread": 8},
    "attention in float16": _ONE_SHAPE | {"dtype": "float16"},
    "attention on wide logits in float16": _ONE_SHAPE | {"dtype": "float16", "spread": 8},
}

Half = Annotated[Literal["bfloat16", "float16"], typer.Option(help="Of q, k and v.")]
Sustained = Annotated[bool, typer.Option(help="Also run back to back, until the card throttles.")]


@dataclass(frozen=True)
class Case:
    dim: int
    causal: bool
    length: int

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return max(1, TOKENS // self.length), self.length, HIDDEN // self.dim, self.dim

    @property
    def flops(self) -> float:
        batch, length, heads, dim = self.shape
        return 4 * batch * heads * length * length * dim / (2 if self.causal else 1)

    def inputs(self, dtype: torch.dtype) -> list[torch.Tensor]:
        return [torch.randn(self.shape, device="cuda", dtype=dtype) for _ in range(3)]


def measure(
    dim: Annotated[list[int] | None, typer.Option(min=8, max=256, help="May repeat.  [default: 64, 128, 256]")] = None,
    length: Annotated[list[int] | None, typer.Option(min=1, help="May repeat.  [default: 1024, 4096, 16384]")] = None,
    dtype: Half = "bfloat16",
    sustained: Sustained = True,
    spread: Annotated[float, typer.Option(min=0, max=100, help="The standard deviation of the logits.")] = 1,
) -> Run:
    run, half = new_run("attention"), getattr(torch, dtype)
    results = [_throughput(case, half, sustained, spread) for case in cases(dim or (64, 128, 256), length)]
    return run | {"dtype": dtype, "spread": spread, "cases": results, "host_microseconds": _host_microseconds(half)}


def tables(run: Run) -> Iterator[Table]:
    if (run["dtype"], run["spread"]) != ("bfloat16", 1):
        logits = f"{run['dtype']}, deviation {run['spread']:g}, "
        yield from rate_tables(run, "attention-logits", "Attention forward on other logits", logits)
        return
    yield from rate_tables(run, "attention", "Attention forward")
    extra = {"Bytes beyond the output": f"{max(case['extra_bytes'] for case in run['cases']):,}"}
    row = Row("A repeated call", scaled(run["host_microseconds"]), notes=extra)
    yield Table("attention-host", "Attention's host time", MICROSECONDS, [row])


def rate_tables(run: Run, name: str, title: str, prefix: str = "") -> Iterator[Table]:
    for pace, suffix in (("burst", ""), ("sustained", "-sustained")):
        rows = [
            Row(
                f"{prefix}dim {case['dim']}, {'causal' if case['causal'] else 'full'}, {length_label(case['length'])}",
                scaled(case[f"{pace}_tflops"]),
                roofline(run, case["flops"] / 1e12, flops=case["flops"], bytes_moved=case["bytes_moved"]),
            )
            for case in run["cases"]
            if f"{pace}_tflops" in case
        ]
        if rows:
            yield Table(name + suffix, f"{title}, {pace}", "TFLOP/s", rows, (OURS, DETERMINISTIC))


def cases(dims: Sequence[int], lengths: Sequence[int] | None) -> Iterable[Case]:
    grid = itertools.product(dims, (False, True), lengths or (1024, 4096, 16384))
    return progress([Case(dim, causal, length) for dim, causal, length in grid], "Timing")


def _throughput(case: Case, dtype: torch.dtype, sustained: bool, spread: float) -> dict[str, Any]:
    """TFLOP/s by contender, and the memory that our call takes beyond its output."""
    q, k, v = case.inputs(dtype)
    q *= spread
    contenders = {OURS: lambda: tw.attention(q, k, v, causal=case.causal), **dict(peers(q, k, v, case.causal))}
    contenders |= vllm_kernels.attention(q, k, v, causal=case.causal)
    result = asdict(case) | {"flops": case.flops, "bytes_moved": 4 * q.nbytes}
    for name, work in contenders.items():
        require_correct(name, work(), q, k, v, case.causal)
    result |= rates(contenders, case.flops, sustained)
    return result | {"extra_bytes": _peak_bytes(contenders[OURS]) - q.nbytes}


def rates(contenders: Mapping[str, Work], flops: float, sustained: bool) -> dict[str, dict[str, float]]:
    paces = {"burst_tflops": timing.BURST, **({"sustained_tflops": timing.SUSTAINED} if sustained else {})}
    return {
        label: {name: flops / taken / 1e12 for name, taken in timing.gpu_seconds(contenders, pace).items()}
        for label, pace in paces.items()
    }


def _host_microseconds(dtype: torch.dtype) -> dict[str, float]:
    """Each SDPA backend is chosen, and its inputs transposed, outside the timed calls."""
    q, k, v = (torch.randn(1, 128, 2, 128, device="cuda", dtype=dtype) for _ in range(3))
    heads_first = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)

    def host_seconds(name: str) -> float:
        if name == OURS:
            return timing.host_seconds(lambda: tw.attention(q, k, v))
        with sdpa_kernel(BACKENDS[name]):
            return timing.host_seconds(lambda: F.scaled_dot_product_attention(*heads_first))

    names = [OURS, *dict(peers(q, k, v, causal=False))]
    return {name: seconds * 1e6 for name, seconds in timing.medians(names, host_seconds, rounds=15).items()}


def peers(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool) -> Iterator[tuple[str, Work]]:
    """The backends that take these inputs on this card."""
    heads_first = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    grouped = q.shape[2] != k.shape[2]
    for name, backend in BACKENDS.items():

        def work(backend: SDPBackend = backend) -> torch.Tensor:
            with sdpa_kernel(backend):
                out = F.scaled_dot_product_attention(*heads_first, is_causal=causal, enable_gqa=grouped)
            return out.transpose(1, 2)

        try:
            with warnings.catch_warnings(action="ignore"):
                work()
        except RuntimeError:
            continue
        yield name, work


def require_correct(name: str, out: Any, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool) -> None:
    """Compares the last rows of the last head with float32."""
    rows, keys, values = q[-1, -CHECKED_ROWS:, -1].float(), k[-1, :, -1].float(), v[-1, :, -1].float()
    scores = rows @ keys.T * q.shape[3] ** -0.5
    if causal:
        scores += torch.full_like(scores, -torch.inf).triu(len(keys) - len(rows) + 1)
    require_close(f"{name} on {tuple(q.shape)}", out[-1, -CHECKED_ROWS:, -1], scores.softmax(-1) @ values)


def _peak_bytes(work: Work) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    work()
    return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before
