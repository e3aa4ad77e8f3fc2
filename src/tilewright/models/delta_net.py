"""The gated DeltaNet layer, which keeps a state of fixed size where attention keeps every key."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import torch

from tilewright.models.layers import Layer, Rank, StateShape
from tilewright.models.loader import Shard, shifted
from tilewright.models.step import Step
from tilewright.ops.delta.api import mix_for
from tilewright.ops.delta.reference import MixCall
from tilewright.ops.linear.weight import Weight


@dataclass(kw_only=True)
class DeltaNet(Layer):
    """A rank has some of the key heads, and the value heads that share them."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int

    def allocate(self, rank: Rank) -> None:
        weights, name, shard, heads = rank.weights, self.name, rank.shard, self.value_heads
        keys, values = self.key_heads * self.key_dim, heads * self.value_dim
        super().allocate(rank)
        if self.saved_stacked:
            self._in = self._by_key_head({"in_proj_qkvz": (keys, keys, values, values), "in_proj_ba": (heads, heads)})
        else:
            sizes: dict[str, int | tuple[int, ...]] = {"qkv": (keys, keys, values), "z": values, "b": heads, "a": heads}
            named = {f"{name}.in_proj_{part}": size for part, size in sizes.items()}
            self._in = weights.by_rows(named, width=self.hidden_size, unit=1)
        self._widths = [size // shard.ranks for size in (2 * keys + values, values, heads, heads)]

        channels, own_heads = range(2 * keys + values), (shard.of(heads, 1),)
        parts = channels[:keys], channels[keys : 2 * keys], channels[2 * keys :]
        own = [channel for part in parts for channel in part[shard.of(len(part), 1)]]
        convolution = weights.tensor(f"{name}.conv1d.weight", (len(channels), 1, self.conv_width), (own,))
        self._weights = {
            "conv_weight": convolution[:, 0],
            "A_log": weights.tensor(f"{name}.A_log", (heads,), own_heads, torch.float32),
            "dt_bias": weights.tensor(f"{name}.dt_bias", (heads,), own_heads, torch.float32),
            "norm_weight": weights.norm(f"{name}.norm", self.value_dim),
        }
        self._out = weights.by_columns(f"{name}.out_proj", features=self.hidden_size, width=values, bias=False, unit=1)
        self._mix = mix_for(convolution)

    def forward(self, residual: torch.Tensor, step: Step, cache: Sequence[torch.Tensor]) -> torch.Tensor:
        state, past, tickets = cache
        qkv, z, b, a = self.rank.linear(residual, self._in, before=self._norm).split(self._widths, 1)
        call = MixCall(
            qkv=qkv,
            z=z.unflatten(1, (-1, self.value_dim)),
            a=a,
            b=b,
            state=state,
            conv_state=past.mT,
            eps=self.eps,
            sources=step.state_sources,
            targets=step.state_targets,
            tickets=tickets,
            depth=step.width,
            bounds=step.query_bounds,
            **self._weights,
        )
        return self._add_result(residual, self._mix(call).flatten(1), self._out)

    def splits_over(self, ranks: int) -> bool:
        return self.key_heads % ranks == 0

    def state_shapes(self, shard: Shard) -> list[StateShape]:
        key_heads, heads = self.key_heads // shard.ranks, self.value_heads // shard.ranks
        return [
            ((heads, self.key_dim, self.value_dim), torch.float32),
            ((self.conv_width, 2 * key_heads * self.key_dim + heads * self.value_dim), None),
            ((key_heads,), torch.int32),
        ]

    def _by_key_head(self, projections: dict[str, tuple[int, ...]]) -> Weight:
        """Their parts one after another, from a checkpoint that has each key head's share of all the parts together."""
        rows, own = [], range(self.key_heads)[self.rank.shard.of(self.key_heads, 1)]
        features = {f"{self.name}.{name}": sum(sizes) for name, sizes in projections.items()}
        for name, sizes in zip(features, projections.values(), strict=True):
            ends = list(accumulate((size // self.key_heads for size in sizes), initial=0))
            rows += [(name, shifted(slice(*part), head * ends[-1])) for part in pairwise(ends) for head in own]
        return self.rank.weights.stack(rows, features=features, width=self.hidden_size)
