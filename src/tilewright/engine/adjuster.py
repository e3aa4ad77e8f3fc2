"""What is done to logits before the draw, for the requests that ask: penalties, biases, and masks of allowed tokens.

A step is launched before the host has seen the last one's tokens. So a penalized job has a seat on the device, where
its tokens are counted as they are drawn. It keeps the seat while it draws in every step. After a gap the host has all
its tokens, and fills a seat afresh. Drafts are not counted there: each row brings those before it, and the host adds
the tokens that came of them before the next step.
"""

import functools
import itertools
from collections.abc import Mapping
from typing import NamedTuple

import numpy
import torch

from tilewright.engine.grammar import Masks
from tilewright.engine.request import Job
from tilewright.engine.speculation import DEPTHS, MOST_ROWS
from tilewright.ops.sample.adjust import ADJUST, IN_PROMPT, WRITTEN

NO_SEAT = 0  # for the rows with no penalty, to which its counts mean nothing
_ALL_TOKENS = -1  # a word of a mask


class Newcomer(NamedTuple):
    seat: int
    tokens: list[int]
    prompt_length: int
    bias: Mapping[int, float]


class Adjustment(NamedTuple):
    """One step's, on the host. The tensors have a row for each row of logits, but for the masks."""

    seats: torch.Tensor
    mask_rows: torch.Tensor
    penalties: torch.Tensor
    masks: torch.Tensor
    drafts: torch.Tensor | None  # those before each row, and then negative numbers
    newcomers: list[Newcomer]
    uncounted: list[int]  # entries of `seen`


class Adjuster:
    """It takes its memory when first used."""

    def __init__(self, like: torch.Tensor, *, most_rows: int, max_batch: int, vocabulary: int) -> None:
        self._device, self._adjust = like.device, ADJUST.implementation(like)
        self._most_rows, self._max_batch, self._vocabulary = most_rows, max_batch, vocabulary
        self._words = -(-vocabulary // 32)
        self._seats: dict[int, tuple[int, int]] = {}  # by a job's serial: its seat, and the offset of its next draw

    def prepare(self, rows: Mapping[Job, int], offsets: list[int], drafts: Mapping[Job, list[int]]) -> Adjustment:
        """`offsets` say how many new tokens come before each row's. The jobs under grammars must have them all.

        A job's row is followed by one for each of its drafts. Those that its grammar rules out are deleted.
        """
        count = len(offsets)
        seats, mask_rows, penalties = [NO_SEAT] * count, [-1] * count, [(1.0, 0.0, 0.0)] * count
        earlier = numpy.full((count if drafts else 0, max(DEPTHS)), -1)
        penalized = {job: row for job, row in rows.items() if job.is_penalized}
        newcomers, uncounted = self._seat({job: offsets[row] for job, row in penalized.items()})
        for job, row in penalized.items():
            params = job.params
            seats[row] = self._seats[job.serial][0]
            penalties[row] = params.repetition_penalty or 1.0, params.presence_penalty, params.frequency_penalty
            for depth in range(1, len(drafts.get(job, ())) + 1):
                seats[row + depth], penalties[row + depth] = seats[row], penalties[row]
                earlier[row + depth, :depth] = drafts[job][:depth]

        guided = [(job, job.guide) for job in rows if job.guide is not None and not job.is_over]
        unready = [job for job, row in rows.items() if offsets[row] < job.min_tokens and job.guide is None]
        masked = [job for job, _ in guided] + unready
        masks = self._on_host((len(masked) + sum(map(len, drafts.values())), self._words), torch.int32)
        bits, unused = masks.numpy(), itertools.count(len(masked))
        if guided:
            guided[0][1].grammars.fill(bits, guided)
        bits[len(guided) :] = _ALL_TOKENS
        for index, job in enumerate(masked):
            row, guide, guesses = rows[job], job.guide, drafts.get(job, [])
            for depth in range(len(guesses) + 1):
                if depth > 0:
                    before, index, token = bits[index], next(unused), guesses[depth - 1]
                    is_possible = before[token // 32] >> token % 32 & 1 and token not in job.stop_tokens
                    if not is_possible or (guide and not (guide := guide.after(token, bits[index]))):
                        del guesses[depth - 1 :]
                        break
                mask_rows[row + depth] = index
                if (is_early := offsets[row] + depth < job.min_tokens) or (guide and job.params.stop_token_ids):
                    may_end = not is_early and guide is not None and guide.is_complete
                    _set_stop_tokens(bits[index], job, self._vocabulary, may_end=may_end)
        return Adjustment(
            seats=self._filled(seats, torch.int32),
            mask_rows=self._filled(mask_rows, torch.int32),
            penalties=self._filled(penalties, torch.float32),
            masks=masks,
            drafts=self._filled(earlier, torch.int32) if drafts else None,
            newcomers=newcomers,
            uncounted=uncounted,
        )

    def upload(self, adjustment: Adjustment) -> None:
        for name in ("seats", "mask_rows", "penalties", "masks", "drafts"):
            if (source := getattr(adjustment, name)) is not None:
                self._tensors[name][: len(source)].copy_(source, non_blocking=True)
        if adjustment.newcomers:
            self._fill_seats(adjustment.newcomers)
        if adjustment.uncounted:
            self._count(self._sent(adjustment.uncounted))

    def apply(self, logits: torch.Tensor, width: int) -> torch.Tensor:
        """A copy in float32, as the last upload has it."""
        seats, mask_rows, penalties, *tables, drafts = self._tensors.values()
        rows = slice(len(logits))
        earlier = drafts[rows] if width > 1 else None
        return self._adjust(logits, seats[rows], mask_rows[rows], penalties[rows], *tables, earlier)

    def count(self, tokens: torch.Tensor, width: int) -> None:
        seats = self._tensors["seats"][: len(tokens)]
        if width > 1:  # only a job's first draw is sure to count
            seats = seats.masked_fill(self._tensors["drafts"][: len(tokens), 0] >= 0, NO_SEAT)
        self._count(tokens.add(seats.long(), alpha=self._vocabulary))

    @functools.cached_property
    def _tensors(self) -> dict[str, torch.Tensor]:
        """In the order that `ADJUST` takes them."""
        empty, seats = functools.partial(torch.empty, device=self._device), (self._max_batch + 1, self._vocabulary)
        tensors = {
            "seats": empty(self._most_rows, dtype=torch.int32),
            "mask_rows": empty(self._most_rows, dtype=torch.int32),
            "penalties": empty(self._most_rows, 3, dtype=torch.float32),
            "seen": empty(seats, dtype=torch.int32),
            "biases": empty(seats, dtype=torch.float32),
            "masks": empty(max(self._max_batch, MOST_ROWS), self._words, dtype=torch.int32),
            "drafts": empty(MOST_ROWS, max(DEPTHS), dtype=torch.int32),
        }
        tensors["seen"][NO_SEAT] = tensors["biases"][NO_SEAT] = 0
        return tensors

    def _seat(self, offsets: Mapping[Job, int]) -> tuple[list[Newcomer], list[int]]:
        """A step that was lost is drawn again, at an offset that the seat has passed."""
        kept, newcomers, uncounted = {}, [], []
        for job, offset in offsets.items():
            seat, counted = self._seats.get(job.serial, (NO_SEAT, offset + 1))
            if counted <= offset:
                kept[job] = seat
            if counted < offset:
                tokens = job.tokens[job.prompt_length + counted : job.prompt_length + offset]
                uncounted += [seat * self._vocabulary + token for token in tokens]
        if len(kept) < len(offsets):
            free = sorted(set(range(1, self._max_batch + 1)) - set(kept.values()))
            for job, seat in zip([job for job in offsets if job not in kept], free, strict=False):
                kept[job] = seat
                newcomers.append(Newcomer(seat, job.tokens[:], job.prompt_length, job.params.logit_bias or {}))
        self._seats = {job.serial: (seat, offsets[job] + 1) for job, seat in kept.items()}
        return newcomers, uncounted

    def _fill_seats(self, newcomers: list[Newcomer]) -> None:
        """All together, since each operation is a launch."""
        seen, biases, sent = self._tensors["seen"], self._tensors["biases"], self._sent

        def entries(tokens_of_each: list[list[int]]) -> torch.Tensor:
            starts = [newcomer.seat * self._vocabulary for newcomer in newcomers]
            parts = (numpy.array(tokens, numpy.int64) for tokens in tokens_of_each)
            return sent(numpy.concatenate([start + part for start, part in zip(starts, parts, strict=True)]))

        seats = sent([newcomer.seat for newcomer in newcomers])
        seen.index_fill_(0, seats, 0)
        biases.index_fill_(0, seats, 0)
        seen.view(-1).index_fill_(0, entries([new.tokens[: new.prompt_length] for new in newcomers]), IN_PROMPT)
        self._count(entries([new.tokens[new.prompt_length :] for new in newcomers]))
        values = sent([value for newcomer in newcomers for value in newcomer.bias.values()], torch.float32)
        biases.view(-1).index_copy_(0, entries([list(newcomer.bias) for newcomer in newcomers]), values)

    def _count(self, entries: torch.Tensor) -> None:
        self._tensors["seen"].view(-1).index_add_(0, entries, torch.full_like(entries, WRITTEN, dtype=torch.int32))

    def _sent(self, values: object, dtype: torch.dtype = torch.int64) -> torch.Tensor:
        return self._filled(values, dtype).to(self._device, non_blocking=True)

    def _on_host(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=self._device.type == "cuda")

    def _filled(self, values: object, dtype: torch.dtype) -> torch.Tensor:
        array = numpy.asarray(values)
        tensor = self._on_host(array.shape, dtype)
        tensor.numpy()[...] = array
        return tensor


def _set_stop_tokens(mask: Masks, job: Job, vocabulary: int, *, may_end: bool) -> None:
    """Allows them just where the text may end. A grammar that has no other way to go on prevails."""
    before, words = mask.copy(), mask.view(numpy.uint32)
    for token in job.stop_tokens:
        if 0 <= token < vocabulary:
            word, bit = int(words[token // 32]), 1 << token % 32
            words[token // 32] = word | bit if may_end else word & ~bit
    if not mask.any():
        mask[:] = before
