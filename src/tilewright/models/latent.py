"""Latent attention, as DeepSeek's. A token leaves one vector in the cache, which gives every head its key and value.

That vector is the latent, and then a rotated tail that all keys share. There are two ways to attend to it. Expanding
it into keys and values is cheap for each pair of tokens, but is work for each key. Absorbing that projection into q and
the output leaves nothing to do for a key, and suits few queries.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from tilewright.models.config import Config, layer_fields, number, rotary, size
from tilewright.models.layers import Layer, Rank
from tilewright.models.loader import Shard
from tilewright.models.rotary import Rotary
from tilewright.models.step import Step
from tilewright.ops.attention.call import LARGEST_FORWARD_DIM, ROTARY_TAIL, AttentionCall
from tilewright.ops.attention.latent.store import STORE_LATENT
from tilewright.ops.linear.epilogue import Norm

INNER_EPS = 1e-6  # of the norms of q's and the cache's latents, which transformers does not take from the config
MOST_EXPANDED_KEYS = 2**17
EXPANDED_BYTES = 2**28  # of keys and values at one time, which take a few heads each


@dataclass(kw_only=True)
class LatentAttention(Layer):
    heads: int
    q_rank: int | None  # of the latent that q goes through, if any
    kv_rank: int
    nope_dim: int  # the channels of q and k before the tail
    v_dim: int
    rotary: Rotary  # of the tail
    scale: float
    interleaved: bool = True
    bias: bool = False

    def allocate(self, rank: Rank) -> None:
        weights, name, hidden, heads = rank.weights, self.name, self.hidden_size, self.heads
        dim, kv_dim = self.nope_dim + self.rotary.dim, self.nope_dim + self.v_dim
        super().allocate(rank)
        whole = {f"{name}.q_a_proj": self.q_rank} if self.q_rank else {}  # every rank has these, and so the cache
        whole[f"{name}.kv_a_proj_with_mqa"] = self.kv_rank + self.rotary.dim
        rows = [(each, slice(0, features)) for each, features in whole.items()]
        self._down = weights.stack(rows, features=whole, width=hidden, bias=self.bias)
        q = {f"{name}.q_b_proj" if self.q_rank else f"{name}.q_proj": heads * dim}
        self._q = weights.by_rows(q, width=self.q_rank or hidden, unit=dim)
        self._q_norm = self._norm
        if self.q_rank:
            self._q_norm = Norm(weights.norm(f"{name}.q_a_layernorm", self.q_rank), INNER_EPS)
        self._kv_norm = weights.norm(f"{name}.kv_a_layernorm", self.kv_rank)

        up, own = f"{name}.kv_b_proj", rank.shard.of(heads * kv_dim, kv_dim)
        plain = weights.stack([(up, own)], features={up: heads * kv_dim}, width=self.kv_rank, plain=True).data
        assert isinstance(plain, torch.Tensor)
        self._up = plain.view(-1, kv_dim, self.kv_rank)  # by head: the rows for its key, then for its value
        self._out = weights.by_columns(
            f"{name}.o_proj", features=hidden, width=heads * self.v_dim, bias=self.bias, unit=self.v_dim
        )
        # A checkpoint's scales for an FP8 cache are read and left unused: a latent is normed, and fits as it is.
        weights.scales({side: [f"{name}.{side}_scale"] for side in "kv"})
        self._tables, self._store = rank.tables(self.rotary), STORE_LATENT.implementation(plain)

    def forward(self, residual: torch.Tensor, step: Step, cache: Sequence[torch.Tensor]) -> torch.Tensor:
        (pages,), tokens, decoded = cache, len(residual), len(step.lengths) * step.width
        down = self.rank.linear(residual, self._down, before=self._norm)
        low_q, latent = down.tensor_split([self.q_rank or 0], 1)
        q = self.rank.linear(low_q if self.q_rank else residual, self._q, before=self._q_norm)
        q = q.unflatten(1, (len(self._up), -1))

        # The tokens before `absorbed` get a q as wide as the cache, and the others have theirs rotated in place.
        absorbed = decoded if self._expands(tokens - decoded, step) else tokens
        wide = q.new_empty((absorbed, len(self._up), pages.shape[-1]))
        places = step.positions, step.slots, *self._tables
        self._store(pages, q, wide, latent, self._kv_norm, *places, INNER_EPS, self.interleaved)
        out = q.new_empty((tokens, len(self._up), self.v_dim))
        if absorbed > 0:
            self._attend_absorbed(q[:absorbed], wide, pages, step, out[:absorbed])
        if absorbed < tokens:
            self._attend_expanded(q[absorbed:], pages, step, out[absorbed:])
        return self._add_result(residual, out.flatten(1), self._out)

    def splits_over(self, ranks: int) -> bool:
        return ranks <= self.heads

    def page_shapes(self, page_size: int, shard: Shard) -> list[tuple[int, ...]]:
        return [(page_size, 1, self.kv_rank + self.rotary.dim)]

    def _expands(self, queries: int, step: Step) -> bool:
        """Whether that takes the chunks fewer products. Either way, their own tokens go through `_up` once."""
        keys, kv_dim = step.prefill_keys, self.nope_dim + self.v_dim
        if not 0 < keys <= MOST_EXPANDED_KEYS:
            return False
        pairs = keys * queries // (len(step.query_bounds) - 1)
        return (keys - queries) * self.kv_rank * kv_dim <= pairs * max(2 * self.kv_rank - kv_dim, 0)

    def _attend_absorbed(
        self, q: torch.Tensor, wide: torch.Tensor, pages: torch.Tensor, step: Step, out: torch.Tensor
    ) -> None:
        to_keys, to_values = self._up.tensor_split([self.nope_dim], 1)
        torch.bmm(q[..., : self.nope_dim].transpose(0, 1), to_keys, out=wide[..., : self.kv_rank].transpose(0, 1))
        summed = step.attend(self.rank.attention, wide, k=pages, v=pages[..., : self.kv_rank], scale=self.scale)
        torch.bmm(summed.unflatten(1, (-1, self.kv_rank)).transpose(0, 1), to_values.mT, out=out.transpose(0, 1))

    def _attend_expanded(self, q: torch.Tensor, pages: torch.Tensor, step: Step, out: torch.Tensor) -> None:
        latent, tail = _keys_of_chunks(pages, step).to(q.dtype).tensor_split([self.kv_rank], -1)
        head_bytes = len(latent) * (self._up.shape[1] + q.shape[2]) * q.itemsize
        heads = max(EXPANDED_BYTES // head_bytes, 1)
        for up, own_q, own_out in zip(self._up.split(heads), q.split(heads, 1), out.split(heads, 1), strict=True):
            expanded = F.linear(latent[:, 0], up.flatten(0, 1)).unflatten(1, up.shape[:2])
            k, v = expanded.tensor_split([self.nope_dim], 2)
            k = torch.cat([k, tail.expand(-1, len(up), -1)], 2)
            call = AttentionCall(
                own_q, k, v, scale=self.scale, right=0, query_bounds=step.query_bounds, key_bounds=step.key_bounds
            )
            own_out.copy_(self.rank.attention(*call)[0])


def _keys_of_chunks(pages: torch.Tensor, step: Step) -> torch.Tensor:
    """End to end, as `key_bounds` counts them."""
    bounds, page_size = step.key_bounds, pages.shape[1]
    key = torch.arange(step.prefill_keys, dtype=bounds.dtype, device=bounds.device).clamp_(max=bounds[-1] - 1)
    chunk = torch.searchsorted(bounds[1:], key, right=True)
    key -= bounds[chunk]
    return pages[step.block_table[len(step.lengths) :][chunk, key // page_size], key % page_size]


def latent_attention(config: Config, i: int) -> LatentAttention:
    for key, most in {"kv_lora_rank": LARGEST_FORWARD_DIM, "qk_rope_head_dim": ROTARY_TAIL}.items():
        if size(config, key) > most or size(config, key) % 2:
            raise ValueError(f"config.json has {key} {size(config, key)}; it must be even and at most {most}")
    nope_dim, tail, parameters = size(config, "qk_nope_head_dim"), config.qk_rope_head_dim, config.rope_parameters
    rotation, scale = rotary(config, i, tail), (nope_dim + tail) ** -0.5
    if rotation.dim != tail:
        raise ValueError("config.json has a partial_rotary_factor; latent attention rotates all of qk_rope_head_dim")
    if type(rotation) is not Rotary and parameters.get("mscale_all_dim"):  # YaRN's gain, for every channel
        growth = 0.1 * math.log(max(number("factor", parameters.get("factor")), 1))
        scale *= (1 + growth * number("mscale_all_dim", parameters["mscale_all_dim"])) ** 2
    return LatentAttention(
        heads=size(config, "num_attention_heads"),
        q_rank=None if config.q_lora_rank is None else size(config, "q_lora_rank"),
        kv_rank=config.kv_lora_rank,
        nope_dim=nope_dim,
        v_dim=size(config, "v_head_dim"),
        rotary=rotation,
        scale=scale,
        interleaved=bool(config.rope_interleave),
        bias=bool(config.attention_bias),
        **layer_fields(config, i, "self_attn", "input_layernorm"),
    )
