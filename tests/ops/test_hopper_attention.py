import itertools
import sys

import pytest
import torch

import oracle
import tilewright as tw
from attention_cases import VIEWS, check, kernels_launched, tensors
from tilewright.ops.attention.call import AttentionCall, Variant
from tilewright.ops.attention.hopper import config as configs
from tilewright.ops.attention.hopper import forward as hopper
from tilewright.ops.attention.hopper.config import DIMS, Layout

HALVES = [torch.float16, torch.bfloat16]


def code_of(**options):
    q = torch.empty(1, 1024, 2, 8, dtype=torch.float16)
    return Variant.of(AttentionCall(q, q, q).with_options(options)).code


OPTIONS = {
    "window, softcap": {"causal": True, "windowed": True, "code": code_of(softcap=2.0)},
    "pages, sinks": {"causal": True, "ragged": True, "page_size": 16, "sinks": True},
    "split": {"causal": True, "split": True},
    "ALiBi, mask": {"code": code_of(alibi_slopes=torch.ones(2), mask=torch.ones(1024, 1024) > 0), "sparse": True},
    "dropout": {"causal": True, "dropout": True},
}


def layouts():
    """Every pair of tile sizes at every dim that it fits, taking turns at the rest."""
    rest = itertools.cycle(itertools.product(HALVES, [False, True]))
    stages = itertools.cycle(configs.CHOICES["stages"])
    for dim, block_m, block_n in itertools.product(DIMS, configs.CHOICES["block_m"], configs.CHOICES["block_n"]):
        dtype, causal = next(rest)
        wanted = (tw.HopperAttentionConfig(block_m=block_m, block_n=block_n, stages=n) for n in (next(stages), 2))
        fitting = (Layout(config, Variant(dtype, dim, dim, causal)) for config in wanted)
        yield from itertools.islice((layout for layout in fitting if not layout.misfit()), 1)
        if block_n == 128:
            next(rest)


def label(layout):
    return "-".join(map(str, [*vars(layout.config).values(), *list(vars(layout.variant).values())[:4]]))


def assert_compiles_cleanly(layout):
    binary = hopper.build(layout)
    assert (binary.resources.spill_bytes, binary.resources.stack_bytes) == (0, 0)
    assert not binary.resources.serialized_wgmma
    assert "warning" not in binary.log
    assert "setmaxnreg ignored" not in binary.log.replace("'", "")
    element = "bf16" if layout.variant.dtype == torch.bfloat16 else "f16"
    assert f"m64n{layout.config.block_n}k16.f32.{element}" in binary.ptx
    assert "cp.async.bulk.tensor" in binary.ptx


def test_the_commonest_default_compiles_to_the_intended_code():
    assert_compiles_cleanly(Layout(tw.HopperAttentionConfig(), Variant(torch.bfloat16, 128, 128, causal=True)))


@pytest.mark.targets
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("dim", DIMS)
def test_so_do_the_others(dim, causal):
    variant = Variant(torch.bfloat16, dim, dim, causal)
    assert_compiles_cleanly(Layout(hopper.config_for(variant, block_m=192 if dim == 64 else 128), variant))


@pytest.mark.targets
@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
@pytest.mark.parametrize(("dim", "block_m"), [(64, 64), (128, 128), (256, 128)])
def test_so_do_they_with_options(dim, block_m, options):
    variant = Variant(torch.float16, dim, dim, **options)
    assert_compiles_cleanly(Layout(hopper.config_for(variant, block_m), variant))


@pytest.mark.targets
def test_a_long_function_is_not_written_out_for_every_score():
    code = code_of(score_mod=lambda s, b, h, i, j: s.sin() ** (i % (j + 1)))
    binary = hopper.build(Layout(tw.HopperAttentionConfig(), Variant(torch.float16, 64, 64, code=code)))
    assert len(binary.cubin) < 300_000


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"block_m": 100}, "block_m is 100; it must be 64 or 128 or 192"),
        ({"block_m": 192}, "registers: its accumulators"),
        ({"stages": 4}, "shared-memory: it needs"),
    ],
)
def test_a_config_that_cannot_run_says_why(fields, message):
    with pytest.raises(ValueError, match=message):
        hopper.build(Layout(tw.HopperAttentionConfig(**fields), Variant(torch.float16, 128, 128)))


@pytest.mark.gpu
@pytest.mark.hopper
class TestOnTheCard:
    @pytest.mark.parametrize("layout", list(layouts()), ids=label)
    def test_every_shape_of_tile(self, layout):
        variant = layout.variant
        # One tile; many tiles to a block; more keys than queries; rows, and whole tiles, that see no key.
        for shape in [(1, 1, 77, 3, 3), (3, 1000, 1000, 20, 4), (2, 333, 900, 5, 1), (40, 500, 100, 8, 8)]:
            q, k, v = tensors("cuda", variant.dtype, *shape, dim=variant.qk_dim)
            check(q, k, v, causal=variant.causal, config=layout.config)

    def test_a_reader_follows_a_first_call_through_six_files(self):
        q, paths, attention = torch.ones(1, 237, 3, 128, device="cuda", dtype=torch.bfloat16), set(), tw.attention
        attention(q[:, :200], q, q)  # which imports the others
        sys.setprofile(lambda frame, *_: paths.add(frame.f_code.co_filename))
        try:
            attention(q, q, q)
        finally:
            sys.setprofile(None)
        own = {path.partition("ops/attention/")[2] for path in paths} - {""}
        assert "hopper/forward.py" in own
        assert len(own) <= 6, own

    def test_graphs_replayed_side_by_side_each_deal_their_own_tiles(self):
        q, k, v = tensors("cuda", torch.bfloat16, 4, 1024, 1024, 16, 16)
        expected = tw.attention(q, k, v, causal=True)
        graphs, outputs = [torch.cuda.CUDAGraph() for _ in range(2)], []
        with tw.reserve_sms(100):  # so that both fit the card at once
            for graph in graphs:
                with torch.cuda.graph(graph):
                    outputs.append(tw.attention(q, k, v, causal=True))
        streams = [torch.cuda.Stream() for _ in graphs]
        for graph, stream in list(zip(graphs, streams, strict=True)) * 5:
            with torch.cuda.stream(stream):
                graph.replay()
        torch.cuda.synchronize()
        assert all(torch.equal(out, expected) for out in outputs)

    @pytest.mark.parametrize("dtype", HALVES, ids=str)
    @pytest.mark.parametrize("dim", [64, 128])
    def test_maxima_that_keep_growing(self, dtype, dim):
        q, k, v = tensors("cuda", dtype, 1, 2048, 2048, dim=dim)
        check(q * 4, k * torch.linspace(4, 0.1, 2048, device="cuda", dtype=dtype)[:, None, None], v, causal=True)

    @pytest.mark.parametrize("dtype", HALVES, ids=str)
    @pytest.mark.parametrize("jump", [5, 10, 11, 22, 23, 90, 5000])
    @pytest.mark.parametrize("key", [3, 200, 470])
    def test_one_score_far_above_all_before_it(self, dtype, jump, key):
        q, k, v = tensors("cuda", dtype, 1, 100, 500)
        q[..., 0], k[..., 0] = 8, 0
        k[:, key, :, 0] = jump
        check(q, k, v)

    def test_a_tensor_at_the_start_of_its_own_mapping(self):
        torch.cuda.empty_cache()
        q, k, v = tensors("cuda", torch.bfloat16, 16, 1030, 1030, 16, 16)
        out = tw.attention(q, k, v, config=tw.HopperAttentionConfig(block_m=192))
        oracle.assert_accurate(out[:1], oracle.attention, q[:1], k[:1], v[:1])

    @pytest.mark.parametrize("layout", ["fused", "heads first", "broadcast"])
    def test_views_take_one_kernel_and_no_copy(self, layout):
        q, k, v = VIEWS[layout](*tensors("cuda", torch.bfloat16, 2, 200, 200))
        assert kernels_launched(lambda: tw.attention(q, k, v, return_lse=True)) == ["hopper_attention"]

    @pytest.mark.parametrize("layout", ["v transposed", "off alignment"])
    def test_views_that_tma_cannot_read(self, layout):
        q, k, v = VIEWS[layout](*tensors("cuda", torch.float16, 2, 40, 40))
        assert kernels_launched(lambda: tw.attention(q, k, v)) == ["general_attention"]
        check(q, k, v, config=tw.HopperAttentionConfig())

    def test_a_pinned_kernel_is_never_swapped_for_another(self):
        with pytest.raises(ValueError, match=r"pins the hopper kernel, which takes float16 and bfloat16"):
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
