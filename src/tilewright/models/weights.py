"""The decoder's tensors, and how a checkpoint's are read into them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from tilewright.models.architecture import Architecture
from tilewright.models.checkpoint import Checkpoint, open_weights
from tilewright.ops.linear.fusion import Projection

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


@dataclass(frozen=True)
class Layer:
    attention_norm: torch.Tensor
    qkv: Projection
    head_norms: tuple[torch.Tensor, ...]  # of q and k, or none
    attention_out: Projection
    mlp_norm: torch.Tensor
    gate_up: Projection
    down: Projection


class Weights:
    """Allocated but not filled. On the meta device, it tells the sizes without taking the memory.

    Projections of the same input are stacked, to be one launch. `parts` has the view into the stack that each of a
    checkpoint's tensors is read into, so loading needs no second copy.
    """

    def __init__(self, architecture: Architecture, dtype: torch.dtype, device: torch.device) -> None:
        self.parts: dict[str, torch.Tensor] = {}
        self._empty: Callable[..., torch.Tensor] = lambda *shape: torch.empty(shape, dtype=dtype, device=device)
        vocabulary, hidden = architecture.vocab_size, architecture.hidden_size
        self.embedding = self._tensor(EMBEDDING, vocabulary, hidden)
        self.layers = [self._layer(architecture, f"model.layers.{i}") for i in range(architecture.num_hidden_layers)]
        self.norm = self._tensor("model.norm.weight", hidden)
        self.head = self.embedding if architecture.tie_word_embeddings else self._tensor(HEAD, vocabulary, hidden)

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts.values())

    def load(self, checkpoint: Checkpoint) -> None:
        missing = set(self.parts)
        spare_head = None
        for file_name, name, saved in _saved_tensors(checkpoint):
            if name not in self.parts and name != HEAD:
                raise ValueError(f"{file_name} holds {name}, which the model that config.json describes does not have")
            part = self.parts.get(name, self.head)
            if saved.shape != part.shape or not saved.is_floating_point():
                raise ValueError(
                    f"{name} in {file_name} is {saved.dtype} of shape {tuple(saved.shape)}; "
                    f"config.json calls for floats of shape {tuple(part.shape)}"
                )
            if name in self.parts:
                part.copy_(saved)
                missing.discard(name)
            else:
                spare_head = saved.to(self.head.dtype, copy=True)  # kept off the card, where it would be a second copy
        # A tied model may be saved under either name. If it has both and they differ, transformers unties them.
        if spare_head is not None and EMBEDDING in missing:
            self.embedding.copy_(spare_head)
            missing.remove(EMBEDDING)
        elif spare_head is not None and not _equal(spare_head, self.embedding):
            self.head = self.parts[HEAD] = spare_head.to(self.embedding.device)
        if missing:
            others = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
            raise ValueError(f"the weights of {checkpoint.name} lack {min(missing)}{others}")

    def randomize(self) -> None:
        """The same weights each time, scaled so that activations stay of order one."""
        generator = torch.Generator(self.norm.device).manual_seed(0)
        for name, part in self.parts.items():
            if name.endswith("norm.weight"):
                part.fill_(1)
            else:
                part.normal_(std=part.shape[-1] ** -0.5, generator=generator)

    def _layer(self, architecture: Architecture, prefix: str) -> Layer:
        hidden, mlp = architecture.hidden_size, architecture.intermediate_size
        q = architecture.num_attention_heads * architecture.head_dim
        kv = architecture.num_key_value_heads * architecture.head_dim
        attention = f"{prefix}.self_attn"
        normed = "qk" if architecture.head_norms else ""
        in_mlp = (f"{prefix}.mlp", architecture.mlp_bias)
        return Layer(
            attention_norm=self._tensor(f"{prefix}.input_layernorm.weight", hidden),
            qkv=self._projection(attention, architecture.qkv_bias, hidden, q_proj=q, k_proj=kv, v_proj=kv),
            head_norms=tuple(self._tensor(f"{attention}.{name}_norm.weight", architecture.head_dim) for name in normed),
            attention_out=self._projection(attention, architecture.out_bias, q, o_proj=hidden),
            mlp_norm=self._tensor(f"{prefix}.post_attention_layernorm.weight", hidden),
            gate_up=self._projection(*in_mlp, hidden, gate_proj=mlp, up_proj=mlp),
            down=self._projection(*in_mlp, mlp, down_proj=hidden),
        )

    def _tensor(self, name: str, *shape: int) -> torch.Tensor:
        self.parts[name] = self._empty(*shape)
        return self.parts[name]

    def _projection(self, prefix: str, has_bias: bool, width: int, **features: int) -> Projection:
        def stack(kind: str, *row_shape: int) -> torch.Tensor:
            whole = self._empty(sum(features.values()), *row_shape)
            for name, part in zip(features, whole.split(list(features.values())), strict=True):
                self.parts[f"{prefix}.{name}.{kind}"] = part
            return whole

        return Projection(stack("weight", width), stack("bias") if has_bias else None)


def _equal(on_host: torch.Tensor, other: torch.Tensor) -> bool:
    return all(torch.equal(a, b.cpu()) for a, b in zip(on_host.chunk(64), other.chunk(64), strict=True))


def _saved_tensors(checkpoint: Checkpoint) -> Iterator[tuple[str, str, torch.Tensor]]:
    for path in checkpoint.weight_files():
        with open_weights(path) as file:
            for name in sorted(file.keys()):
                # Old checkpoints saved their rotary tables, and fine-tuning may leave other heads behind.
                if name == HEAD or (name.startswith("model.") and ".rotary_emb." not in name):
                    yield path.name, name, file.get_tensor(name)
