"""The transformer itself. The same code prefills and decodes, on a GPU or the CPU, whole or split over ranks."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from tilewright.models.checkpoint import Checkpoint
from tilewright.models.experts import Experts
from tilewright.models.kv_cache import KVCache
from tilewright.models.layers import AllReduce, Layer, Mlp, Rank
from tilewright.models.loader import WHOLE, Shard, Weights
from tilewright.models.quantization import PLAIN, Quantization
from tilewright.models.step import Step
from tilewright.models.tensors import Naming
from tilewright.ops.linear.epilogue import Norm
from tilewright.ops.linear.weight import Weight

EMBEDDING, NORM, HEAD = "model.embed_tokens", "model.norm", "lm_head"
NEVER = torch.finfo(torch.float16).min  # as a logit; JSON has no infinity for its log-probability


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """A model without its tensors. It is plain data, so it can be sent to another rank."""

    vocab_size: int
    hidden_size: int
    layers: tuple[Layer, ...]
    eps: float  # of the last norm
    tied: bool  # the embedding is the head too
    context_length: int
    dtype: torch.dtype | None  # if the config names one
    quantization: Quantization = PLAIN
    naming: Naming = Naming()  # noqa: RUF009, it is frozen
    norm_offset: float = 0.0  # is added to the weights of the last norm
    embedding_scale: float = 1.0
    logit_divisor: float = 1.0
    logit_softcap: float | None = None
    suppressed: tuple[int, ...] = ()  # tokens that it must never write
    rope_switch: int | None = None  # a sequence of more tokens has so many added to the positions of them all

    def weight_bytes(self, dtype: torch.dtype, shard: Shard = WHOLE) -> int:
        return Decoder(self, dtype=dtype, device=torch.device("meta"), max_length=1, shard=shard).weights.nbytes

    def splits_over(self, ranks: int) -> bool:
        return ranks <= self.vocab_size and all(layer.splits_over(ranks) for layer in self.layers)

    def require_divisible(self, ranks: int) -> None:
        if not self.splits_over(ranks):
            sizes = ", ".join(map(str, filter(self.splits_over, range(1, self.hidden_size + 1))))
            raise ValueError(
                f"tensor_parallel is {ranks}, but the model's key-value heads cannot be shared out among so many "
                f"ranks; the sizes that work are {sizes}"
            )


class Decoder:
    """One rank's shard of a model, to be filled by `load` or `randomize`.

    With `all_reduce`, all the ranks call it together, and each gets the whole result.
    """

    def __init__(
        self,
        architecture: Architecture,
        *,
        dtype: torch.dtype,
        device: torch.device,
        max_length: int,
        shard: Shard = WHOLE,
        all_reduce: AllReduce | None = None,
    ) -> None:
        self.architecture, self.dtype, self.device, self.shard = architecture, dtype, device, shard
        self.weights = weights = Weights(dtype, device, shard, architecture.quantization, architecture.naming)
        self._rank = Rank(weights, max_length, all_reduce)
        vocabulary, hidden = architecture.vocab_size, architecture.hidden_size
        self._vocabulary = shard.of(vocabulary)
        self.embedding = weights.embedding(EMBEDDING, vocabulary, hidden)
        # Rounded, as it was when Gemma was trained.
        self._embedding_scale = torch.tensor(architecture.embedding_scale, dtype=dtype, device="cpu").item()
        self._suppressed = torch.tensor(architecture.suppressed, dtype=torch.int64, device=device)
        self.layers = [replace(layer) for layer in architecture.layers]
        for layer in self.layers:
            layer.allocate(self._rank)
        self._norm = Norm(weights.norm(NORM, hidden, architecture.norm_offset), architecture.eps)
        if architecture.tied:
            weights.tie(f"{HEAD}.weight", f"{EMBEDDING}.weight")
        self.head = Weight(self.embedding) if architecture.tied else weights.by_rows({HEAD: vocabulary}, width=hidden)

    def load(self, checkpoint: Checkpoint, check: Callable[[], None] | None = None) -> None:
        """`check` is called before each tensor, and may raise to give up."""
        self.weights.load(checkpoint, check)
        if self.architecture.tied and (untied := self.weights.parts.get(f"{HEAD}.weight")):
            self.head = Weight(untied.tensor)
        self._chain_projections()

    def randomize(self) -> None:
        """Random attention averages, which would soon make a sequence's tokens alike, and give all the same experts."""
        mixing = 0.05 if any(isinstance(layer, Experts) for layer in self.layers) else 1.0
        self.weights.randomize(lambda name: mixing if name.endswith(("o_proj.weight", "out_proj.weight")) else 1.0)
        self._chain_projections()

    def __call__(self, step: Step, cache: KVCache) -> torch.Tensor:
        """The logits, (wanted, vocabulary), of the tokens that come next."""
        return self.logits(self.hidden(step, cache, step.wanted))

    def hidden(self, step: Step, cache: KVCache, wanted: torch.Tensor | None = None) -> torch.Tensor:
        """The residual after the last layer, of the wanted tokens or of all. A last MLP is spared the others."""
        with torch._C._DisableAutocast():
            residual = self._rank.embed(step.tokens, self.embedding, self._vocabulary)
            if self._embedding_scale != 1:
                residual.mul_(self._embedding_scale)
            steps = step.by_group()
            for layer, group, its_cache in zip(self.layers, cache.groups, cache.tensors, strict=True):
                if wanted is not None and layer is self.layers[-1] and isinstance(layer, Mlp):
                    residual = residual.index_select(0, wanted)
                    return layer.forward(residual, step, its_cache) if len(wanted) else residual
                residual = layer.forward(residual, steps[group], its_cache)
            return residual if wanted is None else residual.index_select(0, wanted)

    def logits(self, residual: torch.Tensor) -> torch.Tensor:
        with torch._C._DisableAutocast():
            logits = self._rank.linear(residual, self.head, before=self._norm)
        if self.architecture.logit_divisor != 1:
            logits.div_(self.architecture.logit_divisor)
        if cap := self.architecture.logit_softcap:
            logits.div_(cap).tanh_().mul_(cap)
        logits = self._rank.gather(logits, self._vocabulary, self.architecture.vocab_size)
        return logits.index_fill_(1, self._suppressed, NEVER) if self.architecture.suppressed else logits

    def _chain_projections(self) -> None:
        for layer, following in itertools.pairwise(self.layers):
            layer.precede(following)
