"""Writes a user's functions down as text, beside what they capture. Those are what the operators take.

The functions run at every call, which takes microseconds, so nothing about them can be stale. Each Python number
counts as captured, so the text stays the same when one changes.

A line is a value: its operation, its kind, and a list of its operands' numbers. The five arguments are values 0 to 4.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tilewright.ops.attention.score.value import FUNCTIONS, Graph, Value, kind_of, refusal, values_among

Function = Callable[..., Any]
ARGUMENTS = ("score", "batch", "head", "query", "key")
_IN_PLACE = {f"__i{name[2:]}" if name.startswith("__") else f"{name}_": name for name in FUNCTIONS}


class Trace(NamedTuple):
    """Named as the fields of `AttentionCall`."""

    functions: str
    captured: list[Tensor] | None
    integers: list[int] | None
    floats: list[float] | None


def trace(score_mod: Function | None, mask_mod: Function | None, device: torch.device | None) -> Trace:
    """Without a `device`, the first tensor that a function indexes says which."""
    recorder = _Recorder(device)
    indices = [Value(recorder, number, "int") for number in (1, 2, 3, 4)]
    if mask_mod is not None:
        visible = _result("mask_mod", mask_mod, indices)
        if kind_of(visible) != "bool":
            raise TypeError(f"mask_mod must return a bool, not {kind_of(visible)}")
        recorder.add("visible", "bool", [recorder.value(visible)])
    if score_mod is not None:
        changed = _result("score_mod", score_mod, [Value(recorder, 0, "float"), *indices])
        recorder.add("changed", "float", [recorder.value(changed, "float")])
    tensors, integers, floats = recorder.tensors, recorder.integers, recorder.floats
    return Trace("\n".join(recorder.lines), tensors or None, integers or None, floats or None)


def default_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def _result(name: str, function: Any, arguments: list[Value]) -> Any:
    if not callable(function):
        raise TypeError(f"{name} must be a function, not {type(function).__name__}")
    if torch.compiler.is_dynamo_compiling():  # within `checkpoint`, it would take entering a mode for a side effect
        unchecked = torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer
        result = unchecked(_on_stand_ins, function, arguments)
    else:
        result = function(*arguments)
    if result is None or isinstance(result, (tuple, list)):
        raise TypeError(f"{name} must return one scalar, not {type(result).__name__}")
    return result


def _on_stand_ins(function: Function, arguments: list[Value]) -> Any:
    return _StandIns().run(function, arguments)


class _StandIns(TorchFunctionMode):
    """Gives the function a tensor in place of each value, since Dynamo knows Python's operators only on tensors."""

    def __init__(self) -> None:
        super().__init__()
        self.pairs: list[tuple[Tensor, Value]] = []

    def run(self, function: Function, arguments: list[Value]) -> Any:
        tensors = [self._tensor_for(x) for x in arguments]
        with self:
            result = function(*tensors)
        return self._value_of(result)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        values, keywords = self._value_of(args), {name: self._value_of(x) for name, x in kwargs.items()}
        if function.__name__ == "__get__" or not values_among(values, keywords):
            return function(*args, **kwargs)
        if function.__name__ in _IN_PLACE and isinstance(values[0], Value):  # as `&=` is on a tensor
            self.pairs.append((args[0], FUNCTIONS[_IN_PLACE[function.__name__]](*values, **keywords)))
            return args[0]
        return self._tensor_for(Value.__torch_function__(function, types, values, keywords))

    def _tensor_for(self, value: Value) -> Tensor:
        self.pairs.append((torch.empty((), dtype=value.dtype, device=value.device), value))
        return self.pairs[-1][0]

    def _value_of(self, x: Any) -> Any:
        if type(x) in (tuple, list):
            return tuple([self._value_of(part) for part in x])
        found = [value for tensor, value in self.pairs if tensor is x] if isinstance(x, Tensor) else []
        return found[-1] if len(found) else x


class _Recorder(Graph):
    def __init__(self, device: torch.device | None) -> None:
        self._device = device
        self.lines: list[str] = []
        self.tensors: list[Tensor] = []
        self.integers: list[Any] = []
        self.floats: list[Any] = []

    @property
    def device(self) -> torch.device:
        return self._device or default_device()

    def add(self, name: str, kind: str, operands: list[Value]) -> Value:
        return self._write(name, kind, [x.number for x in operands])

    def capture(self, x: Any, kind: str) -> Value:
        if type(x) is not int and isinstance(x, Tensor):  # which is slow to say no
            return self._scalar(x)
        if kind == "float":
            if torch.compiler.is_dynamo_compiling() and not torch.fx.experimental.symbolic_shapes.has_static_value(x):
                # It has been seen to change, and an operator's floats would be constants of the graph.
                return self.load(torch.ones((), dtype=torch.float64, device=self.device) * x, [])
            self.floats.append(x if isinstance(x, (float, torch.SymFloat)) else float(x))
            return self._write("float", kind, [len(self.floats) - 1])
        if not torch.compiler.is_compiling() and not -(2**63) <= x < 2**63:
            raise refusal(f"{x}, which does not fit 64 bits")
        self.integers.append(x if kind == "int" and isinstance(x, (int, torch.SymInt)) else int(x))
        return self._write("integer", kind, [len(self.integers) - 1])

    def load(self, tensor: Tensor, indices: list[Value]) -> Value:
        if self._device is None:
            self._device = tensor.device
        elif tensor.device != self._device:
            raise refusal(f"a tensor on {tensor.device}", f"move it to {self.device}")
        if tensor.layout != torch.strided:
            raise refusal(f"a tensor of layout {tensor.layout}")
        places = [place for place, known in enumerate(self.tensors) if known is tensor]
        if not places:
            places.append(len(self.tensors))
            self.tensors.append(tensor)
        return self._write("load", kind_of(tensor), [places[0], *(x.number for x in indices)])

    def _scalar(self, tensor: Tensor) -> Value:
        if tensor.numel() != 1:
            shape = tuple(tensor.shape)
            raise refusal(f"a whole tensor of shape {shape} as a number", "give it an index for each axis")
        # `torch.tensor(0.0)` is on the CPU, and a CUDA graph could not hold its copy.
        if tensor.is_cpu and self.device.type != "cpu":
            if not (tensor.requires_grad or torch.compiler.is_compiling()):
                return self.value(tensor.item())
            tensor = tensor.to(self.device)
        return self.load(tensor, [self.value(0) for _ in range(tensor.dim())])

    def _write(self, name: str, kind: str, numbers: list[int]) -> Value:
        self.lines.append(f"{name} {kind} {numbers}")
        return Value(self, len(ARGUMENTS) + len(self.lines) - 1, kind)
