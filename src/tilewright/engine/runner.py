"""Takes a step on the device: a small one as CUDA graphs, a large one eagerly."""

import functools
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NamedTuple

import torch

from tilewright.engine.batch import Batch, Shape, most_words, pack
from tilewright.engine.block_pool import PAGE_SIZE, pages_for
from tilewright.engine.loop import EngineError, Results
from tilewright.engine.parallel.group import Group
from tilewright.engine.request import Draw, Job, Piece
from tilewright.engine.sampler import Sampled, Sampler
from tilewright.models.decoder import Decoder
from tilewright.models.kv_cache import KVCache
from tilewright.runtime.graph import Graphs

# A graph takes a prompt as tokens to decode that share their pages, each of which reads all the keys before it. Within
# these limits that is quicker than launching the kernels one by one.
GRAPHED_TOKENS, GRAPHED_PROMPT_KEYS = 256, 65536
NARROWEST_TABLE = 512 // PAGE_SIZE  # attention does not split so few keys; each wider table is four times the last


class Sizes(NamedTuple):
    pages: int
    max_length: int
    max_batch: int
    prefill_chunk: int


class Runner:
    """With a `group`, it runs one rank's shard, and all the ranks must `run` each batch together."""

    def __init__(self, decoder: Decoder, sizes: Sizes, group: Group | None = None) -> None:
        self.decoder, self.device = decoder, decoder.device
        self.cache = KVCache(
            decoder.architecture.layers,
            pages=sizes.pages,
            page_size=PAGE_SIZE,
            dtype=decoder.dtype,
            device=self.device,
            shard=decoder.shard,
        )
        self.runs_ahead = self.device.type == "cuda"
        self.graphs = Graphs(self.device)
        self._uses_graphs = self.runs_ahead and (group is None or group.is_nccl)  # gloo works on the host
        self._widest_table = pages_for(sizes.max_length)
        self._most_rows = rows = _graph_rows(max(sizes.max_batch, GRAPHED_TOKENS))
        self._logits_rows: dict[Job, int] = {}  # in the step last packed

        self._origin = 2 * rows  # the sampler's results come first, and then the batch
        words = most_words(tokens=rows + sizes.prefill_chunk, sequences=rows, pages=self._widest_table)
        self._buffer = torch.zeros(self._origin + words, dtype=torch.int32, device=self.device)
        self.sampler = Sampler(self._buffer, most_rows=rows, vocabulary=decoder.architecture.vocab_size, group=group)
        if self.runs_ahead:
            torch.cuda.current_stream(self.device).synchronize()

    def launch(self, pieces: list[Piece]) -> Results:
        batch, rows = self.pack(pieces)
        return functools.partial(draws, self.run(batch), rows)

    def pack(self, pieces: list[Piece]) -> tuple[Batch, dict[Job, int]]:
        """For the step after the one last packed."""
        batch, self._logits_rows = pack(pieces, self._shape(pieces), self._origin, self._logits_rows)
        return batch, self._logits_rows

    def run(self, batch: Batch) -> Sampled:
        doing = f"computing {batch.tokens:,} tokens at once"
        with torch.inference_mode(), self._one_stream(), _faults(), memory_errors(doing):
            return self.sampler.draw(self.forward(batch), batch)

    def forward(self, batch: Batch) -> torch.Tensor:
        """The logits, which last until the next call. On a GPU it returns before they are computed."""
        words = torch.frombuffer(batch.words, dtype=torch.int32)
        words = words.pin_memory() if self.runs_ahead else words
        self._buffer[self._origin : self._origin + len(words)].copy_(words, non_blocking=True)
        if batch.shape.rows:
            return self.graphs.run((batch.shape.rows, batch.shape.pages), self._logits, batch)
        return self._logits(batch)

    def wait(self) -> None:
        """For all the steps launched."""
        if self.runs_ahead:
            torch.cuda.default_stream(self.device).synchronize()

    def check(self) -> None:
        """Raises if the GPU has faulted, without waiting for it."""
        if self.runs_ahead:
            with _faults():
                torch.cuda.default_stream(self.device).query()

    def forget_graphs(self) -> None:
        self.graphs.clear()
        self.sampler.graphs.clear()

    def _logits(self, batch: Batch) -> torch.Tensor:
        return self.decoder(batch.step(self._buffer), self.cache)

    def _one_stream(self) -> AbstractContextManager[object]:
        """Steps must run in order, whichever threads launch them."""
        return torch.cuda.stream(torch.cuda.default_stream(self.device)) if self.runs_ahead else nullcontext()

    def _shape(self, pieces: list[Piece]) -> Shape:
        tokens = prompt_keys = longest = 0
        logprobs = top_logprobs = False
        for job, start, stop, samples in pieces:  # in one pass, since the GPU may be waiting
            tokens += stop - start
            prompt_keys += (stop - start - 1) * stop
            if stop > longest:
                longest = stop
            if job.params.top_logprobs and samples:
                logprobs = top_logprobs = True
            elif job.params.logprobs and samples:
                logprobs = True
        pages = NARROWEST_TABLE
        while pages * PAGE_SIZE < longest:
            pages *= 4
        graphed = self._uses_graphs and tokens <= self._most_rows and prompt_keys <= GRAPHED_PROMPT_KEYS
        return Shape(_graph_rows(tokens) if graphed else None, min(pages, self._widest_table), logprobs, top_logprobs)


def draws(sampled: Sampled, rows: dict[Job, int]) -> list[Draw]:
    with _faults():
        return sampled.draws(rows)


@contextmanager
def memory_errors(doing: str) -> Iterator[None]:
    """For what no plan can foresee: activations, and other programs on the card."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise MemoryError(f"the GPU ran out of memory while {doing}; lower cache_tokens or max_batch") from None


@contextmanager
def _faults() -> Iterator[None]:
    """After a fault in a kernel, every later use of the GPU in this process fails too."""
    try:
        yield
    except RuntimeError:  # torch's, or the driver's
        try:
            if torch.cuda.is_initialized():
                torch.cuda.current_stream().query()
        except torch.AcceleratorError as lasting:
            raise EngineError(f"the GPU has failed: {str(lasting).splitlines()[0]}") from lasting
        raise


def _graph_rows(tokens: int) -> int:
    """Up to 1, 2, 4, 8, 16, and from there by halves and thirds: 24, 32, 48, 64."""
    power = 1 << (tokens - 1).bit_length()
    return power * 3 // 4 if 16 < tokens <= power * 3 // 4 else power
