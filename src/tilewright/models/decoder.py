"""The transformer itself: the same code reads a prompt and decodes a token, on the GPU or the CPU."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

from tilewright.models.architecture import Architecture
from tilewright.models.weights import Layer, Weights
from tilewright.ops.attention.call import Call
from tilewright.ops.unchecked import UncheckedOps


@dataclass(frozen=True)
class Step:
    """The tokens of one forward pass, and where they go in the paged cache."""

    tokens: torch.Tensor  # (batch, new)
    positions: torch.Tensor  # (batch, new), consecutive
    block_table: torch.Tensor  # (batch, pages)
    lengths: torch.Tensor | None  # (batch,), the new tokens included; None when they are all that there is


def cache_shape(architecture: Architecture, pages: int, page_size: int) -> tuple[int, ...]:
    """Of the one tensor that holds K and V for every layer."""
    return architecture.num_hidden_layers, 2, pages, page_size, architecture.num_key_value_heads, architecture.head_dim


class Decoder:
    def __init__(self, architecture: Architecture, weights: Weights, max_length: int) -> None:
        self.architecture, self.weights = architecture, weights
        self._ops = UncheckedOps(weights.norm)
        self._cos, self._sin = architecture.rotary.tables(max_length, weights.norm.device)

    def __call__(self, step: Step, cache: torch.Tensor) -> torch.Tensor:
        """The logits, (batch, vocabulary), of the token after each sequence's last."""
        ops, eps = self._ops, self.architecture.rms_norm_eps
        with torch._C._DisableAutocast():
            # Each block's output is added to the residual stream by the norm that follows it.
            update = F.embedding(step.tokens, self.weights.embedding)
            stream = torch.zeros_like(update)
            for layer, layer_cache in zip(self.weights.layers, cache, strict=True):
                x, stream = ops.rms_norm(update, layer.attention_norm, eps, residual=stream)
                update = self._attend(x, layer, layer_cache, step)
                x, stream = ops.rms_norm(update, layer.mlp_norm, eps, residual=stream)
                gate, up = ops.linear(x, *layer.gate_up).chunk(2, -1)
                update = ops.linear(ops.swiglu(gate, up), *layer.down)
            x, _ = ops.rms_norm(update[:, -1], self.weights.norm, eps, residual=stream[:, -1])
            return ops.linear(x, self.weights.head, bias=None)

    def _attend(self, x: torch.Tensor, layer: Layer, cache: torch.Tensor, step: Step) -> torch.Tensor:
        ops, heads, kv_heads = self._ops, self.architecture.num_attention_heads, self.architecture.num_key_value_heads
        qkv = ops.linear(x, *layer.qkv).view(*x.shape[:2], -1, self.architecture.head_dim)
        qk, v = qkv.split_with_sizes([heads + kv_heads, kv_heads], 2)
        qk = ops.rope(qk, self._cos, self._sin, step.positions, interleaved=False)
        q, k = qk.split_with_sizes([heads, kv_heads], 2)
        k_cache, v_cache = cache.unbind()
        ops.append_to_cache(k_cache, v_cache, k, v, step.positions[:, 0], step.block_table)
        if step.lengths is None:
            call = Call(q, k, v, right=0)
        else:
            call = Call(q, k_cache, v_cache, lengths=step.lengths, block_table=step.block_table, right=0)
        (mixed,) = ops.attention(*call)
        return ops.linear(mixed.flatten(2), *layer.attention_out)
