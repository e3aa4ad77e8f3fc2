import ctypes
import random
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

import tilewright as tw
from tilewright.runtime import encoded_map
from tilewright.runtime.encoded_map import encode
from tilewright.runtime.tensor_map import ELEMENT_BYTES, Descriptor

MATRIX = torch.zeros(64, 256, dtype=torch.float16)


@pytest.mark.parametrize(
    ("tensor", "box", "options", "message"),
    [
        (MATRIX.T, (8, 8), {}, "the last axis has stride 256"),
        (MATRIX[:, 1:], (8, 8), {}, "starts 2 bytes past a multiple of 16"),
        (torch.zeros(4, 7), (4, 4), {}, "axis 0 has a stride of 28 bytes; pad"),
        (MATRIX.view(2, 2, 2, 2, 4, 256), (1,) * 5 + (8,), {}, "has 6 axes"),
        (MATRIX[:0], (8, 8), {}, "axis 0 has 0 elements"),
        (MATRIX, (8,), {}, "must have 2 entries"),
        (MATRIX, (257, 8), {}, "each from 1 to 256"),
        (MATRIX, (8, 4), {}, "make its last side a multiple of 8"),
        (MATRIX, (8, 64), {"swizzle": 64}, "make its last side at most 32"),
        (MATRIX, (8, 8), {"swizzle": 16}, "swizzle is 16; it must be 0 or 32 or 64 or 128"),
        (MATRIX, (8, 8), {"element_strides": (9, 1)}, "each from 1 to 8"),
        (MATRIX, (8, 8), {"interleave": 16}, "needs at least 3"),
        (MATRIX.float(), (256, 256), {}, "must fit in shared memory"),
        (MATRIX.int(), (8, 8), {"fill": "nan"}, "which int32 does not have"),
        (MATRIX, (8, 8), {"data_type": "tfloat32"}, "must be one of uint16, float16, bfloat16"),
        (MATRIX.cdouble(), (8, 8), {}, "has 16 bytes"),
    ],
)
def test_a_broken_rule_is_named_with_its_fix(tensor, box, options, message):
    with pytest.raises(ValueError, match=message):
        tw.tma.TensorMap(tensor, box, **options)


def test_permuted_and_broadcast_axes_are_accepted():
    view = MATRIX.view(4, 16, 256).transpose(0, 1).expand(3, -1, -1, -1)
    assert tw.tma.TensorMap(view, (2, 5, 4, 64), swizzle=128, element_strides=(1, 2, 1, 1)).box_bytes == 2 * 3 * 4 * 128


@pytest.mark.parametrize(
    ("card", "tensor", "is_cleared"),
    [
        ("b200", MATRIX[:, :8], True),
        ("rtx5090", torch.zeros(256, 256).half()[:, :248], True),
        ("b200", torch.zeros(256, 256).half(), False),  # 128 KiB
        ("b200", torch.zeros(300, 256).half()[:, :8], False),  # few elements, far apart
        ("b200", MATRIX[0].expand(1000, -1), True),  # many, in little memory
        ("h100", MATRIX[:, :8], False),
    ],
)
def test_bit_85_is_cleared_for_a_small_tensor_on_blackwell(card, tensor, is_cleared, monkeypatch):
    ones = ctypes.create_string_buffer(b"\xff" * 128)

    def replace_address(encoded, address):
        ctypes.memmove(encoded.getPtr(), ones, 128)
        return (0,)

    for module in ("encoded_map", "tensor_map"):
        monkeypatch.setattr(f"tilewright.runtime.{module}.gpu_of", lambda _: tw.planner.GPUS[card])
    monkeypatch.setattr(encoded_map, "DeviceContext", nullcontext)
    monkeypatch.setattr(encoded_map, "encode", lambda _: (0, SimpleNamespace(getPtr=lambda: ctypes.addressof(ones))))
    monkeypatch.setattr(encoded_map.driver, "cuTensorMapReplaceAddress", replace_address)
    expected = (2**1024 - 1 - is_cleared * 2**85).to_bytes(128, "little")
    made = encoded_map.EncodedMap.of(tw.tma.TensorMap(tensor, (8, 8)))
    assert made.argument.raw == expected
    made.point_at(tensor.data_ptr() + 256)
    assert made.argument.raw == expected


def random_descriptor(draw, address):
    """Mostly near the edge of some rule, on either side."""

    def usually(good, *others):
        return draw.choice(others) if draw.random() < 0.04 else good

    rank, data_type = draw.randint(1, 5), draw.choice(list(ELEMENT_BYTES))
    row = max(draw.choice([16, 32, 48, 64, 128, 256]) // ELEMENT_BYTES[data_type], 1)
    sides = [usually(draw.choice([1, 2, 3, draw.randint(1, 64), 256]), 0, 257) for _ in range(rank - 1)]
    return Descriptor(
        address + usually(256, 8, 16, 32, 64),
        data_type,
        tuple(usually(draw.randint(1, 500), 0, 2**32, 2**32 + 1, 2**31) for _ in range(rank)),
        tuple(usually(32 * draw.randint(0, 9999), 8, 16, 48, 2**40, 2**40 - 32) for _ in range(rank - 1)),
        (*sides, usually(row, 0, 257, 256, row + 1, row // 2)),
        tuple(usually(draw.choice([1, 1, draw.randint(1, 8)]), 0, 9) for _ in range(rank)),
        swizzle=draw.choice([0, 0, 32, 64, 128]),
        interleave=draw.choice([0, 0, 0, 16, 32]),
        l2_promotion=draw.choice([0, 64, 128, 256]),
        nan_fill=draw.random() < 0.2,
    )


@pytest.mark.gpu
@pytest.mark.hopper
def test_accepts_and_refuses_exactly_what_the_driver_does():
    draw, memory = random.Random(0), torch.zeros(1024, device="cuda")
    descriptors = [random_descriptor(draw, memory.data_ptr()) for _ in range(20000)]
    refused = [bool(encode(descriptor)[0]) for descriptor in descriptors]
    assert 0.2 < sum(refused) / len(refused) < 0.8
    wrong = [(d, d.broken_rule()) for d, no in zip(descriptors, refused, strict=True) if bool(d.broken_rule()) != no]
    assert wrong[:3] == []
