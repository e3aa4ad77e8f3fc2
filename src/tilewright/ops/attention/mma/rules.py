"""Which configs of the `mma` kernel cannot run, and which are not worth the tuner's time."""

from collections.abc import Callable
from dataclasses import dataclass

from tilewright.ops.attention.mma.config import D_HEADS, DTYPES, grid
from tilewright.ops.attention.mma.config import FlashForwardKernelConfig as Config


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
