"""Rewrites a tiny checkpoint as each tool would save it, with random codes. It shares no code with the loader."""

import torch
from safetensors.torch import save_file

import tiny_models

AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


def words(codes, bits, order=None):
    """Packed along the last axis, lowest bits first."""
    codes = codes.long().unflatten(-1, (-1, 32 // bits))
    return (codes[..., order or slice(None)] << torch.arange(0, 32, bits)).sum(-1).to(torch.int32)


def integers(shape, bits=4, group_size=32, sym=False, desc_act=False):
    """Codes, scales, zeros, each column's group, and the values of it all."""
    groups = torch.arange(shape[1]) // (shape[1] if group_size == -1 else group_size)
    if desc_act:  # projections of one input share their order
        groups = groups[torch.randperm(shape[1], generator=torch.Generator().manual_seed(1))]
    codes, per_group = torch.randint(2**bits, shape), (shape[0], int(groups.max()) + 1)
    zeros = torch.full(per_group, 2 ** (bits - 1)) if sym else torch.randint(2**bits, per_group)
    scales = ((1 + torch.rand(per_group)) / 4 / 2**bits).half()
    return codes, scales, zeros, groups.int(), scales.float()[:, groups] * (codes - zeros[:, groups])


def gptq(shape, bits=4, checkpoint_format="gptq", **options):
    codes, scales, zeros, groups, values = integers(shape, bits, **options)
    offset = words(torch.ones(32 // bits), bits) * (checkpoint_format == "gptq")
    tensors = {"qweight": words(codes, bits).T, "qzeros": words(zeros.T, bits) - offset, "scales": scales.T}
    return tensors | {"g_idx": groups, "bias": torch.zeros(shape[0])}, values


def awq(shape):
    codes, scales, zeros, _, values = integers(shape)
    return {"qweight": words(codes.T, 4, AWQ_ORDER), "qzeros": words(zeros.T, 4, AWQ_ORDER), "scales": scales.T}, values


def packed(shape, bits=4, sym=True):
    codes, scales, zeros, _, values = integers(shape, bits, sym=sym)
    tensors = {"weight_packed": words(codes, bits), "weight_scale": scales, "weight_shape": torch.tensor(shape)}
    return tensors | ({} if sym else {"weight_zero_point": words(zeros.T, bits).T}), values


def int8(shape):
    codes, scales, zeros, _, values = integers(shape, 8, group_size=-1)
    signed = {"weight": (codes - 128).to(torch.int8), "weight_zero_point": (zeros - 128).to(torch.int8)}
    return signed | {"weight_scale": scales}, values


def fp8(shape, block=(1024, 1024), name="weight_scale", exponents=False):
    codes = (torch.randn(shape) * 40).to(torch.float8_e4m3fn)
    scales = (1 + 3 * torch.rand([-(-size // side) for size, side in zip(shape, block, strict=True)])) / 800
    if exponents:
        saved = (scales.log2().floor() + 127).to(torch.uint8)
        scales = 2.0 ** (saved.float() - 127)
    else:
        saved = scales.squeeze() if block[0] == 1024 else scales
    spread = scales.repeat_interleave(block[0], 0)[: shape[0]].repeat_interleave(block[1], 1)[:, : shape[1]]
    return {"weight": codes, name: saved, "input_scale": torch.ones(1)}, codes.float() * spread


def gptq_format(**settings):
    settings = {"bits": 4, "group_size": 32, "sym": False} | settings
    return {"quant_method": "gptq", **settings}, lambda shape: gptq(shape, **settings)


def compressed(format, inputs=None, **weights):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {
        "quant_method": "compressed-tensors",
        "format": format,
        "config_groups": {"a": group},
        "ignore": ["lm_head"],
    }


FORMATS = {  # the settings, and what makes a projection's tensors and values
    "gptq": gptq_format(),
    "gptq_v2": gptq_format(checkpoint_format="gptq_v2", group_size=64),
    "gptq-desc_act": gptq_format(desc_act=True, sym=True),
    "gptq-8-desc_act": gptq_format(bits=8, desc_act=True),
    "gptq-channel": gptq_format(group_size=-1, sym=True),
    "awq": ({"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"}, awq),
    "packed": (compressed("pack-quantized", num_bits=4, strategy="group", group_size=32), packed),
    "packed-8-zeros": (
        compressed("pack-quantized", num_bits=8, group_size=32, symmetric=False),
        lambda shape: packed(shape, 8, sym=False),
    ),
    "int8": (compressed("int-quantized", strategy="channel", symmetric=False), int8),
    "float-tensor": (compressed("float-quantized", type="float", strategy="tensor"), fp8),
    "float-channel": (
        compressed("float-quantized", {"type": "float", "num_bits": 8}, type="float", strategy="channel"),
        lambda shape: fp8(shape, (1, 1024)),
    ),
    "fp8": ({"quant_method": "fp8", "activation_scheme": "static"}, fp8),
    "fp8-block": (
        {"quant_method": "fp8", "weight_block_size": [128, 128]},
        lambda shape: fp8(shape, (128, 128), "weight_scale_inv"),
    ),
    "fp8-exponents": (
        {"quant_method": "fp8", "weight_block_size": [32, 64]},
        lambda shape: fp8(shape, (32, 64), "weight_scale_inv", exponents=True),
    ),
}


def save(folder, format, *, settings=None, makers=None, edit=None, **changes):
    """Returns transformers' model with the unpacked weights. `makers` are for some projections, None for plain."""
    usual_settings, usual = FORMATS[format]
    model = tiny_models.save(folder, **{"intermediate_size": 160, "num_hidden_layers": 1} | changes)
    tensors = dict(model.state_dict())
    for name, module in model.named_modules():
        make = (makers or {}).get(name.rpartition(".")[2], usual if name.endswith("_proj") else None)
        if make:
            saved, values = make(module.weight.shape)
            tensors.pop(f"{name}.weight").copy_(values)
            tensors = {f"{name}.{suffix}": tensor for suffix, tensor in saved.items()} | tensors
    if edit:
        edit(tensors)
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")
    tiny_models.edit_json(folder / "config.json", quantization_config=usual_settings | (settings or {}))
    return model
