from collections.abc import Callable

import torch

from tilewright.ops.tma import layout

_COMBINE: dict[str, Callable[..., torch.Tensor]] = {"add": torch.add, "min": torch.fmin, "max": torch.fmax}


def move(src: torch.Tensor, dst: torch.Tensor, op: str) -> None:
    layout.require_apart(src, dst)
    layout.transfers(src, dst.expand_as(src))
    combine(src, dst.expand_as(src), op)


def combine(src: torch.Tensor, dst: torch.Tensor, op: str) -> None:
    """For views of one shape. In a reduction, dst's first axis may have stride 0."""
    if op == "copy":
        dst.copy_(src)
        return
    for source, target in zip(src, dst, strict=True) if dst.stride(0) == 0 else [(src, dst)]:
        _COMBINE[op](target, source, out=target)


def broadcast(src: torch.Tensor, copies: int) -> torch.Tensor:
    out = src.new_empty((copies, *src.shape))
    layout.transfers(src.expand_as(out), out, keep_first=True)
    return out.copy_(src)


def transpose(src: torch.Tensor) -> torch.Tensor:
    out = src.new_empty(src.mT.shape)
    if out.numel():
        layout.transposition(src, out)
    return out.copy_(src.mT)


def gather_tiles(src: torch.Tensor, origins: torch.Tensor, box: list[int]) -> torch.Tensor:
    out = src.new_zeros((len(origins), *box))
    if out.numel() and src.numel():
        layout.gathering(src, box)
        for tile, origin in zip(out, origins.tolist(), strict=True):
            spans = [
                (max(at, 0), max(min(at + side, size), at, 0))
                for at, side, size in zip(origin, box, src.shape, strict=True)
            ]
            if all(start < stop for start, stop in spans):
                inside = tuple(slice(start - at, stop - at) for (start, stop), at in zip(spans, origin, strict=True))
                tile[inside] = src[tuple(slice(*span) for span in spans)]
    return out
