"""The paged cache of one rank. Each layer says what it keeps on a page, and a page's number is the same in all."""

import math
from collections.abc import Sequence

import torch

from tilewright.models.layers import Layer
from tilewright.models.loader import WHOLE, Shard


class KVCache:
    def __init__(
        self,
        layers: Sequence[Layer],
        *,
        pages: int,
        page_size: int,
        dtype: torch.dtype,
        device: torch.device,
        shard: Shard = WHOLE,
    ) -> None:
        self.dtype, self.device = dtype, device
        self.nbytes = pages * self.page_bytes(layers, page_size=page_size, dtype=dtype, shard=shard)
        shapes = [[(pages, *page) for page in layer.page_shapes(page_size, shard)] for layer in layers]
        # One allocation, since the allocator would round each of many up.
        memory = torch.empty(self.nbytes // dtype.itemsize, dtype=dtype, device=device)
        pieces = iter(memory.split([math.prod(shape) for of_layer in shapes for shape in of_layer]))
        self.tensors = [[next(pieces).view(shape) for shape in of_layer] for of_layer in shapes]  # by layer
        self.groups = [0] * len(layers)  # whose block table each layer reads
        names = [layer.name for layer in layers]
        for i, layer in enumerate(layers):
            if layer.cache_of is not None:
                self.tensors[i] = self.tensors[names.index(layer.cache_of)]

    @staticmethod
    def page_bytes(layers: Sequence[Layer], *, page_size: int, dtype: torch.dtype, shard: Shard = WHOLE) -> int:
        return dtype.itemsize * sum(math.prod(page) for layer in layers for page in layer.page_shapes(page_size, shard))
