"""`tw.attention` beside each backend of PyTorch's SDPA."""

import itertools
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from tilewright.bench.table import OURS
from tilewright.ops.attention.api import attention
from tilewright.runtime import timing
from tilewright.runtime.timing import Work

TOKENS, HIDDEN = 16384, 2048
BACKENDS = {"cudnn": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}
CHECKED_ROWS = 256
LARGEST_ERROR = 0.02  # of a row, relative; a few roundings of bfloat16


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


def cases(dims: Sequence[int], lengths: Sequence[int]) -> list[Case]:
    return list(itertools.starmap(Case, itertools.product(dims, (False, True), lengths)))


def throughput(case: Case, dtype: torch.dtype, sustained: bool, spread: float = 1) -> dict[str, Any]:
    """TFLOP/s by contender, and the memory that our call takes beyond its output. `spread` is the logits' deviation."""
    q, k, v = case.inputs(dtype)
    q *= spread
    contenders = {OURS: lambda: attention(q, k, v, causal=case.causal), **dict(peers(q, k, v, case.causal))}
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


def host_microseconds(dtype: torch.dtype) -> dict[str, float]:
    """Each SDPA backend is chosen, and its inputs transposed, outside the timed calls."""
    q, k, v = (torch.randn(1, 128, 2, 128, device="cuda", dtype=dtype) for _ in range(3))
    heads_first = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)

    def measure(name: str) -> float:
        if name == OURS:
            return timing.host_seconds(lambda: attention(q, k, v))
        with sdpa_kernel(BACKENDS[name]):
            return timing.host_seconds(lambda: F.scaled_dot_product_attention(*heads_first))

    names = [OURS, *dict(peers(q, k, v, causal=False))]
    return {name: seconds * 1e6 for name, seconds in timing.medians(names, measure, rounds=15).items()}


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
    expected = scores.softmax(-1) @ values
    error = float(((out[-1, -CHECKED_ROWS:, -1] - expected).norm(dim=-1) / expected.norm(dim=-1)).max())
    if not error < LARGEST_ERROR:
        raise AssertionError(f"{name} is wrong by {error:.3g} on {tuple(q.shape)}, so its time would mean nothing")


def _peak_bytes(work: Work) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    work()
    return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before
