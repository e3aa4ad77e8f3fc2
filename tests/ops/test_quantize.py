import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tilewright as tw
from tilewright.ops.linear.quantized import pack, unpack
from tilewright.ops.linear.rounding import round_to_nearest

FORMATS = ["fp8", "fp8-block", "int8", "int4", "mxfp4"]
# Half the widest gap between two codes, as a share of the largest element under the scale.
WORST_ERROR = {"fp8": 16 / 448, "fp8-block": 16 / 448, "int8": 0.5 / 127, "int4": 1.01 / 15, "mxfp4": 1 / 5}
each_format = pytest.mark.parametrize("format", FORMATS)


def test_four_bit_codes_lie_in_the_order_of_a_fragment():
    codes = torch.randint(16, (3, 64), dtype=torch.uint8)
    words = pack(codes).view(torch.int32).view(3, 2, 4)
    for column in range(64):
        run, p, c, e = column // 32, column % 32 // 8, column % 8 // 2, column % 2
        assert torch.equal(words[:, run, c] >> 4 * (p + 4 * e) & 15, codes[:, column].int())
    assert torch.equal(unpack(pack(codes)), codes.short())


@each_format
@given(st.sampled_from([(), (2,)]), st.integers(1, 300), st.integers(1, 300), st.sampled_from([1e-20, 1.0, 1e20]))
def test_every_element_goes_to_a_near_code(format, experts, features, width, size):
    weight = torch.randn(*experts, features, width) * size
    quantized = tw.quantize(weight, format)
    assert (quantized.shape, quantized.format) == (weight.shape, format)
    errors = quantized.dequantize(torch.float64) - weight
    for rows in torch.arange(features).split(quantized.block_rows):
        for error, group in zip(
            *(x[..., rows, :].split(quantized.group_size, -1) for x in (errors, weight)), strict=True
        ):
            assert (error.abs().amax((-2, -1)) <= 1.001 * WORST_ERROR[format] * group.abs().amax((-2, -1))).all()


def test_every_code_has_its_value(device):
    def values(data, scales, format, width):
        return tw.QuantizedWeight(data, scales, None, format, width, width).to(device).dequantize().cpu()

    fp8 = torch.tensor([[byte for byte in range(256) if byte & 127 != 127]], dtype=torch.uint8).view(
        torch.float8_e4m3fn
    )
    assert torch.equal(values(fp8, torch.ones(1, 1), "fp8", 254), fp8.float())
    nibbles, sizes = pack(torch.arange(16, dtype=torch.uint8)[None]), torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    assert torch.equal(values(nibbles, torch.ones(1, 1), "int4", 16)[0], torch.arange(-8.0, 8))
    doubled = values(nibbles, torch.tensor([[128]], dtype=torch.uint8), "mxfp4", 16)
    assert torch.equal(doubled[0], 2 * torch.cat([sizes, -sizes]))


@each_format
def test_zeros_stay_zeros_and_the_weight_is_small(format, dtype):
    weight = torch.randn(256, 512, dtype=dtype) * (torch.arange(256) % 2)[:, None]
    quantized = tw.quantize(weight, format)
    assert not quantized.dequantize(dtype)[::2].any()
    assert quantized.nbytes <= 1.07 * weight.numel() / (2 if format.endswith("4") else 1)
    assert tw.quantize(weight.to("meta"), format).nbytes == quantized.nbytes


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((torch.ones(4), "int4"), r"weight has shape \(4,\)"),
        ((torch.ones(4, 4), "nf4"), "format is 'nf4'; it must be one of fp8, "),
        ((torch.ones(4, 4), "int4", 0), "group_size is 0"),
        ((torch.ones(4, 4), "mxfp4", 64), "in mxfp4 it must be 32"),
        ((torch.tensor([[1, torch.nan]]), "int8"), "NaN or infinity"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        tw.quantize(*arguments)


@pytest.mark.parametrize("format", [*FORMATS, "symmetric"])
@pytest.mark.parametrize("held_in", ["its own dtype", "float32"])
def test_the_top_of_a_dtype_stays_finite(device, dtype, format, held_in):
    top = torch.finfo(dtype).max
    weight = (torch.rand(32, 128, dtype=torch.float64) * 2 - 1) * torch.linspace(0, top, 32, dtype=torch.float64)[
        :, None
    ]
    weight[::2, 0], weight[::3, 1] = top, -top
    weight = weight.to(device, torch.float32 if held_in == "float32" else dtype)
    quantized = (
        round_to_nearest(weight, "int4", 128, symmetric=True) if format == "symmetric" else tw.quantize(weight, format)
    )
    for values in (quantized.dequantize(dtype), tw.linear(torch.eye(4, 128, dtype=dtype, device=device), quantized).T):
        errors = values.double() - weight[:, : values.shape[1]]
        assert errors.abs().max() <= 2 * WORST_ERROR[quantized.format] * top
