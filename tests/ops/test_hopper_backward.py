import random

import pytest
import torch

import tilewright as tw
from attention_cases import VIEWS, assert_reported, check_gradients, integers, kernels_launched, tensors
from tilewright.ops.attention.call import Variant
from tilewright.ops.attention.general import launcher as general
from tilewright.ops.attention.hopper.backward import Layout

DIMS = [(64, 64), (72, 72), (96, 96), (128, 128), (192, 128), (192, 192), (256, 256)]
every_dim = pytest.mark.parametrize(("dim", "v_dim"), DIMS)
either_order = pytest.mark.parametrize("deterministic", [False, True])


@pytest.mark.parametrize(
    ("dim", "v_dim"), [dims if dims == (128, 128) else pytest.param(*dims, marks=pytest.mark.targets) for dims in DIMS]
)
def test_compiles_to_the_intended_code(dim, v_dim):
    binaries = Layout.of(Variant(torch.bfloat16, dim, v_dim, causal=True), in_turn=False).build()
    for binary in binaries:
        assert (binary.resources.spill_bytes, binary.resources.stack_bytes) == (0, 0)
        assert not binary.resources.serialized_wgmma
        assert "warning" not in binary.log
    assert all(instruction in binaries[1].ptx for instruction in ("wgmma.mma_async", "cp.async.bulk.tensor"))


@pytest.mark.gpu
@pytest.mark.hopper
class TestOnTheCard:
    @pytest.fixture(autouse=True)
    def _nothing_falls_to_the_general_kernel(self, monkeypatch):
        monkeypatch.setattr(general, "prepare_backward", lambda *_: pytest.fail("the Hopper kernel refused the call"))

    @every_dim
    @either_order
    @pytest.mark.parametrize(("causal", "dtype"), [(False, torch.float16), (True, torch.bfloat16)], ids=str)
    def test_matches_the_oracle(self, dtype, causal, deterministic, dim, v_dim):
        # Part of one step; grouped heads and more keys; rows that see no key; more tiles than the card has SMs.
        for shape in [(1, 20, 77, 3, 3), (2, 333, 500, 6, 2), (2, 400, 100, 2, 1), (9, 640, 640, 12, 6)]:
            qkv = tensors("cuda", dtype, *shape, dim=dim, v_dim=v_dim)
            check_gradients(*qkv, causal=causal, deterministic=deterministic, return_lse=shape[0] == 2)

    @every_dim
    def test_random_windows(self, dim, v_dim):
        draw = random.Random(dim)
        for _ in range(12):
            q, k, v = tensors("cuda", torch.bfloat16, 1, draw.randint(17, 500), draw.randint(1, 500), 2, 1, dim, v_dim)
            check_gradients(q, k, v, window=(draw.randint(0, 300), draw.randint(0, 300)), deterministic=dim % 64 == 0)

    @every_dim
    @pytest.mark.parametrize("deterministic", [False, True])
    def test_packed_sequences_with_dropout_and_sinks(self, deterministic, dim, v_dim):
        bounds = [9, 130, 130, 131, 400, 464, 500], [0, 130, 139, 339, 339, 595, 612]
        qkv, sinks = tensors("cuda", torch.bfloat16, 1, 530, 700, 4, 2, dim, v_dim), torch.randn(4, device="cuda")
        check_gradients(*qkv, bounds, causal=deterministic, deterministic=deterministic, dropout=0.2, sinks=sinks)

    @every_dim
    def test_deterministic_to_the_bit_over_100_runs(self, dim, v_dim):
        qkv = [x.requires_grad_() for x in tensors("cuda", torch.bfloat16, 2, 2048, 2048, 16, 4, dim, v_dim)]
        out = tw.attention(*qkv, causal=True, deterministic=True)
        runs = (torch.autograd.grad(out, qkv, out.detach(), retain_graph=True) for _ in range(100))
        first = next(runs)
        assert all(all(map(torch.equal, first, run)) for run in runs)

    def test_in_turn_with_many_tiles_to_a_head(self):
        """Their short ones are dealt apart from their long ones."""
        q, k, v = tensors("cuda", torch.bfloat16, 1, 1300, 1400, 3, 3)
        check_gradients(q, k, v, causal=True, deterministic=True)

    def test_packed_sequences_with_a_window_on_the_left_only(self):
        q, k, v = tensors("cuda", torch.bfloat16, 1, 500, 500, dim=128)
        check_gradients(q, k, v, ([0, 300, 500],) * 2, window=(70, None), return_lse=True)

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

    def test_bounds_that_fall_are_reported_and_stall_nothing(self):
        q = tensors("cuda", torch.bfloat16, 1, 500, 500)[0][0].requires_grad_()
        bounds = integers([0, 100, 400, 500], "cuda")
        out = tw.attention_varlen(q, q, q, bounds, bounds, deterministic=True)
        bounds.data.copy_(bounds[[0, 2, 1, 3]])  # only now, or the forward pass would report them first
        torch.autograd.grad(out, q, out.detach())[0].cpu()
        assert_reported(q.detach())
