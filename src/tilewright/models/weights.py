"""The decoder's tensors, and how a checkpoint's are read into them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from tilewright.models.architecture import Architecture
from tilewright.models.checkpoint import Checkpoint, open_weights
from tilewright.models.shard import WHOLE, Shard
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


class Cut(NamedTuple):
    """A part of a tensor of the checkpoint."""

    whole: tuple[int, ...]  # that tensor's shape
    region: tuple[slice, ...] = ()  # along its first dimensions

    @property
    def shape(self) -> tuple[int, ...]:
        return *(span.stop - span.start for span in self.region), *self.whole[len(self.region) :]


class Weights:
    """Allocated but not filled. On the meta device, it tells the sizes without taking the memory.

    Projections of the same input are stacked, to be one launch. `parts` has the view into the stack that each of a
    checkpoint's tensors is read into, so loading needs no second copy.

    A shard has some rows of the projections that read the stream, the matching columns of those that add to it, and
    some of the vocabulary.
    """

    def __init__(
        self, architecture: Architecture, dtype: torch.dtype, device: torch.device, shard: Shard = WHOLE
    ) -> None:
        self.shard = shard
        self.parts: dict[str, torch.Tensor] = {}
        self._cuts: dict[str, Cut] = {}
        self._empty: Callable[..., torch.Tensor] = lambda *shape: torch.empty(shape, dtype=dtype, device=device)
        vocabulary, hidden = architecture.vocab_size, architecture.hidden_size
        self._cuts[HEAD] = words = Cut((vocabulary, hidden), (shard.of(vocabulary),))
        self.embedding = self._tensor(EMBEDDING, words)
        self.layers = [self._layer(architecture, f"model.layers.{i}") for i in range(architecture.num_hidden_layers)]
        self.norm = self._tensor("model.norm.weight", Cut((hidden,)))
        self.head = self.embedding if architecture.tie_word_embeddings else self._tensor(HEAD, words)

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts.values())

    def load(self, checkpoint: Checkpoint, check: Callable[[], None] | None = None) -> None:
        """`check` is called before each tensor, and may raise to give up."""
        missing = set(self.parts)
        spare_head = None
        for file_name, file, name in _saved_tensors(checkpoint):
            if check is not None:
                check()
            saved = self._read(file_name, file, name)
            if name in self.parts:
                self.parts[name].copy_(saved)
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
        """The same model each time, however it is split, scaled so that activations stay of order one."""
        generator = torch.Generator(self.norm.device).manual_seed(0)
        for name, part in self.parts.items():
            whole, region = self._cuts[name]
            if name.endswith("norm.weight"):
                part.fill_(1)
            elif part.shape == whole:
                part.normal_(std=whole[-1] ** -0.5, generator=generator)
            else:
                part.copy_(self._empty(*whole).normal_(std=whole[-1] ** -0.5, generator=generator)[region])

    def _read(self, file_name: str, file: Any, name: str) -> torch.Tensor:
        if name not in self._cuts:
            raise ValueError(f"{file_name} holds {name}, which the model that config.json describes does not have")
        cut, unread = self._cuts[name], file.get_slice(name)
        shape = tuple(unread.get_shape())
        saved = unread[cut.region] if shape == cut.whole != cut.shape else file.get_tensor(name)
        if shape != cut.whole or not saved.is_floating_point():
            raise ValueError(
                f"{name} in {file_name} is {saved.dtype} of shape {shape}; "
                f"config.json calls for floats of shape {cut.whole}"
            )
        return saved

    def _layer(self, architecture: Architecture, prefix: str) -> Layer:
        hidden, mlp, dim = architecture.hidden_size, architecture.intermediate_size, architecture.head_dim
        q, kv = architecture.num_attention_heads * dim, architecture.num_key_value_heads * dim
        attention = f"{prefix}.self_attn"
        normed = "qk" if architecture.head_norms else ""
        in_mlp = (f"{prefix}.mlp", architecture.mlp_bias)

        def rows(features: int, unit: int | None = None) -> Cut:
            return Cut((features, hidden), (self.shard.of(features, unit),))

        def columns(features: int, unit: int | None = None) -> Cut:
            return Cut((hidden, features), (slice(0, hidden), self.shard.of(features, unit)))

        qkv = {"q_proj": rows(q, dim), "k_proj": rows(kv, dim), "v_proj": rows(kv, dim)}
        return Layer(
            attention_norm=self._tensor(f"{prefix}.input_layernorm.weight", Cut((hidden,))),
            qkv=self._projection(attention, architecture.qkv_bias, **qkv),
            head_norms=tuple(self._tensor(f"{attention}.{name}_norm.weight", Cut((dim,))) for name in normed),
            attention_out=self._projection(attention, architecture.out_bias, o_proj=columns(q, dim)),
            mlp_norm=self._tensor(f"{prefix}.post_attention_layernorm.weight", Cut((hidden,))),
            gate_up=self._projection(*in_mlp, gate_proj=rows(mlp), up_proj=rows(mlp)),
            down=self._projection(*in_mlp, down_proj=columns(mlp)),
        )

    def _tensor(self, name: str, cut: Cut) -> torch.Tensor:
        return self._stack({name: cut})

    def _projection(self, prefix: str, has_bias: bool, **cuts: Cut) -> Projection:
        weights = {f"{prefix}.{name}.weight": cut for name, cut in cuts.items()}
        biases = {f"{prefix}.{name}.bias": Cut(cut.whole[:1], cut.region[:1]) for name, cut in cuts.items()}
        return Projection(self._stack(weights), self._stack(biases) if has_bias else None)

    def _stack(self, cuts: dict[str, Cut]) -> torch.Tensor:
        shapes = [cut.shape for cut in cuts.values()]
        heights = [shape[0] for shape in shapes]
        stack = self._empty(sum(heights), *shapes[0][1:])
        self.parts.update(zip(cuts, stack.split(heights), strict=True))
        self._cuts.update(cuts)
        return stack


def _equal(on_host: torch.Tensor, other: torch.Tensor) -> bool:
    return all(torch.equal(a, b.cpu()) for a, b in zip(on_host.chunk(64), other.chunk(64), strict=True))


def _saved_tensors(checkpoint: Checkpoint) -> Iterator[tuple[str, Any, str]]:
    """The name of each, after its file's name and the open file."""
    for path in checkpoint.weight_files():
        with open_weights(path) as file:
            for name in sorted(file.keys()):
                # Old checkpoints saved their rotary tables, and fine-tuning may leave other heads behind.
                if name == HEAD or (name.startswith("model.") and ".rotary_emb." not in name):
                    yield path.name, file, name
