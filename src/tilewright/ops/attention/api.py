"""The public attention functions, and the torch operators that they come down to."""

from dataclasses import fields as dataclass_fields
from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import unwrap_if_dead

from tilewright.ops import checks
from tilewright.ops.attention.backward import ATTENTION_BACKWARD
from tilewright.ops.attention.call import DTYPES, AttentionCall, draw_seed
from tilewright.ops.attention.hopper.config import HopperAttentionConfig
from tilewright.ops.attention.mma import config as mma_configs
from tilewright.ops.attention.mma.config import FlashForwardKernelConfig
from tilewright.ops.attention.mma.rules import require_legal
from tilewright.ops.attention.operators import (
    ATTENTION,
    ATTENTION_CACHED,
    ATTENTION_VARLEN,
    DEFAULTS,
    PLACE,
    record_eagerly,
)
from tilewright.ops.cache import layout
from tilewright.runtime import faults
from tilewright.runtime.prepared import Launcher, Repeats, are_numbers
from tilewright.runtime.registration import Operator, are_eager, are_plain

Window = tuple[int | None, int | None]
Config = HopperAttentionConfig | FlashForwardKernelConfig
_repeats = Repeats()


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: Window | None = None,
    return_lse: bool = False,
    config: Config | None = None,
    **options: Any,
) -> Any:
    """`softmax(q kᵀ · scale) v` for q (batch, queries, heads, dim) and k, v (batch, keys, kv_heads, dim).

    Query i stands at key i + keys - queries. If `causal` it sees nothing after that, and `window=(left, right)`
    keeps that many keys on each side of it. A row that sees no key gives zeros. `return_lse` makes the result
    `(out, lse)`, with the float32 log-sum-exp as (batch, heads, queries). `config` pins a forward kernel.

    The options, in the order in which they act on a scaled score:

    - `score_mod(score, b, h, q_idx, kv_idx)` gives a new one, by elementwise torch code.
    - `softcap` bends it to `softcap · tanh(score / softcap)`.
    - `alibi_slopes` lowers it by its head's slope times its distance from the query's key.
    - `mask` hides it, if boolean or a `BlockMask`, or is added to it.
    - `mask_mod(b, h, q_idx, kv_idx)` hides it where that is false.
    - `sinks` gives each head one more logit, which has no value.
    - `dropout` is the chance that its weight is zeroed; the others grow to make up for it. `seed` fixes which.
    - `deterministic` makes the gradients the same to the bit on every run.
    """
    return _dense(q, k, v, (*_scale_and_window(causal, scale, window), bool(return_lse)), options, config)


def attention_heads_first(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    heads_first_out: bool,
    scale: float | None = None,
    window: Window | None = None,
    return_lse: bool = False,
    **options: Any,
) -> Any:
    """For the drop-ins: `attention` on (batch, heads, sequence, dim). The result is contiguous."""
    numbers = *_scale_and_window(False, scale, window), bool(return_lse), *_BEFORE_HEADS_FIRST, True, heads_first_out
    return _dense(q, k, v, numbers, options, config=None)


def attention_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    *,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    seqused_k: Tensor | None = None,
    block_table: Tensor | None = None,
    causal: bool = False,
    scale: float | None = None,
    window: Window | None = None,
    return_lse: bool = False,
    config: Config | None = None,
    **options: Any,
) -> Any:
    """`attention` within each of several sequences packed end to end, as (total, heads, dim). It takes no `mask`.

    Sequence b has the rows from `cu_seqlens[b]` up to `cu_seqlens[b + 1]`, and uses only its first `seqused_k[b]` keys.
    With `block_table`, k and v are a paged cache, and `cu_seqlens_k` only counts the keys. The longest lengths help to
    choose a kernel, and cannot make the result wrong. The log-sum-exp is (heads, total). A paged call has no gradient.
    """
    scale, left, right = _scale_and_window(causal, scale, window)
    call = AttentionCall(
        q,
        k,
        v,
        scale=scale,
        left=left,
        right=right,
        return_lse=bool(return_lse),
        query_bounds=cu_seqlens_q,
        key_bounds=cu_seqlens_k,
        lengths=seqused_k,
        block_table=block_table,
        max_queries=_longest("max_seqlen_q", max_seqlen_q),
        max_keys=_longest("max_seqlen_k", max_seqlen_k),
    )
    return _run(ATTENTION_VARLEN, _checked_packed(call), options, config)


def attention_cached(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    lengths: Tensor,
    *,
    block_table: Tensor | None = None,
    cache_indices: Tensor | None = None,
    starts: Tensor | None = None,
    causal: bool = False,
    scale: float | None = None,
    window: Window | None = None,
    return_lse: bool = False,
    config: Config | None = None,
    **options: Any,
) -> Any:
    """`attention` over the first `lengths[b]` tokens of each sequence in a KV cache, the queries' own included.

    A cache is (batch, capacity, kv_heads, dim) or, with `block_table`, (pages, page_size, kv_heads, dim). In the first
    kind, sequence b may lie in row `cache_indices[b]`, and begin at slot `starts[b]`. A mask's columns are slots.

    The caches may be in `torch.float8_e4m3fn`. The keys and values are then their numbers times the options `k_scale`
    and `v_scale`.
    """
    checks.require_tensor("q", q, DTYPES)
    layout.check_dtypes(k_cache, v_cache, "q", q, ("k_cache", "v_cache"))
    checks.require_shape("q", q, batch=None, queries=None, heads=None, dim=None)
    _check_indices("lengths", lengths, q, batch=q.shape[0])
    if starts is not None:
        _check_indices("starts", starts, q, batch=q.shape[0])
        if block_table is not None:
            raise ValueError("starts cannot go with block_table; hide the first slots by a mask instead")
    scale, left, right = _scale_and_window(causal, scale, window)
    call = AttentionCall(
        q,
        k_cache,
        v_cache,
        scale=scale,
        left=left,
        right=right,
        return_lse=bool(return_lse),
        lengths=lengths,
        starts=starts,
        block_table=layout.checked_table(k_cache, v_cache, block_table, cache_indices, q.shape[0]),
    )
    call.check_heads("k_cache", "v_cache")
    return _run(ATTENTION_CACHED, call, options, config)


def attention_backward(
    d_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    *,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    causal: bool = False,
    scale: float | None = None,
    window: Window | None = None,
    **options: Any,
) -> list[Tensor]:
    """For the drop-ins: dq, dk and dv. `out` and `lse` may be over more keys than these, as in ring attention."""
    call = AttentionCall(q, k, v, *_scale_and_window(causal, scale, window), return_lse=True)
    if cu_seqlens_q is None:
        call = call.checked()
    else:
        call = _checked_packed(call._replace(query_bounds=cu_seqlens_q, key_bounds=cu_seqlens_k, lengths=seqused_k))
    if options.get("dropout") and options.get("seed") is None:
        raise ValueError("with dropout, the backward pass needs the seed that the forward pass had")
    out_shape, lse_shape = call.output_shapes()
    for name, tensor, shape in (("d_out", d_out, out_shape), ("out", out, out_shape), ("lse", lse, lse_shape)):
        checks.require_beside(name, tensor, "q", q, (call.wide_dtype if name == "lse" else q.dtype,))
        if tensor.shape != shape:
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}; it must be {shape}")
    return ATTENTION_BACKWARD(d_out, None, out, lse, False, 0, *call.with_options(options))


def _dense(
    q: Tensor, k: Tensor, v: Tensor, numbers: tuple[Any, ...], options: dict[str, Any], config: Config | None
) -> Any:
    """`numbers` are the call's fields after v. A repeat skips the options' checks, and its launcher the tensors'."""
    tensors, return_lse = (q, k, v), numbers[3]
    if config is None and are_eager(tensors) and are_numbers(options.values()):
        key = q.shape, k.shape, numbers, torch.is_grad_enabled(), *options.items()
        launch = _repeats.find(key, tensors)
        if launch is None and are_plain(tensors := (unwrap_if_dead(q), unwrap_if_dead(k), unwrap_if_dead(v))):
            launch = _launcher(tensors, numbers, options)
            _repeats.add(key, tensors, launch)
        if launch is not None:
            faults.raise_reported()
            results = launch(*tensors)
            return tuple(results) if return_lse else results[0]
    return _run(ATTENTION, AttentionCall(q, k, v, *numbers), options, config)


def _launcher(tensors: tuple[Tensor, Tensor, Tensor], numbers: tuple[Any, ...], options: dict[str, Any]) -> Launcher:
    """Takes any q, k and v that are like these."""
    if options.get("dropout") and options.get("seed") is None:  # a stand-in, so that only a launch draws one
        options = options | {"seed": tensors[0].new_empty(1, dtype=torch.int64)}
    call = AttentionCall(*tensors, *numbers).with_options(options)
    fields = call[: PLACE["exact_lse"]] if options else (*tensors, *numbers)
    is_recorded = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
    launch, others = (record_eagerly if is_recorded else ATTENTION).launcher(fields), fields[3:]
    if not call.dropout:
        return lambda q, k, v: launch(q, k, v, *others)
    before, after = fields[3 : PLACE["seed"]], fields[PLACE["seed"] + 1 :]
    return lambda q, k, v: launch(q, k, v, *before, draw_seed(q.device), *after)


def _run(operator: Operator, call: AttentionCall, options: dict[str, Any], config: Config | None) -> Any:
    """A dense call's tensors are checked further on, where a repeat skips it."""
    if config is not None or not _are_tensors(*call[:3]):
        call = call.checked()
    if options:
        try:
            call = call.with_options(options)
        except Exception:
            call.checked()  # a good option may fail to fit a bad tensor
            raise
    if config is not None:
        call = call._replace(config=pin(config, call))
    # Only a trace fills in the fields from `exact_lse` on.
    results = operator(*(call[: PLACE["exact_lse"]] if call.functions is None else call))
    return tuple(results) if call.return_lse else results[0]


def _are_tensors(q: object, k: object, v: object) -> bool:
    return isinstance(q, Tensor) and isinstance(k, Tensor) and isinstance(v, Tensor)


def _scale_and_window(
    causal: bool, scale: float | None, window: Window | None
) -> tuple[float | None, int | None, int | None]:
    """(scale, left, right)."""
    if scale is not None:
        scale = checks.require_number("scale", scale)
    if window is None:
        return scale, None, 0 if causal else None
    if not isinstance(window, (tuple, list)) or len(window) != 2:
        raise TypeError(f"window is {window!r}; it must be a pair (left, right)")
    for side in window:
        if side is not None and not (isinstance(side, (*checks.INTEGERS, torch.SymInt)) and side >= 0):
            raise ValueError(f"window is {window!r}; each side must be an int from 0 up, or None for no bound")
    return scale, _longest("window", window[0]), 0 if causal else _longest("window", window[1])


def _longest(name: str, length: int | None) -> int | None:
    """As an operator takes it. A traced length is not compared, since one from `.item()` has no value yet."""
    if length is None or torch.compiler.is_compiling():
        return length
    return min(checks.require_integer(name, length, 0), 2**62)


def _check_indices(name: str, indices: Any, q: Tensor, **axes: int | None) -> None:
    checks.require_beside(name, indices, "q", q, checks.INDICES)
    checks.require_shape(name, indices, **axes)


def _checked_packed(call: AttentionCall) -> AttentionCall:
    q, k, v = call.q, call.k, call.v
    checks.require_tensor("q", q, DTYPES)
    checks.require_shape("q", q, total=None, heads=None, dim=None)
    _check_indices("cu_seqlens_q", call.query_bounds, q, bounds=None)
    _check_indices("cu_seqlens_k", call.key_bounds, q, bounds=call.sequences + 1)
    if call.sequences < 0:
        raise ValueError("cu_seqlens_q is empty; it must have one bound more than there are sequences")
    if call.lengths is not None:
        _check_indices("seqused_k", call.lengths, q, batch=call.sequences)
    if call.block_table is None:
        checks.require_beside("k", k, "q", q)
        checks.require_beside("v", v, "q", q)
        checks.require_shape("k", k, total=None, kv_heads=None, dim=None)
        checks.require_shape("v", v, total=k.shape[0], kv_heads=k.shape[1], v_dim=None)
    else:
        layout.check_dtypes(k, v, "q", q, ("k", "v"))
        layout.check_cache(k, v, call.block_table, call.sequences, "k", "v")
    call.check_heads("k", "v")
    return call


def pin(config: Config, call: AttentionCall) -> list[int]:
    """As `AttentionCall.config`. Refuses a config that could not serve these tensors on any card."""
    if isinstance(config, HopperAttentionConfig):
        return [config.block_m, config.block_n, config.stages]
    if not isinstance(config, FlashForwardKernelConfig):
        kind = type(config).__name__
        raise TypeError(f"config must be a HopperAttentionConfig or a FlashForwardKernelConfig, not {kind}")
    require_legal(config)
    if config.dtype != call.q.dtype:
        raise ValueError(f"config has dtype {config.dtype}; it must be q's, {call.q.dtype}")
    if config.d_head != (d_head := mma_configs.d_head_for(call.dim)):
        raise ValueError(f"config has d_head {config.d_head}; for these tensors it must be {d_head}")
    return [int(getattr(config, name)) for name, _ in _MMA_FIELDS]


def pinned(call: AttentionCall) -> Config | None:
    if call.config is None:
        return None
    if len(call.config) == len(dataclass_fields(HopperAttentionConfig)):
        block_m, block_n, stages = call.config
        return HopperAttentionConfig(block_m=block_m, block_n=block_n, stages=stages)
    values = {name: kind(value) for (name, kind), value in zip(_MMA_FIELDS, call.config, strict=True)}
    return FlashForwardKernelConfig(dtype=call.q.dtype, **values)


_MMA_FIELDS: list[tuple[str, Any]] = [(field.name, field.type) for field in dataclass_fields(FlashForwardKernelConfig)][
    1:
]
_BEFORE_HEADS_FIRST = DEFAULTS[PLACE["return_lse"] + 1 : PLACE["heads_first"]]
