"""Random cases of attention with random score and mask functions."""

from functools import partial

import torch

import tilewright as tw
from attention_cases import _sizes_of_terms, naive_attention
from random_cases import attention_draws as draws
from random_cases.attention import _check, _each_in_cache, _packed, _queries_and_caches
from score_functions import LONGEST, RandomFunctions

PAGE_SIZE = 16


def forward(case):
    kernel, layout = (
        case.in_turn("hopper", "general", "mma"),
        case.fixed.choice(["listed", "listed", "dense", "packed", "paged"]),
    )
    problem, _, options = _draw(case, kernel)
    if layout == "paged":
        starts, ends = [0] * problem.batch, [case.length(0, problem.keys) for _ in range(problem.batch)]
        q, caches = _queries_and_caches(case, problem._replace(keys=LONGEST), starts, ends)
        pools, table = draws.pages(case, caches, ends, PAGE_SIZE)
        arguments = q, *map(case.place, pools), case.indices(ends)
        ours = partial(tw.attention_cached, *arguments, block_table=case.indices(table), **options)
        _check(case, ours, partial(_each_in_cache, starts, ends, options), q, *(x.to(case.device) for x in caches))
    else:
        qkv, ours, naive = _calls(case, problem, layout, options)
        _check(case, partial(ours, *qkv), naive, *qkv)


def backward(case):
    """Half of the variants learn what the score function captures, too."""
    kernel, layout = case.in_turn("hopper", "general"), case.fixed.choice(["listed", "listed", "dense", "packed"])
    problem, drawn, options = _draw(case, kernel)
    options.pop("sinks", None)
    qkv, ours, naive = _calls(case, problem, layout, options)
    inputs = dict(zip("qkv", qkv, strict=True))
    learned = drawn.learned if "score_mod" in options and case.chance(0.5) else {}
    d_out = case.floats((*qkv[0].shape[:3], problem.v_dim), problem.dtype)

    def gradients(function, dtype=None):
        leaves = [x.detach().to(dtype).requires_grad_() for x in (*qkv, *learned.values())]
        bound = (
            {"score_mod": partial(drawn.score_mod, **dict(zip(learned, leaves[3:], strict=True)))} if learned else {}
        )
        out = function(*leaves[:3], **bound)[0]
        return torch.autograd.grad(out, leaves, d_out.to(out.dtype), materialize_grads=True)

    versions = gradients(partial(ours, return_lse=True)), gradients(naive, torch.float64), gradients(naive)
    d_lse = d_out.new_zeros(len(d_out), problem.heads, problem.queries)
    terms = _sizes_of_terms(naive, inputs, d_out, d_lse, None, options["scale"])
    for name, *three in zip([*inputs, *learned], *versions, strict=True):
        if name in learned:  # each score has a term somewhere in it
            three, terms[name] = [x.view(1, -1) for x in three], terms["scores"]
        case.assert_close(f"d{name}", *three, terms=terms[name], dtype=problem.dtype)


def _draw(case, kernel):
    case.tidy |= kernel == "hopper"
    problem = draws.problem(case, kernel, long=0)
    problem = problem._replace(keys=problem.keys - 112 * (problem.keys > LONGEST))  # which keeps its factors of 2
    draws.config(case, kernel, problem)
    # The oracle takes the rows past the last packed sequence as one more.
    drawn = RandomFunctions(case.fixed.getrandbits(32), "cpu", problem.batch + 1, problem.heads)
    drawn.documents, drawn.codes, drawn.flags = (
        case.place(x, ["dense", "aligned"]) for x in (drawn.documents, drawn.codes, drawn.flags)
    )
    drawn.learned = {name: case.place(x, ["dense"]) for name, x in drawn.learned.items()}
    names = case.fixed.choice([["score_mod"], ["mask_mod"], ["score_mod", "mask_mod"], ["score_mod", "mask_mod"]])
    return problem, drawn, draws.options(case, problem, plain=True) | {name: getattr(drawn, name) for name in names}


def _calls(case, problem, layout, options):
    """q, k and v; our function of them; and the oracle's."""
    if layout == "packed":
        qkv = problem.tensors(case, batch=1)
        bounds = [draws.bounds(case, problem.batch, x.shape[1]) for x in qkv[:2]]
        ours = partial(_packed, bounds=list(map(case.indices, bounds)), **options)
        return qkv, ours, partial(naive_attention, bounds=bounds, **options)
    ours = partial(tw.attention, **options)
    if layout == "listed" and "mask_mod" in options:
        sizes = problem.batch, problem.heads, problem.queries, problem.keys
        ours = partial(ours, mask_mod=None, mask=tw.block_mask(options["mask_mod"], *sizes, case.device))
    return problem.tensors(case), ours, partial(naive_attention, **options)
