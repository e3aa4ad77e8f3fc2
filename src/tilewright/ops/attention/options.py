"""Checks the options that the three attention functions share, and puts each in the one form that a `Call` has."""

import torch

from tilewright.ops import checks

Window = tuple[int | None, int | None]
_INTEGERS = (*checks.INTEGERS, torch.SymInt)


def scale_and_window(
    causal: bool, scale: float | None, window: Window | None
) -> tuple[float | None, int | None, int | None]:
    """(scale, left, right)."""
    if scale is not None:
        checks.require_number("scale", scale)
        scale = float(scale)
    if window is None:
        return scale, None, 0 if causal else None
    if not isinstance(window, (tuple, list)) or len(window) != 2:
        raise TypeError(f"window is {window!r}; it must be a pair (left, right)")
    if not all(side is None or (isinstance(side, _INTEGERS) and side >= 0) for side in window):
        raise ValueError(f"window is {window!r}; each side must be an int from 0 up, or None for no bound")
    left, right = (None if side is None else _plain(side) for side in window)
    return scale, left, 0 if causal else right


def checked_softcap(softcap: float | None) -> float | None:
    if softcap is not None:
        checks.require_number("softcap", softcap)
        if not 1e-30 <= softcap <= 1e30:
            raise ValueError(f"softcap is {softcap}; it must be from 1e-30 to 1e30, or None for no cap")
        softcap = float(softcap)
    return softcap


def seed_and_dropout(q: torch.Tensor, dropout: float) -> tuple[torch.Tensor | None, float]:
    """The seed is drawn on q's device, so checkpointing restores it and each replay of a CUDA graph draws anew."""
    checks.require_number("dropout", dropout)
    if not 0 <= dropout <= 1:
        raise ValueError(f"dropout is {dropout}; it must be from 0 to 1")
    return torch.randint(2**62, (1,), device=q.device) if dropout else None, float(dropout)


def score_tensors(
    q: torch.Tensor,
    sequences: int,
    keys: int,
    alibi_slopes: torch.Tensor | None,
    sinks: torch.Tensor | None,
    mask: torch.Tensor | None,
) -> tuple[torch.Tensor | None, torch.Tensor | None, torch.Tensor | None]:
    _, queries, heads, _ = q.shape
    if alibi_slopes is not None:
        checks.require_beside("alibi_slopes", alibi_slopes, "q", q, checks.FLOATS)
        if alibi_slopes.shape not in ((heads,), (sequences, heads)):
            shape = tuple(alibi_slopes.shape)
            raise ValueError(
                f"alibi_slopes has shape {shape}; it must be (heads={heads}) or (batch={sequences}, heads)"
            )
        alibi_slopes = alibi_slopes[None] if alibi_slopes.dim() == 1 else alibi_slopes
    if sinks is not None:
        checks.require_beside("sinks", sinks, "q", q, checks.FLOATS)
        checks.require_shape("sinks", sinks, heads=heads)
    if mask is not None:
        checks.require_beside("mask", mask, "q", q, (torch.bool, *checks.FLOATS))
        whole = (sequences, heads, queries, keys)
        sizes = zip(reversed(mask.shape), reversed(whole), strict=False)
        if mask.dim() > len(whole) or any(size != 1 and size != wanted for size, wanted in sizes):
            raise ValueError(
                f"mask has shape {tuple(mask.shape)}; it must broadcast to "
                f"(batch={sequences}, heads={heads}, queries={queries}, keys={keys})"
            )
        mask = mask[(None,) * (len(whole) - mask.dim())]
    return alibi_slopes, sinks, mask


def longest(name: str, value: int | None) -> int | None:
    if value is not None and not isinstance(value, _INTEGERS):
        raise TypeError(f"{name} must be an int or None, not {type(value).__name__}")
    if value is not None and value < 0:
        raise ValueError(f"{name} is {value}; it must be at least 0")
    return None if value is None else _plain(value)


def _plain(count: int) -> int:
    """As the operator takes it. `int` would fix a traced length at its present value."""
    return min(count if isinstance(count, (int, torch.SymInt)) else int(count), 2**62)
