"""`tw.quantize`: each element goes to the nearest code, under a scale that clips nothing in its group.

It never goes to a code whose value would overflow a dtype that holds the group.
"""

import itertools

import torch

from tilewright.ops import checks
from tilewright.ops.linear.quantized import BLOCK_ROWS, E2M1, QuantizedWeight, in_groups, pack

GROUP_SIZES = {"fp8": None, "fp8-block": 128, "int8": None, "int4": 128, "mxfp4": 32}  # None is a whole row
FIXED_GROUPS = ("fp8-block", "mxfp4")
LARGEST_FP8 = 448.0
ELEMENTS_AT_ONCE = {"cpu": 2**20, "cuda": 2**24}


def quantize(weight: torch.Tensor, format: str, group_size: int | None = None) -> QuantizedWeight:
    """A matrix, (features, width), or a stack of them, in "fp8", "fp8-block", "int8", "int4" or "mxfp4".

    `group_size` columns share a scale: by default 128 in int4, and a whole row in fp8 and int8.
    """
    checks.require_tensor("weight", weight)
    if weight.dim() not in (2, 3) or weight.numel() == 0:
        raise ValueError(
            f"weight has shape {tuple(weight.shape)}; it must be (features, width) or (experts, features, width), "
            "and not empty"
        )
    if not isinstance(format, str) or format not in GROUP_SIZES:
        raise ValueError(f"format is {format!r}; it must be one of {', '.join(GROUP_SIZES)}")
    width, usual = weight.shape[-1], GROUP_SIZES[format]
    group_size = (usual or width) if group_size is None else checks.require_integer("group_size", group_size, 1)
    if format in FIXED_GROUPS and group_size != usual:
        raise ValueError(f"group_size is {group_size}; in {format} it must be {usual}")
    return round_to_nearest(weight, format, group_size if format in FIXED_GROUPS else min(group_size, width))


@torch.no_grad()
def round_to_nearest(weight: torch.Tensor, format: str, group_size: int, *, symmetric: bool = False) -> QuantizedWeight:
    """A few rows at a time, so that it takes little memory. Only int4 has zeros, unless it is `symmetric`."""
    elements = ELEMENTS_AT_ONCE.get(weight.device.type, weight.numel())
    height = max(elements // (weight[..., 0, :].numel() * BLOCK_ROWS), 1) * BLOCK_ROWS
    slabs = [_round(slab, format, group_size, symmetric) for slab in weight.split(height, -2)]
    data, scales, *zeros = (torch.cat(parts, -2) for parts in zip(*slabs, strict=True))
    if not weight.is_meta and not torch.stack(torch.aminmax(weight)).isfinite().all():
        raise ValueError("weight holds NaN or infinity, which no scale can cover")
    block_rows = BLOCK_ROWS if format == "fp8-block" else 1
    return QuantizedWeight(data, scales, zeros[0] if zeros else None, format, weight.shape[-1], group_size, block_rows)


def _round(weight: torch.Tensor, format: str, group_size: int, symmetric: bool) -> tuple[torch.Tensor, ...]:
    """The data, the scales and any zeros."""
    groups = in_groups(weight.to(torch.float32, memory_format=torch.contiguous_format, copy=True), group_size)
    low, high = groups.amin(-1, keepdim=True).clamp_(max=0), groups.amax(-1, keepdim=True).clamp_(min=0)
    largest = torch.maximum(high, -low)
    ceiling = torch.full_like(largest, torch.finfo(torch.float32).max * (1 - 2**-21))  # room for rounding a scale up
    for dtype in (torch.bfloat16, torch.float16):
        ceiling.masked_fill_(largest <= torch.finfo(dtype).max, torch.finfo(dtype).max)

    def matrix(codes: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        return codes.flatten(-2)[..., : weight.shape[-1]].to(dtype).contiguous()

    if format == "int4":
        steps = largest / 7 if symmetric else high / 15 - low / 15
        scales = _rounded_up(steps, torch.float16 if weight.dtype == torch.float16 else torch.bfloat16)
        if symmetric:  # code 0 must stay finite even where it is unused, since kernels pad with it
            scales = torch.minimum(scales, (ceiling * (1 - 2**-8) / 8).to(scales.dtype))
        most = (ceiling / scales).floor_()
        zeros = torch.minimum((-low / scales).round_(), most)
        codes = groups.div_(scales).round_().clamp_(-most, most).add_(8 if symmetric else zeros)
        data = pack(matrix(codes.clamp_(0, 15), torch.uint8))
        return (data, scales[..., 0]) if symmetric else (data, scales[..., 0], zeros[..., 0].to(torch.uint8))
    if format == "mxfp4":
        exponents = (largest / E2M1[-1]).log2_().ceil_().clamp_(min=-126)
        sizes = groups.abs().mul_(torch.exp2(-exponents))
        codes = (groups < 0).to(torch.uint8) << 3
        for below, above in itertools.pairwise(E2M1):
            codes += sizes > torch.where(above * torch.exp2(exponents) <= ceiling, (below + above) / 2, torch.inf)
        return pack(matrix(codes, torch.uint8)), (exponents[..., 0] + 127).to(torch.uint8)
    largest = torch.minimum(largest, ceiling)
    if format == "int8":
        scales = _rounded_up(largest / 127, torch.float32)
        return matrix(groups.div_(scales).round_(), torch.int8), scales[..., 0]
    scales = by_row = _rounded_up(largest / LARGEST_FP8, torch.float32)
    if format == "fp8-block":
        scales = torch.stack([block.amax(-3) for block in by_row.split(BLOCK_ROWS, -3)], -3)
        by_row = scales.repeat_interleave(BLOCK_ROWS, -3)[..., : weight.shape[-2], :, :]
    return matrix(groups.div_(by_row).clamp_(-LARGEST_FP8, LARGEST_FP8), torch.float8_e4m3fn), scales[..., 0]


def _rounded_up(scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Never to 0, which a group of zeros would then be divided by."""
    scales = scales.clamp(min=torch.finfo(torch.float32).tiny)
    nearest = scales.to(dtype)
    return torch.where(nearest < scales, nearest.nextafter(torch.full_like(nearest, torch.inf)), nearest)
