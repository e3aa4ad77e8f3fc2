"""The TMA operations beside torch's copies, all launched eagerly."""

from collections.abc import Iterator

import torch

from tilewright import tma
from tilewright.bench.method import new_run
from tilewright.bench.table import OURS, Row, Run, Suite, Table, roofline
from tilewright.runtime import timing

SUITE: Suite = {"TMA": {}}
SIDE = 16384  # 512 MB of bfloat16
COPIES, TILE = 8, 64
PEERS = {
    "tma.copy": "torch copy",
    "tma.transpose": "torch transposing copy",
    "tma.gather_tiles": "torch tiling copy",
    "tma.broadcast, multicast": "torch broadcast",
    "tma.broadcast, plain loads": "torch broadcast",
    "tma.reduce": "torch add_",
}


def measure() -> Run:
    return new_run("tma") | {"bytes_per_second": _rates()}


def tables(run: Run) -> Iterator[Table]:
    rates, limit = run["bytes_per_second"], roofline(run, 1, bytes_moved=1e12)
    rows = [Row(name, {OURS: rates[name] / 1e12, "torch": rates[peer] / 1e12}, limit) for name, peer in PEERS.items()]
    yield Table("tma", "TMA operations on 512 MB", "TB/s", rows)


def _rates() -> dict[str, float]:
    """Bytes a second, counting each byte that has to be read or written once."""
    from tilewright.ops.tma import launcher

    src = torch.randn(SIDE, SIDE, device="cuda", dtype=torch.bfloat16)
    dst, part = torch.empty_like(src), src[: SIDE // COPIES]
    spread, copied = part.expand(COPIES, *part.shape), 2 * src.nbytes
    corners = torch.arange(0, SIDE, TILE, device="cuda", dtype=torch.int32)
    origins, tiled = torch.cartesian_prod(corners, corners), src.view(-1, TILE, SIDE // TILE, TILE).transpose(1, 2)
    # The work, its right result, and its bytes.
    contenders: dict[str, tuple[timing.Work, torch.Tensor | None, int]] = {
        "torch copy": (lambda: dst.copy_(src), src, copied),
        "tma.copy": (lambda: tma.copy(src, dst), src, copied),
        "torch transposing copy": (lambda: dst.copy_(src.T), src.T, copied),
        "tma.transpose": (lambda: tma.transpose(src), src.T, copied),
        "torch tiling copy": (lambda: tiled.contiguous(), tiled, copied),
        "tma.gather_tiles": (lambda: tma.gather_tiles(src, origins, (TILE, TILE)).view(tiled.shape), tiled, copied),
        "torch broadcast": (lambda: spread.contiguous(), spread, part.nbytes + src.nbytes),
        "tma.broadcast, multicast": (lambda: tma.broadcast(part, COPIES), spread, part.nbytes + src.nbytes),
        "tma.broadcast, plain loads": (
            lambda: launcher.broadcast(part, COPIES, multicast=False),
            spread,
            part.nbytes + src.nbytes,
        ),
        "torch add_": (lambda: dst.add_(src), None, 3 * src.nbytes),
        "tma.reduce": (lambda: tma.reduce(dst, src), src, 3 * src.nbytes),
    }
    for name, (work, expected, _) in contenders.items():
        dst.zero_()
        if expected is not None and not torch.equal(work(), expected):  # type: ignore[arg-type]
            raise AssertionError(f"{name} is wrong, so its time would mean nothing")
    seconds = timing.gpu_seconds({name: work for name, (work, _, _) in contenders.items()})
    return {name: moved / seconds[name] for name, (_, _, moved) in contenders.items()}
