"""Routing and the experts in plain PyTorch."""

import torch

from tilewright.ops import checks
from tilewright.ops.linear.epilogue import Norm
from tilewright.ops.linear.reference import gated, product
from tilewright.ops.moe.mixture import Addends, MixCall, Mixture, Routing, Stack
from tilewright.ops.norm.api import RMS_NORM


def route(
    logits: torch.Tensor, routing: Routing, selection_bias: torch.Tensor | None, expert_scales: torch.Tensor | None
) -> list[torch.Tensor]:
    keys = logits.float()  # which tell experts apart where their scores round to the same
    scores = keys.sigmoid() if routing.sigmoid else keys.softmax(1)
    if selection_bias is not None or routing.groups > 1:
        keys = scores if selection_bias is None else scores + selection_bias.float()
    if routing.groups > 1:
        grouped = keys.unflatten(1, (routing.groups, -1))
        losers = _ranking(grouped.topk(2)[0].sum(2))[:, routing.top_groups :, None].expand(-1, -1, grouped.shape[2])
        keys = grouped.scatter(1, losers, -torch.inf).flatten(1)
    experts = _ranking(keys)[:, : routing.top_k]
    weights = scores.gather(1, experts)
    if routing.renormalize:
        weights /= weights.sum(1, keepdim=True) + 1e-20
    if expert_scales is not None:
        weights *= expert_scales[experts]
    return [experts.int().contiguous(), weights.mul_(routing.scale)]


def _ranking(keys: torch.Tensor) -> torch.Tensor:
    return keys.argsort(dim=1, descending=True, stable=True)


def mix(call: MixCall, norm: Norm | None, addends: Addends) -> torch.Tensor:
    x, (tokens, top_k), experts = call.x, call.experts.shape, call.experts.flatten()
    if norm is not None:
        x = RMS_NORM.implementation(x)(x, norm.weight, norm.eps, None)[0]
    chosen, counts = (each.tolist() for each in experts.unique(return_counts=True))
    checks.require_within("experts", chosen, call.down.matrices.shape[0] - 1, "the last expert")
    results = x.new_empty((tokens * top_k, x.shape[1]))
    for expert, pairs in zip(chosen, experts.argsort(stable=True).split(counts), strict=True):
        inner = gated(_project(x[pairs // top_k], call.gate_up, expert), call.activation)
        results[pairs] = _project(inner, call.down, expert)

    total = x.new_zeros(x.shape, dtype=torch.float32)
    for result, weight in zip(results.view(tokens, top_k, x.shape[1]).unbind(1), call.weights.T, strict=True):
        total.addcmul_(result, weight[:, None])
    if (shared := addends.shared) is not None:
        total += shared if addends.shared_gate is None else shared * addends.shared_gate.float().sigmoid()
    return (total if addends.residual is None else total.add_(addends.residual)).to(x.dtype)


def route_and_mix(
    x: torch.Tensor,
    mixture: Mixture,
    logits: torch.Tensor,
    norm: Norm | None,
    addends: Addends,
    slots: torch.Tensor | None,
) -> torch.Tensor:
    experts, weights = route(logits, mixture.routing, mixture.selection_bias, mixture.expert_scales)
    return mix(MixCall(x, *mixture.stacks, mixture.activation, experts, weights, slots), norm, addends)


def _project(x: torch.Tensor, stack: Stack, expert: int) -> torch.Tensor:
    matrices, biases = stack
    matrix = matrices[expert] if isinstance(matrices, torch.Tensor) else matrices.select(expert)
    return product(x, matrix, None if biases is None else biases[expert])
