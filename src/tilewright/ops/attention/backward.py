"""The backward operator: which kernel serves a call, and the gradients that it allocates.

It returns the gradients of q, k and v, then of the sinks and the mask if they are wanted.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tilewright.ops.attention import reference
from tilewright.ops.attention.call import LARGEST_DIM, AttentionCall, BackwardCall, by_rows, schema
from tilewright.runtime import tensor_map
from tilewright.runtime.prepared import Launcher, Prepared
from tilewright.runtime.registration import Operator

# Fills in dq, dk and dv, and returns the other gradients that are wanted.
Backend = Callable[[BackwardCall, AttentionCall, list[Tensor]], list[Tensor]]


def empty_gradients(call: AttentionCall) -> list[Tensor]:
    """Each lies as its input does, if that is a transposed view, so that undoing the view costs autograd no copy."""
    if not call.heads_first:
        return [x.new_empty(size=x.shape) for x in call[:3]]
    return [
        x.new_empty(size=x.shape) if x.is_contiguous() else x.new_empty(size=x.transpose(1, 2).shape).transpose(1, 2)
        for x in call[:3]
    ]


def _outputs(*arguments: Any) -> list[Tensor]:
    backward, call = BackwardCall.split(arguments)
    return empty_gradients(call) + [x.new_empty(x.shape) for x in _learned_options(backward, call)]


def _learned_options(backward: BackwardCall, call: AttentionCall) -> list[Tensor]:
    options = call.sinks if backward.wants_sinks else None, call.mask if backward.wants_mask else None
    return [x for x in options if x is not None]


def _run(backend: Backend, *arguments: Any) -> list[Tensor]:
    backward, call = BackwardCall.split(arguments)
    gradients = empty_gradients(call)
    return gradients + backend(backward, call, gradients)


def _prepare(in_order: bool, *arguments: Any) -> Launcher:
    from tilewright.ops.attention import cuda
    from tilewright.ops.attention.general import launcher as general
    from tilewright.ops.attention.hopper import backward as hopper

    backward, given = BackwardCall.split(arguments)
    call = given.normalized()
    if call.is_empty:
        return lambda _, *arguments: [x.zero_() for x in _outputs(*arguments)]
    if general.refusal(call) or call.dim > LARGEST_DIM:
        return lambda _, *arguments: _run(reference.gradients, *arguments)

    own_copies, option_copies = _copies(backward), cuda.option_copies(call)
    if own_copies or option_copies:

        def launch_on_copies(_: bool, *arguments: Any) -> list[Tensor]:
            backward, call = BackwardCall.split(arguments)
            found = launch(*cuda.copied(backward, own_copies), *cuda.copied(call, option_copies))
            return found[:3] + [d.to(x.dtype) for d, x in zip(found[3:], _learned_options(backward, call), strict=True)]

        return launch_on_copies

    gradients = [by_rows(x, given.heads_first) for x in empty_gradients(given)]
    prepare = general.prepare_backward if hopper.refusal(call) else hopper.Backward
    backend = prepare(backward.normalized(call), call._replace(deterministic=in_order or call.deterministic), gradients)
    return lambda _, *arguments: _run(backend, *arguments)


def _copies(backward: BackwardCall) -> dict[str, Callable[[Tensor], Tensor]]:
    """Autograd hands over any view, such as a sum's one element broadcast."""
    needed: dict[str, Callable[[Tensor], Tensor]] = {}
    for name, tensor in zip(backward._fields, backward, strict=True):
        if isinstance(tensor, Tensor):
            is_plain = tensor.is_contiguous() and tensor.data_ptr() % tensor_map.ALIGNMENT == 0
            if not (is_plain or (name in ("d_out", "out") and tensor_map.can_describe(tensor))):
                needed[name] = lambda x: x.clone(memory_format=torch.contiguous_format)
    return needed


_prepared = Prepared(_prepare)


def launch(*arguments: Any) -> list[Tensor]:
    return _prepared(torch.are_deterministic_algorithms_enabled(), *arguments)


def _flops(*arguments: Any) -> int:
    _, call = BackwardCall.split(arguments)
    return 2 * call.scores * (3 * call.q.shape[-1] + 2 * call.v.shape[-1])


ATTENTION_BACKWARD = Operator(
    f"attention_backward({schema(BackwardCall, AttentionCall)}) -> Tensor[]",
    outputs=_outputs,
    reference=lambda *arguments: _run(reference.gradients, *arguments),
    kernel="tilewright.ops.attention.backward:launch",
    flops=_flops,
    has_only_batches=lambda *arguments: BackwardCall.split(arguments)[1].has_only_batches,
)
