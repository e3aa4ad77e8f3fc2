"""Turns a step's logits into tokens. They stay on the device for the next step, and a copy sets out for the host."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch

from tilewright.engine.adjuster import Adjuster, Adjustment
from tilewright.engine.batch import Batch, Rows
from tilewright.engine.parallel.group import Group
from tilewright.engine.params import MOST_TOP_LOGPROBS
from tilewright.engine.request import OVERFLOW, Draw, Job
from tilewright.ops.sample.api import SAMPLE
from tilewright.ops.sort.api import TOPK
from tilewright.runtime.graph import Graphs

_SETTINGS = ("seeds", "offsets", "temperatures", "top_ks", "top_ps", "min_ps")  # in the order that `SAMPLE` takes them
SCORED_AT_ONCE = 256  # tokens of prompts, whose logits are then dropped


class Sampled(NamedTuple):
    """A step's results, on their way to the host. Each tensor has ids in its first half, and scores in its second."""

    tokens_and_scores: torch.Tensor
    likeliest: torch.Tensor | None
    prompt: torch.Tensor | None  # for each token that is scored: itself, and then the likeliest if any job wants them
    done: torch.cuda.Event | None

    def draws(self, rows: Rows, drafts: Mapping[Job, list[int]]) -> list[Draw]:
        """Waits for them. The scores of prompts go straight to their jobs. A draw counts if the drafts before it do."""
        if self.done is not None:
            self.done.synchronize()
        if self.prompt is not None:
            _give_prompt_scores(self.prompt, rows)
        tokens, scores = (part.tolist() for part in _split(self.tokens_and_scores))
        drawn = list(rows.logits_row.items())
        for job, guesses in drafts.items():
            for row, guess in enumerate(guesses, rows.logits_row[job]):
                if tokens[row] != guess:
                    break
                drawn.append((job, row + 1))
        if self.likeliest is None:
            return [(job, tokens[row], scores[row], None) for job, row in drawn]
        ids, their_scores = _split(self.likeliest)

        def first(count: int, row: int) -> dict[int, float] | None:
            if count == 0:
                return None
            return dict(zip(ids[row, :count].tolist(), their_scores[row, :count].tolist(), strict=True))

        return [(job, tokens[row], scores[row], first(job.params.top_logprobs, row)) for job, row in drawn]


class Sampler:
    """It writes the first 2 x `most_rows` words of the buffer: the tokens, then their scores."""

    def __init__(
        self, buffer: torch.Tensor, *, most_rows: int, max_batch: int, vocabulary: int, group: Group | None
    ) -> None:
        self.graphs = Graphs(buffer.device)
        self.adjuster = Adjuster(buffer, most_rows=most_rows, max_batch=max_batch, vocabulary=vocabulary)
        self._buffer, self._group = buffer, group
        self._is_first = group is None or group.shard.rank == 0
        self._sample, self._topk = SAMPLE.implementation(buffer), TOPK.implementation(buffer)
        self._results = buffer[: 2 * most_rows]
        self._likeliest = buffer.new_zeros(2 * most_rows, min(MOST_TOP_LOGPROBS, vocabulary))  # ids, then scores
        self._prompt: torch.Tensor | None = None

    def draw(self, logits: torch.Tensor, batch: Batch, adjustment: Adjustment | None) -> Sampled:
        if adjustment is not None:
            self.adjuster.upload(adjustment)
        if batch.shape.rows:
            self.graphs.run(batch.shape, self._draw_for_all_ranks, logits, batch)
        else:
            self._draw_for_all_ranks(logits, batch)
        results = self._results.to("cpu", non_blocking=True)
        likeliest = self._likeliest.to("cpu", non_blocking=True) if batch.shape.top_logprobs else None
        prompt = self._prompt if batch.shape.prompt_logprobs else None
        done = torch.cuda.current_stream().record_event() if logits.is_cuda else None
        return Sampled(results, likeliest, prompt, done)

    def sample(self, logits: torch.Tensor, batch: Batch, buffer: torch.Tensor | None = None) -> torch.Tensor:
        """Only the tokens, and only on the device."""
        buffer = self._buffer if buffer is None else buffer
        tokens: torch.Tensor = self._sample(logits, *(batch.field(name, buffer) for name in _SETTINGS))
        return tokens

    def score_prompts(self, residual: torch.Tensor, head: Callable[[torch.Tensor], torch.Tensor], batch: Batch) -> None:
        """For the draw that follows to send on."""
        rows, targets = (batch.field(name, self._buffer) for name in ("prompt_rows", "prompt_targets"))
        ranked = self._likeliest.shape[1] if batch.shape.top_logprobs else 0
        results = rows.new_empty((2 * len(rows), 1 + ranked))
        ids, scores = _split(results)
        for start in range(0, len(rows), SCORED_AT_ONCE):
            part = slice(start, start + SCORED_AT_ONCE)
            logits = head(residual.index_select(0, rows[part]))  # which takes all the ranks
            if self._is_first:
                logprobs = logits.log_softmax(1, dtype=torch.float32)
                scores[part, :1] = logprobs.gather(1, targets[part, None].long())
                if ranked:
                    scores[part, 1:], ids[part, 1:] = self._topk(logprobs, ranked, 1, True)
        self._prompt = results.to("cpu", non_blocking=True)

    def _draw_for_all_ranks(self, logits: torch.Tensor, batch: Batch) -> None:
        """The next step may read these tokens on every rank. If each drew its own, a rounding could part them."""
        if self._is_first:
            self._draw(logits, batch)
        if self._group is not None:
            self._group.broadcast(_split(self._results)[0])

    def _draw(self, logits: torch.Tensor, batch: Batch) -> None:
        """A graph's shapes are fixed, so it scores every row. Any other step scores only those that ask."""
        shape, count = batch.shape, len(logits)
        tokens = self.sample(self.adjuster.apply(logits, shape.width) if shape.adjusted else logits, batch)
        if shape.adjusted:
            self.adjuster.count(tokens, shape.width)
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


def _give_prompt_scores(results: torch.Tensor, rows: Rows) -> None:
    each = zip(*(part.tolist() for part in _split(results)), strict=True)
    for job, _, positions in rows.prompt_spans:
        count = job.params.top_logprobs
        for position, (ids, scores) in zip(positions, each, strict=False):
            if not math.isfinite(scores[0]):
                job.error = ValueError(OVERFLOW)
            if count:
                job.top_logprobs[position] = dict(zip(ids[1 : count + 1], scores[1:], strict=False))
            job.logprobs[position] = scores[0]


def _split(results: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    tokens, scores = results.chunk(2)
    return tokens, scores.view(torch.float32)
