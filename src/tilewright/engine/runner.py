"""Runs the decoder and the sampler over the paged cache: a small step as a CUDA graph, a large one eagerly."""

import functools
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NamedTuple, Protocol

import torch

from tilewright.engine.block_pool import PAGE_SIZE, pages_for
from tilewright.engine.inputs import Inputs, Shape, most_words
from tilewright.engine.job import Draw, Job, Piece
from tilewright.engine.loop import EngineError, Results
from tilewright.engine.placement import memory_errors
from tilewright.engine.request import MOST_TOP_LOGPROBS
from tilewright.models.decoder import Decoder, Step, cache_shape
from tilewright.ops.sample.api import SAMPLE
from tilewright.ops.topk.api import TOPK
from tilewright.runtime.graph import Recorder

# A graph takes a prompt as lone tokens that share their pages, each of which reads all the keys before it. Within these
# limits that is quicker than launching the kernels one by one.
GRAPHED_TOKENS, GRAPHED_PROMPT_KEYS = 256, 65536
NARROWEST_TABLE = 512 // PAGE_SIZE  # attention does not split so few keys; each wider table is four times the last


class Packed(Protocol):
    """`Inputs`, or another rank's copy of them."""

    @property
    def shape(self) -> Shape: ...

    def words(self) -> torch.Tensor: ...

    def read_from(self, buffer: torch.Tensor) -> tuple[Step, tuple[torch.Tensor, ...]]: ...


class Sampled(NamedTuple):
    """A step's results, on their way to the host."""

    tokens_and_scores: torch.Tensor
    likeliest: torch.Tensor | None
    done: torch.cuda.Event | None

    def draws(self, rows: dict[Job, int]) -> list[Draw]:
        if self.done is not None:
            with _faults():
                self.done.synchronize()
        tokens, scores = (part.tolist() for part in _split(self.tokens_and_scores))
        if self.likeliest is None:
            return [(job, tokens[row], scores[row], None) for job, row in rows.items()]
        return [
            (job, tokens[row], scores[row], _first(self.likeliest, row, job.params.top_logprobs))
            for job, row in rows.items()
        ]


class Runner:
    def __init__(self, decoder: Decoder, pages: int, max_length: int, max_batch: int, prefill_chunk: int) -> None:
        self.decoder = decoder
        weights = decoder.weights
        self.cache = weights.norm.new_empty(cache_shape(decoder.architecture, pages, PAGE_SIZE, weights.shard))
        self.runs_ahead = self.cache.is_cuda
        self._sample, self._topk = SAMPLE.implementation(self.cache), TOPK.implementation(self.cache)
        self._widest_table = pages_for(max_length)
        self._most_rows = _graph_rows(max(max_batch, GRAPHED_TOKENS))

        # The tokens last sampled, their scores, and then the inputs.
        self._origin = 2 * self._most_rows
        words = most_words(self._most_rows + prefill_chunk, self._most_rows, self._widest_table)
        self._buffer = torch.zeros(self._origin + words, dtype=torch.int32, device=self.cache.device)
        likeliest = min(MOST_TOP_LOGPROBS, decoder.architecture.vocab_size)
        self._likeliest = self._buffer.new_zeros(2 * self._most_rows, likeliest)  # their ids, then their scores
        self._rows: dict[Job, int] = {}
        self._graphs: dict[Shape, torch.cuda.CUDAGraph] = {}
        if self.runs_ahead:
            self._recorder = Recorder(self.cache.device)
            torch.cuda.current_stream(self.cache.device).synchronize()

    def launch(self, pieces: list[Piece]) -> Results:
        inputs = self.pack(pieces)
        return functools.partial(self.run(inputs, inputs.tokens).draws, inputs.rows)

    def pack(self, pieces: list[Piece]) -> Inputs:
        """For the step after the one last packed."""
        inputs = Inputs(pieces, self._shape(pieces), self._origin, self._rows)
        self._rows = inputs.rows
        return inputs

    def run(self, inputs: Packed, tokens: int) -> Sampled:
        doing = f"computing {tokens:,} tokens at once"
        with torch.inference_mode(), self._one_stream(), _faults(), memory_errors(doing):
            self._send(inputs)
            if inputs.shape.rows:
                self._graph(inputs).replay()
            else:
                self._compute(inputs)
            sampled = self._buffer[: self._origin].to("cpu", non_blocking=True)
            likeliest = self._likeliest.to("cpu", non_blocking=True) if inputs.shape.top_logprobs else None
            done = torch.cuda.current_stream().record_event() if self.runs_ahead else None
        return Sampled(sampled, likeliest, done)

    def wait(self) -> None:
        """For all the steps launched."""
        if self.runs_ahead:
            torch.cuda.default_stream(self.cache.device).synchronize()

    def check(self) -> None:
        """Raises if the GPU has faulted, without waiting for it."""
        if self.runs_ahead:
            with _faults():
                torch.cuda.default_stream(self.cache.device).query()

    def _one_stream(self) -> AbstractContextManager[object]:
        """Steps must run in order, whichever threads launch them."""
        return torch.cuda.stream(torch.cuda.default_stream(self.cache.device)) if self.runs_ahead else nullcontext()

    def _shape(self, pieces: list[Piece]) -> Shape:
        tokens = prompt_keys = longest = 0
        logprobs = top_logprobs = False
        for job, start, stop, _ in pieces:  # in one pass, since the GPU may be waiting
            tokens += stop - start
            prompt_keys += (stop - start - 1) * stop
            if stop > longest:
                longest = stop
            if job.params.top_logprobs:
                logprobs = top_logprobs = True
            elif job.params.logprobs:
                logprobs = True
        pages = NARROWEST_TABLE
        while pages * PAGE_SIZE < longest:
            pages *= 4
        graphed = self.runs_ahead and tokens <= self._most_rows and prompt_keys <= GRAPHED_PROMPT_KEYS
        return Shape(_graph_rows(tokens) if graphed else None, min(pages, self._widest_table), logprobs, top_logprobs)

    def _send(self, inputs: Packed) -> None:
        words = inputs.words().pin_memory() if self.runs_ahead else inputs.words()
        self._buffer[self._origin : self._origin + len(words)].copy_(words, non_blocking=True)

    def _graph(self, inputs: Packed) -> torch.cuda.CUDAGraph:
        if inputs.shape not in self._graphs:
            previous = self._buffer[: self._origin].clone()  # which the rehearsal overwrites
            self._graphs[inputs.shape], _ = self._recorder.capture(functools.partial(self._compute, inputs))
            self._buffer[: self._origin] = previous
        return self._graphs[inputs.shape]

    def _compute(self, inputs: Packed) -> None:
        step, settings = inputs.read_from(self._buffer)
        self._draw(self.decoder(step, self.cache), settings, inputs.shape)

    def _draw(self, logits: torch.Tensor, settings: tuple[torch.Tensor, ...], shape: Shape) -> None:
        tokens = self._sample(logits, *settings)
        scores = logits.log_softmax(1, dtype=torch.float32) if shape.logprobs else logits
        all_tokens, all_scores = _split(self._buffer[: self._origin])
        all_tokens[: len(tokens)] = tokens
        all_scores[: len(tokens), None] = scores.gather(1, tokens[:, None])
        if shape.top_logprobs:
            ids, their_scores = _split(self._likeliest)
            their_scores[: len(tokens)], ids[: len(tokens)] = self._topk(scores, ids.shape[1], 1, True)


def _graph_rows(tokens: int) -> int:
    """Up to 1, 2, 4, 8, 16, and from there by halves and thirds: 24, 32, 48, 64."""
    power = 1 << (tokens - 1).bit_length()
    return power * 3 // 4 if 16 < tokens <= power * 3 // 4 else power


def _split(sampled: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    tokens, scores = sampled.chunk(2)
    return tokens, scores.view(torch.float32)


@contextmanager
def _faults() -> Iterator[None]:
    """After a fault in a kernel, every later use of the GPU in this process fails too."""
    try:
        yield
    except torch.AcceleratorError:
        try:
            torch.cuda.current_stream().query()
        except torch.AcceleratorError as lasting:
            raise EngineError(f"the GPU has failed: {str(lasting).splitlines()[0]}") from lasting
        raise


def _first(likeliest: torch.Tensor, row: int, count: int) -> dict[int, float] | None:
    if count == 0:
        return None
    return dict(zip(*(part[row, :count].tolist() for part in _split(likeliest)), strict=True))
