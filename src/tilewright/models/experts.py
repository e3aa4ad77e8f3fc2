"""A mixture of experts. Each rank has the whole router, and the same part of every expert."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tilewright.models.layers import Layer, Rank
from tilewright.models.step import Step
from tilewright.ops.linear.epilogue import Residual, SwiGlu
from tilewright.ops.linear.quantized import RUN
from tilewright.ops.linear.weight import Cut, Weight
from tilewright.ops.moe.mixture import Mixture, Routing


@dataclass(kw_only=True)
class Experts(Layer):
    experts: int
    top_k: int
    intermediate_size: int  # of one
    router_name: str = "gate"
    renormalize: bool = True  # the chosen experts' weights, to a sum of 1
    sigmoid: bool = False  # gives the weights in place of softmax, and a bias has a say in the choice
    groups: int = 1  # of experts, of which only the best `top_groups` are chosen from
    top_groups: int = 1
    routed_scale: float = 1.0
    bias: bool = False
    gelu: bool = False
    limit: float | None = None  # of gpt-oss's clamped activation
    shared_name: str | None = None  # of an expert that every token takes
    shared_size: int = 0
    shared_gate_name: str | None = None

    def allocate(self, rank: Rank) -> None:
        super().allocate(rank)
        weights, hidden, inner = rank.weights, self.hidden_size, self.intermediate_size
        # Between runs of 4-bit codes, which are MXFP4's groups too.
        own = rank.shard.of(inner, RUN if inner % RUN == 0 and inner >= RUN * rank.shard.ranks else None)
        whole, name = slice(0, hidden), f"{self.name}.experts"
        inputs = dict.fromkeys(("gate_proj", "up_proj"), Cut(inner, hidden, own, whole))
        routing = Routing(
            self.experts,
            self.top_k,
            sigmoid=self.sigmoid,
            renormalize=self.renormalize,
            groups=self.groups,
            top_groups=self.top_groups,
            scale=self.routed_scale,
        )
        self._mixture = Mixture(
            routing=routing,
            gate_up=weights.experts(name, self.experts, inputs, bias=self.bias),
            down=weights.experts(name, self.experts, {"down_proj": Cut(hidden, inner, whole, own)}, bias=self.bias),
            activation=SwiGlu(gelu=self.gelu, limit=self.limit),
            shared=self._shared_expert() if self.shared_name else None,
            **self._router(),
        )
        if rank.shard.rank:  # the bias enters the ranks' sum only once
            self._mixture.down.bias = None

    def forward(self, residual: torch.Tensor, step: Step, cache: Sequence[torch.Tensor]) -> torch.Tensor:
        return self._mix(residual, step, Residual(residual))

    def splits_over(self, ranks: int) -> bool:
        return ranks <= min(self.intermediate_size, self.shared_size or self.intermediate_size)

    def _mix(self, x: torch.Tensor, step: Step, then: Residual | None = None) -> torch.Tensor:
        rank = self.rank
        out = rank.moe(x, self._mixture, before=self._norm, then=None if rank.shard.rank else then, slots=step.slots)
        return out if rank.all_reduce is None else rank.all_reduce(out)

    def _router(self) -> dict[str, Any]:
        """Its fields of the `Mixture`."""
        weights, name = self.rank.weights, f"{self.name}.{self.router_name}"
        features = {name: self.experts} | ({f"{self.name}.{self.shared_gate_name}": 1} if self.shared_gate_name else {})
        rows = [(each, slice(0, size)) for each, size in features.items()]
        dtype = torch.float32 if self.sigmoid else None  # as DeepSeek's was trained
        router = weights.stack(rows, features=features, width=self.hidden_size, bias=self.bias, plain=True, dtype=dtype)
        if not self.sigmoid:
            return {"router": router}
        bias = weights.tensor(f"{name}.e_score_correction_bias", (self.experts,), dtype=torch.float32)
        return {"router": router, "selection_bias": bias}

    def _shared_expert(self) -> tuple[Weight, Weight]:
        weights, name = self.rank.weights, f"{self.name}.{self.shared_name}"
        hidden, inner = self.hidden_size, self.shared_size
        return (
            weights.by_rows({f"{name}.gate_proj": inner, f"{name}.up_proj": inner}, width=hidden),
            weights.by_columns(f"{name}.down_proj", features=hidden, width=inner, bias=False),
        )
