"""All that the GPU is told about a step, as one array of 32-bit words, so that one copy carries it.

The words go to a buffer that begins with the tokens that the step before sampled. A token is named by its source, a
word of that buffer, so the host need not know it yet.
"""

import dataclasses
from array import array
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch

from tilewright.engine.block_pool import PAGE_SIZE, pages_for
from tilewright.engine.paging import first_seen
from tilewright.engine.params import NEUTRAL, SamplingParams
from tilewright.engine.request import Job, Piece
from tilewright.models.kv_cache import Group
from tilewright.models.step import Step
from tilewright.ops.sample.reference import HOTTEST

WORD, ALIGNMENT = 4, 16  # bytes; kernels are compiled for the alignment of their pointers
LARGEST_INT = 2**31 - 1
_DTYPES = {"i": torch.int32, "q": torch.int64, "f": torch.float32}
# It draws from the logits that no job wants.
_NOBODY = Job([], dataclasses.replace(SamplingParams(**NEUTRAL), temperature=0), seed=0, limit=0)


class Shape(NamedTuple):
    """What CUDA graphs are captured for."""

    rows: int | None  # in a graph, every token is decoded and sampled from, and spare rows make up this many
    pages: int  # the width of the block table
    logprobs: bool = False
    top_logprobs: bool = False
    adjusted: bool = False  # by penalties, biases or masks
    prompt_logprobs: bool = False  # never in a graph
    width: int = 1  # over 1, every piece is decoded, and is padded in front to so many tokens

    @property
    def forward(self) -> tuple[int | None, int, int]:
        """What of it the forward pass depends on."""
        return self.rows, self.pages, self.width


class Rows:
    """A step's pieces as columns. The tokens to decode come first, and then the chunks."""

    def __init__(self, pieces: list[Piece], shape: Shape, origin: int, previous: Mapping[Job, int]) -> None:
        width = shape.width
        self.chunks = [] if shape.rows or width > 1 else [piece for piece in pieces if piece.stop - piece.start > 1]
        if self.chunks:
            pieces = [piece for piece in pieces if piece.stop - piece.start == 1] + self.chunks
        self.pieces, self.shape = pieces, shape

        tokens: list[int] = []
        sources: list[int] = []
        positions: list[int] = []
        sampled: dict[Job, int] = {}  # the last tokens of the jobs that sample
        row = 0
        for job, position, stop, samples in pieces:
            known, count = job.tokens, len(job.tokens)
            if width > 1:
                padding = [0] * (width - (stop - position))
                tokens, positions, sources = tokens + padding, positions + padding, sources + [origin] * len(padding)
                row += len(padding)
            while position < stop:
                tokens.append(known[position] if position < count else 0)
                sources.append(origin + row if position < count else previous[job] + (width > 1) * (position - count))
                positions.append(position + job.shift)
                position, row = position + 1, row + 1
            if samples:
                sampled[job] = row - 1

        self.count, self.spare = row, shape.rows - row if shape.rows else 0  # spare rows see no key and write none
        spare = [0] * self.spare
        self.tokens, self.sources, self.positions = tokens + spare, sources + [origin] * len(spare), positions + spare

        # A graph or a step with drafts has logits for every token, and any other only for those wanted.
        self.wanted = [] if shape.rows else list(range(row) if width > 1 else sampled.values())
        self.logits_row = sampled if shape.rows or width > 1 else {job: row for row, job in enumerate(sampled)}
        self.drawing = drawing = [_NOBODY] * (shape.rows or len(self.wanted))
        self.offsets = offsets = [0] * len(drawing)
        for job, row in self.logits_row.items():
            drawing[row], offsets[row] = job, positions[sampled[job]] + 1 - job.shift - job.prompt_length
        for job, _, stop, _ in pieces if width > 1 else ():  # its row is its last token's, and its drafts' follow
            last = sampled[job]
            first = sampled[job] = last - (stop - len(job.tokens))
            for row in range(first, last):
                drawing[row], offsets[row] = job, offsets[last] - (last - row)
        self.params: list[Any] = [job.params for job in drawing]  # with nothing left out
        self.scored = [] if shape.rows else [row for row, params in enumerate(self.params) if params.wants_logprobs]

        # The scores of a prompt's positions come from the rows of the tokens before them, from this one on.
        self.prompt_spans: list[tuple[Job, int, range]] = []
        if shape.prompt_logprobs:
            for row, (job, start, stop, _) in zip(accumulate([0] + [p.size for p in pieces]), pieces, strict=False):
                if job.is_scoring:
                    self.prompt_spans.append((job, row, range(start + 1, min(stop + 1, job.prompt_length))))

    def paged(self, number: int, window: int | None) -> dict[str, Any]:
        """The `PAGED_FIELDS` of one group of layers. Under a window, a table starts at the first page that is seen."""
        shape, pages = self.shape, self.shape.pages
        if window is not None:
            longest = shape.rows or 1 << max([piece.size for piece in self.chunks], default=shape.width).bit_length()
            pages = min(pages, pages_for(window + longest) + 1)
        slots: list[int] = []
        lengths: list[int] = []
        tables: list[bytes] = []
        size, first, is_flat = pages * WORD, 0, shape.rows is not None and shape.width == 1
        for job, position, stop, _ in self.pieces:
            table = job.pages[number]
            if window is not None:
                first = first_seen(position, window)
            entries = table[first : first + pages].tobytes().ljust(size, b"\0")
            if shape.width > 1:
                slots += [-1] * (shape.width - (stop - position))
            while position < stop:
                slots.append(table[position // PAGE_SIZE] * PAGE_SIZE + position % PAGE_SIZE)
                position += 1
                if is_flat or position == stop:
                    tables.append(entries)
                    lengths.append(position - first * PAGE_SIZE)
        decoding, spare = len(lengths) - len(self.chunks), self.spare // shape.width
        return {
            "slots": slots + [-1] * self.spare,
            "block_table": b"".join(tables) + bytes(size * spare),
            "lengths": lengths[:decoding] + [0] * spare,
            "key_bounds": [0, *accumulate(lengths[decoding:])],
        }

    def recurrent(self) -> dict[str, list[int]]:
        """The `STATE_FIELDS`. A token that is sure to stay needs no slot apart from the piece's last."""
        width, targets = self.shape.width, []
        for job, start, stop, _ in self.pieces:
            last = job.states[stop]
            if width > 1:
                targets += [-1] * (width - (stop - start)) + [job.states.get(at, last) for at in range(start + 1, stop)]
            targets.append(last)
        sources = [job.states.get(start, -1) for job, start, _, _ in self.pieces]
        return {"state_sources": sources + [-1] * (self.spare // width), "state_targets": targets + [-1] * self.spare}


STATE_FIELDS = "state_sources", "state_targets"
PAGED_FIELDS = "slots", "block_table", "lengths", "key_bounds"
# Each other field's type code and values. `Step` or the sampler reads it by this name.
FIELDS: dict[str, tuple[str, Callable[[Rows], Any]]] = {
    "tokens": ("i", lambda rows: rows.tokens),  # first, for `sources` to point into
    "sources": ("i", lambda rows: rows.sources),
    "positions": ("i", lambda rows: rows.positions),
    "query_bounds": ("i", lambda rows: [0, *accumulate([piece.size for piece in rows.chunks])]),
    "wanted": ("i", lambda rows: rows.wanted),
    # For each row of logits.
    "seeds": ("q", lambda rows: [job.seed for job in rows.drawing]),
    "offsets": ("i", lambda rows: rows.offsets),
    "temperatures": ("f", lambda rows: [p.temperature if p.temperature < HOTTEST else HOTTEST for p in rows.params]),
    "top_ks": ("i", lambda rows: [p.top_k if p.top_k < LARGEST_INT else LARGEST_INT for p in rows.params]),
    "top_ps": ("f", lambda rows: [p.top_p for p in rows.params]),
    "min_ps": ("f", lambda rows: [p.min_p for p in rows.params]),
}
EAGER_FIELDS = FIELDS | {
    # The rows of logits that want log-probabilities, and which of those want the likeliest too.
    "scored": ("i", lambda rows: rows.scored),
    "ranked": ("i", lambda rows: [index for index, row in enumerate(rows.scored) if rows.params[row].top_logprobs]),
    # The tokens of prompts whose next token is to be scored, and that token.
    "prompt_rows": ("i", lambda rows: [row + i for _, row, span in rows.prompt_spans for i in range(len(span))]),
    "prompt_targets": ("i", lambda rows: [job.tokens[i] for job, _, span in rows.prompt_spans for i in span]),
}
_STEP_FIELDS = [field.name for field in dataclasses.fields(Step) if field.name in FIELDS]


class Batch(NamedTuple):
    """It names no job, so it can be sent to another rank."""

    shape: Shape
    tokens: int
    prefill_keys: int
    origin: int  # the word of the buffer at which `words` go
    words: bytearray
    spans: dict[str, tuple[int, int]]  # the bytes that each field takes of them
    groups: int

    def field(self, name: str, buffer: torch.Tensor) -> torch.Tensor:
        start, stop = self.spans[name]
        words = buffer[self.origin + start // WORD : self.origin + stop // WORD]
        return words.view(_DTYPES[EAGER_FIELDS[name][0]]) if name in EAGER_FIELDS else words

    def step(self, buffer: torch.Tensor) -> Step:
        views: dict[str, Any] = {name: self.field(name, buffer) for name in _STEP_FIELDS}
        views["tokens"] = buffer.index_select(0, self.field("sources", buffer))
        views["wanted"] = None if self.shape.rows else views["wanted"]
        groups = [{name: self.field(f"{name} {n}", buffer) for name in PAGED_FIELDS} for n in range(self.groups)]
        for group in groups:
            sequences = len(group["lengths"]) + len(group["key_bounds"]) - 1
            group["block_table"] = group["block_table"].view(sequences, -1)
        views |= groups[0] | {name: self.field(name, buffer) for name in STATE_FIELDS if name in self.spans}
        return Step(**views, width=self.shape.width, prefill_keys=self.prefill_keys, groups=tuple(groups[1:]))


def pack(
    pieces: list[Piece],
    shape: Shape,
    groups: Sequence[Group],
    origin: int,
    previous: Mapping[Job, int],
    *,
    is_recurrent: bool = False,
) -> tuple[Batch, Rows]:
    """`previous` has each sampling job's row of logits in the step before, or the word where its drafts begin."""
    rows, words, spans = Rows(pieces, shape, origin, previous), bytearray(), {}
    fields = [(name, code, values(rows)) for name, (code, values) in (FIELDS if shape.rows else EAGER_FIELDS).items()]
    for number, (window, _) in enumerate(groups):
        fields += [(f"{name} {number}", "i", values) for name, values in rows.paged(number, window).items()]
    if is_recurrent:
        fields += [(name, "i", values) for name, values in rows.recurrent().items()]
    for name, code, values in fields:
        start = len(words)
        words += array(code, values)
        spans[name] = start, len(words)
        words += bytes(-len(words) % ALIGNMENT)
    prefill_keys = sum([piece.stop for piece in rows.chunks])
    return Batch(shape, rows.count, prefill_keys, origin, words, spans, len(groups)), rows


def most_words(groups: Sequence[Group], *, tokens: int, sequences: int, pages: int) -> int:
    """No field but a block table has more than an entry of two words for each token, and its padding."""
    tables = sum(pages if window is None else min(pages, pages_for(window + 2 * tokens) + 1) for window, _ in groups)
    fields = len(EAGER_FIELDS) + len(STATE_FIELDS) + len(PAGED_FIELDS) * len(groups)
    return fields * (2 * tokens + ALIGNMENT) + sequences * tables
