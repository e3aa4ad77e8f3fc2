"""All that can be said of one config of the `mma` kernel on one card, for the planner and the tuner."""

from dataclasses import dataclass
from typing import Literal

from tilewright.hardware.gpus import Gpu
from tilewright.ops.attention.mma import footprint, rules
from tilewright.ops.attention.mma.config import FlashForwardKernelConfig
from tilewright.planner.budget import Footprint


@dataclass(frozen=True)
class Verdict:
    kind: Literal["illegal", "does not fit", "pruned", "kept"]
    rule: str | None = None
    reason: str | None = None
    block: Footprint | None = None  # None if there is no such kernel for the card
    spill_bytes: int | None = None  # known once compiled; until then the registers are an estimate


def judge(config: FlashForwardKernelConfig, gpu: Gpu, *, compile_it: bool = False, causal: bool = False) -> Verdict:
    if illegal := rules.broken_rule(config, rules.ILLEGAL):
        return Verdict("illegal", illegal.name, illegal.reason)
    block = Footprint(footprint.threads(config), footprint.estimated_registers(config), footprint.shared_bytes(config))
    if misfit := footprint.misfit(config, gpu):
        name, _, reason = misfit.partition(": ")
        return Verdict("does not fit", name, reason, None if name == "capability" else block)

    spill_bytes = None
    objection = rules.broken_rule(config, rules.PRUNED) or footprint.certain_spill(config)
    if compile_it:
        from tilewright.ops.attention.mma.build import build, plain_variant

        used = build(config, gpu, plain_variant(config, causal)).resources
        block, spill_bytes = block._replace(registers=used.registers), used.spill_bytes
        objection = objection or (f"spill: it spills {spill_bytes:,} bytes a thread" if spill_bytes else None)
    if objection:
        name, _, reason = str(objection).partition(": ")
        return Verdict("pruned", name, reason, block, spill_bytes)
    return Verdict("kept", block=block, spill_bytes=spill_bytes)
