"""The layers that families are made of. Each owns its tensors, how ranks share them, its cache and its forward pass."""

import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import torch
import torch.nn.functional as F

from tilewright.models.loader import Shard, Weights
from tilewright.models.step import Step
from tilewright.ops.attention.operators import ATTENTION
from tilewright.ops.linear.api import fused_linear_for, runs_in_fp8
from tilewright.ops.linear.epilogue import Norm, Prologue, Residual, Rotation, SwiGlu
from tilewright.ops.linear.reference import UnfusedLinear
from tilewright.ops.linear.weight import Weight
from tilewright.ops.moe.api import FusedMoe
from tilewright.ops.norm.api import RMS_NORM

StateShape = tuple[tuple[int, ...], torch.dtype | None]  # None is the model's dtype
AllReduce = Callable[[torch.Tensor], torch.Tensor]  # sums over the ranks, and may overwrite its argument


def _attention_for(like: torch.Tensor) -> Callable[..., list[torch.Tensor]]:
    if not like.is_cuda:
        return ATTENTION.implementation(like)
    from tilewright.ops.attention.decode import forward  # which needs the driver

    return forward.for_decoder()


class Rank:
    """What the layers in one process share: their weights, the ops for their device, and the way to the other ranks."""

    def __init__(self, weights: Weights, max_length: int, all_reduce: AllReduce | None) -> None:
        self.weights, self.shard, self.all_reduce = weights, weights.shard, all_reduce
        like = torch.empty(0, dtype=weights.dtype, device=weights.device)
        self.linear, self.attention = fused_linear_for(like), _attention_for(like)
        device = torch.device("cpu") if like.is_meta else like.device  # arithmetic there imports torch's compiler
        self.tables = functools.cache(lambda by_position: by_position.tables(max_length, device))
        self.handed_on: list[torch.Tensor] = []  # within a step, by one layer to later ones
        self.moe = FusedMoe(like)
        self._rms_norm = RMS_NORM.implementation(like)
        self._unfused = self.linear if isinstance(self.linear, UnfusedLinear) else None

    def norm(self, x: torch.Tensor, norm: Norm) -> torch.Tensor:
        return self._rms_norm(x, norm.weight, norm.eps, None)[0]

    def rotate(self, qkv: torch.Tensor, rotation: Rotation, *, norms_v: bool = False) -> torch.Tensor:
        """The epilogue without its projection. Only so may the tables rotate just the start of each head."""
        if self._unfused is not None:
            return self._unfused.rotate_and_cache(qkv, rotation, norms_v)
        from tilewright.ops.linear import rotation_kernel  # which needs Triton

        return rotation_kernel.launch(qkv, rotation, norms_v)

    def embed(self, tokens: torch.Tensor, table: torch.Tensor, own: slice) -> torch.Tensor:
        if self.all_reduce is None:
            return F.embedding(tokens, table)
        # One rank has each token's row, and the others add zeros.
        rows = tokens - own.start
        held = rows.clamp(0, len(table) - 1)
        return self.all_reduce(F.embedding(held, table).masked_fill_((held != rows)[:, None], 0))

    def gather(self, x: torch.Tensor, own: slice, width: int) -> torch.Tensor:
        """All ranks' features. A sum with zeros is exact, and unlike a gather it takes parts of unequal size."""
        return x if self.all_reduce is None else self.all_reduce(F.pad(x, (own.start, width - own.stop)))

    def add_projection(
        self, residual: Residual | None, x: torch.Tensor, weight: Weight, before: Prologue | None = None
    ) -> torch.Tensor:
        """`residual + linear(x, weight)` for a weight cut by columns. The residual and bias enter the sum only once."""
        if self.shard.rank == 0:
            total = self.linear(x, weight, before=before, then=residual)
        else:
            total = self.linear(x, replace(weight, bias=None), before=before)
        return total if self.all_reduce is None else self.all_reduce(total)


@dataclass(kw_only=True)
class Layer(ABC):
    """Its fields describe it, and are plain data. A decoder has each layer's copy `allocate` its tensors."""

    name: str  # in a checkpoint, of the module that holds its projections
    norm_name: str | None  # of the norm of its input
    hidden_size: int
    eps: float
    result_norm_name: str | None = None  # of the norm of its result, before that joins the residual
    result_scale: float = 1.0
    norm_offset: float = 0.0  # is added to the weights of its norms
    saved_stacked: bool = False  # a checkpoint holds the projections of its input as one
    window: int | None = None  # how many tokens one sees, itself included; None is all
    cache_of: str | None = None  # the name of an earlier layer, whose pages it reads for want of its own
    # Once it is allocated: the weights that it reads, in order, if they are plain projections.
    projections: tuple[Weight, ...] = field(default=(), init=False, repr=False, compare=False)

    def allocate(self, rank: Rank) -> None:
        self.rank = rank
        self._next_norm: Norm | None = None
        self._norm, self._result_norm = (
            self._norm_of(name, self.hidden_size) if name else None for name in (self.norm_name, self.result_norm_name)
        )

    def precede(self, following: "Layer") -> None:
        """Lets its projections begin the work of those that come next. Both layers are loaded."""
        for weight, next_weight in itertools.pairwise(self.projections + following.projections):
            weight.precede(next_weight)
        # Among ranks the sum is not yet whole, and a bias would be scaled with the products.
        if self.rank.all_reduce is None and following.projections and following.projections[0].bias is None:
            self._next_norm = following._norm

    @abstractmethod
    def forward(self, residual: torch.Tensor, step: Step, cache: Sequence[torch.Tensor]) -> torch.Tensor:
        """The residual, (tokens, hidden_size), with this layer's result added. The argument may be overwritten."""

    @abstractmethod
    def splits_over(self, ranks: int) -> bool: ...

    def page_shapes(self, page_size: int, shard: Shard) -> list[tuple[int, ...]]:
        """The shape of one page of each tensor that it caches."""
        return []

    def state_shapes(self, shard: Shard) -> list[StateShape]:
        """Of the tensors that it keeps for a sequence however long. Those of integers start as zeros."""
        return []

    def _norm_of(self, name: str, width: int) -> Norm:
        return Norm(self.rank.weights.norm(name, width, self.norm_offset), self.eps)

    def _add_result(
        self, residual: torch.Tensor, x: torch.Tensor, weight: Weight, before: Prologue | None = None
    ) -> torch.Tensor:
        if self._result_norm is None and self.result_scale == 1:
            return self.rank.add_projection(Residual(residual, self._next_norm), x, weight, before)
        result = self.rank.add_projection(None, x, weight, before)
        if self._result_norm is not None:
            result = self.rank.norm(result, self._result_norm)
        return residual.add_(result, alpha=self.result_scale)


@dataclass(kw_only=True)
class Mlp(Layer):
    intermediate_size: int
    bias: bool = False
    gelu: bool = False  # its tanh approximation gates, in place of SiLU

    def allocate(self, rank: Rank) -> None:
        weights, name, hidden, inner = rank.weights, self.name, self.hidden_size, self.intermediate_size
        super().allocate(rank)
        if self.saved_stacked:
            self._gate_up = weights.by_rows({f"{name}.gate_up_proj": (inner, inner)}, width=hidden)
        else:
            projections = {f"{name}.gate_proj": inner, f"{name}.up_proj": inner}
            self._gate_up = weights.by_rows(projections, width=hidden, bias=self.bias)
        self._down = weights.by_columns(f"{name}.down_proj", features=hidden, width=inner, bias=self.bias)
        self.projections = self._gate_up, self._down

    def forward(self, residual: torch.Tensor, step: Step, cache: Sequence[torch.Tensor]) -> torch.Tensor:
        return self.result(residual, added_to=residual)

    def result(self, x: torch.Tensor, added_to: torch.Tensor) -> torch.Tensor:
        project, gate = functools.partial(self.rank.linear, x, self._gate_up, before=self._norm), SwiGlu(gelu=self.gelu)
        if runs_in_fp8(x, self._down):  # the kernel that rounds to FP8 gates too, which saves a pass
            return self._add_result(added_to, project(), self._down, before=gate)
        return self._add_result(added_to, project(then=gate), self._down)

    def splits_over(self, ranks: int) -> bool:
        return ranks <= self.intermediate_size
