"""The paged cache of one rank. Each layer says what it keeps on a page.

Layers with a sliding window give up pages that the others still need. So the layers of such a model form groups, each
with a block table of its own. All the groups lie over the same memory, and any page can serve any of them.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from tilewright.models.layers import Layer
from tilewright.models.loader import WHOLE, Shard

ENOUGH_GROUPS = 8  # more would waste less of a page, but each costs the host a table in every step


class Group(NamedTuple):
    window: int | None = None
    stride: int = 1  # so many of its tensors share a column, and so its block table has the page's number times this


class Place(NamedTuple):
    """Of a tensor. The memory is a row of columns, each with a part of every page. In elements of one page:"""

    shape: tuple[int, ...]
    column: range
    offset: int = 0


class Layout:
    def __init__(self, layers: Sequence[Layer], page_size: int, shard: Shard = WHOLE) -> None:
        shapes = {i: of_layer for i, layer in enumerate(layers) if (of_layer := layer.page_shapes(page_size, shard))}
        self.groups: list[Group] = []
        self.group_of = [0] * len(layers)
        self.places: list[list[Place]] = [[] for _ in layers]
        self.states = [layer.state_shapes(shard) for layer in layers]
        self.page_elements = 0
        if len(windows := {layers[i].window for i in shapes}) > 1:
            self._overlay(layers, shapes)
        else:
            self.groups.append(Group(next(iter(windows), None)))
            for i, of_layer in shapes.items():
                for shape in of_layer:
                    start, self.page_elements = self.page_elements, self.page_elements + math.prod(shape)
                    self.places[i].append(Place(shape, range(start, self.page_elements)))
        names = [layer.name for layer in layers]
        for i, layer in enumerate(layers):
            if layer.cache_of is not None:
                owner = names.index(layer.cache_of)
                self.group_of[i], self.places[i] = self.group_of[owner], self.places[owner]

    def page_bytes(self, dtype: torch.dtype) -> int:
        """Of a page for each group, which is what a page's tokens take until a window has passed them."""
        return len(self.groups) * self.page_elements * dtype.itemsize

    def state_bytes(self, dtype: torch.dtype) -> int:
        """Of one sequence's recurrent state."""
        return sum(math.prod(shape) * (own or dtype).itemsize for of_layer in self.states for shape, own in of_layer)

    def _overlay(self, layers: Sequence[Layer], shapes: dict[int, list[tuple[int, ...]]]) -> None:
        """The rarest kind of layer just fills a page, and the others are cut into groups of that size."""
        kinds: dict[tuple[int | None, int, int], list[int]] = {}
        for i, of_layer in shapes.items():
            (size,) = set(map(math.prod, of_layer))
            kinds.setdefault((layers[i].window, size, len(of_layer)), []).append(i)
        width, unit = math.lcm(*(size for _, size, _ in kinds)), max(tensors for _, _, tensors in kinds)
        needs = [len(members) * tensors * size / width for (_, size, tensors), members in kinds.items()]
        columns = math.ceil(max(min(needs), sum(needs) / ENOUGH_GROUPS) / unit) * unit
        self.page_elements = columns * width
        for (window, size, tensors), members in kinds.items():
            for number, i in enumerate(members):
                index = number % (self.page_elements // (size * tensors))
                if index == 0:
                    self.groups.append(Group(window, width // size))
                self.group_of[i] = len(self.groups) - 1
                for tensor, shape in enumerate(shapes[i], index * tensors):
                    column, offset = divmod(tensor * size, width)
                    self.places[i].append(Place(shape, range(column * width, (column + 1) * width), offset))


class KVCache:
    """It has `pages` for each group, and slots for so many recurrent `states`."""

    def __init__(
        self,
        layers: Sequence[Layer],
        *,
        pages: int,
        page_size: int,
        dtype: torch.dtype,
        device: torch.device,
        shard: Shard = WHOLE,
        states: int = 0,
        state_dtype: torch.dtype = torch.float32,
    ) -> None:
        self.dtype, self.device, self.layout = dtype, device, Layout(layers, page_size, shard)
        self.groups = self.layout.group_of  # by layer
        self.nbytes = pages * self.layout.page_bytes(dtype)
        # One allocation, since the allocator would round each of many up.
        memory = torch.empty(self.nbytes // dtype.itemsize, dtype=dtype, device=device)
        pages *= len(self.layout.groups)

        def tensor(place: Place) -> torch.Tensor:
            return memory[pages * place.column.start + place.offset : pages * place.column.stop].view(-1, *place.shape)

        self.tensors = [list(map(tensor, places)) for places in self.layout.places]  # by layer
        self.nbytes += states * self.layout.state_bytes(state_dtype)
        for tensors, of_layer in zip(self.tensors, self.layout.states, strict=True):
            for shape, own in of_layer:
                make = torch.empty if (own or state_dtype).is_floating_point else torch.zeros
                tensors.append(make(states, *shape, dtype=own or state_dtype, device=device))
