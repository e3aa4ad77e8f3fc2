"""The part of compile_kernels.py that is quick enough for every run. `make targets` does the whole."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import compile_kernels
import tilewright
from tilewright.ops.attention.call import Variant
from tilewright.ops.attention.hopper import forward as hopper
from tilewright.ops.attention.hopper.config import Layout

PACKAGE = Path(tilewright.__file__).parent


@pytest.mark.parametrize(("card", "group"), [("h100", "each_kernel")])
def test_the_kernels_compile_and_fit(card, group):
    command = [sys.executable, compile_kernels.__file__, card, "--only", group]
    result = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
    assert result.returncode == 0, result.stdout
    assert f"{card}, sm_" in result.stdout


def test_every_entry_point_is_found():
    in_triton = sum(path.read_text(encoding="utf-8").count("@triton_kernel") for path in PACKAGE.rglob("*.py"))
    assert len(compile_kernels.kernels_in(PACKAGE)) == in_triton + len(list(PACKAGE.rglob("*.cu")))


def test_a_kernel_that_is_left_out_or_too_large_is_a_fault():
    card = compile_kernels.Card(compile_kernels.CARDS["rtx4090"])
    card.record(compile_kernels.Build("rope", "Triton", 100 * 1024, ""))
    card.check_coverage()
    assert card.faults[0] == "rope needs 102,400 bytes of shared memory"
    left_out = {fault.split()[0] for fault in card.faults[1:]}
    assert {"swiglu", "mma_attention"} <= left_out
    assert not left_out & {"rope", "hopper_attention", "tma_move"}


def test_lengths_are_not_read_as_if_no_running_kernel_could_write_them():
    variant = Variant(torch.bfloat16, 64, 64, ragged=True)
    ptx = hopper.build(Layout(hopper.config_for(variant, block_m=64), variant)).ptx
    assert "ld.global.u32" in ptx or "ld.global.b32" in ptx
    assert "ld.global.nc" not in ptx
