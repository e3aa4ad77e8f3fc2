"""Prepares a call once, so that a repeat of it only allocates its results and hands the kernels their addresses.

`Prepared` keeps a launcher for each layout of an op's arguments. The launcher holds a `PreparedLaunch` for each kernel.
"""

import ctypes
import threading
from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch._C._dynamo.guards import TensorGuards

from tilewright.runtime.device import reserved_sms
from tilewright.runtime.tuning.tunable import Blocking, Config, RowTunable, Tunable

if TYPE_CHECKING:
    from tilewright.runtime.launch import Launch

Launcher = Callable[..., Any]  # takes the op's arguments; it must keep none of their tensors alive
MOST_LAUNCHERS = 256  # of one op
MOST_LAYOUTS = 8  # of tensors that share a key in `Repeats`
ALIGNMENT = 16  # bytes; kernels are compiled for whether an address is a multiple of it
_NUMBERS = {type(None), bool, int, float}
_empty_strided = torch.empty_strided
# What Inductor's programs allocate with. It knows only the current GPU.
_empty_on_gpu = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]


def checked_when_prepared(x: object) -> bool:
    """Whether a call that starts with `x` goes to a `Prepared`, so that the public function can leave it the checks."""
    return not torch.compiler.is_dynamo_compiling() and type(x) is Tensor and x.is_cuda


def allocator(like: Tensor) -> Callable[[], Tensor]:
    """Makes empty tensors that lie as this one does, in half the time of `new_empty`."""
    shape, strides, dtype, device, index = tuple(like.shape), like.stride(), like.dtype, like.device, like.get_device()

    def allocate() -> Tensor:
        if index >= 0 and torch._C._cuda_getDevice() == index:
            return _empty_on_gpu(shape, strides, dtype)
        return _empty_strided(shape, strides, dtype=dtype, device=device)

    return allocate


def are_numbers(values: Iterable[Any]) -> bool:
    """Or None."""
    return _NUMBERS.issuperset(map(type, values))


def _layout(values: Iterable[Any]) -> list[object]:
    layout: list[object] = []
    for value in values:
        if type(value) in _NUMBERS:  # `isinstance` is slow to say that something is no tensor
            layout.append(value)
        elif isinstance(value, Tensor):
            layout += value.shape, value.stride(), value.dtype, value.get_device(), value.data_ptr() % ALIGNMENT
        else:
            layout.append(tuple(_layout(value)) if type(value) is list else value)
    return layout


class Prepared:
    """Calls `prepare(*arguments)` for a launcher, unless an earlier call differed only in its tensors' addresses."""

    _era = 0  # of which launchers count

    def __init__(self, prepare: Callable[..., Launcher]) -> None:
        self._prepare = prepare
        self._launchers: dict[tuple[object, ...], Launcher] = {}

    def __call__(self, *arguments: Any) -> Any:
        return self.launcher(arguments)(*arguments)

    def launcher(self, arguments: Sequence[Any]) -> Launcher:
        key, launchers = (Prepared._era, reserved_sms(), *_layout(arguments)), self._launchers
        try:
            launcher = launchers.get(key)
        except TypeError:  # an argument of a wrong type, which `prepare` will name
            launcher = None
        if launcher is None:
            launcher = self._prepare(*arguments)
            if len(launchers) >= MOST_LAUNCHERS:
                launchers.clear()
            launchers[key] = launcher
        return launcher

    def forget(self) -> None:
        """Every op is prepared anew, since a launcher may hold another op's."""
        Prepared._era += 1
        self._launchers = {}


class Layouts:
    """Of some tensors. Dynamo's guards compare others with them faster than `_layout` does.

    They compare the types, `requires_grad` and the dispatch keys too, so they also fail on a lazily negated tensor, and
    once a tracer is at work. Nothing matches after `forget`.
    """

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        # One guard for all of them would refuse a tensor that is given twice, as in `attention(x, x, x)`.
        self._guards = [(place, _guard(x), x.data_ptr() % ALIGNMENT) for place, x in enumerate(tensors)]
        self._era, self._reserved_sms = Prepared._era, reserved_sms()

    def match(self, tensors: Sequence[Tensor]) -> bool:
        for place, check, misalignment in self._guards:
            x = tensors[place]
            if not check(x) or x.data_ptr() % ALIGNMENT != misalignment:
                return False
        return self._era == Prepared._era and self._reserved_sms == reserved_sms()


def _guard(x: Tensor) -> Callable[[Tensor], bool]:
    guards: Any = TensorGuards  # whose stub leaves out the tensors
    return guards(x, dynamic_dims_sizes=[list(x.shape)], dynamic_dims_strides=[list(x.stride())]).check


class Repeats:
    """Launchers, each found by a key and by the `Layouts` of its tensors, with none of an operator's other checks."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Sequence[tuple[Layouts, Launcher]]] = {}

    def find(self, key: Hashable, tensors: Sequence[Tensor]) -> Launcher | None:
        for layouts, launcher in self._known.get(key, ()):
            if layouts.match(tensors):
                return launcher
        return None

    def add(self, key: Hashable, tensors: Sequence[Tensor], launcher: Launcher) -> None:
        if len(self._known) >= MOST_LAUNCHERS:
            self._known.clear()
        self._known[key] = [(Layouts(tensors), launcher), *self._known.get(key, ())][:MOST_LAYOUTS]


class PreparedTunable(Tunable, Prepared):
    """Describes a call, which may check it, and chooses its config only when it prepares it."""

    __call__ = Prepared.__call__

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        Prepared.__init__(self, self._prepare_chosen)

    @abstractmethod
    def prepare(self, call: Any, config: Config) -> Launcher: ...

    def run(self, call: Any, config: Config) -> Any:
        return self.prepare(call, config)(*call)

    def forget(self) -> None:
        super().forget()
        Prepared.forget(self)

    def _prepare_chosen(self, *arguments: Any) -> Launcher:
        call = self.describe(*arguments)
        return self.prepare(call, self.choose(call))


class PreparedRowTunable(PreparedTunable, RowTunable):
    """The function that it is given returns a launcher, where a `RowTunable`'s launches."""

    def prepare(self, call: Any, config: Blocking) -> Launcher:
        return RowTunable.run(self, call, config)


class PreparedLaunch:
    """One kernel's launch, of which only the addresses change. It takes the tensors, and skips any that are None.

    The first call goes to `launch_in_full`, which returns a `Launch` that would repeat it, with a `c_void_p` for each
    tensor. If it returns None, as under Triton's interpreter, the next call goes there too.
    """

    def __init__(self, launch_in_full: Callable[..., "Launch | None"]) -> None:
        self._launch_in_full = launch_in_full
        self._launch: Launch | None = None
        self._addresses: list[ctypes.c_void_p] = []
        self._lock = threading.Lock()  # the driver reads the addresses with the GIL released

    def __call__(self, *tensors: Tensor | None) -> None:
        with self._lock:
            if self._launch is not None:
                addresses = iter(self._addresses)
                for tensor in tensors:
                    if tensor is not None:
                        next(addresses).value = tensor.data_ptr()
                self._launch()
            elif launch := self._launch_in_full(*(tensor for tensor in tensors if tensor is not None)):
                self._addresses = [value for value in launch.arguments if isinstance(value, ctypes.c_void_p)]
                self._launch = launch
