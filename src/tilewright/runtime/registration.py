"""Makes a function a torch operator, so that `torch.compile` and other tracers see it as one node."""

import functools
import pkgutil
import typing
from collections.abc import Callable, Sequence
from operator import itemgetter
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch._C._functorch import is_legacy_batchedtensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from tilewright.hardware.packages import gpu_packages
from tilewright.runtime import faults
from tilewright.runtime.device import uses_kernels

Function = Callable[..., Any]

# The low-level interface costs about 5 µs a call, where `torch.library.custom_op` costs 10 to 50.
_library = torch.library.Library("tilewright", "DEF")
_operators: dict[Any, "Operator"] = {}
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
# make_fx, export, jit.trace, vmap and dispatch modes each switch on a dispatch key beyond these two for their thread.
_TRACING_KEYS = ~torch._C.DispatchKeySet(DispatchKey.BackendSelect).add(DispatchKey.ADInplaceOrView).raw_repr()
_LEGACY_LEVELS = 64  # of the older vmap
_active_keys = torch._C._dispatch_tls_local_include_set
_under_torch_func = torch._C._are_functorch_transforms_active


def schema(*calls: Any) -> str:
    """The fields of these named tuples, as the arguments of a torch operator."""
    kinds: dict[Any, str] = {Tensor: "Tensor", Tensor | None: "Tensor?", list[Tensor] | None: "Tensor[]?"}
    kinds |= {bool: "bool", float: "float", float | None: "float?", int | None: "SymInt?"}
    kinds |= {int: "int", str | None: "str?", list[int] | None: "SymInt[]?", list[float] | None: "float[]?"}
    arguments = []
    for call in calls:
        for name, kind in typing.get_type_hints(call).items():
            default = f"={call._field_defaults[name]}" if name in call._field_defaults else ""
            arguments.append(f"{kinds[kind]} {name}{default}")
    return ", ".join(arguments)


class Operator:
    """An op whose first argument is a tensor, with three implementations that all take the schema's arguments.

    `outputs` only allocates, for tracing; the others return tensors laid out as it does. `kernel` is
    "module:function", imported on first use since Triton may be absent. A CUDA kernel is not `interpretable`.
    `gradients`, a function or an `autograd.Function`, takes the calls that autograd records. Without it, a backward
    pass through them raises. `eager_gradients` takes those of them that are on plain GPU tensors, with no tracer.
    `flops` is for `FlopCounterMode`. If `has_only_batches` holds for a call, `vmap` folds its axis into the first.
    """

    def __init__(
        self,
        schema: str,
        *,
        outputs: Function,
        reference: Function,
        kernel: str,
        interpretable: bool = True,
        gradients: Function | None = None,
        eager_gradients: Function | None = None,
        flops: Function | None = None,
        has_only_batches: Function | None = None,
    ) -> None:
        _library.define(schema)
        full_name = schema.partition("(")[0]
        self.name, _, overload = full_name.partition(".")
        self.registered = getattr(getattr(torch.ops.tilewright, self.name), overload or "default")
        self.outputs, self._reference, self._kernel_name = outputs, reference, kernel
        self._interpretable, self._gradients = interpretable, getattr(gradients, "apply", gradients)
        self._eager_gradients, self._flops, self._has_only_batches = eager_gradients, flops, has_only_batches
        parameters = self.registered._schema.arguments
        self._written_places = [i for i, parameter in enumerate(parameters) if parameter.is_write]
        # For a call that stops after each count of arguments. Looking at the others too would cost a microsecond.
        places = [i for i, parameter in enumerate(parameters) if "Tensor" in str(parameter.type)]
        self.tensor_places = [[i for i in places if i < count] for count in range(len(parameters) + 1)]
        _library.impl(full_name, self._run, "CompositeExplicitAutograd")
        _library.impl(full_name, self._run_under_autograd, "Autograd", with_keyset=True)
        torch.library.register_fake(self.registered, outputs, lib=_library)
        if not self._written_places:
            torch.library.register_vmap(self.registered, self._run_under_vmap, lib=_library)
            _library.impl(full_name, self._run_on_batched_gradients, "Batched")
        _operators[self.registered] = self

    def __call__(self, *arguments: Any) -> Any:
        # The dispatcher is a quarter of a call's host time, and only tracers and tensor subclasses need it.
        if torch.compiler.is_dynamo_compiling():
            return self.registered(*arguments)
        if _active_keys().raw_repr() & _TRACING_KEYS:
            if self._flops:
                self._tell_flop_counters(self._flops)
            # `torch.func` takes an `autograd.Function` only from outside the dispatcher.
            is_recorded = _under_torch_func() and self._needs_gradient(arguments)
            return self._record(arguments) if is_recorded else self.registered(*arguments)
        is_plain, may_record = arguments[0].is_cuda, forward_ad._current_level >= 0
        for place in self.tensor_places[len(arguments)]:
            if (value := arguments[place]) is not None:
                for x in value if type(value) is list else (value,):
                    if type(x) in _PLAIN_TYPES:
                        may_record = may_record or x.requires_grad
                        if x.is_neg() or x.is_conj() or x._is_zerotensor():  # its memory does not hold its values
                            is_plain = False
                    elif isinstance(x, Tensor):  # or else the op's checks will name it
                        is_plain, may_record = False, may_record or x.requires_grad
        if may_record and self._needs_gradient(arguments):
            return self._eager_gradients(*arguments) if is_plain and self._eager_gradients else self._record(arguments)
        if not is_plain:
            return self.registered(*arguments)
        if self._written_places:
            self._mark_written(arguments)
        faults.raise_reported()
        return self._kernel(*arguments)

    def launcher(self, arguments: Sequence[Any]) -> Function:
        """Of a kernel that is `Prepared`, for every call that is laid out as this one is."""
        return self._kernel.launcher(arguments)  # type: ignore[attr-defined]

    def implementation(self, tensor: Tensor) -> Function:
        """What serves tensors on this one's device."""
        return self._kernel if self.takes_kernel(tensor) else self._reference

    def takes_kernel(self, tensor: Tensor) -> bool:
        return uses_kernels(tensor) and (self._interpretable or tensor.is_cuda)

    @functools.cached_property
    def _kernel(self) -> Function:
        with gpu_packages():
            return pkgutil.resolve_name(self._kernel_name)

    def _run(self, *arguments: Any) -> Any:
        faults.raise_reported()
        if self.takes_kernel(arguments[0]):
            return self._kernel(*arguments)
        with torch._C._DisableAutocast():  # the kernels keep their inputs' dtype, so the reference must too
            return self._reference(*arguments)

    def _run_under_autograd(self, keys: torch._C.DispatchKeySet, *arguments: Any) -> Any:
        """Gives the operator its gradients, so that a traced or exported program has them too."""
        if self._needs_gradient(arguments):
            return self._record(arguments)
        with torch._C._AutoDispatchBelowAutograd():
            results = self.registered.redispatch(keys & torch._C._after_autograd_keyset, *arguments)
        self._mark_written(arguments)
        return results

    def _run_under_vmap(self, info: Any, axes: Sequence[Any], *arguments: Any) -> tuple[Any, int]:
        def stacked(value: Any, axis: Any) -> Any:
            if isinstance(value, list):
                return list(map(stacked, value, axis or [None] * len(value)))
            if not isinstance(value, Tensor):
                return value
            return value.expand(info.batch_size, *value.shape) if axis is None else value.movedim(axis, 0)

        stacks = list(map(stacked, arguments, axes))
        if self._has_only_batches and self._has_only_batches(*arguments):
            results = self.registered(*tree_map_only(Tensor, lambda x: x.flatten(0, 1), stacks))
            return tree_map_only(Tensor, lambda x: x.unflatten(0, (info.batch_size, -1)), results), 0
        each = [self.registered(*tree_map_only(Tensor, itemgetter(i), stacks)) for i in range(info.batch_size)]
        return tree_map(lambda *parts: torch.stack(parts), *each), 0

    def _run_on_batched_gradients(self, *arguments: Any) -> Any:
        """`is_grads_batched` has an older vmap of its own, whose fallback refuses lists of tensors."""
        sizes = {  # by place and level; the thread's own level is not passed on to autograd's threads
            (place, level): size
            for place, x in enumerate(arguments)
            if isinstance(x, Tensor) and is_legacy_batchedtensor(x)
            for level in range(_LEGACY_LEVELS)
            if (size := len(torch._remove_batch_dim(x, level, 0, 0)))
        }
        level = max(level for _, level in sizes)
        axes = [0 if (place, level) in sizes else None for place in range(len(arguments))]
        stacks = [
            torch._remove_batch_dim(x, level, 0, 0) if (i, level) in sizes else x for i, x in enumerate(arguments)
        ]
        results, _ = self._run_under_vmap(SimpleNamespace(batch_size=len(stacks[axes.index(0)])), axes, *stacks)
        return tree_map_only(Tensor, lambda x: torch._add_batch_dim(x, 0, level), results)

    def _tell_flop_counters(self, flops: Function) -> None:
        """A counter copies torch's table when it is made, which may be before this op was imported."""
        for mode in _get_current_dispatch_mode_stack():
            table = getattr(getattr(mode, "counter", None), "flop_registry", {})
            table.setdefault(self.registered.overloadpacket, lambda *arguments, out_val=None: flops(*arguments))

    def _needs_gradient(self, arguments: Sequence[Any]) -> bool:
        if forward_ad._current_level >= 0:
            duals = (forward_ad.unpack_dual(value) for value in tree_leaves(arguments) if isinstance(value, Tensor))
            if any(dual.tangent is not None for dual in duals):
                raise NotImplementedError(f"tilewright.{self.name} has no gradient in forward mode")
        return torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments)

    def _record(self, arguments: Sequence[Any]) -> Any:
        if self._gradients is not None:
            return self._gradients(*arguments)
        if self._written_places:
            _refuse_gradient(arguments[0], self.name)
        return _WithoutGradient.apply(self, *arguments)

    def _mark_written(self, arguments: Sequence[Any]) -> None:
        """So that autograd notices, if it saved one of them for a backward pass."""
        torch.autograd.graph.increment_version([arguments[place] for place in self._written_places])


def are_eager(tensors: Sequence[Any]) -> bool:
    """Whether they are ordinary tensors for a kernel, with no tracer or forward-mode gradient at work."""
    if torch.compiler.is_dynamo_compiling() or _active_keys().raw_repr() & _TRACING_KEYS:
        return False
    for x in tensors:
        if type(x) not in _PLAIN_TYPES or x.is_nested:  # Dynamo's guards would abort the process on a nested one
            return False
    return forward_ad._current_level < 0 and uses_kernels(tensors[0])


def are_plain(tensors: Sequence[Tensor]) -> bool:
    """Whether they can go straight to a kernel, as nothing traces or wraps them."""
    if _active_keys().raw_repr() & _TRACING_KEYS:
        return False
    return all(type(x) in _PLAIN_TYPES and not (x.is_neg() or x._is_zerotensor() or x.is_meta) for x in tensors)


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


def _refuse_gradient(_: Tensor, name: str, *__: Any) -> None:
    raise NotImplementedError(f"tilewright.{name} has no gradient; call it under torch.no_grad() or detach its inputs")


# An operator itself, so that a compiled graph raises when its backward runs, not when it is traced.
_library.define("missing_gradient(Tensor gradient, str name, Tensor like) -> Tensor")
_library.impl("missing_gradient", _refuse_gradient, "CompositeExplicitAutograd")
missing_gradient = torch.ops.tilewright.missing_gradient.default
torch.library.register_fake(missing_gradient, lambda gradient, name, like: torch.empty_like(like), lib=_library)


class _WithoutGradient(torch.autograd.Function):
    """Keeps the results in the autograd graph, so that a backward pass raises instead of skipping the op."""

    generate_vmap_rule = True

    @staticmethod
    def forward(operator: Operator, *arguments: Any) -> Any:
        results = operator(*arguments)
        return tuple(results) if isinstance(results, list) else results

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.name = inputs[0].name
        ctx.save_for_backward(*(value if isinstance(value, Tensor) else None for value in inputs[1:]))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        inputs = zip(ctx.saved_tensors, ctx.needs_input_grad[1:], strict=True)
        return None, *(missing_gradient(gradients[0], ctx.name, x) if needed else None for x, needed in inputs)
