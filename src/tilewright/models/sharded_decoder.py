"""The decoder over one rank's shard of the weights. All the ranks call it together, and each gets the whole result."""

from collections.abc import Callable

import torch
import torch.nn.functional as F

from tilewright.models.architecture import Architecture
from tilewright.models.decoder import Decoder
from tilewright.models.weights import Weights
from tilewright.ops.linear.fusion import Projection

AddUp = Callable[[torch.Tensor], torch.Tensor]  # over the ranks; it may overwrite its argument


class ShardedDecoder(Decoder):
    def __init__(self, architecture: Architecture, weights: Weights, max_length: int, add_up: AddUp) -> None:
        super().__init__(architecture, weights, max_length)
        self._add_up, self._vocabulary = add_up, weights.shard.of(architecture.vocab_size)

    def _embed(self, tokens: torch.Tensor) -> torch.Tensor:
        """One rank has each token's row, and the others add zeros."""
        rows = tokens - self._vocabulary.start
        held = rows.clamp(0, len(self.weights.embedding) - 1)
        return self._add_up(super()._embed(held).masked_fill_((held != rows)[:, None], 0))

    def _add(self, stream: torch.Tensor, x: torch.Tensor, projection: Projection) -> torch.Tensor:
        """The stream and the bias must enter the sum only once."""
        if self.weights.shard.rank == 0:
            return self._add_up(super()._add(stream, x, projection))
        return self._add_up(self._linear(x, Projection(projection.weight)))

    def _logits(self, stream: torch.Tensor) -> torch.Tensor:
        """A sum with zeros is exact, and unlike a gather it takes parts of unequal size."""
        margins = self._vocabulary.start, self.architecture.vocab_size - self._vocabulary.stop
        return self._add_up(F.pad(super()._logits(stream), margins))
