"""Where a step's inputs lie in the runner's buffer. It is plain data, so another rank can be told it."""

from typing import NamedTuple

import torch

from tilewright.models.decoder import Step
from tilewright.ops.sample.call import Call

_DTYPES = {"i": torch.int32, "q": torch.int64, "f": torch.float32}


class Layout(NamedTuple):
    fields: dict[str, tuple[int, int, str]]  # the first word of each, the word after its last, and its type code
    pages: int  # the width of the block table
    all_wanted: bool

    def read_from(self, buffer: torch.Tensor) -> tuple[Step, tuple[torch.Tensor, ...]]:
        """The decoder's step, and the tensors of the sampler's `Call` after its logits."""
        views = {name: buffer[start:stop].view(_DTYPES[code]) for name, (start, stop, code) in self.fields.items()}
        step = Step(
            buffer.index_select(0, views["sources"]),
            *(views["positions"], views["slots"], views["block_table"].view(-1, self.pages)),
            *(views["lengths"], views["query_bounds"], views["key_bounds"]),
            wanted=None if self.all_wanted else views["wanted"],
        )
        return step, tuple(views[name] for name in Call._fields if name in views)
