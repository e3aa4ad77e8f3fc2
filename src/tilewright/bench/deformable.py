"""`tw.deformable_attention`'s two kernels beside deformops, in float16 on uniformly random locations."""

import functools
import importlib
import importlib.util
import itertools
from collections.abc import Callable
from dataclasses import dataclass

import torch

from tilewright.ops.deformable.api import deformable_attention
from tilewright.ops.deformable.budget import DeformableTmaConfig
from tilewright.runtime import timing
from tilewright.runtime.device import gpu_of
from tilewright.runtime.graph import Recorder

Attend = Callable[..., torch.Tensor]
CHANNELS = 32
INPUT_SETS = 6  # taken in turn, so that none is found in L2
STAGED = DeformableTmaConfig(2, 8, 8)
LARGEST_ERROR = 0.02  # relative; deformops sums the value's gradient in float16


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


def measure(shape: Shape) -> dict[str, dict[str, float]]:
    """Seconds by direction and contender. The backward's is what it adds to the forward's."""
    contenders, sets = _contenders(shape), [shape.inputs() for _ in range(INPUT_SETS)]
    expected = _both_passes(contenders["tilewright"], [tensor.float() for tensor in sets[0]])
    for name, attend in contenders.items():
        # The location's gradient jumps at each pixel's edge, so implementations may differ there.
        for found, wanted in list(zip(_both_passes(attend, sets[0]), expected, strict=True))[:2]:
            if not (found - wanted).norm() < LARGEST_ERROR * wanted.norm():
                raise AssertionError(f"{name} is wrong, so its time would mean nothing")

    def run(attend: Attend, backward: bool) -> None:
        for inputs in sets:
            _both_passes(attend, inputs) if backward else attend(*inputs[:3])

    recorder, keys = Recorder(sets[0][0].device), itertools.product(contenders, (False, True))
    graphs = {key: recorder.capture(functools.partial(run, contenders[key[0]], key[1]))[0] for key in keys}
    seconds = timing.gpu_seconds({key: graph.replay for key, graph in graphs.items()})
    return {
        "forward": {name: seconds[name, False] / INPUT_SETS for name in contenders},
        "backward": {name: (seconds[name, True] - seconds[name, False]) / INPUT_SETS for name in contenders},
    }


def _contenders(shape: Shape) -> dict[str, Attend]:
    def ours(config: DeformableTmaConfig | None) -> Attend:
        return lambda value, at, weights: deformable_attention(value, shape.levels, at, weights, config=config)

    contenders = {"tilewright": ours(None)}
    if gpu_of(torch.device("cuda", torch.cuda.current_device())).capability >= (9, 0):
        contenders["tilewright, TMA forward"] = ours(STAGED)
    if importlib.util.find_spec("deformops"):
        msda, sides = importlib.import_module("deformops.registry").msda, torch.tensor(shape.levels, device="cuda")
        starts = sides.prod(1).cumsum(0) - sides.prod(1)
        contenders["deformops"] = lambda value, at, weights: msda(value, sides, starts, at, weights.flatten(3))
    return contenders


def _both_passes(attend: Attend, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    leaves = [tensor.detach().requires_grad_() for tensor in inputs[:3]]
    out = attend(*leaves)
    return [out.detach(), *torch.autograd.grad(out, leaves, inputs[3].view_as(out))]
