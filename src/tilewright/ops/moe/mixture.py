"""What a mixture of experts is made of."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from tilewright.ops.linear.epilogue import Norm, SwiGlu
from tilewright.ops.linear.weight import Matrix, Weight


class Routing(NamedTuple):
    """How a token's logits choose its experts and weigh them. `tw.route` explains the fields."""

    experts: int
    top_k: int
    sigmoid: bool = False
    renormalize: bool = True
    groups: int = 1
    top_groups: int = 1
    scale: float = 1.0


class Stack(NamedTuple):
    """One projection of every expert."""

    matrices: Matrix  # (experts, features, width)
    biases: torch.Tensor | None = None  # (experts, features)


class Addends(NamedTuple):
    """What joins the sum of a token's experts before it is rounded. All is contiguous but for the gate."""

    residual: torch.Tensor | None = None
    shared: torch.Tensor | None = None  # the shared expert's result
    shared_gate: torch.Tensor | None = None  # (tokens, 1); its sigmoid weighs that


class MixCall(NamedTuple):
    x: torch.Tensor
    gate_up: Stack
    down: Stack
    activation: SwiGlu
    experts: torch.Tensor
    weights: torch.Tensor
    slots: torch.Tensor | None = None  # a step's; a token with a negative one is padding, whose experts need not run


@dataclass
class Mixture:
    """A decoder's. Each weight of the experts is one tall matrix, in which each expert's rows follow the last one's."""

    router: Weight  # plain, and float32 if the logits must be. A row after the experts' gates the shared expert
    routing: Routing
    gate_up: Weight
    down: Weight
    activation: SwiGlu = field(default_factory=SwiGlu)
    router_norm: Norm | None = None  # if it is not the experts'
    selection_bias: torch.Tensor | None = None
    expert_scales: torch.Tensor | None = None  # multiply their weights
    shared: tuple[Weight, Weight] | None = None  # gate_up and down of an expert that every token takes

    @property
    def is_top_of_softmax(self) -> bool:
        """Whether the largest logits choose, and their softmax weighs."""
        routing, extras = self.routing, (self.selection_bias, self.expert_scales)
        return not routing.sigmoid and routing.groups == 1 and all(extra is None for extra in extras)

    @property
    def stacks(self) -> tuple[Stack, Stack]:
        return self._stack(self.gate_up), self._stack(self.down)

    def _stack(self, tall: Weight) -> Stack:
        count, data = self.routing.experts, tall.data
        matrices = data.unflatten(0, (count, -1)) if isinstance(data, torch.Tensor) else data.as_stack(count)
        return Stack(matrices, None if tall.bias is None else tall.bias.view(count, -1))
