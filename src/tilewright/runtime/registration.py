"""Makes a function a torch operator, so that `torch.compile` and other tracers see it as one node."""

import functools
import pkgutil
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._C import DispatchKey
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

from tilewright.hardware.packages import gpu_packages
from tilewright.runtime.device import uses_kernels

Function = Callable[..., Any]

# The low-level interface costs about 5 µs a call, where `torch.library.custom_op` costs 10 to 50.
_library = torch.library.Library("tilewright", "DEF")
_operators: dict[Any, "Operator"] = {}
_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
# make_fx, export, jit.trace, vmap and dispatch modes each switch on a dispatch key beyond these two for their thread.
_TRACING_KEYS = ~torch._C.DispatchKeySet(DispatchKey.BackendSelect).add(DispatchKey.ADInplaceOrView).raw_repr()
_active_keys = torch._C._dispatch_tls_local_include_set


class Operator:
    """An op whose first argument is a tensor, with three implementations that all take the schema's arguments.

    `outputs` only allocates, for tracing; the others return tensors laid out as it does. `kernel` is
    "module:function", imported on first use since Triton may be absent. A CUDA kernel is not `interpretable`.
    `gradients` takes the calls that autograd records; without it, a backward pass through them raises.
    """

    def __init__(
        self,
        schema: str,
        *,
        outputs: Function,
        reference: Function,
        kernel: str,
        interpretable: bool = True,
        gradients: type[torch.autograd.Function] | None = None,
    ) -> None:
        self.name = schema.partition("(")[0]
        self._reference, self._kernel_name = reference, kernel
        self._registered = _define(schema, self._run, outputs)
        self.outputs, self._interpretable, self._gradients = outputs, interpretable, gradients
        _operators[self._registered] = self
        parameters = self._registered._schema.arguments
        self._written_places = [i for i, parameter in enumerate(parameters) if parameter.is_write]
        self._tensor_places = [i for i, parameter in enumerate(parameters) if "Tensor" in str(parameter.type)]

    def __call__(self, *arguments: Any) -> Any:
        # The dispatcher is a quarter of a call's host time, and only tracers and tensor subclasses need it.
        direct = not torch.compiler.is_dynamo_compiling() and not _active_keys().raw_repr() & _TRACING_KEYS
        for place in self._tensor_places:
            if place >= len(arguments):  # the rest have their defaults
                break
            tensor = arguments[place]
            if tensor is not None:
                if forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None:
                    raise NotImplementedError(f"tilewright.{self.name} has no gradient in forward mode")
                if tensor.requires_grad and torch.is_grad_enabled():
                    if self._gradients is not None:
                        return self._gradients.apply(*distinct(arguments))
                    if self._written_places:
                        _refuse_gradient(tensor, self.name)
                    return _WithoutGradient.apply(self._registered, self.name, *arguments)
                direct = direct and type(tensor) in _PLAIN_TYPES and not (tensor.is_neg() or tensor.is_conj())
        if self._written_places and direct:  # so that autograd notices, if it saved the tensor for a backward pass
            torch.autograd.graph.increment_version([arguments[place] for place in self._written_places])
        if direct and arguments[0].is_cuda:
            return self._kernel(*arguments)
        return self._registered(*arguments)

    def implementation(self, tensor: torch.Tensor) -> Function:
        """What serves tensors on this one's device."""
        return self._kernel if self.takes_kernel(tensor) else self._reference

    def takes_kernel(self, tensor: torch.Tensor) -> bool:
        return uses_kernels(tensor) and (self._interpretable or tensor.is_cuda)

    @functools.cached_property
    def _kernel(self) -> Function:
        with gpu_packages():
            return pkgutil.resolve_name(self._kernel_name)

    def _run(self, *arguments: Any) -> Any:
        if self.takes_kernel(arguments[0]):
            return self._kernel(*arguments)
        with torch._C._DisableAutocast():  # the kernels keep their inputs' dtype, so the reference must too
            return self._reference(*arguments)


def distinct(arguments: Sequence[Any]) -> Sequence[Any]:
    """For an `autograd.Function`. Given one tensor twice, dynamo refuses it or, in PyTorch 2.11, drops a gradient."""
    if not torch.compiler.is_dynamo_compiling():
        return arguments
    return [value.view_as(value) if isinstance(value, torch.Tensor) else value for value in arguments]


def intercept(op: Function, /, *arguments: Any, **options: Any) -> tuple[Operator, tuple[Any, ...]]:
    """The operator that a public op comes down to, with its arguments. They are checked, but nothing is launched."""
    found = []

    class Listener(TorchDispatchMode):
        def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if function not in _operators:
                return function(*args, **kwargs or {})
            found.append((_operators[function], args))
            return _operators[function].outputs(*args)

    if callable(op) and getattr(op, "__module__", "").startswith("tilewright.ops."):
        with torch.no_grad(), Listener():
            op(*arguments, **options)
    if len(found) != 1:
        raise TypeError(f"op is {op!r}; it must be one of tilewright's ops, such as tilewright.attention")
    return found[0]


def _define(schema: str, run: Function, outputs: Function) -> Any:
    name = _library.define(schema)
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"tilewright::{name}", outputs, lib=_library)
    return getattr(torch.ops.tilewright, name).default


def _refuse_gradient(_: torch.Tensor, name: str, *__: Any) -> None:
    raise NotImplementedError(f"tilewright.{name} has no gradient; call it under torch.no_grad() or detach its inputs")


# An operator itself, so that a compiled graph raises when its backward runs, not when it is traced.
missing_gradient = _define(
    "missing_gradient(Tensor gradient, str name, Tensor like) -> Tensor",
    _refuse_gradient,
    lambda gradient, name, like: torch.empty_like(like),
)


class _WithoutGradient(torch.autograd.Function):
    """Keeps the results in the autograd graph, so that a backward pass raises instead of skipping the op."""

    @staticmethod
    def forward(ctx: Any, operator: Any, name: str, *arguments: Any) -> Any:
        ctx.name = name
        ctx.save_for_backward(*(value if isinstance(value, torch.Tensor) else None for value in arguments))
        results = operator(*arguments)
        return tuple(results) if isinstance(results, list) else results

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        inputs = zip(ctx.saved_tensors, ctx.needs_input_grad[2:], strict=True)
        return None, None, *(missing_gradient(gradients[0], ctx.name, x) if needed else None for x, needed in inputs)
