"""The mma kernel's rules, and what each field does to its code. No GPU is needed."""

import itertools
import re
from dataclasses import fields, replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tilewright as tw
from tilewright.hardware.gpus import GPUS
from tilewright.ops.attention.call import Variant
from tilewright.ops.attention.mma import config as configs
from tilewright.ops.attention.mma import rules
from tilewright.ops.attention.mma.config import D_HEADS
from tilewright.ops.attention.mma.forward import build, first_without_spills, plain_variant
from tilewright.ops.attention.mma.rules import ranked_configs
from tilewright.runtime.compiler import CompileError

BASE = tw.FlashForwardKernelConfig(torch.float16, 64, 64, 64, 4, True, True, True, 2, 2, 2, False, True)
LETTERS = {
    "c": r"cp\.async\.cg",
    "|": r"bar\.sync",
    "v": r"ldmatrix\S*\.trans",
    "l": r"ldmatrix",
    "m": r"mma\.sync\.aligned\.m16n8k16",
}


def ptx(**changes):
    return build(replace(BASE, **changes), GPUS["a100"], plain_variant(replace(BASE, **changes))).ptx


def trace(**changes):
    """The kernel as letters: c for a run of copies, | a barrier, l a load of Q or K, v one of V, m a product."""
    found = re.finditer("|".join(f"({pattern})" for pattern in LETTERS.values()), ptx(**changes))
    return re.sub("c+", "c", "".join(list(LETTERS)[match.lastindex - 1] for match in found))


def expected(qk, pv, *, prologue="c"):
    """With eager loads. A step appears twice: once for the blocks at an edge, once for the rest."""
    return prologue + f"|c{qk}|c{pv}" * 2


# At BASE a product is four slices deep. For each, Q takes one load, K or V four, and there are eight mma.
QK, PV = ("l" * 5 + "m" * 8) * 4, ("v" * 4 + "m" * 8) * 4


@pytest.mark.parametrize(
    ("changes", "code"),
    [
        ({}, expected(QK, PV)),
        ({"d_head": 128}, expected(QK * 2, ("v" * 8 + "m" * 16) * 4)),
        ({"B_r": 128}, expected(("l" * 6 + "m" * 16) * 4, ("v" * 4 + "m" * 16) * 4)),
        ({"B_r": 128, "n_warps": 8}, expected(QK, PV)),
        ({"B_c": 32}, expected(("l" * 3 + "m" * 4) * 4, ("v" * 4 + "m" * 8) * 2)),
        ({"eager_load_blocks": False}, "c" + f"|{QK}c|{PV}c|{QK}c|{PV}"),
        ({"Q_mma_load_K_tiles": 0}, expected(("l" * 4 + "m" * 8) * 4, PV, prologue="c|llll")),
        ({"Q_mma_load_K_tiles": 4, "K_mma_load_K_tiles": 4}, expected(("l" * 10 + "m" * 16) * 2, PV)),
        ({"Q_mma_load_K_tiles": 0, "K_mma_load_K_tiles": 0}, expected("l" * 16 + "m" * 32, PV, prologue="c|llll")),
        ({"V_mma_load_K_tiles": 4}, expected(QK, ("v" * 8 + "m" * 16) * 2)),
        ({"V_mma_load_K_tiles": 0}, expected(QK, "v" * 16 + "m" * 32)),
        ({"mma_double_buffer_loads": True}, expected("l" * 5 + QK[:-13] + "m" * 8, "v" * 4 + PV[:-12] + "m" * 8)),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else "",
)
def test_the_order_of_loads_and_products(changes, code):
    assert trace(**changes) == code


def test_dtype_picks_the_instruction():
    assert set(re.findall(r"m16n8k16\.row\.col\.f32\.(\w+)", ptx())) == {"f16"}
    assert set(re.findall(r"m16n8k16\.row\.col\.f32\.(\w+)", ptx(dtype=torch.bfloat16))) == {"bf16"}


def test_n_warps_sets_the_block():
    assert [re.search(r"\.maxntid (\d+)", ptx(B_r=128, n_warps=n))[1] for n in (4, 8)] == ["128", "256"]


def test_async_copy_keeps_the_tiles_out_of_registers():
    direct, staged = (ptx(async_copy=flag, eager_load_blocks=False) for flag in (True, False))
    wide_load = re.compile(r"\bld(\.global)?(\.nc)?\.v4")
    assert "cp.async" in direct
    assert not wide_load.search(direct)
    assert "cp.async" not in staged
    assert wide_load.search(staged)


def test_swizzled_puts_xor_in_the_addresses():
    assert ptx(swizzled=False).count("xor.b32") == 0 < ptx().count("xor.b32")


def test_optimized_softmax_fuses_each_scores_scale_and_shift():
    fused, plain, scores = ptx(), ptx(optimized_softmax=False), 2 * 32  # a lane's, in the two copies of the step
    assert fused.count("fma.rn.f32") - plain.count("fma.rn.f32") >= scores


def test_double_buffering_leaves_whole_tiles_alone():
    whole = {"Q_mma_load_K_tiles": 0, "K_mma_load_K_tiles": 0, "V_mma_load_K_tiles": 0}
    assert trace(**whole, mma_double_buffer_loads=True) == trace(**whole)


def test_the_fields_and_the_grid():
    assert [field.name for field in fields(BASE)][::4] == [
        "dtype",
        "n_warps",
        "Q_mma_load_K_tiles",
        "optimized_softmax",
    ]
    configs = tw.autotune_configs()
    assert (len(set(configs)), sum(config.n_warps == 4 for config in configs)) == (112, 80)


@pytest.mark.parametrize(
    ("changes", "rule", "asserted"),
    [
        ({"dtype": torch.float32}, "dtype", False),
        ({"d_head": 40}, "head-size", False),
        ({"B_c": 48}, "block-shape", False),
        ({"swizzled": None}, "flags", False),
        ({"V_mma_load_K_tiles": 1}, "tile-count", True),
        ({"V_mma_load_K_tiles": 6}, "tile-count", True),
        ({"V_mma_load_K_tiles": 16}, "tile-count", True),
        ({"V_mma_load_K_tiles": 8, "mma_double_buffer_loads": True}, "tile-count", True),
        ({"Q_mma_load_K_tiles": 4}, "q-follows-k", True),
        ({"K_mma_load_K_tiles": 0}, "q-follows-k", True),
        ({"async_copy": False}, "eager-needs-async", True),
        ({"n_warps": 8}, "rows-per-warp", True),
    ],
)
def test_an_illegal_config_is_refused_by_name(fast_device, changes, rule, asserted):
    config, x = replace(BASE, **changes), torch.zeros(1, 1, 1, 64, dtype=torch.float16, device=fast_device)
    assert not tw.should_autotune_config(config)
    with pytest.raises(ValueError, match=f"{next(iter(changes))}=.* breaks the rule {rule}: "):
        tw.attention(x, x, x, config=config)
    if asserted:
        with pytest.raises(CompileError, match=f'static assertion failed with "{rule}: '):
            build(config, GPUS["a100"], plain_variant(config))


@pytest.mark.parametrize(
    ("changes", "rule"),
    [
        ({"B_c": 32, "Q_mma_load_K_tiles": 0}, "three-blocks"),
        ({}, "q-fits"),
        ({"B_r": 128, "Q_mma_load_K_tiles": 0}, "q-in-parts"),
    ],
)
def test_a_pruned_config_is_still_legal(changes, rule):
    config = replace(BASE, **changes)
    assert not tw.should_autotune_config(config)
    assert (rules.broken_rule(config).name, rules.broken_rule(config, rules.ILLEGAL)) == (rule, None)


@given(st.sampled_from([field.name for field in fields(BASE)]), st.none() | st.text(max_size=1) | st.floats())
def test_any_config_can_be_asked_about(field, value):
    assert tw.should_autotune_config(replace(BASE, **{field: value})) in (True, False)


@pytest.mark.parametrize(("changes", "message"), [({"dtype": torch.bfloat16}, "q's"), ({"d_head": 128}, "must be 64")])
def test_a_config_must_match_the_tensors(changes, message):
    x = torch.zeros(1, 1, 1, 56, dtype=torch.float16)
    with pytest.raises(ValueError, match=message):
        tw.attention(x, x, x, config=replace(BASE, **changes))


def test_a_pinned_config_compiles_to_one_graph(fast_device, monkeypatch):
    monkeypatch.undo()
    x = torch.randn(1, 9, 2, 64, dtype=torch.float16, device=fast_device)
    compiled = torch.compile(lambda x: tw.attention(x, x, x, config=BASE), fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(x), tw.attention(x, x, x, config=BASE))


def test_every_card_has_defaults_that_fit_it_and_pass_the_rules():
    cards = [gpu for gpu in GPUS.values() if gpu.capability >= (8, 0)]
    for gpu, d_head, queries in itertools.product(cards, D_HEADS, (1, 4096)):
        for config in ranked_configs(gpu, torch.float16, d_head, 64, queries):
            assert tw.should_autotune_config(config)
            assert configs.occupancy(config, gpu).blocks_per_sm > 0


def test_defaults_follow_the_cards_shared_memory_and_the_problems_size():
    def shape(card, batch_heads):
        best, *_ = ranked_configs(GPUS[card], torch.float16, 128, batch_heads, 1024)
        return best.B_r, best.B_c

    assert [shape("a100", 64), shape("rtx4090", 64), shape("a100", 2)] == [(128, 64), (128, 32), (64, 64)]


@pytest.mark.targets
@pytest.mark.parametrize("card", ["a100", "rtx3090", "rtx4090", "h100", "b200", "rtx5090"])
@pytest.mark.parametrize(("d_head", "causal"), [(32, True), (64, False), (96, True), (128, False), (256, True)])
def test_the_default_compiles_without_spills_and_as_planned(card, d_head, causal):
    gpu = GPUS[card]
    variant = Variant(torch.bfloat16, d_head, d_head, causal)
    config = first_without_spills(ranked_configs(gpu, torch.bfloat16, d_head, 64, 4096), gpu, variant)
    binary = build(config, gpu, variant)
    if d_head == 128 and card in ("a100", "h100"):
        assert (config.B_r, config.B_c) == (128, 64)  # the fastest, which has not a register to spare
    assert (binary.resources.spill_bytes, binary.resources.stack_bytes) == (0, 0)
    assert "warning" not in binary.log
    planned, true = configs.occupancy(config, gpu), configs.occupancy(config, gpu, binary.resources.registers)
    assert true.blocks_per_sm >= planned.blocks_per_sm
