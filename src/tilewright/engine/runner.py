"""Takes a step on the device: a small one as CUDA graphs, a large one eagerly."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple, Protocol, TypeVar

import torch

from tilewright.engine.adjuster import Adjustment
from tilewright.engine.batch import WORD, Batch, Rows, Shape, most_words, pack
from tilewright.engine.block_pool import PAGE_SIZE, pages_for
from tilewright.engine.loop import EngineError, Results, Undrawn
from tilewright.engine.paging import Paging
from tilewright.engine.parallel.group import Group
from tilewright.engine.precompile import blank_piece, precompile
from tilewright.engine.request import Drafts, Draw, Job, Piece
from tilewright.engine.sampler import Sampled, Sampler
from tilewright.engine.speculation import DEPTHS, MOST_ROWS
from tilewright.engine.states import RecurrentPaging
from tilewright.models.decoder import Decoder
from tilewright.models.kv_cache import KVCache
from tilewright.runtime.graph import Graphs

# A graph takes a prompt as tokens to decode that share their pages, each of which reads all the keys before it. Within
# these limits that is quicker than launching the kernels one by one.
GRAPHED_TOKENS, GRAPHED_PROMPT_KEYS = 256, 65536
NARROWEST_TABLE = 512 // PAGE_SIZE  # attention does not split so few keys; each wider table is four times the last
Result = TypeVar("Result")


class Sizes(NamedTuple):
    pages: int  # for each of the cache's groups
    max_length: int
    max_batch: int
    prefill_chunk: int
    states: int = 0  # slots, if the model has recurrent layers


class Ranks(Protocol):
    """How rank 0 reaches the others, and waits for what depends on them."""

    def call_all(self, method: str, *arguments: Any, own: tuple[Any, ...] = ()) -> Any:
        """Calls a method of every rank's runner. Rank 0's gets the `own` arguments too, and gives the result."""

    def call(self, work: Callable[[], Result]) -> Result: ...


class Runner:
    """With a `group`, it runs one rank's shard, and rank 0's has `ranks`."""

    def __init__(
        self, decoder: Decoder, sizes: Sizes, group: Group | None = None, *, cache_dtype: torch.dtype | None = None
    ) -> None:
        self.decoder, self.device, self.sizes = decoder, decoder.device, sizes
        self.ranks: Ranks | None = None
        self._group = group
        self.cache = KVCache(
            decoder.architecture.layers,
            pages=sizes.pages,
            page_size=PAGE_SIZE,
            dtype=cache_dtype or decoder.dtype,
            device=self.device,
            shard=decoder.shard,
            states=sizes.states,
            state_dtype=decoder.dtype,
        )
        self.groups, self._is_recurrent = self.cache.layout.groups, any(self.cache.layout.states)
        self._pack = functools.partial(pack, is_recurrent=self._is_recurrent)
        self.runs_ahead = self.device.type == "cuda"
        self.graphs = Graphs(self.device)
        self._uses_graphs = self.runs_ahead and (group is None or group.is_nccl)  # gloo works on the host
        self._widest_table = pages_for(sizes.max_length)
        self._undrawn: torch.Tensor | None = None  # logits
        self._most_rows = rows = _graph_rows(max(sizes.max_batch, GRAPHED_TOKENS))
        self._logits_rows: dict[Job, int] = {}  # in the step last packed
        self.rounds: Mapping[int, Iterable[int]] = {}  # the depths of drafts that so many jobs may come with
        self._compiled: set[tuple[int | None, int, int]] | None = set() if self.runs_ahead else None

        self._origin = 2 * rows + MOST_ROWS  # the sampler's results come first, then any drafts, and then the batch
        words = most_words(self.groups, tokens=rows + sizes.prefill_chunk, sequences=rows, pages=self._widest_table)
        self._buffer = torch.zeros(self._origin + words, dtype=torch.int32, device=self.device)
        self._drafts = self._buffer[2 * rows : self._origin]
        vocabulary = decoder.architecture.vocab_size
        self.sampler = Sampler(
            self._buffer, most_rows=rows, max_batch=sizes.max_batch, vocabulary=vocabulary, group=group
        )
        if self.runs_ahead:
            torch.cuda.current_stream(self.device).synchronize()

    @property
    def graph_rows(self) -> list[int]:
        return sorted(set(map(_graph_rows, range(1, self._most_rows + 1)))) if self._uses_graphs else []

    @property
    def table_widths(self) -> list[int]:
        return sorted({self._table_width(PAGE_SIZE << power) for power in range(self._widest_table.bit_length() + 1)})

    def paging(self, *, prefix_caching: bool) -> Paging:
        """To hand out its cache."""
        kind = functools.partial(RecurrentPaging, slots=self.sizes.states) if self._is_recurrent else Paging
        return kind(
            self.sizes.pages,
            prefill_chunk=self.sizes.prefill_chunk,
            prefix_caching=prefix_caching,
            groups=self.groups,
            rope_switch=self.decoder.architecture.rope_switch,
        )

    # On rank 0

    def launch(
        self, pieces: list[Piece], drafts: Drafts | None = None, shape: Shape | None = None
    ) -> Results | Undrawn:
        guesses: Callable[[], dict[Job, list[int]]] = dict
        if drafts is not None:
            guesses, shape = self._receive(drafts), shape or self.shape_of(pieces, max(drafts.depths.values()))
        batch, rows = self.pack(pieces, shape)
        self._compile_if_new(pieces, batch.shape)
        if not batch.shape.adjusted:
            return functools.partial(self._draws, self._call_all("run", batch), rows, guesses)

        def draw() -> Results:
            adjustment = self.sampler.adjuster.prepare(
                rows.logits_row, rows.offsets, self._wait_for(guesses) if drafts else {}
            )
            return functools.partial(self._draws, self._call_all("draw", batch, own=(adjustment,)), rows, guesses)

        self._call_all("run_undrawn", batch)
        return Undrawn(draw) if any(job.guide for job in rows.logits_row) else draw()

    def pack(self, pieces: list[Piece], shape: Shape | None = None) -> tuple[Batch, Rows]:
        """For the step after the one last packed."""
        batch, rows = self._pack(pieces, shape or self.shape_of(pieces), self.groups, self._origin, self._logits_rows)
        self._logits_rows = rows.logits_row
        return batch, rows

    def shape_of(self, pieces: list[Piece], depth: int = 0) -> Shape:
        """`depth` is the most drafts that any of them ends on."""
        tokens = prompt_keys = longest = 0
        logprobs = top_logprobs = adjusted = scoring = False
        for job, start, stop, samples in pieces:  # in one pass, since the GPU may be waiting
            tokens += stop - start
            prompt_keys += (stop - start - 1) * stop
            if stop > longest:
                longest = stop
            if not job.is_plain:
                scores = start < job.prompt_length - 1 and job.is_scoring
                is_early = (start + 1 if depth else stop) - job.prompt_length < job.min_tokens
                scoring |= scores
                logprobs |= samples and job.params.wants_logprobs
                top_logprobs |= (samples or scores) and job.params.top_logprobs > 0
                adjusted |= samples and (job.is_penalized or is_early or job.guide is not None)
        most_keys = 0 if self._is_recurrent else GRAPHED_PROMPT_KEYS  # there each token needs the state of the last
        graphed = self._uses_graphs and tokens <= self._most_rows and prompt_keys <= most_keys and not scoring
        rows, width = _graph_rows(tokens) if graphed else None, depth + 1
        if depth and self._uses_graphs:
            width = _graph_depth(depth) + 1
            rows = _graph_rows(len(pieces)) * width
        return Shape(rows, self._table_width(longest), logprobs, top_logprobs, adjusted, scoring, width)

    def compile(self, steps: Iterable[tuple[list[Piece], Shape]], *, again: bool = False) -> None:
        """Side by side, the kernels of steps like these. Of eager ones it takes one for each table, unless `again`."""
        if self._compiled is None:
            return
        batches = []
        for pieces, shape in steps:
            if shape.forward not in self._compiled or (again and shape.rows is None):
                self._compiled.add(shape.forward)
                sizes = [1] if shape.rows else [piece.size for piece in pieces]
                blanks = [blank_piece(size, len(self.groups)) for size in sizes]
                plain = Shape(shape.rows, shape.pages, width=shape.width)
                batches.append(self._pack(blanks, plain, self.groups, self._origin, {})[0])
        if batches:
            self._call_all("precompile", batches)

    def _compile_if_new(self, pieces: list[Piece], shape: Shape) -> None:
        """With the steps that are likely to follow: those that decode for the same jobs."""
        if self._compiled is not None and shape.forward not in self._compiled:
            rows, widths = _graph_rows(len(pieces)), [depth + 1 for depth in (0, *self.rounds.get(len(pieces), ()))]
            later = [Shape(rows * width, shape.pages, width=width) for width in widths if self._uses_graphs]
            self.compile([(pieces, each) for each in (shape, *later)])

    def update_weights(self, tensors: dict[str, torch.Tensor]) -> None:
        """They have been checked. Once it returns, the caller may change them."""
        for device in {tensor.device for tensor in tensors.values() if tensor.is_cuda}:
            torch.cuda.current_stream(device).synchronize()
        for name, tensor in tensors.items():
            self._call_all("update_weight", name, tuple(tensor.shape), tensor.dtype, own=(tensor,))
        self.wait_for_all_ranks()

    def wait_for_all_ranks(self) -> None:
        self._call_all("wait")

    def _call_all(self, method: str, *arguments: Any, own: tuple[Any, ...] = ()) -> Any:
        if self.ranks is None:
            return getattr(self, method)(*arguments, *own)
        return self.ranks.call_all(method, *arguments, own=own)

    def _receive(self, drafts: Drafts) -> Callable[[], dict[Job, list[int]]]:
        """Puts them where the next step finds its tokens. The function that it returns waits for the host's copy."""
        tokens, start = drafts.tokens, self._origin - MOST_ROWS
        self._logits_rows = {job: start + row * tokens.shape[1] for row, job in enumerate(drafts.depths)}
        with torch.inference_mode(), self._one_stream(), _faults():
            self._drafts[: tokens.numel()].copy_(tokens.flatten(), non_blocking=True)
            on_host = tokens.to("cpu", non_blocking=True)
            done = torch.cuda.current_stream().record_event() if tokens.is_cuda else None

        @functools.cache
        def guesses() -> dict[Job, list[int]]:
            if done is not None:
                done.synchronize()
            return {job: row[:depth] for (job, depth), row in zip(drafts.depths.items(), on_host.tolist(), strict=True)}

        return guesses

    def _draws(self, sampled: Sampled, rows: Rows, guesses: Callable[[], dict[Job, list[int]]]) -> list[Draw]:
        return self._wait_for(lambda: sampled.draws(rows, guesses()))

    def _wait_for(self, work: Callable[[], Result]) -> Result:
        def guarded() -> Result:
            with _faults():
                return work()

        return guarded() if self.ranks is None else self.ranks.call(guarded)

    # As a draft model, on rank 0 alone

    def prefill(self, pieces: list[Piece], shape: Shape | None = None) -> None:
        batch, _ = self.pack(pieces, shape)
        self._compile_if_new(pieces, batch.shape)
        with torch.inference_mode(), self._one_stream(), _faults(), memory_errors(_computing(batch)):
            self.forward(batch)

    def draft(self, steps: list[list[Piece]], last_token: int, pages: int | None = None) -> torch.Tensor:
        """Takes all the steps in one graph. A step's jobs are the first of those before. Their tokens, a row each."""
        count, longest = len(steps[0]), max([piece.stop for pieces in steps for piece in pieces])
        sequences, pages = _graph_rows(count) if self._uses_graphs else 0, pages or self._table_width(longest)
        if sequences:  # there are graphs for only a few depths
            steps = steps + [[]] * (_graph_depth(len(steps)) - len(steps))
        batches, origin = [], self._origin
        previous = {piece.job: origin - MOST_ROWS + row * len(steps) for row, piece in enumerate(steps[0])}
        for number, pieces in enumerate(steps):
            width = max([piece.size for piece in pieces], default=1)
            sources = {job: word + number - 1 for job, word in previous.items()}
            batch, _ = self._pack(
                pieces, Shape(sequences * width or None, pages, width=width), self.groups, origin, sources
            )
            batches.append(batch)
            origin += len(batch.words) // WORD
        self.compile([(pieces, batch.shape) for pieces, batch in zip(steps, batches, strict=True)][:2])
        drafts = self._drafts[: (sequences or count) * len(steps)].view(-1, len(steps))

        def take_steps() -> None:
            for number, batch in enumerate(batches):
                width = batch.shape.width
                tokens = self.sampler.sample(self._logits(batch), batch)[width - 1 :: width]
                drafts[: len(tokens), number] = tokens.clamp(max=last_token)

        with torch.inference_mode(), self._one_stream(), _faults(), memory_errors("drafting"):
            self._upload(bytearray().join([batch.words for batch in batches]))
            if sequences:
                self.graphs.run(tuple([batch.shape for batch in batches]), take_steps)
            else:
                take_steps()
        return drafts[:count]

    # On all the ranks together

    def precompile(self, batches: list[Batch]) -> None:
        with torch.inference_mode(), self._one_stream(), _faults():
            precompile(self.decoder, self.cache, self.sampler, batches)

    def run(self, batch: Batch) -> Sampled:
        with torch.inference_mode(), self._one_stream(), _faults(), memory_errors(_computing(batch)):
            return self.sampler.draw(self.forward(batch), batch, None)

    def run_undrawn(self, batch: Batch) -> None:
        """The first half of `run`. If the second never comes, the ranks are still in step."""
        with torch.inference_mode(), self._one_stream(), _faults(), memory_errors(_computing(batch)):
            self._undrawn = self.forward(batch)

    def draw(self, batch: Batch, adjustment: Adjustment | None = None) -> Sampled:
        logits, self._undrawn = self._undrawn, None
        assert logits is not None
        with torch.inference_mode(), self._one_stream(), _faults(), memory_errors(_computing(batch)):
            return self.sampler.draw(logits, batch, adjustment)

    def update_weight(
        self, name: str, shape: tuple[int, ...], dtype: torch.dtype, tensor: torch.Tensor | None = None
    ) -> None:
        """Rank 0 has the tensor."""
        with torch.inference_mode(), self._one_stream(), _faults(), memory_errors(f"updating {name}"):
            if tensor is None:
                tensor = torch.empty(shape, dtype=dtype, device=self.device)
            if self._group is not None:
                self._group.broadcast(tensor := tensor.to(self.device).contiguous())
            self.decoder.weights.update(name, tensor)

    def forward(self, batch: Batch) -> torch.Tensor:
        """The logits, which last until the next call. On a GPU it returns before they are computed."""
        self._upload(batch.words)
        if batch.shape.width > 1 and self._group is not None:
            self._group.broadcast(self._drafts)
        if batch.shape.rows:
            return self.graphs.run(batch.shape.forward, self._logits, batch)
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

    def _upload(self, data: bytearray) -> None:
        words = torch.frombuffer(data, dtype=torch.int32)
        words = words.pin_memory() if self.runs_ahead else words
        self._buffer[self._origin : self._origin + len(words)].copy_(words, non_blocking=True)

    def _logits(self, batch: Batch) -> torch.Tensor:
        step = batch.step(self._buffer)
        if not batch.shape.prompt_logprobs:
            return self.decoder(step, self.cache)
        residual = self.decoder.hidden(step, self.cache)
        self.sampler.score_prompts(residual, self.decoder.logits, batch)
        return self.decoder.logits(residual.index_select(0, batch.field("wanted", self._buffer)))

    def _one_stream(self) -> AbstractContextManager[object]:
        """Steps must run in order, whichever threads launch them."""
        return torch.cuda.stream(torch.cuda.default_stream(self.device)) if self.runs_ahead else nullcontext()

    def _table_width(self, tokens: int) -> int:
        pages = NARROWEST_TABLE
        while pages * PAGE_SIZE < tokens:
            pages *= 4
        return min(pages, self._widest_table)


def _computing(batch: Batch) -> str:
    return f"computing {batch.tokens:,} tokens at once"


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


def _graph_depth(drafts: int) -> int:
    return next(depth for depth in DEPTHS if depth >= drafts)


def _graph_rows(tokens: int) -> int:
    """Powers of two up to 16, then 24, 32, 48, 64, 96, 128. From there each row costs time, so the steps are finer."""
    power = 1 << (tokens - 1).bit_length()
    step = power // (1 if tokens <= 16 else 4 if tokens <= 128 else 8)
    return -(-tokens // step) * step
