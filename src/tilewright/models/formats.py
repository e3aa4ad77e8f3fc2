"""How each tool saves a quantized projection, and the way from its tensors to our layout."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

import torch

from tilewright.models.tensors import SavedTensors
from tilewright.ops.linear.quantized import BLOCK_ROWS, RUN, QuantizedWeight, pack
from tilewright.ops.linear.rounding import round_to_nearest
from tilewright.ops.linear.weight import Cut, cut_out

FEATURES, WIDTH = 0, 1
FLOATS, EXPONENTS = ("F16", "BF16", "F32"), ("U8", "F8_E8M0")  # as safetensors names them
# Activations are scaled as they come, a token at a time, so a checkpoint's fixed scales for them are not needed.
UNUSED = ("input_scale", "input_zero_point", "activation_scale")


class Layout(NamedTuple):
    """The names of a projection's tensors, and how they are packed into int32, lowest bits first."""

    codes: str
    scales: tuple[str, ...]  # any one of these
    zeros: str | None = None  # packed along the features, if the codes are packed at all
    groups: str | None = None  # each column's
    packed_along: int | None = None
    transposed: bool = False  # features are the last axis of every tensor
    places: tuple[int, ...] = ()  # where in a word each of its codes is, if not in order
    zeros_less_one: bool = False


GPTQ_V2 = Layout("qweight", ("scales",), "qzeros", "g_idx", WIDTH, transposed=True)
GPTQ = GPTQ_V2._replace(zeros_less_one=True)
AWQ = Layout("qweight", ("scales",), "qzeros", None, FEATURES, transposed=True, places=(0, 4, 1, 5, 2, 6, 3, 7))
COMPRESSED = Layout("weight", ("weight_scale",), "weight_zero_point", "weight_g_idx")
COMPRESSED_PACKED = COMPRESSED._replace(codes="weight_packed", packed_along=WIDTH)
FP8 = Layout("weight", ("weight_scale_inv", "weight_scale"))  # the first multiplies too, despite its name
MXFP4 = Layout("weight_blocks", ("weight_scales",), packed_along=WIDTH)  # in bytes, a block of 16 to a group


class Expected(NamedTuple):
    name: str
    dtypes: tuple[str, ...]
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Scheme:
    """How one projection is quantized."""

    format: str
    _: KW_ONLY
    layout: Layout | None = None  # None if the checkpoint is plain, and is rounded as it loads
    group_size: int | None = None  # None is a whole row
    block_rows: int | None = 1  # None is all
    has_zeros: bool = False
    scattered: bool = False  # a group's columns are not side by side
    fp8_activations: bool = False

    @property
    def bits(self) -> int:
        return 4 if self.format in ("int4", "mxfp4") else 8

    def bytes_of(self, cut: Cut) -> int:
        """Near enough: only the files tell the scales' dtype, and how scattered groups fall among the ranks."""
        features, width = cut.shape
        groups = -(-width // (self.group_size or width))
        if self.scattered and self.group_size:  # a rank has some of every group, and pads each to the fullest
            groups = -(-cut.width // self.group_size)
            fullest = min(width / groups + 3 * math.sqrt(width / groups), self.group_size)
            width = groups * math.ceil(fullest / RUN) * RUN
        scales = -(-features // (self.block_rows or 1)) * groups
        return features * width * self.bits // 8 + scales * (
            {"mxfp4": 1, "int4": 2}.get(self.format, 4) + self.has_zeros
        )

    def round(self, whole: torch.Tensor) -> QuantizedWeight:
        format = "fp8" if self.format == "fp8-block" and self.block_rows != BLOCK_ROWS else self.format
        width = whole.shape[1]
        return round_to_nearest(whole, format, min(self.group_size or width, width), symmetric=not self.has_zeros)

    def expected(self, saved: SavedTensors, name: str, cut: Cut) -> dict[str, Expected]:
        """By their roles, the tensors that the projection must have, and those that it may have and does."""
        layout, per_word = self.layout, 32 // self.bits
        assert layout is not None
        blocks, groups = (
            -(-cut.features // (self.block_rows or cut.features)),
            -(-cut.width // (self.group_size or cut.width)),
        )

        def matrix(suffix: str, dtypes: tuple[str, ...], shape: list[int], packed_along: int | None = None) -> Expected:
            if packed_along is not None:
                shape[packed_along], dtypes = -(-shape[packed_along] // per_word), ("I32",)
            return Expected(f"{name}.{suffix}", dtypes, tuple(shape[:: -1 if layout.transposed else 1]))

        if self.format == "mxfp4":
            blocks_of_codes = Expected(f"{name}.{layout.codes}", ("U8",), (cut.features, groups, RUN // 2))
            return {"codes": blocks_of_codes, "scales": matrix(layout.scales[0], ("U8",), [blocks, groups])}
        is_float = self.format.startswith("fp8")
        scales = next((suffix for suffix in layout.scales if f"{name}.{suffix}" in saved), layout.scales[0])
        tensors = {
            "codes": matrix(layout.codes, ("F8_E4M3" if is_float else "I8",), [*cut[:2]], layout.packed_along),
            "scales": matrix(scales, FLOATS + EXPONENTS * is_float, [blocks, groups]),
        }
        # GPTQ saves the zeros of a symmetric scheme too.
        if layout.zeros and not is_float and (self.has_zeros or layout.transposed or f"{name}.{layout.zeros}" in saved):
            is_packed = layout.packed_along is not None and self.block_rows == 1
            tensors["zeros"] = matrix(layout.zeros, ("I8",), [blocks, groups], FEATURES if is_packed else None)
        if layout.groups and (self.scattered or f"{name}.{layout.groups}" in saved):
            tensors["groups"] = Expected(f"{name}.{layout.groups}", ("I32", "I64"), (cut.width,))
        if f"{name}.weight_shape" in saved:
            tensors["shape"] = Expected(f"{name}.weight_shape", ("I32", "I64"), (2,))
        return tensors

    def read(
        self,
        saved: SavedTensors,
        expected: Mapping[str, Expected],
        values: Mapping[str, torch.Tensor],
        cuts: Sequence[Cut],
    ) -> list[QuantizedWeight]:
        cut = cuts[0]
        layout, middle = self.layout, 2 ** (self.bits - 1)
        assert layout is not None
        tensors = {role: values[role].reshape(size) for role, (_, _, size) in expected.items()}
        groups, shape = tensors.pop("groups", None), tensors.pop("shape", None)
        if layout.transposed:
            tensors = {role: tensor.T for role, tensor in tensors.items()}
        data, scales, zeros = tensors["codes"], tensors["scales"], tensors.get("zeros")
        group_size, block_rows = min(self.group_size or cut.width, cut.width), self.block_rows or cut.features

        def require(holds: object, role: str, fault: str) -> None:
            if not holds:
                raise ValueError(f"{saved.describe(expected[role].name)} is damaged: it holds {fault}")

        require(shape is None or tuple(shape.tolist()) == cut[:2], "shape", f"another shape than {cut[:2]}")
        if layout.packed_along is not None:
            data = self._unpacked(data.flatten(1), layout.packed_along, cut[:2][layout.packed_along], layout.places)
            data = pack(data) if self.bits == 4 else (data ^ 128).view(torch.int8)
        elif data.is_floating_point():  # the highest byte of each sign is NaN
            require(data.view(torch.int8).max() < 127 and data.view(torch.uint8).max() < 255, "codes", "NaN")
        factors = torch.exp2(scales.view(torch.uint8).float() - 127) if scales.itemsize == 1 else scales
        require(factors.isfinite().all(), "scales", "NaN or infinity")
        scales = scales if self.format == "mxfp4" else factors
        if zeros is not None and zeros.dtype == torch.int32:
            if layout.zeros_less_one:  # the 1s were taken from the whole word, so a zero of 0 borrowed from the next
                zeros = zeros + (2**32 - 1) // (2**self.bits - 1)
            zeros = self._unpacked(zeros, FEATURES, cut.features, layout.places)
        elif zeros is not None:
            zeros = (zeros.int() + middle).to(torch.uint8).repeat_interleave(block_rows, 0)[: cut.features]
        if groups is not None:
            last = scales.shape[1] - 1
            require(groups.min() >= 0 and groups.max() <= last, "groups", f"a group that is not from 0 to {last}")
            require(groups.bincount().max() <= group_size, "groups", f"a group of more than {group_size} columns")
            groups = None if torch.equal(groups, torch.arange(cut.width).to(groups) // group_size) else groups
        zeros = None if zeros is None or (zeros == middle).all() else zeros
        whole = QuantizedWeight(data, scales, zeros, self.format, cut.width, group_size, block_rows)
        return [cut_out(whole, each, groups) for each in cuts]

    def _unpacked(self, words: torch.Tensor, axis: int, size: int, places: tuple[int, ...]) -> torch.Tensor:
        """As uint8."""
        words = words.movedim(axis, -1)
        codes = words.new_empty(words.shape).copy_(words).view(torch.uint8)
        if self.bits == 4:
            codes = torch.stack([codes & 15, codes >> 4], -1).flatten(1)
        if places:
            codes = codes.unflatten(1, (-1, len(places)))[..., places].flatten(1)
        return codes[:, :size].movedim(-1, axis)
