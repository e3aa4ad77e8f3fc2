"""Picks the next token on the logits' device."""

import random

import torch

from tilewright.engine.request import SamplingParams
from tilewright.ops.argmax.api import argmax


class Sampler:
    """One request's draws. Each uses one number from the host, so a seed means the same on every device."""

    def __init__(self, params: SamplingParams) -> None:
        self._params = params
        draws = params.seed is None and params.temperature > 0
        self._random = random.Random(int(torch.randint(2**62, ())) if draws else int(params.seed or 0))

    def __call__(self, logits: torch.Tensor) -> int:
        if self._params.temperature == 0:
            return int(argmax(logits))
        cumulative = self._weights(logits).cumsum(0)
        token = torch.searchsorted(cumulative, cumulative[-1] * self._random.random(), right=True)
        return min(int(token), len(logits) - 1)

    def _weights(self, logits: torch.Tensor) -> torch.Tensor:
        """Proportional to the probabilities: 1 for the likeliest token, and 0 for those filtered out."""
        params = self._params
        scores = logits.double().nan_to_num_(nan=-torch.inf)
        weights = scores.sub_(scores.max()).div_(params.temperature).exp_()
        if 0 < params.top_k < len(weights):
            weights *= weights >= weights.topk(params.top_k).values[-1]
        if params.top_p < 1:
            ranked, order = weights.sort(descending=True, stable=True)
            cumulative = ranked.cumsum(0)
            ranked[1:] *= cumulative[:-1] < params.top_p * cumulative[-1]
            weights.scatter_(0, order, ranked)
        if params.min_p > 0:
            weights *= weights >= params.min_p
        return weights
