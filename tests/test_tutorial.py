import re

import pytest
import torch

from tile_kernels import STEPS, TUTORIAL


def test_each_step_compiles_with_no_spill_or_warning():
    assert len(STEPS["KERNELS"]) == 4
    for kernel in STEPS["KERNELS"]:
        assert kernel.resources("h100").stack_bytes == 0
        assert not re.search("warning|Performance Loss", kernel.log("h100"))


def test_the_gemm_is_short_and_takes_only_public_headers():
    source = (TUTORIAL / "4_gemm.cu").read_text()
    assert len(source.splitlines()) <= 100
    assert "detail" not in source


def matrix(rows, columns):
    """A view, with NaN all around it."""
    around = torch.full((rows + 1, columns // 8 * 8 + 16), torch.nan, device="cuda", dtype=torch.bfloat16)
    return around, around[:rows, :columns]


@pytest.mark.gpu
@pytest.mark.hopper
def test_the_copy_is_right_at_the_edges():
    src, (around, dst) = matrix(77, 523)[1].normal_(), matrix(77, 523)
    STEPS["copy"](src, dst)
    assert torch.equal(src, dst)
    assert (~around.isnan()).sum() == dst.numel()


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("step", ["multiply", "specialize", "gemm"])
def test_each_product_is_right_on_ragged_sizes(step):
    for m, n, k in [(1, 1, 1), (256, 256, 64), (129, 520, 200), (1001, 777, 333), (4500, 4100, 136)]:
        a, b, (around, c) = matrix(m, k)[1].normal_(), matrix(n, k)[1].normal_(), matrix(m, n)
        STEPS[step](a, b, c)
        exact = a.double() @ b.double().T
        ours, torchs = (((found - exact).norm(dim=1) / exact.norm(dim=1)).max() for found in (c, a @ b.T))
        assert ours <= 2 * torchs
        assert (~around.isnan()).sum() == c.numel()


@pytest.mark.gpu
@pytest.mark.hopper
def test_the_program_checks_and_times_each_step(capsys):
    STEPS["main"]()
    assert len(re.findall(r"^  \w+ +[\d.]+ +[\d.]+$", capsys.readouterr().out, re.MULTILINE)) == 10
