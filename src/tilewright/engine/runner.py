"""Runs the decoder over the paged cache: a prompt eagerly, and each new token by replaying a CUDA graph."""

from collections.abc import Sequence

import torch

from tilewright.engine.block_pool import PAGE_SIZE, pages_for
from tilewright.models.decoder import Decoder, Step, cache_shape
from tilewright.runtime.graph import Recorder


class Runner:
    def __init__(self, decoder: Decoder, pages: int, max_length: int) -> None:
        self.decoder = decoder
        self._cache = decoder.weights.norm.new_empty(cache_shape(decoder.architecture, pages, PAGE_SIZE))
        self._device = self._cache.device

        # A decode step reads everything from one tensor, so one copy feeds it: token, position, length, block table.
        self._inputs = torch.zeros(3 + pages_for(max_length), dtype=torch.int32, device=self._device)
        token, position, length, block_table = self._inputs[None].tensor_split([1, 2, 3], dim=1)
        self._decode_step = Step(token, position, block_table, length[0])
        self._graph = None
        if self._cache.is_cuda:
            self._graph, self._logits = Recorder(self._device).capture(lambda: decoder(self._decode_step, self._cache))

    def prefill(self, tokens: Sequence[int], pages: Sequence[int]) -> torch.Tensor:
        """The logits after a whole prompt."""
        rows = (tokens, range(len(tokens)), pages)
        ids, positions, block_table = (torch.tensor([row], dtype=torch.int32, device=self._device) for row in rows)
        return self.decoder(Step(ids, positions, block_table, lengths=None), self._cache)[0]

    def decode(self, token: int, position: int, pages: Sequence[int]) -> torch.Tensor:
        """The logits after one more token. The next call may overwrite them."""
        inputs = torch.tensor([token, position, position + 1, *pages], dtype=torch.int32)
        self._inputs[: len(inputs)].copy_(inputs, non_blocking=True)
        if self._graph is None:
            return self.decoder(self._decode_step, self._cache)[0]
        self._graph.replay()
        return self._logits[0]
