"""Draws tokens from logits: the public function, its checks and its operator."""

import torch

from tilewright.ops import checks
from tilewright.ops.sample import reference
from tilewright.runtime.registration import Operator


def sample(
    logits: torch.Tensor,
    *,
    temperature: float | torch.Tensor = 1.0,
    top_k: int | torch.Tensor = 0,
    top_p: float | torch.Tensor = 1.0,
    min_p: float | torch.Tensor = 0.0,
    seeds: int | torch.Tensor | None = None,
    offsets: int | torch.Tensor | None = None,
) -> torch.Tensor:
    """Draws an index from the softmax of each row of `logits`, (..., vocabulary).

    A row is divided by `temperature`, then filtered by `top_k`, `top_p` and `min_p`, in that order; temperature 0 is
    `argmax`. Each option is a number, or a tensor with one for each row. A row's draw depends only on its seed and
    offset; without `seeds`, it follows torch's generator.
    """
    checks.require_tensor("logits", logits)
    checks.require_axes("logits", logits, "vocabulary")
    if not 0 < logits.shape[-1] < 2**30:
        raise ValueError(f"logits has shape {tuple(logits.shape)}; its last axis must have from 1 to 2^30 - 1 entries")
    if seeds is None:
        seeds = torch.randint(2**63 - 1, logits.shape[:-1], device=logits.device)
    filters = [
        _setting("temperature", temperature, logits),
        _setting("top_k", top_k, logits, whole=True),
        _setting("top_p", top_p, logits, highest=1),
        _setting("min_p", min_p, logits, highest=1),
    ]
    return SAMPLE(
        logits.detach(),
        _counter("seeds", seeds, logits),
        None if offsets is None else _counter("offsets", offsets, logits),
        *(for_each for for_each, _ in filters),
        *(for_all for _, for_all in filters),
    )


def _setting(
    name: str, value: float | torch.Tensor, logits: torch.Tensor, *, highest: int | None = None, whole: bool = False
) -> tuple[torch.Tensor | None, float]:
    """As a tensor or as a number; the other is unused."""
    if isinstance(value, torch.Tensor):
        dtypes = checks.INDICES if whole else (*checks.FLOATS, torch.float64, *checks.INDICES)
        return _for_each_row(name, value, logits, dtypes), 0.0
    if whole:
        checks.require_integer(name, value)
    return None, checks.require_number(name, value, 0, highest)


def _counter(name: str, value: int | torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
    if isinstance(value, checks.INTEGERS):
        if not -(2**63) <= value < 2**64:
            raise ValueError(f"{name} is {value}; it must fit 64 bits")
        value = logits.new_full((), as_int64(int(value)), dtype=torch.int64)
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} must be an int or a tensor, not {type(value).__name__}")
    return _for_each_row(name, value, logits, checks.INDICES)


def as_int64(value: int) -> int:
    """The same 64 bits."""
    return (value + 2**63) % 2**64 - 2**63


def _for_each_row(
    name: str, value: torch.Tensor, logits: torch.Tensor, dtypes: tuple[torch.dtype, ...]
) -> torch.Tensor:
    checks.require_beside(name, value, "logits", logits, dtypes)
    if value.dim() and value.shape != logits.shape[:-1]:
        raise ValueError(
            f"{name} has shape {tuple(value.shape)}; it must be {tuple(logits.shape[:-1])}, one for each row"
        )
    return value.detach().expand(logits.shape[:-1])


SAMPLE = Operator(
    "sample(Tensor logits, Tensor seeds, Tensor? offsets, Tensor? temperatures, Tensor? top_ks, Tensor? top_ps,"
    " Tensor? min_ps, float temperature, float top_k, float top_p, float min_p) -> Tensor",
    outputs=lambda logits, *_: logits.new_empty(logits.shape[:-1], dtype=torch.int64),
    reference=reference.sample,
    kernel="tilewright.ops.sample.kernel:launch",
)
