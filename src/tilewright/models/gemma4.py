"""Gemma 4, and the layers that only it has."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F

from tilewright.models.attention import BorrowingAttention
from tilewright.models.config import Config, attention, expert_sizes, layer_fields, mlp, size
from tilewright.models.experts import Experts
from tilewright.models.layers import Layer, Mlp, Rank
from tilewright.models.step import Step
from tilewright.models.tensors import Naming
from tilewright.ops.linear.epilogue import Norm

EMBEDDINGS, PROJECTION = "model.embed_tokens_per_layer", "model.per_layer_model_projection"


def block(whole: Config, i: int) -> list[Layer]:
    own = {key: values[i] for key, values in whole.per_layer.items()}  # full layers have larger heads, and fewer
    config, lender = SimpleNamespace(**vars(whole) | own), _lender(whole, i)
    for key in own:
        if key not in ("head_dim", "num_key_value_heads"):
            raise ValueError(f"config.json has {key} in per_layer_config, which Gemma 4 takes only for all its layers")
    first = attention(
        config,
        i,
        result_norm="post_attention_layernorm",
        scale=1.0,
        head_norms=True,
        value_norm=True,
        keys_as_values=config.attention_k_eq_v and config.layer_types[i] == "full_attention",
        qkv_bias=config.attention_bias,
        out_bias=config.attention_bias,
        cache_of=lender,
    )
    if first.rotary.dim != first.head_dim:  # transformers would pass over it
        raise ValueError("config.json has a partial_rotary_factor, which Gemma 4 takes only in proportional RoPE")
    norm = "post_feedforward_layernorm"
    has_experts = getattr(config, "enable_moe_block", False)  # the 12B's config has neither this key nor the next
    has_inputs = getattr(config, "hidden_size_per_layer_input", 0)
    second = mlp(config, i, "pre_feedforward_layernorm", result_norm=f"{norm}_1" if has_experts else norm, gelu=True)
    second.intermediate_size *= 2 if lender and config.use_double_wide_mlp else 1
    layers: list[Layer] = [BorrowingAttention(**vars(first)) if lender else first, second]

    def fields(norm: str | None = None, result_norm: str | None = None) -> dict[str, Any]:
        return layer_fields(config, i, "", norm, result_norm) | {"name": f"model.layers.{i}"}

    if has_experts:
        sizes = expert_sizes(config, "num_experts", "moe_intermediate_size", "top_k_experts")
        names = fields("pre_feedforward_layernorm_2", norm)
        layers[1] = ExpertsBesideMlp(mlp=second, gelu=True, router_name="router.proj", **sizes, **names)
    if has_inputs:
        width, vocabulary = size(config, "hidden_size_per_layer_input"), config.vocab_size_per_layer_input
        if vocabulary < config.vocab_size:
            raise ValueError(f"config.json has vocab_size_per_layer_input {vocabulary}, which is less than vocab_size")
        layers.append(LayerInput(width=width, **fields(None, "post_per_layer_input_norm")))
        if i == 0:
            layers.insert(
                0, LayerInputs(blocks=len(config.layer_types), width=width, vocab_size=vocabulary, **fields())
            )
    return [*layers, Scale(**fields())]


def naming(config: Config) -> Naming:
    """The files hold k and v for the layers that borrow theirs too."""
    borrowers = [str(i) for i in range(config.num_hidden_layers) if _lender(config, i)]
    return Naming(unused=rf"model\.layers\.({'|'.join(borrowers)})\.self_attn\.[kv]_(proj|norm)\.")


def _lender(config: Config, i: int) -> str | None:
    """The last layers read the cache of the last one of their kind that has any."""
    kinds, owners = config.layer_types, range(config.num_hidden_layers - config.num_kv_shared_layers)
    if i in owners:
        return None
    for owner in reversed(owners):
        if kinds[owner] == kinds[i]:
            return f"model.layers.{owner}.self_attn"
    raise ValueError(
        f"config.json has num_kv_shared_layers {config.num_kv_shared_layers}, and no {kinds[i]} before them"
    )


@dataclass(kw_only=True)
class ExpertsBesideMlp(Experts):
    """Both take the same input. Their results are normed, summed and normed again."""

    mlp: Mlp

    def allocate(self, rank: Rank) -> None:
        super().allocate(rank)
        self.mlp = replace(self.mlp)
        self.mlp.allocate(rank)
        self._experts_norm = self._norm_of(f"{self.result_norm_name}_2", self.hidden_size)

    def forward(self, residual: torch.Tensor, step: Step, cache: Sequence[torch.Tensor]) -> torch.Tensor:
        assert self._result_norm is not None
        both = self.mlp.result(residual, added_to=self.rank.norm(self._mix(residual, step), self._experts_norm))
        return residual.add_(self.rank.norm(both, self._result_norm))

    def splits_over(self, ranks: int) -> bool:
        return super().splits_over(ranks) and self.mlp.splits_over(ranks)

    def _router(self) -> dict[str, Any]:
        weights, name, hidden = self.rank.weights, f"{self.name}.router", self.hidden_size
        return super()._router() | {
            "router_norm": Norm(weights.factors(f"{name}.scale", hidden, factor=hidden**-0.5), self.eps),
            "expert_scales": weights.factors(f"{name}.per_expert_scale", self.experts),
        }


@dataclass(kw_only=True)
class LayerInputs(Layer):
    """From each token and its embedding it makes a vector for each block, which that one's `LayerInput` takes."""

    blocks: int
    width: int
    vocab_size: int

    def allocate(self, rank: Rank) -> None:
        super().allocate(rank)
        weights, features = rank.weights, self.blocks * self.width
        self._table = weights.embedding(EMBEDDINGS, self.vocab_size, features)
        self._projection = weights.stack(
            [(PROJECTION, slice(0, features))], features={PROJECTION: features}, width=self.hidden_size
        )
        # The projection is scaled by hidden_size^-0.5 before its norm, which changes only how much eps counts.
        norm = weights.factors("model.per_layer_projection_norm.weight", self.width, factor=2**-0.5)
        self._projection_norm = Norm(norm, self.eps * self.hidden_size)

    def forward(self, residual: torch.Tensor, step: Step, cache: Sequence[torch.Tensor]) -> torch.Tensor:
        rank, shape = self.rank, (len(residual), self.blocks, self.width)
        inputs = rank.norm(rank.linear(residual, self._projection).view(shape), self._projection_norm)
        embedded = rank.embed(step.tokens, self._table, rank.shard.of(self.vocab_size))
        rank.handed_on = list(inputs.add_(embedded.view(shape), alpha=(self.width / 2) ** 0.5).unbind(1))
        return residual

    def splits_over(self, ranks: int) -> bool:
        return True


@dataclass(kw_only=True)
class LayerInput(Layer):
    """The residual gates the block's own input."""

    width: int

    def allocate(self, rank: Rank) -> None:
        super().allocate(rank)
        weights, name, hidden = rank.weights, self.name, self.hidden_size
        self._gate = weights.by_rows({f"{name}.per_layer_input_gate": self.width}, width=hidden)
        self._out = weights.by_columns(f"{name}.per_layer_projection", features=hidden, width=self.width, bias=False)

    def forward(self, residual: torch.Tensor, step: Step, cache: Sequence[torch.Tensor]) -> torch.Tensor:
        own = self.rank.handed_on.pop(0)[:, self.rank.shard.of(self.width)]
        gate = F.gelu(self.rank.linear(residual, self._gate), approximate="tanh")
        return self._add_result(residual, gate.mul_(own), self._out)

    def splits_over(self, ranks: int) -> bool:
        return ranks <= self.width


@dataclass(kw_only=True)
class Scale(Layer):
    def allocate(self, rank: Rank) -> None:
        super().allocate(rank)
        self._factor = rank.weights.factors(f"{self.name}.layer_scalar", 1)

    def forward(self, residual: torch.Tensor, step: Step, cache: Sequence[torch.Tensor]) -> torch.Tensor:
        return residual.mul_(self._factor)

    def splits_over(self, ranks: int) -> bool:
        return True
