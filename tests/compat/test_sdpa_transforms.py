"""The SDPA drop-in under PyTorch's transforms, its flop counter and its DTensors."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.autograd.functional import jacobian
from torch.func import grad, vmap
from torch.utils import flop_counter

from tilewright.compat.sdpa import scaled_dot_product_attention


def per_sample_gradients(f):
    return vmap(grad(lambda q, k, v, mask: f(q, k, v, mask).sin().sum(), (0, 1, 2)), in_dims=(0, 0, None, 0))


TRANSFORMS = {
    "grad": lambda f, q, k, v, mask: grad(lambda q: f(q, k[0], v, is_causal=True).sin().sum())(q[0]),
    "vmap": lambda f, q, k, v, mask: vmap(lambda k: f(q[0], k, v, is_causal=True))(k),
    "vmap over three axes": lambda f, q, k, v, mask: vmap(f, in_dims=1)(q, k, k),
    "vmap of grad": lambda f, q, k, v, mask: per_sample_gradients(f)(q, k, v, mask),
    "grad of vmap": lambda f, q, k, v, mask: grad(lambda q: vmap(f)(q, k, k, mask).sin().sum())(q),
    "vectorized jacobian": lambda f, q, k, v, mask: jacobian(lambda k: f(q[0], k, v, mask[0]), k[0], vectorize=True),
}


@pytest.mark.filterwarnings("ignore:There is a performance drop")  # PyTorch's own has no rule for vmap on the CPU
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms(fast_device, name):
    q, k = torch.randn(2, 3, 2, 2, 8, 16, device=fast_device)
    v, mask = torch.randn(2, 2, 8, 16, device=fast_device), torch.rand(3, 8, 8, device=fast_device) > 0.1
    expected = TRANSFORMS[name](F.scaled_dot_product_attention, q.double(), k.double(), v.double(), mask)
    found = TRANSFORMS[name](scaled_dot_product_attention, q, k, v, mask)
    torch.testing.assert_close(found, expected, check_dtype=False)


def test_a_result_of_a_transform_keeps_its_own_gradient(fast_device):
    q = torch.randn(3, 1, 2, 8, 16, device=fast_device, requires_grad=True)
    out, _ = torch.func.vjp(vmap(lambda q: scaled_dot_product_attention(q, q, q)), q)
    expected = F.scaled_dot_product_attention(*[q.double()] * 3)
    torch.testing.assert_close(*(torch.autograd.grad(x.sin().sum(), q) for x in (out, expected)), atol=1e-4, rtol=0)


def test_per_sample_gradients_compile_to_one_graph():
    q, k, v = torch.randn(3, 3, 2, 2, 8, 16)
    arguments, gradients = (q, k, v[0], torch.rand(3, 8, 8) > 0.1), per_sample_gradients(scaled_dot_product_attention)
    compiled = torch.compile(gradients, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(*arguments), gradients(*arguments))


def test_the_flop_counter_counts_what_it_does_for_pytorchs_fused_kernels(fast_device):
    sizes = (2, 4, 9, 64), (2, 2, 7, 64), (2, 2, 7, 32)
    qkv = [torch.randn(size, device=fast_device, dtype=torch.bfloat16, requires_grad=True) for size in sizes]
    ungrouped = (2, 4, 9, 64), (2, 4, 7, 64), (2, 4, 7, 32)
    with flop_counter.FlopCounterMode(display=False) as counter:
        out = scaled_dot_product_attention(*qkv, is_causal=True, enable_gqa=True)
        forward = counter.get_total_flops()
        out.sum().backward()
    assert forward == flop_counter.sdpa_flop_count(*ungrouped)
    assert counter.get_total_flops() - forward == flop_counter.sdpa_backward_flop_count(out.shape, *ungrouped)


def test_dtensors_on_two_ranks(tmp_path):
    program = Path(__file__).with_name("sharded_program.py")
    subprocess.run([sys.executable, program, tmp_path / "rendezvous"], check=True, timeout=120)
