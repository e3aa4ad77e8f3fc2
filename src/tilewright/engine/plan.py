"""What to load, in the terms that are the same for every rank."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from tilewright.engine import placement
from tilewright.engine.block_pool import PAGE_SIZE
from tilewright.models.architecture import Architecture
from tilewright.models.checkpoint import Checkpoint
from tilewright.models.shard import WHOLE, Shard
from tilewright.models.weights import Weights


class Sizes(NamedTuple):
    """A runner's."""

    pages: int
    max_length: int
    max_batch: int
    prefill_chunk: int


@dataclass(frozen=True)
class Plan:
    architecture: Architecture
    dtype: torch.dtype
    random_weights: bool
    max_length: int | None
    cache_tokens: int | None
    max_batch: int
    prefill_chunk: int

    def fit(self, device: torch.device, shard: Shard = WHOLE, sharers: int = 1) -> Sizes:
        """`sharers` is the number of ranks that draw on this device's memory."""
        wanted = self.max_length, self.cache_tokens, self.max_batch
        max_length, pages = placement.fit_cache(self.architecture, self.dtype, device, *wanted, shard, sharers)
        return Sizes(pages, max_length, self.max_batch, min(self.prefill_chunk, pages * PAGE_SIZE))

    def weights(
        self,
        checkpoint: Checkpoint,
        device: torch.device,
        shard: Shard = WHOLE,
        check: Callable[[], None] | None = None,
    ) -> Weights:
        weights = Weights(self.architecture, self.dtype, device, shard)
        if self.random_weights:
            weights.randomize()
        else:
            weights.load(checkpoint, check)
        return weights
