"""The layers that families are made of. Each owns its tensors, how ranks share them, its cache and its forward pass."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from tilewright.models.loader import Shard, Weights
from tilewright.models.rotary import Rotary
from tilewright.ops.attention.api import ATTENTION
from tilewright.ops.attention.call import AttentionCall
from tilewright.ops.linear.api import fused_linear_for, runs_in_fp8
from tilewright.ops.linear.epilogue import Norm, Prologue, Residual, Rotation, SwiGlu
from tilewright.ops.linear.weight import Weight

AllReduce = Callable[[torch.Tensor], torch.Tensor]  # sums over the ranks, and may overwrite its argument


@dataclass(frozen=True)
class Step:
    """The tokens of one forward pass. First come those to decode, each of its own sequence; then chunks to prefill."""

    tokens: torch.Tensor
    positions: torch.Tensor
    slots: torch.Tensor  # where each goes in the paged cache; negative for none
    block_table: torch.Tensor  # a row for each token to decode, then for each chunk
    lengths: torch.Tensor  # of the decoding sequences, their new tokens included
    query_bounds: torch.Tensor  # of the chunks, as `attention_varlen` takes them
    key_bounds: torch.Tensor
    wanted: torch.Tensor | None  # the tokens whose logits to return; None is all


class Rank:
    """What the layers in one process share: their weights, the ops for their device, and the way to the other ranks."""

    def __init__(self, weights: Weights, max_length: int, all_reduce: AllReduce | None) -> None:
        self.weights, self.shard, self.all_reduce = weights, weights.shard, all_reduce
        like = torch.empty(0, dtype=weights.dtype, device=weights.device)
        self.linear, self.attention = fused_linear_for(like), ATTENTION.implementation(like)
        device = torch.device("cpu") if like.is_meta else like.device  # arithmetic there imports torch's compiler
        self.rotary_tables = functools.cache(lambda rotary: rotary.tables(max_length, device))

    def add_projection(
        self, residual: torch.Tensor, x: torch.Tensor, weight: Weight, before: Prologue | None = None
    ) -> torch.Tensor:
        """`residual + linear(x, weight)` for a weight cut by columns. The residual and bias enter the sum only once."""
        if self.shard.rank == 0:
            total = self.linear(x, weight, before=before, then=Residual(residual))
        else:
            total = self.linear(x, replace(weight, bias=None), before=before)
        return total if self.all_reduce is None else self.all_reduce(total)


@dataclass(kw_only=True)
class Layer(ABC):
    """Its fields describe it, and are plain data. A decoder has each layer's copy `allocate` its tensors."""

    name: str  # in a checkpoint, of the module that holds its projections
    norm_name: str
    hidden_size: int
    eps: float

    @abstractmethod
    def allocate(self, rank: Rank) -> None: ...

    @abstractmethod
    def forward(self, residual: torch.Tensor, step: Step, cache: Sequence[torch.Tensor]) -> torch.Tensor:
        """The residual, (tokens, hidden_size), with this layer's result added. The argument may be overwritten."""

    @abstractmethod
    def splits_over(self, ranks: int) -> bool: ...

    def page_shapes(self, page_size: int, shard: Shard) -> list[tuple[int, ...]]:
        """The shape of one page of each tensor that it caches."""
        return []


@dataclass(kw_only=True)
class Attention(Layer):
    heads: int
    kv_heads: int
    head_dim: int
    rotary: Rotary
    window: int | None = None  # how many tokens one sees, itself included; None is all
    qkv_bias: bool = False
    out_bias: bool = False
    head_norms: bool = False  # each head of q and k is normed before it is rotated

    def allocate(self, rank: Rank) -> None:
        weights, name, hidden, dim = rank.weights, self.name, self.hidden_size, self.head_dim
        q, kv = self.heads * dim, self.kv_heads * dim
        self.rank = rank
        self._norm = Norm(weights.norm(self.norm_name, hidden), self.eps)
        projections = {f"{name}.q_proj": q, f"{name}.k_proj": kv, f"{name}.v_proj": kv}
        self._qkv = weights.by_rows(projections, width=hidden, bias=self.qkv_bias, unit=dim)
        self._head_norms = None
        if self.head_norms:
            q_norm, k_norm = weights.norm(f"{name}.q_norm", dim), weights.norm(f"{name}.k_norm", dim)
            self._head_norms = Norm(q_norm, self.eps), Norm(k_norm, self.eps)
        self._out = weights.by_columns(f"{name}.o_proj", features=hidden, width=q, bias=self.out_bias, unit=dim)
        self._cos, self._sin = rank.rotary_tables(self.rotary)
        spellings = "{0}_scale", "{0}_proj.{0}_scale", "{0}_proj.output_scale", "kv_scale"
        self._cache_scales = weights.scales(
            {f"{side}_scale": [f"{name}.{spelling.format(side)}" for spelling in spellings] for side in "kv"}
        )

    def forward(self, residual: torch.Tensor, step: Step, cache: Sequence[torch.Tensor]) -> torch.Tensor:
        k, v = cache
        scales = self._cache_scales if k.dtype == torch.float8_e4m3fn else {}
        rotation = Rotation(self._cos, self._sin, step.positions, step.slots, k, v, self._head_norms, **scales)
        q = self.rank.linear(residual, self._qkv, before=self._norm, then=rotation)
        return self.rank.add_projection(residual, self._attend(q, k, v, step, **scales), self._out)

    def splits_over(self, ranks: int) -> bool:
        return self.kv_heads % ranks == 0

    def page_shapes(self, page_size: int, shard: Shard) -> list[tuple[int, ...]]:
        return [(page_size, self.kv_heads // shard.ranks, self.head_dim)] * 2

    def _attend(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, step: Step, **scales: Any) -> torch.Tensor:
        """Decode and prefill suit different kernels, so each is a call of its own."""
        q, decoding = q.unflatten(1, (-1, self.head_dim)), step.lengths.shape[0]
        causal = functools.partial(
            AttentionCall, k=k, v=v, left=None if self.window is None else self.window - 1, right=0, **scales
        )
        calls = []
        if decoding > 0:
            calls.append(causal(q=q[:decoding, None], block_table=step.block_table[:decoding], lengths=step.lengths))
        if decoding < q.shape[0]:
            chunks, table = q[decoding:], step.block_table[decoding:]
            calls.append(
                causal(q=chunks, block_table=table, query_bounds=step.query_bounds, key_bounds=step.key_bounds)
            )
        outs = [self.rank.attention(*call)[0].flatten(1) for call in calls]
        return outs[0] if len(outs) == 1 else torch.cat(outs)


@dataclass(kw_only=True)
class Mlp(Layer):
    intermediate_size: int
    bias: bool = False

    def allocate(self, rank: Rank) -> None:
        weights, name, hidden, inner = rank.weights, self.name, self.hidden_size, self.intermediate_size
        self.rank = rank
        self._norm = Norm(weights.norm(self.norm_name, hidden), self.eps)
        projections = {f"{name}.gate_proj": inner, f"{name}.up_proj": inner}
        self._gate_up = weights.by_rows(projections, width=hidden, bias=self.bias)
        self._down = weights.by_columns(f"{name}.down_proj", features=hidden, width=inner, bias=self.bias)

    def forward(self, residual: torch.Tensor, step: Step, cache: Sequence[torch.Tensor]) -> torch.Tensor:
        if runs_in_fp8(residual, self._down):  # the kernel that rounds to FP8 gates too, which saves a pass
            gate_up = self.rank.linear(residual, self._gate_up, before=self._norm)
            return self.rank.add_projection(residual, gate_up, self._down, before=SwiGlu())
        gated = self.rank.linear(residual, self._gate_up, before=self._norm, then=SwiGlu())
        return self.rank.add_projection(residual, gated, self._down)

    def splits_over(self, ranks: int) -> bool:
        return ranks <= self.intermediate_size
