"""The transformer itself: the same code reads a prompt and decodes a token, on the GPU or the CPU."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

from tilewright.models.architecture import Architecture
from tilewright.models.shard import WHOLE, Shard
from tilewright.models.weights import Weights
from tilewright.ops.attention.api import ATTENTION
from tilewright.ops.attention.call import Call
from tilewright.ops.linear.fused import FusedLinear
from tilewright.ops.linear.fusion import Norm, Projection, Residual, Rotation, SwiGlu


@dataclass(frozen=True)
class Step:
    """The tokens of one forward pass. First come lone tokens, each of its own sequence; then chunks of prompts."""

    tokens: torch.Tensor
    positions: torch.Tensor
    slots: torch.Tensor  # where each goes in the paged cache; negative for none
    block_table: torch.Tensor  # a row for each lone token, then for each chunk
    lengths: torch.Tensor  # of the lone tokens' sequences, themselves included
    query_bounds: torch.Tensor  # of the chunks, as `attention_varlen` takes them
    key_bounds: torch.Tensor
    wanted: torch.Tensor | None  # the tokens whose logits to return; None is all


def cache_shape(architecture: Architecture, pages: int, page_size: int, shard: Shard = WHOLE) -> tuple[int, ...]:
    """Of the one tensor that holds K and V for every layer."""
    kv_heads = architecture.num_key_value_heads // shard.ranks
    return architecture.num_hidden_layers, 2, pages, page_size, kv_heads, architecture.head_dim


class Decoder:
    def __init__(self, architecture: Architecture, weights: Weights, max_length: int) -> None:
        self.architecture, self.weights = architecture, weights
        self._linear, self._attention = FusedLinear(weights.norm), ATTENTION.implementation(weights.norm)
        self._cos, self._sin = architecture.rotary.tables(max_length, weights.norm.device)

    def __call__(self, step: Step, cache: torch.Tensor) -> torch.Tensor:
        """The logits, (wanted, vocabulary), of the tokens that come next."""
        linear, eps = self._linear, self.architecture.rms_norm_eps
        with torch._C._DisableAutocast():
            stream = self._embed(step.tokens)
            for layer, window, (k, v) in zip(self.weights.layers, self.architecture.windows, cache, strict=True):
                head_norms = [Norm(weight, eps) for weight in layer.head_norms]
                rotation = Rotation(self._cos, self._sin, step.positions, step.slots, k, v, head_norms)
                q = linear(stream, layer.qkv, Norm(layer.attention_norm, eps), then=rotation)
                stream = self._add(stream, self._attend(q, k, v, step, window), layer.attention_out)
                hidden = linear(stream, layer.gate_up, Norm(layer.mlp_norm, eps), then=SwiGlu())
                stream = self._add(stream, hidden, layer.down)
            if step.wanted is not None:
                stream = stream.index_select(0, step.wanted)
            return self._logits(stream)

    def _embed(self, tokens: torch.Tensor) -> torch.Tensor:
        return F.embedding(tokens, self.weights.embedding)

    def _add(self, stream: torch.Tensor, x: torch.Tensor, projection: Projection) -> torch.Tensor:
        return self._linear(x, projection, then=Residual(stream))

    def _logits(self, stream: torch.Tensor) -> torch.Tensor:
        norm = Norm(self.weights.norm, self.architecture.rms_norm_eps)
        return self._linear(stream, Projection(self.weights.head), norm)

    def _attend(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, step: Step, window: int | None
    ) -> torch.Tensor:
        """Lone tokens and chunks suit different kernels."""
        q, lone = q.unflatten(1, (-1, self.architecture.head_dim)), len(step.lengths)
        calls = []
        if lone > 0:
            calls.append(Call(q[:lone, None], k, v, lengths=step.lengths, block_table=step.block_table[:lone]))
        if lone < len(q):
            chunks = Call(q[None, lone:], k, v, query_bounds=step.query_bounds, key_bounds=step.key_bounds)
            calls.append(chunks._replace(block_table=step.block_table[lone:]))
        mixed = [self._attention(*call._replace(left=window, right=0))[0].flatten(0, 1) for call in calls]
        return (mixed[0] if len(mixed) == 1 else torch.cat(mixed)).flatten(1)
