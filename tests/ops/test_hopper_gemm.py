import pytest
import torch

import oracle
import tilewright as tw
from tilewright.ops.linear import dispatch
from tilewright.ops.linear.epilogue import Norm, Residual, Rotation, SwiGlu
from tilewright.ops.linear.hopper import gemm
from tilewright.ops.linear.weight import Weight
from tilewright.runtime.tuning.tunable import Winner

pytestmark = [pytest.mark.gpu, pytest.mark.hopper]


def floats(*shapes, dtype=torch.bfloat16):
    return [torch.randn(shape, device="cuda", dtype=dtype) / 4 for shape in shapes]


def stored(data, format):
    return tw.quantize(data, format) if format else data


def default_for(x, weight):
    config = tw.explain(tw.linear, x, weight).config
    assert isinstance(config, gemm.HopperGemm)
    return config


def check(result, naive, x, weight, *others):
    exact, own = (weight if torch.is_tensor(weight) else weight.dequantize(dtype) for dtype in (torch.float64, x.dtype))
    oracle.assert_within_twice(result, naive(*oracle.widened([x, exact, *others])), naive(x, own, *others))


@pytest.mark.parametrize(("format", "tokens"), [(None, 5), (None, 50), ("int4", 11), ("fp8-block", 100)])
def test_every_config_on_ragged_tiles_in_several_rounds(format, tokens):
    x, data, bias = floats((tokens, 1312), (9001, 1312), (9001,))
    weight = Weight(stored(data, format), bias)
    for config in gemm.candidates(gemm.GemmCall.of(x, weight)):
        check(result := config.launch(x, weight), oracle.linear, x, weight.data, bias)
        assert all(torch.equal(result, config.launch(x, weight)) for _ in range(50))  # a race would be rare


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("format", [None, "fp8", "fp8-block", "int8", "int4", "mxfp4"])
def test_each_format_with_a_residual(dtype, format):
    x, data, residual = floats((24, 2048), (520, 2048), (24, 520), dtype=dtype)
    weight = stored(data, format)
    (chained := Weight(weight)).precede(Weight(data[1:]))  # whose bytes end in the middle of a prefetch
    result = default_for(x, weight).launch(x, chained, then=Residual(residual))
    check(result, lambda x, data, residual: residual + oracle.linear(x, data), x, weight, residual)


@pytest.mark.parametrize(("format", "tokens"), [(None, 3), ("fp8", 1), ("int4", 13)])
def test_the_norm_and_swiglu(format, tokens):
    def naive(x, data, scale):
        return oracle.swiglu(*oracle.linear(oracle.rms_norm(x, scale), data).chunk(2, -1))

    x, data, scale = floats((tokens, 896), (2 * 4872, 896), (896,))
    weight = stored(data, format)
    result = default_for(x, weight).launch(x, Weight(weight), norm=Norm(scale, 1e-6), then=SwiGlu())
    check(result, naive, x, weight, scale)


@pytest.mark.parametrize(("dim", "tokens"), [(16, 4), (64, 7), (128, 61), (256, 20)])
def test_rotating_and_caching(dim, tokens):
    def naive(x, data, *tables):
        heads = oracle.linear(x, data).unflatten(1, (7, dim))
        return torch.cat([oracle.rope(heads[:, :5], *tables), heads[:, 5:]], 1).flatten(1)

    x, data, angles = floats((tokens, 512), (7 * dim, 512), (90, dim // 2))
    positions, slots = (torch.randperm(64, device="cuda")[:tokens].int() for _ in range(2))
    tables, caches = (angles.float().cos(), angles.float().sin(), positions), x.new_zeros(2, 4, 16, 2, dim)
    q = default_for(x, data).launch(x, Weight(data), then=Rotation(*tables, slots, *caches))
    by_slot = caches.view(2, 64, 2 * dim)
    check(torch.cat([q, *by_slot[:, slots]], 1), naive, x, data, *tables)
    assert not by_slot.index_fill(1, slots.long(), 0).any()


@pytest.mark.parametrize("format", ["fp8", "int4"])
def test_an_fp8_cache_takes_the_rounded_keys_and_values(format):
    x, data, angles = floats((6, 512), (4 * 128, 512), (90, 64))
    weight, places = tw.quantize(data, format), torch.arange(6, device="cuda").int()
    plain = x.new_zeros(2, 1, 16, 1, 128)
    for caches in (plain, rounded := plain.to(torch.float8_e4m3fn)):
        rotation = Rotation(angles.float().cos(), angles.float().sin(), places, places, *caches, None, 0.5, 0.001)
        default_for(x, weight).launch(x, Weight(weight), then=rotation)
    for written, exact, scale in zip(rounded.float(), plain.float(), (0.5, 0.001), strict=True):
        torch.testing.assert_close(written, (exact / scale).clamp(-448, 448), rtol=2**-4 + 2**-7, atol=2**-9)


def test_a_weight_that_the_previous_kernel_writes_is_waited_for():
    x, first, second = floats((8, 4096), (64, 4096), (4096, 4096))
    for _ in range(20):
        result = tw.linear(x, weight := tw.linear(first, second))
        assert torch.equal(result, tw.linear(x, weight.clone()))


def test_a_winner_yields_to_tensors_that_it_cannot_take(monkeypatch):
    wide, data = floats((8, 520), (256, 512))
    aligned, shifted, winner = wide[:, :512], wide[:, 1:513], gemm.HopperGemm(128, 2, 2)
    monkeypatch.setattr(dispatch.launch, "_winner", lambda call: Winner(winner, None))
    check(tw.linear(shifted, data), oracle.linear, shifted, data)
    assert dispatch.launch.choose(dispatch.LinearCall.of(aligned, data, None)) == winner
