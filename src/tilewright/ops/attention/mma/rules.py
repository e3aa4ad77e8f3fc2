"""Judges configs of the `mma` kernel: which cannot run, which are not worth tuning, and which a card prefers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch

from tilewright import planner
from tilewright.hardware.gpus import Gpu
from tilewright.ops.attention.mma import config as configs
from tilewright.ops.attention.mma.config import D_HEADS, DTYPES, grid
from tilewright.ops.attention.mma.config import FlashForwardKernelConfig as Config
from tilewright.planner.budget import Footprint

ENOUGH_WARPS = 8  # two to a scheduler, so that one's softmax falls under the other's products
# (B_r, B_c, n_warps, Q's tile count), by how little they read from shared memory for each product.
SHAPES = ((128, 64, 4, 2), (128, 32, 4, 2), (64, 64, 4, 0), (64, 32, 4, 2), (128, 32, 8, 2))


@dataclass(frozen=True)
class Rule:
    name: str
    reason: str
    catches: Callable[[Config], bool]
    about: tuple[str, ...] = ()  # the fields that an error shows

    def __str__(self) -> str:
        return f"{self.name}: {self.reason}"


def _bad_tile_count(config: Config) -> bool:
    per_fragment = 16 if config.mma_double_buffer_loads else 8
    counts_and_depths = (
        (config.Q_mma_load_K_tiles, config.d_head),
        (config.K_mma_load_K_tiles, config.d_head),
        (config.V_mma_load_K_tiles, config.B_c),
    )
    return any(count not in (0, 2, 4, 8, 16, 32) or count > depth // per_fragment for count, depth in counts_and_depths)


_FLAGS = ("async_copy", "eager_load_blocks", "swizzled", "mma_double_buffer_loads", "optimized_softmax")
_COUNTS = ("Q_mma_load_K_tiles", "K_mma_load_K_tiles", "V_mma_load_K_tiles")

# In order: each may assume that those before it hold. layout.cuh asserts the last four.
ILLEGAL = (
    Rule("dtype", "dtype must be torch.float16 or torch.bfloat16", lambda c: c.dtype not in DTYPES, ("dtype",)),
    Rule(
        "head-size",
        "d_head must be a multiple of 16 from 32 to 256",
        lambda c: c.d_head not in tuple(D_HEADS),
        ("d_head",),
    ),
    Rule(
        "block-shape",
        "B_r must be 64 or 128, B_c 32, 64 or 128, and n_warps 4 or 8",
        lambda c: c.B_r not in (64, 128) or c.B_c not in (32, 64, 128) or c.n_warps not in (4, 8),
        ("B_r", "B_c", "n_warps"),
    ),
    Rule(
        "flags", "each flag must be True or False", lambda c: any(getattr(c, f) not in (0, 1) for f in _FLAGS), _FLAGS
    ),
    Rule(
        "tile-count",
        "a tile count must be 0, or a power of two from 2 up to the fragments available "
        "(d_head / 8 for Q and K, B_c / 8 for V; half that with double buffering)",
        _bad_tile_count,
        (*_COUNTS, "d_head", "B_c", "mma_double_buffer_loads"),
    ),
    Rule(
        "q-follows-k",
        "Q's tile count must be 0 or K's, since the two step through one product",
        lambda c: c.Q_mma_load_K_tiles not in (0, c.K_mma_load_K_tiles),
        _COUNTS[:2],
    ),
    Rule(
        "eager-needs-async",
        "eager_load_blocks needs async_copy, since a copy through registers cannot run ahead",
        lambda c: c.eager_load_blocks and not c.async_copy,
        _FLAGS[:2],
    ),
    Rule(
        "rows-per-warp",
        "a warp needs at least 16 rows, so B_r 64 cannot have 8 warps",
        lambda c: c.B_r < 16 * c.n_warps,
        ("B_r", "n_warps"),
    ),
)

# Reasoned for head size 128, and applied to all.
PRUNED = (
    Rule(
        "three-blocks",
        "with B_r 64 and B_c 32, keeping all of Q takes too many registers for three blocks per SM (at d_head 128)",
        lambda c: (c.B_r, c.B_c) == (64, 32) and c.Q_mma_load_K_tiles == 0,
    ),
    Rule(
        "q-fits",
        "with B_r 64 and B_c 64, Q fits in registers (at d_head 128), so reloading it only costs",
        lambda c: (c.B_r, c.B_c) == (64, 64) and c.Q_mma_load_K_tiles != 0,
    ),
    Rule(
        "q-in-parts",
        "with B_r 128, loading Q in parts overlaps the loads with the products, "
        "and with four warps all of Q does not fit beside the accumulators (at d_head 128)",
        lambda c: c.B_r == 128 and c.Q_mma_load_K_tiles == 0,
    ),
)


def broken_rule(config: Config, rules: tuple[Rule, ...] = ILLEGAL + PRUNED) -> Rule | None:
    for rule in rules:
        if rule.catches(config):
            return rule
    return None


def require_legal(config: Config) -> None:
    rule = broken_rule(config, ILLEGAL)
    if rule is not None:
        values = ", ".join(f"{name}={getattr(config, name)!r}" for name in rule.about)
        raise ValueError(f"config has {values}, which breaks the rule {rule}")


def should_autotune_config(config: Config) -> bool:
    """False for a config that is illegal, and for a legal one that is not worth tuning."""
    if not isinstance(config, Config):
        raise TypeError(f"config must be a FlashForwardKernelConfig, not {type(config).__name__}")
    return broken_rule(config) is None


def autotune_configs() -> list[Config]:
    """The configs worth tuning at head size 128, in both dtypes."""
    return list(filter(should_autotune_config, grid()))


@dataclass(frozen=True)
class Verdict:
    kind: Literal["illegal", "does not fit", "pruned", "kept"]
    rule: str | None = None
    reason: str | None = None
    block: Footprint | None = None  # None if there is no such kernel for the card
    spill_bytes: int | None = None  # known once compiled; until then the registers are an estimate


def judge(config: Config, gpu: Gpu, *, compile_it: bool = False, causal: bool = False) -> Verdict:
    if illegal := broken_rule(config, ILLEGAL):
        return Verdict("illegal", illegal.name, illegal.reason)
    block = Footprint(configs.threads(config), configs.estimated_registers(config), configs.shared_bytes(config))
    if misfit := configs.misfit(config, gpu):
        name, _, reason = misfit.partition(": ")
        return Verdict("does not fit", name, reason, None if name == "capability" else block)

    spill_bytes = None
    objection = broken_rule(config, PRUNED) or configs.certain_spill(config)
    if compile_it:
        from tilewright.ops.attention.mma.forward import build, plain_variant

        used = build(config, gpu, plain_variant(config, causal)).resources
        block, spill_bytes = block._replace(registers=used.registers), used.spill_bytes
        objection = objection or (f"spill: it spills {spill_bytes:,} bytes a thread" if spill_bytes else None)
    if objection:
        name, _, reason = str(objection).partition(": ")
        return Verdict("pruned", name, reason, block, spill_bytes)
    return Verdict("kept", block=block, spill_bytes=spill_bytes)


def ranked_configs(
    gpu: Gpu, dtype: torch.dtype, d_head: int, batch_heads: int, queries: int, reserved_sms: int = 0
) -> tuple[Config, ...]:
    """In the order of `SHAPES`, except that those which leave the card short of warps fall behind."""

    def busy_warps(config: Config) -> float:
        resident = configs.occupancy(config, gpu)
        tiles = -(-queries // config.B_r)
        grid = planner.waves(
            gpu, blocks=batch_heads * tiles, blocks_per_sm=resident.blocks_per_sm, reserved_sms=reserved_sms
        )
        warps = min(resident.warps_per_sm * (grid.efficiency if grid.count == 1 else 1), ENOUGH_WARPS)
        return warps / 2 if 2 * queries <= config.B_r and config.B_r > 64 else warps

    shaped = [
        Config(dtype, d_head, b_r, b_c, warps, True, True, True, q_tiles, 2, 2, double_buffer, True)
        for b_r, b_c, warps, q_tiles in SHAPES
        for double_buffer in (False, True)
    ]
    usable = (config for config in shaped if judge(config, gpu).kind == "kept")
    return tuple(sorted(usable, key=busy_warps, reverse=True) or shaped)  # on a card too old, the verdict says so


def completed(given: Mapping[str, Any], ranked: tuple[Config, ...], gpu: Gpu, **judging: bool) -> Config:
    """The given fields with the rest from the first ranked config that goes with them, if any does."""

    def with_given(config: Config) -> Config:
        config = replace(config, **given)
        follow = {"eager_load_blocks": config.async_copy}
        counts = {"K_mma_load_K_tiles": config.Q_mma_load_K_tiles} if given.get("Q_mma_load_K_tiles") else {}
        counts |= {"Q_mma_load_K_tiles": config.K_mma_load_K_tiles} if config.Q_mma_load_K_tiles else {}
        return replace(config, **{**follow, **counts, **given})

    options = list(map(with_given, ranked))
    for kind in ("kept", "pruned"):
        for config in options:
            if judge(config, gpu, **judging).kind == kind:
                return config
    return options[0]
