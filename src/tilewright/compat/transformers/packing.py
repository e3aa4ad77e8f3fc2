"""Finds the documents that are packed into a batch's rows, and attends within each."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from transformers.utils.import_utils import is_tracing

from tilewright.ops.attention.api import Window, attention_varlen


class Documents(NamedTuple):
    """The bounds count the tokens of all the rows, one row after another."""

    bounds: torch.Tensor
    key_bounds: torch.Tensor  # these leave out the padding
    longest: int | torch.Tensor | None
    order: torch.Tensor | None = None  # with padding: the real tokens, then the others

    def attend(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, window: Window, **options: Any) -> torch.Tensor:
        """Takes (batch, heads, sequence, dim) and gives (batch, sequence, heads, dim)."""
        batch, _, length, _ = q.shape
        q, k, v = (x.transpose(1, 2).flatten(0, 1) for x in (q, k, v))
        longest = None if isinstance(self.longest, torch.Tensor) else self.longest
        options |= {"window": window, "max_seqlen_q": longest, "max_seqlen_k": longest}
        bounds, key_bounds = self.bounds.to(q.device), self.key_bounds.to(q.device)
        order = None if self.order is None else self.order.to(q.device)
        if order is not None:
            k, v = k[order], v[order]
        if order is None or window == (None, None):
            out = attention_varlen(q, k, v, bounds, key_bounds, **options)
        else:  # a window goes by a query's place among the keys, so the queries move with them
            out = attention_varlen(q[order], k, v, key_bounds, key_bounds, **options)
            out = torch.empty_like(out).index_copy(0, order, out)
        return out.unflatten(0, (batch, length))


# Where the host cannot learn how many documents there are, as while a CUDA graph is captured, it is `numbers`.
Packing = Documents | torch.Tensor


def numbers(packing: Packing, batch: int, length: int) -> torch.Tensor:
    """(batch, length): of each token's document."""
    if isinstance(packing, torch.Tensor):
        return packing
    tokens = torch.arange(batch * length, device=packing.bounds.device)
    return torch.bucketize(tokens, packing.bounds.long(), right=True).view(batch, length)


def can_read(tensor: torch.Tensor) -> bool:
    return not (is_tracing(tensor) or tensor.is_meta)


def restarts(positions: Any, batch: int, length: int, real: torch.Tensor | None) -> torch.Tensor | None:
    """(batch, length): True where a row's next document begins. None if it is known that none does.

    That is where the position returns to the row's first, or below. Positions that repeat, skip or fall only part of
    the way have other meanings, as have those of padding and those with more axes.
    """
    if not isinstance(positions, torch.Tensor) or length == 1 or positions.shape not in ((1, length), (batch, length)):
        return None
    if real is None:
        first, previous = positions[:, :1], positions[:, :-1]
        found = positions[:, 1:] <= torch.minimum(previous, first)
    else:
        positions = positions.to(real.device).expand(batch, length)
        latest = torch.where(real, torch.arange(length, device=real.device), -1).cummax(1).values[:, :-1]
        first, previous = (positions.gather(1, x) for x in (real.byte().argmax(1, keepdim=True), latest.clamp(min=0)))
        found = (positions[:, 1:] <= torch.minimum(previous, first)) & real[:, 1:] & (latest >= 0)
    if can_read(found) and not found.any():
        return None
    return F.pad(found, (1, 0)).expand(batch, length)


def in_chunks(starts: torch.Tensor, real: torch.Tensor | None, size: int) -> torch.Tensor:
    """Adds the starts of the chunks that each document is cut into."""
    real = torch.ones_like(starts) if real is None else real
    count = real.cumsum(1) - 1
    place = count - (count * starts).cummax(1).values
    return starts | (real & (place % size == 0))


def from_starts(starts: torch.Tensor | None, real: torch.Tensor | None) -> Packing | None:
    if starts is None:
        return None
    is_readable = can_read(starts)
    if not (is_readable or torch.compiler.is_compiling()):
        return starts.cumsum(1)
    with_rows = F.pad(starts[:, 1:], (1, 0), value=True)
    bounds = F.pad(with_rows.flatten(), (0, 1), value=True).nonzero()[:, 0]
    torch._check(bounds.shape[0] >= 2)  # the compiler cannot tell
    longest = int(bounds.diff().max()) if is_readable else starts.shape[1]
    if real is None:
        bounds = bounds.int()
        return Documents(bounds, bounds, longest)
    real = real.flatten()
    key_bounds = F.pad(real.cumsum(0), (1, 0))[bounds]
    return Documents(bounds.int(), key_bounds.int(), longest, order=(~real).byte().argsort(stable=True))


def unsupported(what: str) -> NotImplementedError:
    return NotImplementedError(f'attn_implementation="tilewright" does not support {what}; use "eager"')


def refuse_any(found: torch.Tensor, what: str) -> None:
    if not can_read(found):
        torch._assert_async(~found.any(), "tilewright does not support " + what)
    elif found.any():
        raise unsupported(what)
