"""The runner of one rank among several."""

import torch

from tilewright.engine.inputs import Shape
from tilewright.engine.job import Piece
from tilewright.engine.parallel.group import Group
from tilewright.engine.plan import Sizes
from tilewright.engine.runner import Runner
from tilewright.models.architecture import Architecture
from tilewright.models.sharded_decoder import ShardedDecoder
from tilewright.models.weights import Weights


class ShardRunner(Runner):
    def __init__(self, architecture: Architecture, weights: Weights, sizes: Sizes, group: Group) -> None:
        super().__init__(ShardedDecoder(architecture, weights, sizes.max_length, group.add_up), *sizes)
        self._group = group

    def forget_graphs(self) -> None:
        self._graphs.clear()

    def _shape(self, pieces: list[Piece]) -> Shape:
        """Gloo works on the host, where no graph can follow."""
        shape = super()._shape(pieces)
        return shape if self._group.is_nccl else shape._replace(rows=None)

    def _draw(self, logits: torch.Tensor, settings: tuple[torch.Tensor, ...], shape: Shape) -> None:
        """The next step may read these tokens on every rank. If each drew its own, a rounding could part them."""
        if self._group.shard.rank == 0:
            super()._draw(logits, settings, shape)
        self._group.copy_from_rank_0(self._buffer[: self._most_rows])
