"""The GEMV against cuBLAS, and `sample` against the same filter by sorting in torch."""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from tilewright.bench.replay import BEYOND_L2, replayed_seconds
from tilewright.ops.linear.api import linear
from tilewright.ops.sample.api import sample
from tilewright.runtime.timing import Work

WEIGHTS = [(2048, 2048), (4096, 4096), (4096, 14336), (28672, 4096), (128256, 4096)]
VOCABULARY, TOP_P, TOP_K = 128256, 0.9, 50
LAUNCHES = 8  # in a graph


def gemv() -> Iterator[dict[str, Any]]:
    for dtype, (features, width) in itertools.product((torch.bfloat16, torch.float32), WEIGHTS):
        copies = max(BEYOND_L2 // (features * width * dtype.itemsize), 2)
        x, weights = (torch.randn(shape, device="cuda", dtype=dtype) for shape in (width, (copies, features, width)))
        torch.testing.assert_close(linear(x, weights[0]), F.linear(x, weights[0]), rtol=0.02, atol=0.02 * width**0.5)
        contenders: dict[str, list[Work]] = {
            "tilewright": [partial(linear, x, weight) for weight in weights],
            "torch": [partial(F.linear, x, weight) for weight in weights],
        }
        case = f"GEMV, {features}x{width}, {str(dtype).removeprefix('torch.')}"
        yield {"case": case, "group": "gemv", "bytes_moved": weights[0].nbytes, "seconds": replayed_seconds(contenders)}


def sampling() -> Iterator[dict[str, Any]]:
    for batch, top_k in itertools.product((1, 64), (0, TOP_K)):
        logits = torch.randn(LAUNCHES, batch, VOCABULARY, device="cuda")
        ours = partial(sample, top_k=top_k, top_p=TOP_P)
        if not _kept(logits[0], top_k)[0].gather(1, _ranks(logits[0], ours(logits[0]))).all():
            raise AssertionError("sample drew a token that the filters drop, so its time would mean nothing")
        contenders: dict[str, list[Work]] = {
            "tilewright": [partial(ours, rows) for rows in logits],
            "torch": [partial(_by_sorting, rows, top_k) for rows in logits],
        }
        filters = f"top-k {top_k} and top-p" if top_k else "top-p"
        case = f"sample, {filters} {TOP_P}, {batch}x{VOCABULARY}"
        yield {
            "case": case,
            "group": "sampling",
            "bytes_moved": logits[0].nbytes,
            "seconds": replayed_seconds(contenders),
        }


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
