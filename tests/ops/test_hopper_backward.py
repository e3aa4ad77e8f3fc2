import random

import pytest
import torch

import tilewright as tw
from attention_cases import VIEWS, check_gradients, integers, kernels_launched, tensors
from tilewright.ops.attention.backward import launcher as general
from tilewright.ops.attention.hopper_backward import plan
from tilewright.ops.attention.variant import Variant

every_dim = pytest.mark.parametrize("dim", [64, 128])


@every_dim
@pytest.mark.parametrize("options", [{}, {"causal": True, "windowed": True, "ragged": True}], ids=["plain", "all"])
def test_compiles_to_the_intended_code(dim, options):
    binary = plan.build(Variant(torch.bfloat16, dim, dim, **options))
    assert (binary.resources.spill_bytes, binary.resources.stack_bytes) == (0, 0)
    assert not binary.resources.serialized_wgmma
    assert "warning" not in binary.log
    for instruction in ("wgmma.mma_async", "cp.async.bulk.tensor", "cp.reduce.async.bulk"):
        assert instruction in binary.ptx


@pytest.mark.gpu
@pytest.mark.hopper
class TestOnTheCard:
    @pytest.fixture(autouse=True)
    def _nothing_falls_to_the_general_kernel(self, monkeypatch):
        monkeypatch.setattr(general, "run", lambda *_, **__: pytest.fail("the Hopper kernel refused the call"))

    @every_dim
    @pytest.mark.parametrize("causal", [False, True])
    @pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
    def test_matches_the_oracle(self, dtype, causal, dim):
        # Part of one step; grouped heads and more keys; rows that see no key; more blocks than the card has SMs.
        for shape in [(1, 20, 77, 3, 3), (2, 333, 500, 6, 2), (2, 400, 100, 2, 1), (3, 640, 640, 12, 12)]:
            check_gradients(*tensors("cuda", dtype, *shape, dim=dim), causal=causal, return_lse=shape[0] == 2)

    @every_dim
    def test_random_windows(self, dim):
        draw = random.Random(dim)
        for _ in range(12):
            q, k, v = tensors("cuda", torch.bfloat16, 1, draw.randint(17, 500), draw.randint(1, 500), 2, 1, dim)
            check_gradients(q, k, v, window=(draw.randint(0, 300), draw.randint(0, 300)))

    @every_dim
    @pytest.mark.parametrize("causal", [False, True])
    def test_packed_sequences(self, causal, dim):
        bounds = [0, 130, 130, 131, 400, 464, 500], [0, 130, 139, 339, 339, 595, 612]
        check_gradients(*tensors("cuda", torch.bfloat16, 1, 530, 700, 4, 2, dim), bounds, causal=causal)

    def test_packed_sequences_with_a_window_on_the_left_only(self):
        q, k, v = tensors("cuda", torch.bfloat16, 1, 500, 500, dim=128)
        check_gradients(q, k, v, ([0, 300, 500],) * 2, window=(70, None), return_lse=True)

    def test_wide_bounds_whose_first_is_not_0(self):
        qkv = [x[0].requires_grad_() for x in tensors("cuda", torch.bfloat16, 1, 100, 100)]
        sound, wrong = integers([0, 60, 100], "cuda"), torch.tensor([5, 60, 100], device="cuda")
        outs = (tw.attention_varlen(*qkv, bounds, bounds) for bounds in (sound, wrong))
        assert all(map(torch.equal, *(torch.autograd.grad(out, qkv, out.detach()) for out in outs)))

    def test_memory_is_linear_in_the_length(self):
        qkv = [x.requires_grad_() for x in tensors("cuda", torch.bfloat16, 1, 2**16, 2**16, dim=128)]
        out = tw.attention(*qkv, causal=True)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        torch.autograd.grad(out, qkv, out.detach())
        assert torch.cuda.max_memory_allocated() - before < 6 * out.nbytes  # three gradients, and dq in float32

    @pytest.mark.parametrize("layout", ["fused", "broadcast"])
    def test_views(self, layout):
        check_gradients(*VIEWS[layout](*tensors("cuda", torch.bfloat16, 2, 200, 200)))

    @pytest.mark.parametrize(("dim", "v_dim"), [(40, 56), (96, 64)])
    def test_smaller_dims(self, dim, v_dim):
        check_gradients(*tensors("cuda", torch.bfloat16, 2, 150, 200, dim=dim, v_dim=v_dim), causal=True)

    def test_scores_far_below_those_of_the_keys_that_do_not_exist(self):
        q, k, v = tensors("cuda", torch.float16, 1, 100, 100)
        q[..., 0], k[..., 0] = 16, -16
        check_gradients(q, k, v)

    def test_it_takes_views_as_they_lie_and_any_gradient(self):
        q, k, v = (x.requires_grad_() for x in VIEWS["heads first"](*tensors("cuda", torch.bfloat16, 2, 200, 200)))
        check_gradients(q, k, v)
        out = tw.attention(q, k, v)
        assert "hopper_attention_backward" in kernels_launched(out.sum().backward)
        assert torch.equal(v.grad, torch.autograd.grad(tw.attention(q, k, v), v, torch.ones_like(out))[0])

    def test_a_nan_stays_in_its_sequence(self):
        q, k, v = (x[0] for x in tensors("cuda", torch.bfloat16, 1, 200, 200))
        for x in (q, k, v):
            x[:30] = x[80:] = torch.nan
            x.requires_grad_()
        bounds = integers([0, 30, 80, 200], "cuda")
        out = tw.attention_varlen(q, k, v, bounds, bounds)
        assert all(d[30:80].isfinite().all() for d in torch.autograd.grad(out, (q, k, v), out.detach()))
