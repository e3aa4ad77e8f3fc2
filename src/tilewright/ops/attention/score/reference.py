"""Runs a program in plain PyTorch, on indices that broadcast against each other."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright.ops.attention.score.operations import OPERATIONS
from tilewright.ops.attention.score.program import INPUTS, Program


class Evaluation:
    """`inputs` has all of a program's but the score."""

    def __init__(self, program: Program, tensors: Sequence[Any], inputs: Sequence[Tensor], wide: torch.dtype) -> None:
        self.program, self._inputs, self._device = program, dict(zip(INPUTS[1:], inputs, strict=True)), inputs[0].device
        self._memories = [_memory(x) for x in program.tensors(tensors)]
        self._dtypes = {"bool": torch.bool, "int": torch.int64, "long": torch.int64, "float": wide}

    def visible(self) -> Tensor | None:
        visible = self.program.code.visible
        return None if visible is None else self._run(None, visible)[0]

    def changed(self, scores: Tensor) -> Tensor:
        changed = self.program.code.changed
        return scores if changed is None else self._run(scores, changed)[0].expand_as(scores)

    def gradient(self, scores: Tensor, d_changed: Tensor, buffers: Sequence[Tensor]) -> Tensor:
        """Of the scores. It adds those of the learned tensors to `buffers`."""

        def times(slope: Tensor) -> Tensor:  # a hidden score's slope may be anything
            return (d_changed * slope).where(d_changed != 0, 0)

        code = self.program.code
        for buffer, slope, offsets in code.gradients:
            along, *parts = self._run(scores, slope, *offsets)
            offset, flat = self._sum(parts), buffers[buffer].view(-1)
            terms = times(along).sum_to_size(offset.shape).flatten()
            if flat.is_cpu:  # each of these keeps the order of its sums only on that device
                flat.index_add_(0, offset.flatten(), terms)
            else:
                flat.index_put_((offset.flatten(),), terms, accumulate=True)
        return d_changed if code.slope is None else times(self._run(scores, code.slope)[0])

    def _run(self, scores: Tensor | None, *results: int) -> list[Tensor]:
        nodes, order = self.program.code.nodes, self.program.code.needed(*results)
        last_use = {operand: number for number in order for operand in nodes[number].operands}
        values: dict[int, Any] = {}
        for number in order:
            name, kind, operands, slot = nodes[number]
            given, dtype = [values[operand] for operand in operands], self._dtypes[kind]
            if name in OPERATIONS:
                values[number] = OPERATIONS[name].torch(*given)
            elif name == "number":
                exact = torch.float64 if kind == "float" else dtype  # too large a float then becomes infinite
                values[number] = torch.full((), self.program.numbers[slot], dtype=exact, device=self._device).to(dtype)
            elif name == "cast":
                values[number] = given[0].to(dtype)
            elif name == "load":
                values[number] = self._memories[slot].take(self._sum(given)).to(dtype)
            else:
                values[number] = scores if name == "score" else self._inputs[name]
            for operand in set(operands).difference(results):
                if last_use[operand] == number:
                    del values[operand]
        return [values[result] for result in results]

    def _sum(self, offsets: list[Tensor]) -> Tensor:
        return sum(offsets, torch.zeros((), dtype=torch.int64, device=self._device))


def span(tensor: Tensor) -> int:
    """The elements of memory from its first to its last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def _memory(tensor: Tensor) -> Tensor:
    return tensor.detach().as_strided((span(tensor),), (1,))
