"""A step of every kind, so that all kernels are compiled and all graphs captured before any request comes."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch

from tilewright.engine.batch import Shape
from tilewright.engine.block_pool import pages_for
from tilewright.engine.draft_model import DraftModel
from tilewright.engine.precompile import blank_piece
from tilewright.engine.request import Drafts, Piece
from tilewright.engine.runner import Runner, Sizes
from tilewright.engine.speculation import DEPTHS, Speculator

_DRAWS: list[dict[str, Any]] = [
    scores | penalty
    for scores in ({"top_logprobs": 1}, {"logprobs": True}, {})
    for penalty in ({"presence_penalty": 1, "logit_bias": {0: 1}, "min_tokens": 1}, {})
]
_SCORING: dict[str, Any] = {"prompt_logprobs": True, "top_logprobs": 1}


def warm_up(runner: Runner, speculator: Speculator | None) -> None:
    """Every token goes to the cache's first page and slot, so no request may hold or find those afterwards."""
    counts = [count for count in runner.graph_rows if count in runner.rounds and count < 2 * runner.sizes.max_batch]
    rounds = [(count, depth) for count in counts for depth in runner.rounds[count]]
    steps = [*_graphed(runner), *_eager(runner), *_checks(runner, rounds)]
    runner.compile(steps, again=True)
    for pieces, shape in steps:
        drafts = Drafts({pieces[0].job: 1}, torch.zeros(1, 1, dtype=torch.int32, device="cpu"))
        runner.launch(pieces, drafts if shape.width > 1 else None, shape)
    model = speculator.proposer if speculator and rounds else None
    if isinstance(model, DraftModel) and model.runner.sizes.max_length > max(DEPTHS):
        _draft(model, rounds)
    runner.wait_for_all_ranks()


def _checks(runner: Runner, rounds: list[tuple[int, int]]) -> Iterator[tuple[list[Piece], Shape]]:
    for (count, depth), pages, options in itertools.product(rounds, runner.table_widths, _DRAWS):
        piece = _piece(runner, 1, options)._replace(stop=2)
        yield [piece], runner.shape_of([piece] * count, depth)._replace(pages=pages)


def _draft(model: DraftModel, rounds: list[tuple[int, int]]) -> None:
    runner = model.runner
    runner.compile(steps := [*_graphed(runner), *_eager(runner)], again=True)
    for pieces, shape in steps:
        if not (shape.logprobs or shape.adjusted or shape.prompt_logprobs):
            runner.prefill(pieces, shape)
    for (count, depth), pages, behind in itertools.product(rounds, runner.table_widths, (1, 2)):
        first = [_piece(runner, behind, {}) for _ in range(count)]
        later = [[Piece(piece.job, at, at + 1, True) for piece in first] for at in range(behind, behind + depth - 1)]
        runner.draft([first, *later], model.last_token, pages)


def _graphed(runner: Runner) -> Iterator[tuple[list[Piece], Shape]]:
    """The largest first, so that the others fit in its memory. A graph does not care how many of its rows are spare."""
    for rows, pages, options in itertools.product(runner.graph_rows[::-1], runner.table_widths[::-1], _DRAWS):
        pieces = [_piece(runner, 1, options)]
        yield pieces, runner.shape_of(pieces)._replace(rows=rows, pages=pages)


def _eager(runner: Runner) -> Iterator[tuple[list[Piece], Shape]]:
    """Which attention kernel serves a step depends on the table's width, and on the number and length of its pieces."""
    for pages, sizes in itertools.product(runner.table_widths, _piece_sizes(runner.sizes)):
        if pages_for(max(sizes)) <= pages:
            pieces = [_piece(runner, size, {}) for size in sizes]
            yield pieces, runner.shape_of(pieces)._replace(rows=None, pages=pages)
    longest = min(runner.sizes.prefill_chunk, runner.sizes.max_length - 1)
    for size, options in itertools.product((2, 3, 4, 17, 257), (_SCORING, _DRAWS[0])):
        pieces = [_piece(runner, min(size, longest), options)]
        yield pieces, runner.shape_of(pieces)._replace(rows=None)


def _piece_sizes(sizes: Sizes) -> list[list[int]]:
    longest, most = min(sizes.prefill_chunk, sizes.max_length - 1), sizes.max_batch
    alone = [[min(2**power, longest)] for power in range(longest.bit_length() + 1)]
    counts = {min(count, most) for count in (2, 3, 16, most)}
    together = [[max(1, min(size, longest // count))] * count for count in counts for size in (2, 33, 129)]
    mixed = [[1] * (count - 1) + [min(301, longest)] for count in counts]
    return [list(step) for step in sorted(set(map(tuple, alone + together + mixed)), key=sum, reverse=True)]


def _piece(runner: Runner, size: int, options: dict[str, Any]) -> Piece:
    return blank_piece(size, len(runner.groups), **options)
