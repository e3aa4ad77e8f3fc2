import functools
import math
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import oracle
import tilewright as tw
import train_rank
from oracle_gradients import assert_accurate_gradients

TESTS = Path(__file__).parent
HEADS, KV_HEADS, DIM, WIDTH, LENGTH = 4, 2, 64, 128, 48
FEW_STEPS = 12
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def block(ops, tables, x, attention_norm, qkv, bias, out, mlp_norm, gate_up, down):
    heads = ops.linear(ops.rms_norm(x, attention_norm), qkv, bias).unflatten(-1, (-1, DIM))
    q, k, v = heads.split([HEADS, KV_HEADS, KV_HEADS], -2)
    attended = ops.attention(ops.rope(q, *tables), ops.rope(k, *tables), v, causal=True)
    normed, x = ops.rms_norm(ops.linear(attended.flatten(-2), out), mlp_norm, residual=x)
    return x + ops.linear(ops.swiglu(*ops.linear(normed, gate_up).chunk(2, -1)), down)


class Naive:
    attention, rope, swiglu = oracle.attention, oracle.rope, oracle.swiglu

    def linear(x, *parameters):
        return oracle.linear(x, *(parameter.to(x.dtype) for parameter in parameters))

    def rms_norm(x, weight, residual=None):
        total = x if residual is None else x + residual
        return oracle.rms_norm(total, weight) if residual is None else (oracle.rms_norm(total, weight), total)


@pytest.mark.parametrize("mode", ["eager", "checkpointed", "compiled", "checkpointed and compiled"])
def test_a_block_of_our_ops_trains_float32_parameters_in_half_precision(fast_device, mode, monkeypatch):
    device = fast_device
    if "compiled" in mode:
        monkeypatch.undo()
        torch.compiler.reset()

    def matrix(features, width):
        return torch.randn(features, width, device=device) * width**-0.5

    qkv = matrix((HEADS + 2 * KV_HEADS) * DIM, WIDTH)
    norms, bias = 0.5 + torch.rand(2, WIDTH, device=device), torch.randn(len(qkv), device=device)
    mlp = matrix(4 * WIDTH, WIDTH), matrix(WIDTH, 2 * WIDTH)
    parameters = norms[0].clone(), qkv, bias, matrix(WIDTH, HEADS * DIM), norms[1].clone(), *mlp
    x = torch.randn(2, LENGTH, WIDTH, device=device, dtype=torch.float16)
    angles = torch.randn(LENGTH, DIM // 2, device=device)
    tables = angles.cos(), angles.sin(), torch.arange(LENGTH, device=device)

    def ours(*inputs):
        with torch.autocast(device, torch.float16):
            if "checkpointed" in mode:
                return checkpoint(lambda *inputs: block(tw, tables, *inputs), *inputs, use_reentrant=False)
            return block(tw, tables, *inputs)

    if "compiled" in mode:
        ours = torch.compile(ours, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    assert_accurate_gradients(ours, functools.partial(block, Naive, tables), x, *parameters)


@pytest.fixture(scope="module")
def example():
    return SimpleNamespace(**runpy.run_path(str(TESTS.parent / "examples" / "train_llama.py")))


def assert_same_gradients(gradients, model):
    """To float32's rounding, as a few steps of training amplify it."""
    for gradient, parameter in zip(gradients, model.parameters(), strict=True):
        assert (gradient - parameter.grad).norm() <= 1e-3 * parameter.grad.norm()


def test_the_example_follows_sdpa_on_the_cpu(example, capsys):
    batches = example.make_batches("cpu", FEW_STEPS)
    models = [example.make_model(attention, "cpu") for attention in ("tilewright", "sdpa")]
    ours, theirs = (example.train(model, batches) for model in models)
    assert ours.losses == pytest.approx(theirs.losses, abs=1e-4)
    assert ours.losses[-1] < ours.losses[0] - 0.2
    assert_same_gradients([parameter.grad for parameter in models[0].parameters()], models[1])
    example.report(ours, theirs)
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == ["step", "1", "10", "ms/step"]


@pytest.mark.gpu
def test_the_example_follows_sdpa_for_all_its_steps(example):
    batches = example.make_batches("cuda")
    ours, theirs = (example.train(example.make_model(name, "cuda"), batches) for name in ("tilewright", "sdpa"))
    example.report(ours, theirs)
    # By tens, since in bfloat16 two runs drift apart by a step or two where the loss falls fast.
    means = [torch.tensor(run.losses).view(-1, 10).mean(1).tolist() for run in (ours, theirs)]
    assert means[0] == pytest.approx(means[1], rel=0.02)
    assert ours.losses[-1] < math.log(example.VOCABULARY) - 0.5


def test_two_ranks_train_as_one(example, tmp_path, monkeypatch):
    """This process is the first, which spares one import of torch and transformers."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    with subprocess.Popen([sys.executable, train_rank.__file__, str(FEW_STEPS), tmp_path]) as second:
        try:
            model = example.make_model("tilewright", "cpu")
            alone = example.train(model, example.make_batches("cpu", FEW_STEPS))
            train_rank.train(0, FEW_STEPS, tmp_path)
            assert second.wait(timeout=train_rank.PATIENCE.seconds) == 0
        finally:
            second.kill()
    losses, gradients = zip(*(torch.load(tmp_path / f"{rank}.pt") for rank in "01"), strict=True)
    assert torch.tensor(losses).mean(0).tolist() == pytest.approx(alone.losses, abs=1e-4)
    assert all(map(torch.equal, *gradients))
    assert_same_gradients(gradients[0], model)
