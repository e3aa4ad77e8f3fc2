import itertools

import pytest
import torch

import oracle
import tilewright as tw
from attention_cases import VIEWS, check, kernels_launched, tensors
from tilewright.ops.attention.hopper import config as configs
from tilewright.ops.attention.hopper import launcher

HALVES = [torch.float16, torch.bfloat16]
every_variant = pytest.mark.parametrize(
    ("config", "dtype", "dim", "causal"),
    [
        (config, dtype, dim, causal)
        for config, dtype, dim, causal in itertools.product(configs.ALL, HALVES, configs.DIMS, [False, True])
        if not configs.misfit(config, dim)
    ],
    ids=str,
)


@every_variant
def test_compiles_to_the_intended_code(config, dtype, dim, causal):
    binary = launcher.build(config, dtype, dim, causal)
    assert (binary.resources.spill_bytes, binary.resources.stack_bytes) == (0, 0)
    assert not binary.resources.serialized_wgmma
    assert "warning" not in binary.log
    assert "setmaxnreg ignored" not in binary.log.replace("'", "")
    element = "bf16" if dtype == torch.bfloat16 else "f16"
    for instruction in (f"m64n{config.block_n}k16.f32.{element}", "cp.async.bulk.tensor", "setmaxnreg", "stmatrix"):
        assert instruction in binary.ptx


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"block_m": 100}, "block_m is 100; it must be 128 or 192"),
        ({"block_m": 192}, "registers: three warpgroups"),
        ({"stages": 4}, "shared-memory: it needs"),
    ],
)
def test_a_config_that_cannot_run_says_why(fields, message):
    with pytest.raises(ValueError, match=message):
        launcher.build(tw.HopperAttentionConfig(**fields), torch.float16, 128, causal=False)


@pytest.mark.gpu
@pytest.mark.hopper
class TestOnTheCard:
    @every_variant
    def test_every_variant(self, config, dtype, dim, causal):
        # One tile; many tiles to a block; more keys than queries; rows, and whole tiles, that see no key.
        for shape in [(1, 1, 77, 3, 3), (3, 1000, 1000, 20, 4), (2, 333, 900, 5, 1), (40, 500, 100, 8, 8)]:
            check(*tensors("cuda", dtype, *shape, dim=dim), causal=causal, config=config)

    @pytest.mark.parametrize("dim", configs.DIMS)
    @pytest.mark.parametrize("length", [256, 300, 1200])
    def test_causal_tiles_dealt_in_pairs(self, dim, length):
        heads = 2**17 // length + 2  # more K and V than L2 holds
        check(*tensors("cuda", torch.bfloat16, 1, length, length, heads, heads, dim), causal=True)

    @pytest.mark.parametrize("dtype", HALVES, ids=str)
    @pytest.mark.parametrize("dim", configs.DIMS)
    def test_maxima_that_keep_growing(self, dtype, dim):
        q, k, v = tensors("cuda", dtype, 1, 2048, 2048, dim=dim)
        check(q * 4, k * torch.linspace(4, 0.1, 2048, device="cuda", dtype=dtype)[:, None, None], v, causal=True)

    @pytest.mark.parametrize("layout", ["fused", "heads first", "broadcast"])
    def test_views_take_one_kernel_and_no_copy(self, layout):
        q, k, v = VIEWS[layout](*tensors("cuda", torch.bfloat16, 2, 200, 200))
        assert kernels_launched(lambda: tw.attention(q, k, v, return_lse=True)) == ["hopper_attention"]

    @pytest.mark.parametrize("layout", ["v transposed", "off alignment"])
    def test_views_that_tma_cannot_read(self, layout):
        q, k, v = VIEWS[layout](*tensors("cuda", torch.float16, 2, 40, 40))
        assert kernels_launched(lambda: tw.attention(q, k, v)) == ["cached_attention"]
        check(q, k, v, config=tw.HopperAttentionConfig())

    def test_a_pinned_kernel_is_never_swapped_for_another(self):
        with pytest.raises(ValueError, match=r"pins the Hopper kernel, which takes float16 and bfloat16"):
            tw.attention(*tensors("cuda", torch.float32, 1, 4, 4), config=tw.HopperAttentionConfig())

    def test_no_memory_beyond_the_outputs(self):
        q, k, v = tensors("cuda", torch.bfloat16, 2, 1024, 1024)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        out, lse = tw.attention(q, k, v, return_lse=True)
        assert torch.cuda.max_memory_allocated() - before == out.nbytes + lse.nbytes

    def test_a_chain_of_overlapping_launches_sees_each_result(self, monkeypatch):
        q, k, v = tensors("cuda", torch.bfloat16, 4, 1024, 1024, 16, 16, dim=128)
        monkeypatch.undo()  # poisoning would put a kernel of its own between each two
        chained = stepped = v
        for _ in range(10):
            chained = tw.attention(q, k, chained, causal=True, scale=1.0)
        for _ in range(10):
            stepped = tw.attention(q, k, stepped, causal=True, scale=1.0)
            torch.cuda.synchronize()
        assert torch.equal(chained, stepped)

    def test_past_2_to_the_31_elements(self):
        q, k, v = tensors("cuda", torch.bfloat16, 2**13 + 1, 128, 8, heads=16, kv_heads=1, dim=128)
        oracle.assert_accurate(tw.attention(q, k, v)[-1:], oracle.attention, q[-1:], k[-1:], v[-1:])
