"""Mixtures of experts: `tw.route`, `tw.moe`, and the two together as a decoder calls them."""

from typing import Any, cast

import torch

from tilewright.ops import checks
from tilewright.ops.linear.api import fused_linear_for
from tilewright.ops.linear.epilogue import Norm, Residual, SwiGlu
from tilewright.ops.linear.quantized import QuantizedWeight
from tilewright.ops.linear.weight import Matrix
from tilewright.ops.moe import reference
from tilewright.ops.moe.mixture import Addends, MixCall, Mixture, Routing, Stack
from tilewright.ops.norm.api import RMS_NORM
from tilewright.runtime.registration import Operator

MOST_EXPERTS = 4096  # a program holds a number for each
MOST_PAIRS = 2**30  # of a token and one of its experts
ACTIVATIONS = ("silu", "gelu_tanh")


def route(
    logits: torch.Tensor,
    top_k: int,
    *,
    sigmoid: bool = False,
    renormalize: bool = True,
    selection_bias: torch.Tensor | None = None,
    groups: int = 1,
    top_groups: int = 1,
    scale: float = 1.0,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each token's `top_k` experts, best first, as int32, and their float32 weights. `logits` is (tokens, experts).

    An expert's score is its softmax, or its `sigmoid`. `selection_bias` is added to the scores only to choose, and the
    choice is among the `top_groups` of so many equal `groups` whose best two sum highest. The weights are the chosen
    scores, divided by their sum if `renormalize`, times `scale`.
    """
    checks.require_tensor("logits", logits)
    checks.require_shape("logits", logits, tokens=None, experts=None)
    experts = checks.require_integer("the number of experts", logits.shape[1], 1, MOST_EXPERTS)
    if selection_bias is not None:
        checks.require_beside("selection_bias", selection_bias, "logits", logits, checks.FLOATS)
        checks.require_shape("selection_bias", selection_bias, experts=experts)
    groups = checks.require_integer("groups", groups, 1, max(experts // 2, 1))
    if experts % groups:
        raise ValueError(f"groups is {groups}; it must divide the {experts} experts")
    top_groups = checks.require_integer("top_groups", top_groups, 1, groups)
    top_k = checks.require_integer("top_k", top_k, 1, experts // groups * top_groups)
    scale = checks.require_number("scale", scale)
    chosen, weights = ROUTE(logits, selection_bias, top_k, bool(sigmoid), bool(renormalize), groups, top_groups, scale)
    return chosen, weights


def moe(
    x: torch.Tensor,
    gate_up: Matrix,
    down: Matrix,
    experts: torch.Tensor,
    weights: torch.Tensor,
    *,
    gate_up_bias: torch.Tensor | None = None,
    down_bias: torch.Tensor | None = None,
    activation: str = "silu",
    limit: float | None = None,
) -> torch.Tensor:
    """Each token's weighted sum of its experts' gated networks.

    x is (tokens, hidden), `gate_up` (E, 2 * inner, hidden) with the gate's rows first, and `down` (E, hidden, inner);
    each may be quantized. `experts` and `weights` are (tokens, k). A `limit` gives gpt-oss's clamped form of SiLU.
    """
    checks.require_tensor("x", x)
    checks.require_shape("x", x, tokens=None, hidden=None)
    if checks.any_autocast():
        gate_up, down = checks.cast_like(gate_up, x), checks.cast_like(down, x)
        gate_up_bias, down_bias = checks.cast_like(gate_up_bias, x), checks.cast_like(down_bias, x)
    tokens, hidden = x.shape
    _check_stack("down", down, down_bias, x, experts=None, hidden=hidden, inner=None)
    count, _, inner = down.shape
    _check_stack("gate_up", gate_up, gate_up_bias, x, experts=count, features=2 * inner, hidden=hidden)
    checks.require_integer("the number of experts", count, 1, MOST_EXPERTS)
    checks.require_beside("experts", experts, "x", x, checks.INDICES)
    checks.require_shape("experts", experts, tokens=tokens, k=None)
    checks.require_integer("the size of experts", experts.numel(), 0, MOST_PAIRS)
    checks.require_beside("weights", weights, "x", x, checks.FLOATS)
    checks.require_same_shape("weights", weights, "experts", experts)
    if activation not in ACTIVATIONS:
        raise ValueError(f"activation is {activation!r}; it must be {' or '.join(map(repr, ACTIVATIONS))}")
    if limit is not None:
        limit = checks.require_number("limit", limit, 0)
        if activation != "silu":
            raise ValueError(f"activation is {activation!r}; with a limit it must be 'silu'")
    stacks = *_flat(gate_up, gate_up_bias), *_flat(down, down_bias)
    return MOE(x, experts, weights, activation == "gelu_tanh", limit, *stacks)


def _check_stack(name: str, matrices: Matrix, biases: torch.Tensor | None, x: torch.Tensor, **axes: int | None) -> None:
    if isinstance(matrices, QuantizedWeight):
        checks.require_beside(name, matrices.data, "x", x, (matrices.data.dtype,))
    else:
        checks.require_beside(name, matrices, "x", x)
    checks.require_shape(name, cast(torch.Tensor, matrices), **axes)
    if biases is not None:
        checks.require_beside(f"{name}_bias", biases, "x", x)
        checks.require_shape(f"{name}_bias", biases, experts=matrices.shape[0], features=matrices.shape[1])


def _flat(matrices: Matrix, biases: torch.Tensor | None) -> tuple[Any, ...]:
    """A stack as the operator takes it."""
    if isinstance(matrices, QuantizedWeight):
        return biases, matrices.data, *matrices.layout
    return biases, matrices, None, None, "", 0, 0, 1


def describe(
    x: torch.Tensor, experts: torch.Tensor, weights: torch.Tensor, gelu: bool, limit: float | None, *flat: Any
) -> MixCall:
    def stack(biases: torch.Tensor | None, data: torch.Tensor, *layout: Any) -> Stack:
        return Stack(data if layout[0] is None else QuantizedWeight(data, *layout), biases)

    half = len(flat) // 2
    return MixCall(x, stack(*flat[:half]), stack(*flat[half:]), SwiGlu(gelu, limit), experts, weights)


_STACK = (
    "Tensor? {0}_bias, Tensor {0}, Tensor? {0}_scales, Tensor? {0}_zeros, str {0}_format, SymInt {0}_width, "
    "SymInt {0}_group_size, SymInt {0}_block_rows"
)
MOE = Operator(
    "moe(Tensor x, Tensor experts, Tensor weights, bool gelu, float? limit, "
    f"{_STACK.format('gate_up')}, {_STACK.format('down')}) -> Tensor",
    outputs=lambda x, *_: x.new_empty(x.shape),
    reference=lambda *arguments: reference.mix(describe(*arguments), None, Addends()),
    kernel="tilewright.ops.moe.dispatch:launch",
)
ROUTE = Operator(
    "route(Tensor logits, Tensor? selection_bias, SymInt top_k, bool sigmoid, bool renormalize, SymInt groups, "
    "SymInt top_groups, float scale) -> Tensor[]",
    outputs=lambda logits, _, top_k, *__: [
        logits.new_empty((logits.shape[0], top_k), dtype=dtype) for dtype in (torch.int32, torch.float32)
    ],
    reference=lambda logits, bias, *fields: reference.route(logits, Routing(logits.shape[1], *fields), bias, None),
    kernel="tilewright.ops.moe.routing_kernel:launch",
)


class FusedMoe:
    """A decoder's mixture, with its router, the norm before and the residual after. Nothing is checked."""

    def __init__(self, like: torch.Tensor) -> None:
        self._linear, self._rms_norm = fused_linear_for(like), RMS_NORM.implementation(like)
        self._route_and_mix = reference.route_and_mix
        if MOE.takes_kernel(like):
            from tilewright.ops.moe import dispatch  # which needs Triton

            self._route_and_mix = dispatch.route_and_mix

    def __call__(
        self,
        x: torch.Tensor,
        mixture: Mixture,
        *,
        before: Norm | None = None,
        then: Residual | None = None,
        slots: torch.Tensor | None = None,
    ) -> torch.Tensor:
        given, count, router = x, mixture.routing.experts, mixture.router
        if before is not None and len(x) > 1:  # for one token, each kernel repeats the norm in less time than a launch
            x, before = self._rms_norm(x, before.weight, before.eps, None)[0], None
        seen, norm = (x, before) if mixture.router_norm is None else (given, mixture.router_norm)
        logits = self._linear(seen.to(cast(torch.Tensor, router.data).dtype), router, before=norm)
        addends = Addends(then and then.residual)
        if mixture.shared is not None:
            gate_up, down = mixture.shared
            shared = self._linear(self._linear(x, gate_up, before=before, then=mixture.activation), down)
            addends = addends._replace(
                shared=shared, shared_gate=logits[:, count:] if logits.shape[1] > count else None
            )
        return self._route_and_mix(x, mixture, logits[:, :count], before, addends, slots)
