import pytest
import torch

import oracle
import tilewright as tw
import tiny_models
from tilewright.ops.linear import dispatch
from tilewright.ops.linear.epilogue import Norm, Residual, Rotation, SwiGlu
from tilewright.ops.linear.weight import Weight
from tilewright.ops.linear.wide import gemm
from tilewright.ops.linear.wide.gemm import WideCall, WideGemm

pytestmark = [pytest.mark.gpu, pytest.mark.hopper]


def floats(*shapes, dtype=torch.bfloat16):
    return [torch.randn(shape, device="cuda", dtype=dtype) / 4 for shape in shapes]


def run(config, x, data, bias, then):
    """Into memory that held NaNs."""
    call = WideCall.of(x, data, bias, then)
    assert gemm.refusal(call) is None
    gemm.run(call, config).fill_(torch.nan)
    return gemm.run(call, config)


def check(result, naive, *inputs):
    oracle.assert_within_twice(result, naive(*oracle.widened(inputs)), naive(*inputs))


@pytest.mark.parametrize(
    ("config", "tokens", "features"),
    [
        (WideGemm(256, 2, 1), 2309, 4104),
        (WideGemm(96, 1, 1), 65, 50_008),
        (WideGemm(128, 1, 2), 127, 136),
        (WideGemm(256, 1, 3), 201, 4104),
        (WideGemm(192, 1, 4), 130, 72),
        (WideGemm(160, 1, 1), 150, 50_008),
        (WideGemm(224, 1, 1), 224, 50_008),
        (WideGemm(80, 1, 1), 160, 4104),
        (WideGemm(80, 1, 3), 153, 136),
        (WideGemm(112, 1, 2), 223, 4104),
        (WideGemm(112, 1, 4), 200, 72),
    ],
    ids=str,
)
def test_ragged_tiles_with_a_bias_and_a_residual(config, tokens, features):
    wide, data, bias, residual = floats((tokens, 1400), (features, 1320), (features,), (tokens, features))
    x = wide[:, 8:1328]
    result = run(config, x, data, bias, Residual(residual))
    check(result, lambda x, data, bias, residual: residual + oracle.linear(x, data, bias), x, data, bias, residual)
    call = WideCall.of(x, data, bias, Residual(residual))
    assert all(torch.equal(result, gemm.run(call, config)) for _ in range(50))  # a race would be rare


def test_outliers_that_cancel_across_blocks_lose_nothing():
    x, data, bias, residual = floats((127, 1320), (136, 1320), (136,), (127, 136))
    x[:, 0], x[:, -1], data[:, -1] = 1000, -1000, data[:, 0]
    truth = residual + oracle.linear(x.double(), data.double(), bias.double())
    result = run(WideGemm(128, 1, 2), x, data, bias, Residual(residual))
    oracle.assert_within_twice(result, truth, truth.to(x.dtype))


def test_a_strided_residual_is_refused():
    x, data, wide = floats((100, 64), (128, 64), (100, 256))
    assert "strides" in gemm.refusal(WideCall.of(x, data, None, Residual(wide[:, :128])))


@pytest.mark.parametrize(
    ("config", "gate", "dtype"),
    [
        (WideGemm(256, 2, 1), SwiGlu(), torch.bfloat16),
        (WideGemm(192, 1, 1), SwiGlu(gelu=True), torch.float16),
        (WideGemm(128, 1, 2), SwiGlu(limit=1.0), torch.bfloat16),
    ],
    ids=str,
)
def test_each_gate(config, gate, dtype):
    def naive(x, data):
        return oracle.gated(oracle.linear(x, data), "gelu" if gate.gelu else "silu", gate.limit)

    x, data = floats((700, 64 if gate.gelu else 896), (2 * 4872, 64 if gate.gelu else 896), dtype=dtype)
    check(run(config, x, data, None, gate), naive, x, data)


def rotation_of(tokens, dim, kv_heads, **more):
    angles, caches = floats((3000, dim // 2))[0].float() * 9, torch.zeros(2, 200, 16, kv_heads, dim, device="cuda")
    positions, slots = (torch.randperm(3000, device="cuda")[:tokens].int() for _ in range(2))
    return Rotation(angles.cos(), angles.sin(), positions, slots, *caches.bfloat16(), **more)


@pytest.mark.parametrize(
    ("config", "tokens", "dim", "normed"),
    [
        (WideGemm(256, 2, 1), 2900, 128, True),
        (WideGemm(256, 2, 1), 2900, 96, False),
        (WideGemm(256, 1, 2), 250, 64, True),
        (WideGemm(96, 1, 3), 70, 256, False),
        (WideGemm(80, 1, 1), 155, 128, True),
        (WideGemm(112, 1, 2), 224, 128, False),
    ],
    ids=str,
)
def test_rotating_and_caching(config, tokens, dim, normed):
    def naive(x, data, bias, q_norm, k_norm, *tables):
        q, k, v = oracle.linear(x, data, bias).unflatten(1, (-1, dim)).split([9, 3, 3], 1)
        if normed:
            q, k = oracle.rms_norm(q, q_norm), oracle.rms_norm(k, k_norm)
        return torch.cat([oracle.rope(torch.cat([q, k], 1), *tables), v], 1).flatten(1)

    x, data, bias, *norms = floats((tokens, 512), (15 * dim, 512), (15 * dim,), (dim,), (dim,))
    rotation = rotation_of(tokens, dim, 3, head_norms=tuple(Norm(norm, 1e-6) for norm in norms) if normed else None)
    q = run(config, x, data, bias, rotation)
    by_slot = torch.stack([rotation.k_cache, rotation.v_cache]).view(2, 3200, -1)
    check(torch.cat([q, *by_slot[:, rotation.slots]], 1), naive, x, data, bias, *norms, *rotation[:3])
    assert not by_slot.index_fill(1, rotation.slots.long(), 0).any()


def test_an_fp8_cache_takes_the_rounded_keys_and_values_and_a_spare_row_writes_none():
    x, data = floats((100, 512), (4 * 128, 512))
    plain = rotation_of(100, 128, 1, k_scale=0.5, v_scale=0.001)
    plain.slots[::2] = -1
    k, v = torch.zeros(2, *plain.k_cache.shape, device="cuda").to(torch.float8_e4m3fn)
    for rotation in (plain, plain._replace(k_cache=k, v_cache=v)):
        dispatch.fused_linear(x, Weight(data), then=rotation)
    for written, exact, scale in ((k, plain.k_cache, 0.5), (v, plain.v_cache, 0.001)):
        assert exact.any(-1).sum() == 50
        expected = (exact.float() / scale).clamp(-448, 448)
        torch.testing.assert_close(written.float(), expected, rtol=2**-4 + 2**-7, atol=2**-9)


@pytest.mark.parametrize("format", [None, "int4"])
@pytest.mark.parametrize("tokens", [65, 129, 192, 210, 257, 4096])
def test_a_decoder_s_projection_of_any_size(tokens, format):
    def naive(x, data, scale):
        return oracle.gated(oracle.linear(oracle.rms_norm(x, scale), data))

    x, data, scale = floats((tokens, 2048), (4096, 2048), (2048,))
    weight = tw.quantize(data, format) if format else data
    result = dispatch.fused_linear(x, Weight(weight), before=Norm(scale, 1e-6), then=SwiGlu())
    exact, own = (weight.dequantize(dtype) if format else data.to(dtype) for dtype in (torch.float64, x.dtype))
    oracle.assert_within_twice(result, naive(x.double(), exact, scale.double()), naive(x, own, scale))


@pytest.fixture
def passes(monkeypatch):
    """The norms of many tokens that took a kernel of their own."""
    norms, prologue = [], dispatch._prologue

    def noted(x, before):
        if before is not None and len(x) >= gemm.FEWEST_TOKENS:
            norms.append(before)
        return prologue(x, before)

    monkeypatch.setattr(dispatch, "_prologue", noted)
    return norms


@pytest.mark.parametrize("kind", ["plain", "gated", "rotated"])
@pytest.mark.parametrize(("tokens", "hidden"), [(65, 72), (200, 1352), (256, 4096), (150, 17_032), (257, 2120)])
def test_the_norm_between_two_projections_takes_a_pass_only_in_prefill(tokens, hidden, kind, passes):
    def naive(total, scale, data, *tables):
        out = oracle.linear(oracle.rms_norm(total, scale, 1e-3), data)
        if kind == "rotated":
            return oracle.rope(out.unflatten(1, (-1, 128))[:, :30], *tables).flatten(1)
        return oracle.gated(out) if kind == "gated" else out

    x, first, residual, scale, second = floats(
        (tokens, 1536), (hidden, 1536), (tokens, hidden), (hidden,), (4096, hidden)
    )
    sizes = torch.logspace(-3, 3, tokens, device="cuda", dtype=x.dtype)[:, None]  # eps counts for the first rows
    x, residual, norm = x * sizes, residual * sizes, Norm(scale, 1e-3)
    rotation = rotation_of(tokens, 128, 1)
    then = {"plain": None, "gated": SwiGlu(), "rotated": rotation}[kind]
    total = dispatch.fused_linear(x, Weight(first), then=Residual(residual.clone(), norm))
    check(total, lambda x, first, residual: residual + oracle.linear(x, first), x, first, residual)
    check(
        dispatch.fused_linear(total, Weight(second), before=norm, then=then), naive, total, scale, second, *rotation[:3]
    )
    assert norm.begun is None
    assert len(passes) == (tokens > 256)


def test_unpacked_weights_share_a_norm_too(passes):
    def naive(total, scale, data):
        return oracle.gated(oracle.linear(oracle.rms_norm(total, scale), data))

    x, data, residual, scale = floats((200, 1024), (1024, 1024), (200, 1024), (1024,))
    packed, norm = tw.quantize(data, "int4"), Norm(scale, 1e-6)
    total = dispatch.fused_linear(x, Weight(packed), then=Residual(residual, norm))
    result = dispatch.fused_linear(total, Weight(packed), before=norm, then=SwiGlu())
    truth = naive(total.double(), scale.double(), packed.dequantize(torch.float64))
    oracle.assert_within_twice(result, truth, naive(total, scale, packed.dequantize(x.dtype)))
    assert not passes


@pytest.mark.parametrize("obstacle", ["other tokens", "bias", "float16", "float32 norm"])
def test_a_norm_takes_its_pass_where_it_could_not_be_shared(obstacle, passes):
    def naive(total, scale, data, bias):
        return oracle.linear(oracle.rms_norm(total, scale), data, bias)

    dtype = torch.float16 if obstacle == "float16" else torch.bfloat16
    x, data, residual, scale, bias = floats((100, 256), (256, 256), (100, 256), (256,), (256,), dtype=dtype)
    residual[:, 0], scale[0] = 30_000, 8  # whose product float16 cannot hold
    norm, bias = Norm(scale.float() if "32" in obstacle else scale, 1e-6), bias if obstacle == "bias" else None
    total = dispatch.fused_linear(x, Weight(data), then=Residual(residual, norm))
    total = total.flip(1) if obstacle == "other tokens" else total
    check(dispatch.fused_linear(total, Weight(data, bias), before=norm), naive, total, scale, data, bias)
    assert passes == [norm]


@pytest.mark.parametrize(("family", "with_passes"), [("llama", [0]), ("qwen3", [0]), ("qwen2", [0, 2, 4])])
def test_a_decoder_shares_its_norms_between_projections(tmp_path, family, with_passes, passes):
    model, tokens = tiny_models.save(tmp_path, family=family, num_hidden_layers=3), [*range(150)]
    for parameter in model.parameters():  # but not the rotary frequencies
        parameter.data = parameter.data.bfloat16()
    with tw.LLM(tmp_path, device="cuda", dtype="bfloat16", cache_tokens=1024) as llm:
        logits = tiny_models.logits_along(llm, tokens, 140)
        layers = llm._loop.model.decoder.layers[:-1]  # the last is given only the tokens whose logits are wanted
        assert [place for place, layer in enumerate(layers) if layer._norm in passes] == with_passes
    naive = tiny_models.their_logits(model, tokens, 140)
    oracle.assert_within_twice(logits, tiny_models.their_logits(model.double(), tokens, 140), naive)
