"""Every op on random shapes, strides, dtypes and options. A test is one variant, so its kernels compile once."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import pytest

import tilewright as tw
from random_cases import attention, delta, experts, functions, latent, layers, projections, reductions, tma
from random_cases.case import Case
from random_cases.pool import Pool

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, for infinities in the interpreter
POOLED = 12  # cases that share a yardstick
QUICK_CASES = {"reference": 4, "interpreter": 2, "gpu": POOLED}  # of each op's first variant


class Op(NamedTuple):
    run: Callable[[Case], None]
    share: int  # of the variants
    needs_tma: bool = False


OPS = {
    "sort": Op(reductions.sort, 8),
    "topk": Op(reductions.topk, 5),
    "attention_backward": Op(attention.backward, 12),
    "attention_backward_deterministic": Op(partial(attention.backward, deterministic=True), 10),
    "attention_backward_dropout": Op(partial(attention.backward, drops=True), 8),
    "attention_backward_general": Op(partial(attention.backward, plain=False), 12),
    "attention": Op(attention.dense, 30),
    "attention_varlen": Op(attention.varlen, 18),
    "attention_cached": Op(attention.cached, 18),
    "attention_paged": Op(attention.paged, 24),
    "attention_decode": Op(attention.decode, 12, needs_tma=True),
    "attention_latent": Op(latent.latent, 18),
    "attention_dropout": Op(attention.dropout, 5),
    "attention_fp8": Op(partial(attention.paged, fp8=True), 14),
    "attention_cached_fp8": Op(partial(attention.cached, fp8=True), 8),
    "attention_functions": Op(functions.forward, 18),
    "attention_functions_backward": Op(functions.backward, 10),
    "append_to_cache": Op(attention.append, 12),
    "append_to_fp8_cache": Op(partial(attention.append, fp8=True), 8),
    "store_latent": Op(latent.store, 6),
    "gated_delta_rule": Op(delta.rule, 8),
    "gated_delta_step": Op(delta.step, 5),
    "deformable": Op(layers.deformable, 8),
    "deformable_tma": Op(partial(layers.deformable, through_tma=True), 6, needs_tma=True),
    "deformable_resident": Op(layers.resident, 6, needs_tma=True),
    "linear": Op(projections.linear, 18),
    "quantized_linear": Op(projections.quantized, 30),
    "fused_linear": Op(projections.fused, 30),
    "wide_linear": Op(projections.wide, 18, needs_tma=True),
    "moe": Op(experts.moe, 24),
    "route": Op(experts.route, 12),
    "rms_norm": Op(layers.rms_norm, 14),
    "rope": Op(layers.rope, 12),
    "swiglu": Op(layers.swiglu, 9),
    "argmax": Op(reductions.argmax, 12),
    "reduce": Op(partial(reductions.combine, function=tw.reduce), 14),
    "scan": Op(partial(reductions.combine, function=tw.scan), 14),
    "scan_in_one_pass": Op(reductions.scan_in_one_pass, 6),
    "sample": Op(reductions.sample, 8),
    "adjust_logits": Op(reductions.adjust, 6),
    "tma_copy": Op(tma.copy, 10, needs_tma=True),
    "tma_reduce": Op(tma.reduce, 9, needs_tma=True),
    "tma_broadcast": Op(tma.broadcast, 5, needs_tma=True),
    "tma_transpose": Op(tma.transpose, 6, needs_tma=True),
    "tma_gather_tiles": Op(tma.gather_tiles, 8, needs_tma=True),
    "tma_multicast_mask": Op(tma.multicast_mask, 1, needs_tma=True),
}


def pytest_generate_tests(metafunc):
    """The ops take turns, so that the slow compiles start early and fall to different workers."""
    if "variant" not in metafunc.fixturenames:
        return
    wanted = metafunc.config.getoption("random_cases") or 1
    per_share = wanted / metafunc.config.getoption("cases_per_variant") / sum(op.share for op in OPS.values())
    variants = [(variant, name) for name, op in OPS.items() for variant in range(math.ceil(op.share * per_share))]
    tests = []
    for mode in QUICK_CASES:
        for variant, name in sorted(variants, key=lambda pair: pair[0]):
            marks = [] if mode == "reference" else [getattr(pytest.mark, mode)]
            marks += [pytest.mark.hopper] if OPS[name].needs_tma and mode == "gpu" else []
            if not (OPS[name].needs_tma and mode == "interpreter"):
                tests.append(pytest.param(mode, name, variant, marks=marks))
    metafunc.parametrize(("mode", "op", "variant"), tests)


def test_variant(mode, op, variant, monkeypatch, request):
    if mode == "interpreter":
        monkeypatch.setenv("TRITON_INTERPRET", "1")
    wanted, each = map(request.config.getoption, ("random_cases", "cases_per_variant"))
    count, ran = each if wanted else QUICK_CASES[mode], {f"{mode} {op}": 0}
    request.node.user_properties.append(("random cases", ran))
    seeds = range(variant * each, variant * each + count)
    try:
        for first in range(0, count, POOLED):
            pool = Pool()
            for seed in seeds[first : first + POOLED]:
                ran[f"{mode} {op}"] += 1
                run(op, variant, seed, mode, pool)
            pool.assert_accurate()
    except Exception as error:
        options = f" --random-cases {wanted} --cases-per-variant {each}" if wanted else ""
        error.add_note(f"To repeat: pytest '{request.node.nodeid}'{options}")
        raise


def run(op, variant, seed, mode, pool):
    case = Case(op, variant, seed, mode, pool)
    try:
        with case.patches, case.guards.around_allocations():
            OPS[op].run(case)
        case.guards.assert_intact()
    except Exception as error:
        error.add_note("\n  ".join([f"{op} with seed {seed}, on", *case.guards.inputs]))
        raise


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda gate, out: out.as_strided([1], [1], out.storage_offset() + out.numel()).zero_(), "memory around"),
        (lambda gate, out: gate.as_strided([1], [1], gate.storage_offset() - 1).zero_(), "input was written"),
        (lambda gate, out: out.add_(0 * gate.as_strided([], [], gate.storage_offset() - 1)), "off by nan"),
        (lambda gate, out: out.view(-1, out.shape[-1])[-1].mul_(1.05), "the bound is"),
    ],
)
def test_a_faulty_op_is_caught(fault, message, monkeypatch):
    swiglu, pool = tw.swiglu, Pool()

    def faulty(gate, up):
        if gate.requires_grad:
            return swiglu(gate, up)
        out = gate.new_empty(gate.shape).copy_(swiglu(gate, up))
        fault(gate, out)
        return out

    monkeypatch.setattr(tw, "swiglu", faulty)
    with pytest.raises(AssertionError, match=message):
        (run("swiglu", 0, 0, "reference", pool), pool.assert_accurate())
