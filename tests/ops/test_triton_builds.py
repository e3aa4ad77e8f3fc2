import json
import subprocess
import sys

import pytest

from tilewright.hardware.gpus import GPUS

KERNELS = {"append_to_cache", "general_attention", "gemv", "merge_splits", "rms_norm", "rope", "swiglu"}
KERNELS |= {"deformable_gather", "reduce_chunks", "reduce_totals", "scan_chunks", "sort_tiles"}
KERNELS |= {"merge_across_tiles", "merge_within_tiles", "sample", "rotate_and_cache"}
KERNELS |= {"query_gradient", "key_gradients"}


@pytest.mark.parametrize("card", ["a100", "rtx4090", "h100"])
def test_every_kernel_compiles_once_and_fits(card, request):
    program = request.config.rootpath / "tests" / "compile_triton.py"
    report = json.loads(subprocess.run([sys.executable, program, card], stdout=subprocess.PIPE, check=True).stdout)
    assert {kernel["name"] for kernel in report["kernels"]} == KERNELS
    assert report["recompiles"] == 0
    for kernel in report["kernels"]:
        assert kernel["shared_bytes"] <= GPUS[card].sm.shared_bytes_per_block
        assert ("griddepcontrol.wait" in kernel["ptx"]) == GPUS[card].is_hopper
        if kernel["name"] == "gemv":
            assert "evict_first" in kernel["ptx"]
            assert all(".v4.b32" in line for line in kernel["ptx"].splitlines() if "ld.global.L1::evict_first" in line)
