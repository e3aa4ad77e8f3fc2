"""All that the GPU is told about a step, as one array of 32-bit words, so that one copy carries it."""

import itertools
from array import array
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from tilewright.engine.block_pool import PAGE_SIZE
from tilewright.engine.job import Job, Piece
from tilewright.engine.layout import Layout
from tilewright.models.decoder import Step
from tilewright.ops.sample.call import HOTTEST

WORD, ALIGNMENT = 4, 16  # bytes; kernels are compiled for the alignment of their pointers
_SETTINGS = {"seeds": "q", "offsets": "i", "temperatures": "f", "top_ks": "i", "top_ps": "f", "min_ps": "f"}
_INTEGERS = (
    "tokens",
    "sources",
    "positions",
    "slots",
    "block_table",
    "lengths",
    "query_bounds",
    "key_bounds",
    "wanted",
)
_GREEDY = (0, 0, 0.0, 0, 1.0, 0.0)


class Shape(NamedTuple):
    """What a CUDA graph is captured for."""

    rows: int | None  # if given, every token is a lone one and is sampled from, and spare rows make up this many
    pages: int  # the width of the block table
    logprobs: bool
    top_logprobs: bool = False


def most_words(tokens: int, sequences: int, pages: int) -> int:
    """No field but the block table has more than an entry of two words for each token, and its padding."""
    return (len(_INTEGERS) + len(_SETTINGS)) * (2 * tokens + ALIGNMENT) + sequences * pages


class Inputs:
    """They are copied to word `origin` of a buffer that begins with the tokens that the step before sampled.

    A token is named by its `source`, a word of that buffer, so the host need not know it yet.
    """

    def __init__(self, pieces: list[Piece], shape: Shape, origin: int, previous: Mapping[Job, int]) -> None:
        self.shape, self._origin, self._previous = shape, origin, previous
        self.rows: dict[Job, int] = {}  # among the tokens sampled
        self._fields = {name: array(code) for name, code in (dict.fromkeys(_INTEGERS, "i") | _SETTINGS).items()}
        decoding: list[Piece] = []
        reading: list[Piece] = []
        for piece in pieces:
            (decoding if piece.samples and piece.stop - piece.start == 1 else reading).append(piece)
        lone = [piece for piece in reading if piece.size == 1 or shape.rows]
        chunks = [piece for piece in reading if piece.size > 1 and not shape.rows]
        if decoding:
            self._start_with(decoding)
        for piece in lone:
            self._add(piece, sequences=piece.size)
            self._fields["lengths"].extend(range(piece.start + 1, piece.stop + 1))
        for piece in chunks:
            self._add(piece, sequences=1)
        self._fields["query_bounds"].extend(itertools.accumulate((piece.size for piece in chunks), initial=0))
        self._fields["key_bounds"].extend(itertools.accumulate((piece.stop for piece in chunks), initial=0))
        self.tokens = len(self._fields["tokens"])
        if shape.rows:
            self._add_spare_rows(shape.rows - self.tokens)

    def words(self) -> torch.Tensor:
        parts = (field.tobytes().ljust(_padded_bytes(field), b"\0") for field in self._fields.values())
        return torch.frombuffer(bytearray().join(parts), dtype=torch.int32)

    def layout(self) -> Layout:
        places, start = {}, self._origin
        for name, field in self._fields.items():
            places[name] = start, start + len(field) * field.itemsize // WORD, str(field.typecode)
            start += _padded_bytes(field) // WORD
        return Layout(places, self.shape.pages, all_wanted=bool(self.shape.rows))

    def read_from(self, buffer: torch.Tensor) -> tuple[Step, tuple[torch.Tensor, ...]]:
        return self.layout().read_from(buffer)

    def _start_with(self, decoding: list[Piece]) -> None:
        """What `_add` would do, a field at a time: most pieces are these, and the GPU may be waiting."""
        fields = self._fields
        jobs, positions, lengths, _ = zip(*decoding, strict=True)
        places = list(zip(jobs, positions, strict=True))
        self.rows = dict(zip(jobs, itertools.count()))
        fields["tokens"].fromlist([job.tokens[at] if at < len(job.tokens) else 0 for job, at in places])
        origin, previous = self._origin, self._previous
        fields["sources"].fromlist(
            [origin + row if at < len(job.tokens) else previous[job] for row, (job, at) in enumerate(places)]
        )
        fields["slots"].fromlist([job.pages[at // PAGE_SIZE] * PAGE_SIZE + at % PAGE_SIZE for job, at in places])
        fields["positions"].fromlist(list(positions))  # `extend` would grow it an item at a time
        fields["lengths"].fromlist(list(lengths))
        fields["block_table"].frombytes(b"".join(self._table_rows(jobs)))
        if not self.shape.rows:
            fields["wanted"].extend(range(len(jobs)))
        for name, column in zip(_SETTINGS, zip(*map(_settings, jobs, lengths), strict=True), strict=True):
            fields[name].fromlist(list(column))

    def _add(self, piece: Piece, sequences: int) -> None:
        fields, job, first = self._fields, piece.job, len(self._fields["tokens"])
        fields["tokens"].extend(job.tokens[piece.start : piece.stop])
        fields["sources"].extend(range(self._origin + first, self._origin + len(fields["tokens"])))
        if piece.stop > len(job.tokens):
            fields["tokens"].append(0)
            fields["sources"].append(self._previous[job])
        positions = range(piece.start, piece.stop)
        fields["positions"].extend(positions)
        fields["slots"].extend([job.pages[p // PAGE_SIZE] * PAGE_SIZE + p % PAGE_SIZE for p in positions])
        fields["block_table"].frombytes(self._table_rows([job])[0] * sequences)

        if self.shape.rows:
            self._add_settings(_GREEDY, piece.size - piece.samples)
        elif piece.samples:
            fields["wanted"].append(first + piece.size - 1)
        if piece.samples:
            self.rows[job] = len(fields["seeds"])
            self._add_settings(_settings(job, piece.stop), 1)

    def _table_rows(self, jobs: Sequence[Job]) -> list[bytes]:
        width = self.shape.pages * WORD
        return [job.pages.tobytes()[:width].ljust(width, b"\0") for job in jobs]

    def _add_settings(self, values: tuple[float, ...], rows: int) -> None:
        for name, value in zip(_SETTINGS, values, strict=True):
            self._fields[name].fromlist([value] * rows)  # type: ignore[list-item]

    def _add_spare_rows(self, count: int) -> None:
        """They see no key and write none."""
        for name, value in {"tokens": 0, "sources": self._origin, "positions": 0, "slots": -1, "lengths": 0}.items():
            self._fields[name].fromlist([value] * count)
        self._fields["block_table"].frombytes(bytes(count * self.shape.pages * WORD))
        self._add_settings(_GREEDY, count)


def _settings(job: Job, length: int) -> tuple[float, ...]:
    """Those of `_SETTINGS`, for the token that follows so many."""
    params = job.params
    temperature = params.temperature if params.temperature < HOTTEST else HOTTEST  # `min` takes twice as long
    top_k = params.top_k if params.top_k < 2**31 else 2**31 - 1
    return job.seed, length - job.prompt_length, temperature, top_k, params.top_p, params.min_p


def _padded_bytes(field: "array[int]") -> int:
    return -(-len(field) * field.itemsize // ALIGNMENT) * ALIGNMENT
