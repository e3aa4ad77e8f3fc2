"""Winners that the release at 9f265bd stored still apply.

That release's code wrote the files in released_store, for the calls below and a config other than the default. The
card was a stand-in, so their times mean nothing. Users have such files: never rewrite them to make this pass.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch

import tilewright as tw
from tilewright.runtime import device
from tilewright.runtime.tuning.tunable import as_data
from tilewright.runtime.tuning.tuner import _agree, _as_list

STORE = Path(__file__).with_name("released_store")


def tuned_calls(where):
    """Name -> (op, arguments, options)."""

    def floats(*shape, dtype=torch.float16):
        return torch.randn(shape, device=where, dtype=dtype)

    def integers(*values):
        return torch.tensor(values, dtype=torch.int32, device=where)

    def qkv(length, dim, dtype=torch.float16):
        return [floats(2, length, heads, dim, dtype=dtype) for heads in (4, 2, 2)]

    def deformable(queries):
        points = torch.rand(1, queries, 2, 2, 4, 2, device=where, dtype=torch.float16)
        return floats(1, 80, 2, 32), [(8, 8), (4, 4)], points, floats(1, queries, 2, 2, 4)

    bounds, pages, rows = integers(0, 100, 300), floats(64, 16, 2, 64), floats(6, 5000)
    scores = {"window": (40, 0), "softcap": 30.0, "alibi_slopes": floats(4).float().abs(), "sinks": floats(4)}
    return {
        "attention-hopper": (tw.attention, qkv(300, 128), {"causal": True}),
        "attention-mma": (tw.attention, qkv(300, 128, torch.bfloat16), {}),
        "attention-mma-narrow": (tw.attention, qkv(600, 64), {"causal": True}),
        "attention-general": (tw.attention, qkv(100, 32, torch.float32), {}),
        "attention-scores": (tw.attention, qkv(300, 64), scores),
        "attention-mask": (tw.attention, qkv(256, 64), {"mask": floats(1, 1, 256, 256) > 0}),
        "attention-varlen": (tw.attention_varlen, [*floats(3, 300, 2, 64), bounds, bounds], {"causal": True}),
        "attention-paged": (
            tw.attention_cached,
            [floats(1, 1, 8, 64), pages, pages, integers(1000)],
            {"block_table": integers(*range(64))[None], "causal": True},
        ),
        "deformable-direct": (tw.deformable_attention, deformable(30), {}),
        "deformable-tma": (tw.deformable_attention, deformable(300), {}),
        "linear-gemv": (tw.linear, [floats(1, 4096), floats(64, 4096)], {}),
        "linear-cublas": (tw.linear, [floats(1, 512), floats(64, 512)], {}),
        "rms_norm": (tw.rms_norm, [rows, rows[0]], {}),
        "rope": (tw.rope, [floats(1, 20, 2, 64), *floats(2, 20, 32), integers(*range(20))[None]], {}),
        "swiglu": (tw.swiglu, [rows, rows], {}),
        "argmax": (tw.argmax, [rows], {}),
        "reduce": (tw.reduce, [rows, "logsumexp"], {}),
        "scan": (tw.scan, [rows, "max"], {}),
        "sort-network": (tw.sort, [rows[:, :3000]], {}),
        "sort-radix": (tw.sort, [rows[:, :100]], {}),
        "topk": (tw.topk, [rows, 5], {}),
    }


NAMES = sorted(path.name for path in STORE.iterdir())


def assert_takes(file, op, arguments, options):
    explained = tw.explain(op, *arguments, **options)
    assert f"tuned on an older kernel ({file})" in str(explained)
    assert json.loads(file.read_text())["config"].items() <= as_data(explained.config).items()


@pytest.fixture
def h100_stand_in(monkeypatch):
    """CPU tensors pass for those of an H100, which is enough for `explain`."""
    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    monkeypatch.setattr(device, "GPUS", {"a100": tw.planner.GPUS["h100"]})
    device.gpu_of.cache_clear()
    yield
    device.gpu_of.cache_clear()


@pytest.mark.parametrize("name", NAMES)
def test_a_call_takes_its_winner_and_says_that_the_kernel_was_older(name, empty_store, h100_stand_in):
    (file,) = shutil.copytree(STORE / name, empty_store).iterdir()
    assert_takes(file, *tuned_calls("cpu")[name])


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("name", NAMES)
def test_the_winner_runs_on_todays_kernel(name, empty_store, forget_winners):
    op, arguments, options = tuned_calls("cuda")[name]
    by_default = op(*arguments, **options)
    (file,) = shutil.copytree(STORE / name, empty_store).iterdir()
    file.write_text(json.dumps(json.loads(file.read_text()) | {"gpu": tw.planner.find_gpu("current").name}))
    forget_winners()
    assert_takes(file, op, arguments, options)
    assert all(map(_agree, _as_list(op(*arguments, **options)), _as_list(by_default)))


def test_a_program_that_was_exported_then_still_finds_its_operators():
    """`torch.export.save` passes arguments by position, and leaves out those at their defaults."""
    assert tw.tma.copy
    assert all(getattr(tw, name) for name in tw.__all__)  # an operator is declared as its module is imported
    for line in (STORE.parent / "released_operators.txt").read_text().splitlines():
        released = torch._C.parse_schema(line)
        assert getattr(torch.ops.tilewright, released.name.split("::")[1]).default._schema.is_backward_compatible_with(
            released
        ), line


def test_packed_sequences_as_such_a_program_passes_them(device):
    q, k, v = torch.randn(3, 1, 8, 2, 16, device=device)
    bounds = torch.tensor([0, 3, 8], dtype=torch.int32, device=device)
    found = torch.ops.tilewright.attention_varlen.default(
        q, k, v, None, None, None, True, None, 0.0, None, None, None, bounds, bounds
    )
    expected = tw.attention_varlen(q[0], k[0], v[0], bounds, bounds, return_lse=True)
    torch.testing.assert_close(found, [x[None] for x in expected], rtol=0, atol=0)
