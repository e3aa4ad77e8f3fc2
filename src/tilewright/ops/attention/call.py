"""One description of an attention call, whichever public function it came through, and the kernel's variant for it.

An option is declared once, as a field of `AttentionCall` with its check. The public functions' keywords and the
operators' schema come from those fields.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor

from tilewright.ops import checks
from tilewright.ops.attention.score.block_mask import BLOCK as BLOCK
from tilewright.ops.attention.score.block_mask import BlockMask
from tilewright.ops.attention.score.program import Code, Program
from tilewright.ops.attention.score.trace import trace
from tilewright.ops.cache import layout
from tilewright.runtime.faults import Fault

DTYPES = (*checks.FLOATS, torch.float64)
LARGEST_DIM = 256  # of the CUDA kernels, and of any backward pass; plain PyTorch serves what no kernel takes
LARGEST_FORWARD_DIM = 512
ROTARY_TAIL = 64  # the channels that q and k may have beyond that, as in latent attention
FEW_QUERIES = 16  # a tile then has those of several heads, so it follows no list
# With fewer scores, listing a mask's blocks takes longer than it can save.
FEWEST_IN_A_HEAD_TO_LIST, FEWEST_IN_A_CALL_TO_LIST = 512 * 512, 2**24
BAD_INDEX = Fault("attention was given a bound, a length, a start or a page that lies outside its tensors")


def _softcap(call: "AttentionCall", softcap: float) -> float:
    if not 1e-30 <= checks.require_number("softcap", softcap) <= 1e30:
        raise ValueError(f"softcap is {softcap}; it must be from 1e-30 to 1e30, or None for no cap")
    return float(softcap)


def _dropout(call: "AttentionCall", dropout: float) -> float:
    return checks.require_number("dropout", dropout, 0, 1)


def _seed(call: "AttentionCall", seed: Tensor) -> Tensor:
    checks.require_beside("seed", seed, "q", call.q, (torch.int64,))
    checks.require_shape("seed", seed, seeds=1)
    return seed


def _deterministic(call: "AttentionCall", deterministic: bool) -> bool:
    return bool(deterministic)


def _k_scale(call: "AttentionCall", scale: float) -> float:
    return layout.checked_scale("k_scale", scale, call.k)


def _v_scale(call: "AttentionCall", scale: float) -> float:
    return layout.checked_scale("v_scale", scale, call.v)


def _alibi_slopes(call: "AttentionCall", slopes: Tensor) -> Tensor:
    checks.require_beside("alibi_slopes", slopes, "q", call.q, DTYPES)
    if slopes.shape not in ((call.heads,), (call.sequences, call.heads)):
        allowed = f"(heads={call.heads}) or (batch={call.sequences}, heads)"
        raise ValueError(f"alibi_slopes has shape {tuple(slopes.shape)}; it must be {allowed}")
    return slopes[None] if slopes.dim() == 1 else slopes


def _sinks(call: "AttentionCall", sinks: Tensor) -> Tensor:
    checks.require_beside("sinks", sinks, "q", call.q, DTYPES)
    checks.require_shape("sinks", sinks, heads=call.heads)
    return sinks


def _mask(call: "AttentionCall", mask: Tensor) -> Tensor:
    if callable(mask):
        raise TypeError("mask is a function; make a BlockMask of it with tw.block_mask, or pass it as mask_mod")
    if hasattr(mask, "mask_mod"):
        raise TypeError(
            "mask is PyTorch's BlockMask; make one with tw.block_mask, or use tilewright.compat.flex_attention"
        )
    if call.packed:
        raise TypeError("packed sequences take no mask")
    if call.starts is not None:
        raise ValueError("starts cannot go with a mask; hide the first slots by the mask instead")
    checks.require_beside("mask", mask, "q", call.q, (torch.bool, *checks.FLOATS, call.q.dtype))
    whole = {"batch": call.sequences, "heads": call.heads, "queries": call.queries, "keys": call.capacity}
    sizes = zip(reversed(mask.shape), reversed(list(whole.values())), strict=False)
    if mask.dim() > len(whole) or any(size != 1 and size != wanted for size, wanted in sizes):
        allowed = ", ".join(f"{axis}={size}" for axis, size in whole.items())
        raise ValueError(f"mask has shape {tuple(mask.shape)}; it must broadcast to ({allowed})")
    return mask[(None,) * (len(whole) - mask.dim())] if mask.dim() < len(whole) else mask


def _functions(call: "AttentionCall", score_mod: Any, mask_mod: Any, blocks: BlockMask | None) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    if blocks is not None:
        if call.ragged or mask_mod is not None:
            raise TypeError("a BlockMask goes only with tw.attention, and not beside mask_mod; pass mask_mod= alone")
        batch, heads, queries, keys = whole = call.sequences, call.heads, call.queries, call.capacity
        shape = blocks.shape
        if shape[0] not in (1, batch) or shape[1] not in (1, heads) or shape[2:] != (queries, keys):
            raise ValueError(f"mask was made for (batch, heads, queries, keys) = {shape}; this call has {whole}")
        mask_mod = blocks.mask_mod
        if blocks.device == call.q.device and queries > FEW_QUERIES:
            fields = {"key_blocks": blocks.key_blocks, "query_blocks": blocks.query_blocks}
    functions, captured, integers, floats = trace(score_mod, mask_mod, call.q.device)
    if captured and call.q.dtype != torch.float64 and any(x.dtype == torch.float64 and x.dim() for x in captured):
        raise TypeError(
            "a score or mask function computes in float32, which would round the float64 tensor that it captures; "
            "convert that with .float() or, to keep large numbers such as times apart, with .long()"
        )
    if captured and not torch.compiler.is_dynamo_compiling():  # PyTorch's dispatcher overlooks an optional list
        if torch._C._are_functorch_transforms_active():  # so q takes on the axes over which they are mapped
            fields["q"] = sum((x.new_zeros((), dtype=call.q.dtype) for x in captured), call.q)
        elif type(call.q) is Tensor and (others := {type(x) for x in captured if x._python_dispatch}):  # type: ignore[attr-defined]
            raise TypeError(f"a score or mask function cannot capture a {others.pop().__name__}; use a plain tensor")
        captured = [x.resolve_neg() if x.is_neg() else x for x in captured]
    return fields | {"functions": functions, "captured": captured, "integers": integers, "floats": floats}


class AttentionCall(NamedTuple):
    """The operators' arguments. A saved `torch.export` program passes them by position, so new ones go last.

    A call may stop short, since each costs host time.

    q, k and v come as the caller has them, so that autograd records no views. The kernels see the call `normalized`.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    scale: float | None = None
    left: int | None = None
    right: int | None = None  # causal is a window whose right side is 0
    return_lse: bool = False
    softcap: Annotated[float | None, _softcap] = None
    dropout: Annotated[float, _dropout] = 0.0
    max_queries: int | None = None  # the caller's word, which may steer the speed but never the result
    max_keys: int | None = None
    config: list[int] | None = None  # a pinned one, since a schema has no room for a dataclass

    query_bounds: Tensor | None = None
    key_bounds: Tensor | None = None
    lengths: Tensor | None = None  # the keys in use, counted from slot 0 of a cache or from a packed sequence's bound
    starts: Tensor | None = None  # where each sequence's keys begin in its cache
    block_table: Tensor | None = None
    alibi_slopes: Annotated[Tensor | None, _alibi_slopes] = None  # (sequences or 1, heads)
    sinks: Annotated[Tensor | None, _sinks] = None
    mask: Annotated[Tensor | None, _mask] = None  # four axes, each whole or of size 1
    seed: Annotated[Tensor | None, _seed] = None

    heads_first: bool = False  # q, k and v are (batch, heads, sequence, dim)
    heads_first_out: bool = False  # and so is the result
    deterministic: Annotated[bool, _deterministic] = False
    k_scale: Annotated[float, _k_scale] = 1.0  # the keys are an FP8 cache's numbers times this
    v_scale: Annotated[float, _v_scale] = 1.0

    exact_lse: bool = True  # false if only the backward pass reads it
    functions: str | None = None  # these four are the trace of `score_mod` and the mask function; see score/trace.py
    captured: list[Tensor] | None = None
    integers: list[int] | None = None
    floats: list[float] | None = None
    key_blocks: Tensor | None = None  # see score/lists.py; a kernel gets both if the call is `sparse`
    query_blocks: Tensor | None = None

    def with_options(self, options: dict[str, Any]) -> "AttentionCall":
        """Checks a public function's keywords. None leaves an option at its default."""
        checked: dict[str, Any] = {}
        blocks = None
        for name, value in options.items():
            if name not in OPTIONS:
                if name not in FUNCTIONS:
                    known = [*OPTIONS, *FUNCTIONS]
                    raise TypeError(f"attention has no option {name!r}; beside its own arguments it takes {known}")
            elif name == "mask" and isinstance(value, BlockMask):
                blocks = value
            elif value is not None:
                checked[name] = OPTIONS[name](self, value)
        score_mod, mask_mod = options.get("score_mod"), options.get("mask_mod")
        if not (score_mod is None and mask_mod is None and blocks is None):
            checked.update(_functions(self, score_mod, mask_mod, blocks))
        if not checked.get("dropout"):
            checked.pop("seed", None)
        elif "seed" not in checked:
            checked["seed"] = draw_seed(self.q.device)
        return self._replace(**checked)

    def checked(self) -> "AttentionCall":
        """A dense call leaves this to whatever serves it, so that a repeat skips it. The others check themselves."""
        if self.ragged:
            return self
        q, k, v = self.q, self.k, self.v
        checks.require_tensor("q", q, DTYPES)
        checks.require_beside("k", k, "q", q)
        checks.require_beside("v", v, "q", q)
        if self.heads_first:
            checks.require_shape("q", q, batch=None, heads=None, queries=None, dim=None)
            checks.require_shape("k", k, batch=q.shape[0], kv_heads=None, keys=None, dim=None)
            checks.require_shape("v", v, batch=q.shape[0], kv_heads=k.shape[1], keys=k.shape[2], v_dim=None)
        else:
            checks.require_shape("q", q, batch=None, queries=None, heads=None, dim=None)
            checks.require_shape("k", k, batch=q.shape[0], keys=None, kv_heads=None, dim=None)
            checks.require_shape("v", v, batch=q.shape[0], keys=k.shape[1], kv_heads=k.shape[2], v_dim=None)
        self.check_heads("k", "v")
        return self

    def check_heads(self, k_name: str, v_name: str) -> None:
        if self.kv_heads == 0 or self.heads % self.kv_heads:
            axes = "heads, sequence" if self.heads_first else "sequence, heads"
            raise ValueError(
                f"q has {self.heads} heads; it must have a multiple of {k_name}'s {self.kv_heads} "
                f"(the last three axes are {axes}, dim)"
            )
        if self.k.shape[-1] != self.q.shape[-1]:
            raise ValueError(f"{k_name} has dim {self.k.shape[-1]}; it must be {self.q.shape[-1]}, as q's")
        for name, dim in (("q", self.q.shape[-1]), (v_name, self.v.shape[-1])):
            if dim == 0:
                raise ValueError(f"{name} has dim 0; it must be at least 1")

    def normalized(self) -> "AttentionCall":
        """With q, k and v as (batch, sequence, heads, dim). Sequences packed end to end are a batch of one."""
        if not self.heads_first and self.q.dim() == 4:
            return self
        q, k, v = (by_rows(x, self.heads_first) for x in (self.q, self.k, self.v))
        return self._replace(q=q, k=k, v=v, heads_first=False)

    def output_shapes(self) -> list[tuple[int, ...]]:
        """Of the result and, if it is wanted, the log-sum-exp."""
        batch = () if self.packed else (self.q.shape[0],)
        rows = (self.heads, self.queries) if self.heads_first_out else (self.queries, self.heads)
        out = (*batch, *rows, self.v.shape[-1])
        return [out, (*batch, self.heads, self.queries)] if self.return_lse else [out]

    def empty_outputs(self) -> list[Tensor]:
        dtypes = self.q.dtype, self.wide_dtype
        return [self.q.new_empty(size, dtype=dtype) for size, dtype in zip(self.output_shapes(), dtypes, strict=False)]

    @property
    def queries(self) -> int:
        """The rows of q."""
        return self.q.shape[-2 if self.heads_first else -3]

    @property
    def heads(self) -> int:
        return self.q.shape[-3 if self.heads_first else -2]

    @property
    def kv_heads(self) -> int:
        return self.k.shape[-3 if self.heads_first else -2]

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads

    @property
    def dim(self) -> int:
        return max(self.q.shape[-1], self.v.shape[-1])

    @property
    def wide_dtype(self) -> torch.dtype:
        """Of sums, and of the log-sum-exp."""
        return torch.float64 if self.q.dtype == torch.float64 else torch.float32

    @property
    def softmax_scale(self) -> float:
        """Of q's products with k as it is stored."""
        return (self.q.shape[-1] ** -0.5 if self.scale is None else self.scale) * self.k_scale

    @property
    def fp8(self) -> bool:
        return self.k.dtype == layout.FP8

    @property
    def packed(self) -> bool:
        return self.query_bounds is not None

    @property
    def ragged(self) -> bool:
        """Whether only the GPU knows the lengths."""
        return self.query_bounds is not None or self.lengths is not None

    @property
    def cached(self) -> bool:
        return self.block_table is not None or (self.lengths is not None and not self.packed)

    @property
    def sequences(self) -> int:
        return self.q.shape[0] if self.query_bounds is None else self.query_bounds.shape[0] - 1

    @property
    def capacity(self) -> int:
        """The most keys that one sequence can have."""
        if self.block_table is not None:
            return layout.capacity(self.k, self.block_table)
        return self.k.shape[-2 if self.heads_first else -3]

    @property
    def is_empty(self) -> bool:
        return min(self.q.numel(), self.k.numel(), self.capacity, self.sequences) == 0

    @property
    def has_only_batches(self) -> bool:
        """Whether each tensor's first axis is the batch, and a sequence's result does not depend on its place there."""
        return self.functions is None and not any(isinstance(value, Tensor) for value in self[3:])

    @property
    def has_functions(self) -> bool:
        """Whether its scores go through a `Program`."""
        return not (self.functions is None and self.softcap is None and self.alibi_slopes is None and self.mask is None)

    @property
    def function_tensors(self) -> list[Tensor | None]:
        """Those that its `Program` may read."""
        return [self.mask, self.alibi_slopes, *(self.captured or ())]

    @property
    def sparse(self) -> bool:
        """Whether the kernels follow lists of blocks."""
        if self.key_blocks is not None:
            return True
        if self.ragged or self.is_empty or self.queries <= FEW_QUERIES or not self.has_functions:
            return False
        is_large = self.queries * self.capacity >= FEWEST_IN_A_HEAD_TO_LIST and self.scores >= FEWEST_IN_A_CALL_TO_LIST
        return is_large and Program.of(self).code.reachable is not None

    @property
    def scores(self) -> int:
        """For counting FLOPs as PyTorch does, with hidden scores included. Packed sequences count as equally long."""
        if self.packed:
            return self.heads * self.queries * self.capacity // (1 if self.cached else max(self.sequences, 1))
        return self.heads * self.queries * self.capacity * self.sequences

    @property
    def window(self) -> tuple[int, int]:
        """Both sides as numbers that fit a kernel's integers."""
        left = self.capacity if self.left is None else min(self.left, self.capacity)
        right = self.queries if self.right is None else min(self.right, self.queries)
        return left, right

    @property
    def most_queries(self) -> int:
        """That one sequence may have, if none is empty."""
        if self.max_queries is not None:
            return min(self.max_queries, self.queries)
        return max(self.queries - self.sequences + 1, 1) if self.packed else self.queries

    @property
    def likely_queries(self) -> int:
        """Of the sequences that take most of the time."""
        if self.packed and self.max_queries is None:
            return -(-self.queries // max(self.sequences, 1))
        return self.most_queries

    @property
    def likely_keys(self) -> int:
        """That those queries see between them."""
        keys = self.capacity
        if self.max_keys is not None:
            keys = min(self.max_keys, keys)
        elif self.packed and self.block_table is None:
            keys = -(-keys // max(self.sequences, 1))
        return min(keys, self.window[0] + self.likely_queries)

    def tiles(self, rows: int, rows_per_query: int = 1) -> int:
        """Of one head. Each packed sequence has one to spare, as do the rows before the first and after the last."""
        if self.packed:
            return self.queries * rows_per_query // rows + self.sequences + 2
        return self.sequences * -(-self.queries * rows_per_query // rows)

    def likely_tiles(self, rows: int, rows_per_query: int = 1) -> int:
        """Of those, the ones that hold work."""
        if self.packed:
            return max(-(-self.queries * rows_per_query // rows), self.sequences)
        return self.tiles(rows, rows_per_query)


OPTIONS: dict[str, Callable[[AttentionCall, Any], Any]] = {
    name: kind.__metadata__[0] for name, kind in AttentionCall.__annotations__.items() if hasattr(kind, "__metadata__")
}
FUNCTIONS = ("score_mod", "mask_mod")


@dataclass(frozen=True)
class Variant:
    """What a CUDA kernel is compiled for, apart from its config. No length is part of it. See device/variant.cuh."""

    dtype: torch.dtype
    qk_dim: int
    v_dim: int
    causal: bool = False
    windowed: bool = False
    ragged: bool = False
    page_size: int = 0
    split: bool = False
    sinks: bool = False
    dropout: bool = False
    code: Code | None = None  # of its score and mask functions
    exact: bool = False  # the hardware's tanh is finer than the output's half precision, but not than the log-sum-exp
    sparse: bool = False

    @classmethod
    def of(cls, call: AttentionCall, splits: int = 1, learned: int = 0) -> "Variant":
        code = Program.of(call, learned).code if call.has_functions else None
        return cls(
            dtype=call.q.dtype,
            qk_dim=call.q.shape[-1],
            v_dim=call.v.shape[-1],
            causal=call.right is not None,
            windowed=call.left is not None,
            ragged=call.ragged,
            page_size=layout.page_size(call.k, call.block_table),
            split=splits > 1,
            sinks=call.sinks is not None,
            dropout=call.dropout > 0,
            code=code,
            exact=code is not None
            and call.return_lse
            and call.exact_lse
            and any(node.name == "tanh" for node in code.nodes),
            sparse=call.sparse,
        )

    @property
    def changes_scores(self) -> bool:
        return self.code is not None and self.code.changed is not None

    @property
    def changes_slope(self) -> bool:
        return self.code is not None and self.code.slope is not None

    @property
    def learns(self) -> bool:
        return self.code is not None and bool(self.code.gradients)


class BackwardCall(NamedTuple):
    """The backward operator's arguments, which an `AttentionCall`'s follow."""

    d_out: Tensor
    d_lse: Tensor | None
    out: Tensor
    lse: Tensor
    wants_sinks: bool
    learned: int  # a bit for each of the call's `function_tensors`, set if its gradient is wanted

    @classmethod
    def split(cls, arguments: Sequence[Any]) -> tuple["BackwardCall", AttentionCall]:
        own = len(cls._fields)
        return cls(*arguments[:own]), AttentionCall(*arguments[own:])

    def learned_tensors(self, call: AttentionCall) -> list[Tensor]:
        return [x for place, x in enumerate(call.function_tensors) if x is not None and self.learned >> place & 1]

    def normalized(self, call: AttentionCall) -> "BackwardCall":
        d_out, out = (by_rows(x, call.heads_first_out) for x in (self.d_out, self.out))
        d_lse, lse = (x[None] if call.packed and x is not None else x for x in (self.d_lse, self.lse))
        return self._replace(d_out=d_out, d_lse=d_lse, out=out, lse=lse)  # type: ignore[arg-type]


def by_rows(tensor: Tensor, heads_first: bool) -> Tensor:
    """The (batch, sequence, heads, dim) view of a tensor as a caller has it."""
    if tensor.dim() == 3:
        return tensor[None]
    return tensor.transpose(1, 2) if heads_first else tensor


# Dropout stores no mask. A weight's draw is the product of a hash of its row and a hash of its key, modulo 2^32.
# reference.py, general/scores.py and device/dropout.cuh each compute it, and dropout.cuh gives the reasons.
DROPOUT_MIXERS = (0x21F0AAAD, 0x735A2D97)
DROPOUT_STEP = 0x2C9277B5
DRAW_BITS = 24


def draw_seed(device: torch.device) -> Tensor:
    """On the device, so that checkpointing restores it and each replay of a CUDA graph draws anew."""
    return torch.randint(2**62, (1,), device=device)


def dropout_threshold(dropout: float) -> int:
    """The least draw that keeps its weight."""
    return min(round(dropout * 2**DRAW_BITS), 2**DRAW_BITS - 1)


def dropout_gain(dropout: float) -> float:
    return 1 / (1 - dropout) if dropout < 1 else 0.0
