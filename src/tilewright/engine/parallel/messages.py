"""Plans, steps and errors as they cross a link."""

import dataclasses
from typing import NamedTuple

import torch

from tilewright.engine.inputs import Inputs, Shape
from tilewright.engine.layout import Layout
from tilewright.engine.loop import EngineError
from tilewright.engine.parallel.link import Message
from tilewright.engine.placement import DTYPES
from tilewright.engine.plan import Plan
from tilewright.models.architecture import Architecture
from tilewright.models.decoder import Step
from tilewright.models.rotary import Rotary

# These keep their class, the first that fits. Any other error becomes the last.
_KINDS = (FileNotFoundError, NotADirectoryError, PermissionError, OSError, ValueError, MemoryError, EngineError)
_ERRORS: dict[str, type[Exception]] = {kind.__name__: kind for kind in _KINDS}


def from_plan(plan: Plan) -> Message:
    message = dataclasses.asdict(plan)
    message["architecture"]["dtype"] = None  # the checkpoint's, which the plan's has settled
    return message | {"dtype": str(plan.dtype).removeprefix("torch.")}


def to_plan(message: Message) -> Plan:
    fields = message["architecture"]
    architecture = Architecture(**fields | {"windows": tuple(fields["windows"]), "rotary": Rotary(**fields["rotary"])})
    return dataclasses.replace(Plan(**message), architecture=architecture, dtype=DTYPES[message["dtype"]])


class Relayed(NamedTuple):
    """A step's `Inputs` without their jobs."""

    shape: Shape
    layout: Layout
    data: bytearray

    def words(self) -> torch.Tensor:
        return torch.frombuffer(self.data, dtype=torch.int32)

    def read_from(self, buffer: torch.Tensor) -> tuple[Step, tuple[torch.Tensor, ...]]:
        return self.layout.read_from(buffer)


def from_step(inputs: Inputs) -> Message:
    data = bytearray(inputs.words().numpy().data)
    return {"shape": inputs.shape, "layout": inputs.layout(), "tokens": inputs.tokens, "data": data}


def to_step(message: Message) -> tuple[Relayed, int]:
    return Relayed(Shape(*message["shape"]), Layout(*message["layout"]), message["data"]), message["tokens"]


def from_error(error: Exception) -> Message:
    kind = next((name for name, kind in _ERRORS.items() if isinstance(error, kind)), None)
    return {"error": str(error) if kind and str(error) else repr(error), "kind": kind}


def to_error(message: Message, rank: int) -> Exception:
    return _ERRORS.get(message["kind"], EngineError)(f"rank {rank} failed: {message['error']}")
