"""Attention over a paged cache of keys and values."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from tilewright.models.layers import Layer, Rank
from tilewright.models.loader import Shard, shifted
from tilewright.models.rotary import QueryGrowth, Rotary
from tilewright.models.step import Step
from tilewright.ops.linear.epilogue import Rotation
from tilewright.ops.linear.weight import Weight
from tilewright.ops.rope.api import ROPE


@dataclass(kw_only=True)
class Attention(Layer):
    heads: int
    kv_heads: int
    head_dim: int
    rotary: Rotary
    qkv_bias: bool = False
    out_bias: bool = False
    head_norms: bool = False  # each head of q and k is normed before it is rotated
    wide_norms: bool = False  # or all the heads of each are, as one vector
    query_growth: QueryGrowth | None = None
    scale: float | None = None  # of the scores; None is 1 / sqrt(head_dim)
    softcap: float | None = None
    sinks: bool = False
    gated: bool = False  # in q_proj, each head is followed by a gate for its result
    value_norm: bool = False  # with `head_norms`, each head of v is normed too, without a weight
    keys_as_values: bool = False  # v is projected by k's weight

    def allocate(self, rank: Rank) -> None:
        name, dim = self.name, self.head_dim
        q, kv = self.heads * dim, self.kv_heads * dim
        super().allocate(rank)
        self._own_q, self._own_kv = rank.shard.of(q, dim), rank.shard.shared_by(self.kv_heads).of(kv, dim)
        self._qkv = self._projections()
        self._head_norms = None
        if self.head_norms:
            self._head_norms = self._norm_of(f"{name}.q_norm", dim), self._norm_of(f"{name}.k_norm", dim)
        if self.wide_norms:
            self._wide_norms = self._norm_of(f"{name}.q_norm", q), self._norm_of(f"{name}.k_norm", kv)
        self._cos, self._sin = rank.tables(self.rotary)
        self._growth = None if self.query_growth is None else rank.tables(self.query_growth)[0]
        self._allocate_result()
        self.projections = self._qkv, self._out

    def forward(self, residual: torch.Tensor, step: Step, cache: Sequence[torch.Tensor]) -> torch.Tensor:
        k, v = cache
        scales = self._scales_of(k)
        rotation = Rotation(self._cos, self._sin, step.positions, step.slots, k, v, self._head_norms, **scales)
        fuses = self.rotary.dim == self.head_dim and not (self.wide_norms or self.gated or self.value_norm)
        q = self.rank.linear(residual, self._qkv, before=self._norm, then=rotation if fuses else None)
        if self.gated:
            gate, q = q.tensor_split([self._own_q.stop - self._own_q.start], 1)
        if self.wide_norms:
            q = self._normed_across_heads(q)
        if not fuses:
            q = self.rank.rotate(q, rotation, norms_v=self.value_norm)
        if self._growth is not None:
            q.mul_(self._growth.index_select(0, step.positions))
        out = self._attend(q, k, v, step)
        return self._add_result(residual, out.mul_(gate.sigmoid()) if self.gated else out, self._out)

    def splits_over(self, ranks: int) -> bool:
        return self.kv_heads % ranks == 0 or (ranks % self.kv_heads == 0 and ranks <= self.heads)

    def page_shapes(self, page_size: int, shard: Shard) -> list[tuple[int, ...]]:
        return [(page_size, max(self.kv_heads // shard.ranks, 1), self.head_dim)] * 2

    def _projections(self) -> Weight:
        """Any gates, then q, k and v."""
        dim, own_q, own_kv = self.head_dim, self._own_q, self._own_kv
        q, kv = self.heads * dim, self.kv_heads * dim
        if self.saved_stacked:
            features = {"qkv_proj": q + 2 * kv}
            rows = [("qkv_proj", own) for own in (own_q, shifted(own_kv, q), shifted(own_kv, q + kv))]
        else:
            features = {"q_proj": 2 * q if self.gated else q, "k_proj": kv, "v_proj": kv}
            starts = [2 * start + side for side in (dim, 0) for start in range(own_q.start, own_q.stop, dim)]
            rows = [("q_proj", slice(start, start + dim)) for start in starts] if self.gated else [("q_proj", own_q)]
            rows += [("k_proj", own_kv), ("k_proj" if self.keys_as_values else "v_proj", own_kv)]
        return self.rank.weights.stack(
            [(f"{self.name}.{name}", own) for name, own in rows],
            features={f"{self.name}.{name}": size for name, size in features.items()},
            width=self.hidden_size,
            bias=self.qkv_bias,
        )

    def _normed_across_heads(self, qkv: torch.Tensor) -> torch.Tensor:
        rank, kv = self.rank, self._own_kv.stop - self._own_kv.start
        q, k, v = qkv.tensor_split([-2 * kv, -kv], 1)
        if rank.shard.rank % max(rank.shard.ranks // self.kv_heads, 1):  # its neighbour gives this head to the sum
            k = torch.zeros_like(k)
        sides = zip((q, k), (self._own_q, self._own_kv), self._wide_norms, strict=True)
        normed = [rank.norm(rank.gather(x, own, len(norm.weight)), norm)[:, own] for x, own, norm in sides]
        return torch.cat([*normed, v], 1)

    def _allocate_result(self) -> None:
        weights, name, dim = self.rank.weights, self.name, self.head_dim
        own_heads, width = self.rank.shard.of(self.heads, 1), self.heads * dim
        self._sinks = weights.tensor(f"{name}.sinks", (self.heads,), (own_heads,)) if self.sinks else None
        self._out = weights.by_columns(
            f"{name}.o_proj", features=self.hidden_size, width=width, bias=self.out_bias, unit=dim
        )
        spellings, owner = (
            ("{0}_scale", "{0}_proj.{0}_scale", "{0}_proj.output_scale", "kv_scale"),
            self.cache_of or name,
        )
        self._cache_scales = weights.scales(
            {f"{side}_scale": [f"{owner}.{spelling.format(side)}" for spelling in spellings] for side in "kv"}
        )

    def _scales_of(self, k: torch.Tensor) -> dict[str, float]:
        return self._cache_scales if k.dtype == torch.float8_e4m3fn else {}

    def _attend(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, step: Step) -> torch.Tensor:
        left = None if self.window is None else self.window - 1
        scores = {"scale": self.scale, "softcap": self.softcap, "sinks": self._sinks} | self._scales_of(k)
        return step.attend(self.rank.attention, q.view(len(q), -1, self.head_dim), k=k, v=v, left=left, **scores)


@dataclass(kw_only=True)
class BorrowingAttention(Attention):
    """It has only queries, with a norm for each head. Its keys and values are those of the layer in `cache_of`."""

    def allocate(self, rank: Rank) -> None:
        Layer.allocate(self, rank)
        features, dim = {f"{self.name}.q_proj": self.heads * self.head_dim}, self.head_dim
        self._q = rank.weights.by_rows(features, width=self.hidden_size, bias=self.qkv_bias, unit=dim)
        self._q_norm = self._norm_of(f"{self.name}.q_norm", dim)
        self._cos, self._sin = rank.tables(self.rotary)
        self._rope = ROPE.implementation(self._q_norm.weight)
        self._allocate_result()

    def forward(self, residual: torch.Tensor, step: Step, cache: Sequence[torch.Tensor]) -> torch.Tensor:
        k, v = cache
        q = self.rank.linear(residual, self._q, before=self._norm).unflatten(1, (-1, self.head_dim))
        q = self._rope(self.rank.norm(q, self._q_norm), self._cos, self._sin, step.positions, False)
        return self._add_result(residual, self._attend(q, k, v, step), self._out)

    def page_shapes(self, page_size: int, shard: Shard) -> list[tuple[int, ...]]:
        return []
