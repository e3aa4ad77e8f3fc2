"""Turns a step's logits into tokens. They stay on the device for the next step, and a copy sets out for the host."""

from typing import NamedTuple

import torch

from tilewright.engine.batch import Batch
from tilewright.engine.parallel.group import Group
from tilewright.engine.request import MOST_TOP_LOGPROBS, Draw, Job
from tilewright.ops.sample.api import SAMPLE
from tilewright.ops.sort.api import TOPK
from tilewright.runtime.graph import Graphs

_SETTINGS = ("seeds", "offsets", "temperatures", "top_ks", "top_ps", "min_ps")  # in the order that `SAMPLE` takes them


class Sampled(NamedTuple):
    """A step's results, on their way to the host."""

    tokens_and_scores: torch.Tensor
    likeliest: torch.Tensor | None
    done: torch.cuda.Event | None

    def draws(self, rows: dict[Job, int]) -> list[Draw]:
        """Waits for them."""
        if self.done is not None:
            self.done.synchronize()
        tokens, scores = (part.tolist() for part in _split(self.tokens_and_scores))
        if self.likeliest is None:
            return [(job, tokens[row], scores[row], None) for job, row in rows.items()]
        ids, their_scores = _split(self.likeliest)

        def first(count: int, row: int) -> dict[int, float] | None:
            if count == 0:
                return None
            return dict(zip(ids[row, :count].tolist(), their_scores[row, :count].tolist(), strict=True))

        return [(job, tokens[row], scores[row], first(job.params.top_logprobs, row)) for job, row in rows.items()]


class Sampler:
    """It writes the first 2 x `most_rows` words of the buffer: the tokens, then their scores."""

    def __init__(self, buffer: torch.Tensor, *, most_rows: int, vocabulary: int, group: Group | None) -> None:
        self.graphs = Graphs(buffer.device)
        self._buffer, self._group = buffer, group
        self._sample, self._topk = SAMPLE.implementation(buffer), TOPK.implementation(buffer)
        self._results = buffer[: 2 * most_rows]
        self._likeliest = buffer.new_zeros(2 * most_rows, min(MOST_TOP_LOGPROBS, vocabulary))  # ids, then scores

    def draw(self, logits: torch.Tensor, batch: Batch) -> Sampled:
        if batch.shape.rows:
            self.graphs.run(batch.shape, self._draw_for_all_ranks, logits, batch)
        else:
            self._draw_for_all_ranks(logits, batch)
        results = self._results.to("cpu", non_blocking=True)
        likeliest = self._likeliest.to("cpu", non_blocking=True) if batch.shape.top_logprobs else None
        return Sampled(results, likeliest, torch.cuda.current_stream().record_event() if logits.is_cuda else None)

    def _draw_for_all_ranks(self, logits: torch.Tensor, batch: Batch) -> None:
        """The next step may read these tokens on every rank. If each drew its own, a rounding could part them."""
        if self._group is None or self._group.shard.rank == 0:
            self._draw(logits, batch)
        if self._group is not None:
            self._group.broadcast(_split(self._results)[0])

    def _draw(self, logits: torch.Tensor, batch: Batch) -> None:
        """A graph's shapes are fixed, so it scores every row. Any other step scores only those that ask."""
        shape, count = batch.shape, len(logits)
        tokens = self._sample(logits, *(batch.field(name, self._buffer) for name in _SETTINGS))
        drawn, scores = (part[:count] for part in _split(self._results))
        drawn.copy_(tokens)
        if not (shape.rows and shape.logprobs):
            scores.copy_(logits.gather(1, tokens[:, None])[:, 0])
        if not shape.logprobs:
            return
        scored = slice(None) if shape.rows else batch.field("scored", self._buffer)
        logprobs = logits[scored].log_softmax(1, dtype=torch.float32)
        scores[scored] = logprobs.gather(1, tokens[scored][:, None])[:, 0]
        if shape.top_logprobs:
            ranked = slice(None) if shape.rows else batch.field("ranked", self._buffer)
            rows = scored if isinstance(scored, slice) else scored[ranked]
            ids, their_scores = (part[:count] for part in _split(self._likeliest))
            their_scores[rows], likeliest = self._topk(logprobs[ranked], ids.shape[1], 1, True)
            ids[rows] = likeliest if shape.rows else likeliest.int()  # only a slice converts as it copies


def _split(results: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    tokens, scores = results.chunk(2)
    return tokens, scores.view(torch.float32)
