"""`tw.deformable_attention`'s two kernels beside deformops, in float16 on uniformly random locations."""

import importlib
import importlib.util
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch

import tilewright as tw
from tilewright.bench import machine
from tilewright.bench.method import new_run, replayed_seconds, require_close
from tilewright.bench.table import MICROSECONDS, OURS, Run, Suite, Table, timed_row
from tilewright.runtime.terminal import progress

Attend = Callable[..., torch.Tensor]
SUITE: Suite = {"deformable attention": {}}
CHANNELS = 32
INPUT_SETS = 6  # taken in turn, so that none is found in L2
STAGED, STAGED_CONFIG = "tilewright, TMA forward", tw.DeformableTmaConfig(2, 8, 8)


@dataclass(frozen=True)
class Shape:
    batch: int
    queries: int
    heads: int
    points: int
    levels: tuple[tuple[int, int], ...]

    def inputs(self) -> list[torch.Tensor]:
        """value, locations, weights and the output's gradient."""
        pixels = sum(height * width for height, width in self.levels)
        points = (self.batch, self.queries, self.heads, len(self.levels), self.points)
        return [
            torch.randn(self.batch, pixels, self.heads, CHANNELS, device="cuda").half(),
            torch.rand(*points, 2, device="cuda").half(),
            torch.rand(points, device="cuda").half() / self.points,
            torch.randn(self.batch, self.queries, self.heads * CHANNELS, device="cuda").half(),
        ]

    def bytes_moved(self) -> dict[str, int]:
        """Each input and result once, less the values that so few points cannot reach."""
        points = self.queries * self.points
        reached = sum(min(height * width, 4 * points) for height, width in self.levels)
        whole = sum(height * width for height, width in self.levels)
        sampling = 3 * points * len(self.levels)
        forward = (reached + self.queries) * CHANNELS + sampling
        elements = {"forward": forward, "backward": forward + whole * CHANNELS + sampling}
        return {way: 2 * self.batch * self.heads * count for way, count in elements.items()}


_PYRAMID = ((100, 167), (50, 84), (25, 42), (13, 21))
SHAPES = {
    "encoder": Shape(2, 22223, 8, 4, _PYRAMID),
    "decoder": Shape(2, 900, 8, 4, _PYRAMID),
    "batched": Shape(48, 1000, 1, 8, ((92, 160), (46, 80), (23, 40), (12, 20))),
}


def measure() -> Run:
    run = new_run("deformable")
    run["versions"]["deformops"] = machine.version_of("deformops")
    seconds = {name: _time(SHAPES[name]) for name in progress(SHAPES, "Timing")}
    return run | {"seconds": seconds, "bytes_moved": {name: shape.bytes_moved() for name, shape in SHAPES.items()}}


def tables(run: Run) -> Iterator[Table]:
    rows = [
        timed_row(run, f"{shape}, {way}", seconds[way], bytes_moved=run["bytes_moved"][shape][way])
        for way in ("forward", "backward")
        for shape, seconds in run["seconds"].items()
    ]
    yield Table("deformable", "Deformable attention", MICROSECONDS, rows, (OURS, STAGED))


def _time(shape: Shape) -> dict[str, dict[str, float]]:
    """Seconds by direction and contender. The backward's is what it adds to the forward's."""
    contenders, sets = _contenders(shape), [shape.inputs() for _ in range(INPUT_SETS)]
    expected = _both_passes(contenders[OURS], [tensor.float() for tensor in sets[0]])
    for name, attend in contenders.items():
        # The location's gradient jumps at each pixel's edge, so implementations may differ there.
        for found, wanted in list(zip(_both_passes(attend, sets[0]), expected, strict=True))[:2]:
            require_close(name, found.flatten(), wanted.flatten())
    seconds = replayed_seconds(
        {name: [partial(attend, *inputs[:3]) for inputs in sets] for name, attend in contenders.items()}
        | {f"{name}, both": [partial(_both_passes, attend, x) for x in sets] for name, attend in contenders.items()}
    )
    return {
        "forward": {name: seconds[name] for name in contenders},
        "backward": {name: seconds[f"{name}, both"] - seconds[name] for name in contenders},
    }


def _contenders(shape: Shape) -> dict[str, Attend]:
    def ours(config: tw.DeformableTmaConfig | None) -> Attend:
        return lambda value, at, weights: tw.deformable_attention(value, shape.levels, at, weights, config=config)

    contenders = {OURS: ours(None)}
    if torch.cuda.get_device_capability() >= (9, 0):
        contenders[STAGED] = ours(STAGED_CONFIG)
    if importlib.util.find_spec("deformops"):
        msda, sides = importlib.import_module("deformops.registry").msda, torch.tensor(shape.levels, device="cuda")
        starts = sides.prod(1).cumsum(0) - sides.prod(1)
        contenders["deformops"] = lambda value, at, weights: msda(value, sides, starts, at, weights.flatten(3))
    return contenders


def _both_passes(attend: Attend, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    leaves = [tensor.detach().requires_grad_() for tensor in inputs[:3]]
    out = attend(*leaves)
    return [out.detach(), *torch.autograd.grad(out, leaves, inputs[3].view_as(out))]
