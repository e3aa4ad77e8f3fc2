"""The torch operators that attention's public functions come down to, and how autograd records them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import unwrap_if_dead
from torch.autograd import forward_ad

from tilewright.ops.attention import backward, reference
from tilewright.ops.attention.backward import ATTENTION_BACKWARD
from tilewright.ops.attention.call import AttentionCall
from tilewright.runtime import faults
from tilewright.runtime.prepared import Launcher, Layouts, Prepared
from tilewright.runtime.registration import Operator, are_plain, missing_gradient, schema

PLACE = {name: place for place, name in enumerate(AttentionCall._fields)}
DEFAULTS = (None, None, None, *AttentionCall._field_defaults.values())
_LSE, _CAPTURED = PLACE["return_lse"], PLACE["captured"]


class _Frame:
    """A call with its tensors taken out. Autograd spends time on each argument, and does not look into a list."""

    def __init__(self, fields: Sequence[Any]) -> None:
        self._numbers = numbers = [*fields, *DEFAULTS[len(fields) : _LSE + 1]]
        self.wants_lse, numbers[_LSE] = numbers[_LSE], True  # the backward pass needs it
        if not self.wants_lse and len(fields) > _LSE + 1 and AttentionCall(*fields).has_functions:
            numbers += DEFAULTS[len(numbers) : PLACE["exact_lse"] + 1]
            numbers[PLACE["exact_lse"]] = False
        self.places = [place for place in ATTENTION.tensor_places[len(fields)] if fields[place] is not None]
        is_packed, has_lengths = PLACE["query_bounds"] in self.places, PLACE["lengths"] in self.places
        self.operator = ATTENTION_VARLEN if is_packed else ATTENTION_CACHED if has_lengths else ATTENTION
        self.is_cached = self.operator is ATTENTION_CACHED or PLACE["block_table"] in self.places
        self._single_places = [place for place in self.places if place != _CAPTURED]
        for place in self.places:
            numbers[place] = None

    def tensors_of(self, fields: Sequence[Any]) -> list[Tensor]:
        """The captured ones come last."""
        if len(self.places) == 3:  # the usual call, here and below, where microseconds count
            return [*fields[:3]]
        tensors = [fields[place] for place in self._single_places]
        return tensors + fields[_CAPTURED] if _CAPTURED in self.places else tensors

    def around(self, tensors: Sequence[Any]) -> list[Any]:
        if len(self.places) == 3:
            return [*tensors, *self._numbers[3:]]
        fields = self._numbers.copy()
        if _CAPTURED in self.places:
            fields[_CAPTURED] = list(tensors[len(self.places) - 1 :])
        for place, tensor in zip(self._single_places, tensors, strict=False):
            fields[place] = tensor
        return fields


def _record(*fields: Any) -> Any:
    frame = _Frame(fields)
    tensors = frame.tensors_of(fields)
    if not torch._C._are_functorch_transforms_active():
        results = _apply_directly(frame, *map(unwrap_if_dead, tensors))
    elif torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.FuncTorchDynamicLayerFrontMode):
        with torch._functorch.utils.enable_single_level_autograd_function():
            results = _WithinTransform.apply(frame, *tensors)  # type: ignore[attr-defined]
    else:
        results = _WithGradients.apply(frame, *tensors)
    return results if frame.wants_lse else results[:1]


class _WithGradients(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(frame: _Frame, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(frame.operator(*frame.around(tensors)))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.frame = inputs[0]
        ctx.save_for_backward(*output, *inputs[1:])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Tensor | None, ...]:
        return _gradients(ctx, ctx.saved_tensors, d_out, d_lse)


def _gradients(
    ctx: Any, saved: Sequence[Tensor], d_out: Tensor | None, d_lse: Tensor | None
) -> tuple[Tensor | None, ...]:
    (out, lse, *tensors), frame, needed = saved, ctx.frame, ctx.needs_input_grad[1:]
    d_out, gradients = torch.zeros_like(out) if d_out is None else d_out, [None] * len(tensors)
    if frame.is_cached:
        inputs = zip(tensors, needed, strict=True)
        return None, *(missing_gradient(d_out, frame.operator.name, x) if wanted else None for x, wanted in inputs)
    sinks: list[int] = []
    read: dict[int, int] = {}  # by their bits in `BackwardCall.learned`
    if any(needed[3:]):
        call: Any = AttentionCall(*frame.around(range(len(tensors))))  # with each tensor's number in its place
        sinks = [call.sinks] if call.sinks and needed[call.sinks] else []
        read = {bit: x for bit, x in enumerate(call.function_tensors) if x and needed[x]}
    learned = sum(1 << bit for bit in read) if read else 0
    found = ATTENTION_BACKWARD(d_out, d_lse, out, lse, bool(sinks), learned, *frame.around(tensors))
    for number, gradient in zip((0, 1, 2, *sinks, *read.values()), found, strict=True):
        gradients[number] = gradient
    return None, *gradients


# Past torch's own `apply`, which binds by `inspect` and takes longer than the rest of a call.
_apply_directly = super(torch.autograd.Function, _WithGradients).apply


class _WithinTransform(torch.autograd.function._SingleLevelFunction):
    """For a call that `torch.func.grad` has already dispatched, as one from an inner `vmap` or a compiled graph."""

    setup_context = staticmethod(_WithGradients.setup_context)
    backward = staticmethod(_WithGradients.backward)

    @staticmethod
    def forward(frame: _Frame, *tensors: Tensor) -> tuple[Tensor, ...]:
        with torch.enable_grad(), torch._C._AutoDispatchBelowAutograd():  # the levels further out may record it too
            return tuple(frame.operator.registered(*frame.around(tensors)))


class _PreparedFrame(_Frame):
    """Of all calls with one layout, on plain GPU tensors. It keeps the launchers of both passes.

    Going through the operators again, as `_WithGradients` does, makes a small pair of passes half as long again.
    """

    def __init__(self, fields: Sequence[Any]) -> None:
        super().__init__(fields)
        with torch.no_grad():
            self.forward = self.operator.launcher(self.around(self.tensors_of(fields)))
        self._last: tuple[bool, Layouts, Launcher] | None = None

    def backward(self, d_out: Tensor, saved: Sequence[Tensor]) -> list[Tensor] | None:
        """dq, dk and dv. None if this pass has to go through the operator."""
        if torch.compiler.is_dynamo_compiling() or torch.is_grad_enabled() or forward_ad._current_level >= 0:
            return None
        in_order, tensors, last = torch.are_deterministic_algorithms_enabled(), (d_out, *saved), self._last
        arguments = in_order, d_out, None, saved[0], saved[1], False, 0, *self.around(saved[2:])
        # Hooks may hand the saved tensors back in another layout.
        if last is None or last[0] != in_order or not last[1].match(tensors):
            if not are_plain(tensors):
                return None
            self._last = last = in_order, Layouts(tensors), backward.prepared.launcher(arguments)
        faults.raise_reported()
        return last[2](*arguments)


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, frame: _PreparedFrame, *tensors: Tensor) -> Tensor:
        faults.raise_reported()
        out, lse = frame.forward(*frame.around(tensors))
        ctx.frame = frame
        ctx.save_for_backward(out, lse, *tensors)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        saved, others = ctx.saved_tensors, ctx.needs_input_grad[4:]
        if any(others) or (found := ctx.frame.backward(d_out, saved)) is None:
            return _gradients(ctx, saved, d_out, None)
        return None, *found, *[None] * len(others)


def _prepare_eager(*fields: Any) -> Launcher:
    frame = _Frame(fields)
    if frame.wants_lse or frame.is_cached:
        return _record
    frame = _PreparedFrame(fields)
    return lambda *fields: (_apply_eagerly(frame, *frame.tensors_of(fields)),)


_apply_eagerly = super(torch.autograd.Function, _Eager).apply
record_eagerly = Prepared(_prepare_eager)


def _flops(*fields: Any) -> int:
    call = AttentionCall(*fields)
    return 2 * call.scores * (call.q.shape[-1] + call.v.shape[-1])


ATTENTION, ATTENTION_VARLEN, ATTENTION_CACHED = (
    Operator(
        f"{name}({schema(AttentionCall)}) -> Tensor[]",
        outputs=lambda *fields: AttentionCall(*fields).checked().empty_outputs(),
        reference=reference.attention,
        kernel="tilewright.ops.attention.dispatch:attention",
        gradients=_record,
        eager_gradients=record_eagerly,
        flops=_flops,
        has_only_batches=lambda *fields: AttentionCall(*fields).has_only_batches,
    )
    for name in ("attention", "attention_varlen.packed", "attention_cached")
)

torch.library.define("tilewright::attention_varlen", f"({schema(AttentionCall)}) -> Tensor[]")


@torch.library.impl("tilewright::attention_varlen", "CompositeImplicitAutograd")
def _from_batch_of_one(q: Tensor, k: Tensor, v: Tensor, *others: Any) -> list[Tensor]:
    """Migrates programs that the first release exported, which hold packed sequences as a batch of one."""
    if AttentionCall(q, k, v, *others).block_table is None:
        k, v = k.squeeze(0), v.squeeze(0)
    return [x[None] for x in ATTENTION_VARLEN(q.squeeze(0), k, v, *others)]
