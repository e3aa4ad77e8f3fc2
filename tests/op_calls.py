"""One call of each op, for the tests that hold for all of them."""

from contextlib import contextmanager

import pytest
import torch

import tilewright as tw
from delta_cases import layer_inputs


@contextmanager
def raises_by_the_next_call(device, message):
    """A reference raises at once. A kernel reports its fault to the next op that is called, and only to that one."""
    with pytest.raises(ValueError, match=message):  # noqa: PT012
        yield
        if device == "cuda":
            torch.cuda.synchronize()
        tw.swiglu(*torch.ones(2, 1, device=device))
    tw.swiglu(*torch.ones(2, 1, device=device))


def append(k_cache, v_cache, k, v, starts):
    tw.append_to_cache(k_cache, v_cache, k, v, starts)
    return k_cache + v_cache


def attend_paged(q, k_cache, v_cache, lengths, block_table):
    return tw.attention_cached(q, k_cache, v_cache, lengths, block_table=block_table, causal=True)


def quantized_linear(x, data, scales, zeros, bias):
    return tw.linear(x, tw.QuantizedWeight(data, scales, zeros, "int4", 512, 128), bias)


def delta_rule(q, k, v, g, beta, state):
    return tw.gated_delta_rule(q, k, v, -g.abs(), beta.sigmoid(), initial_state=state, use_qk_l2norm_in_kernel=True)[0]


def calls(device, dtype=torch.float16, length=20, dim=64):
    """Name -> (function, its tensors). The floats are new each time."""

    def floats(*shape):
        return torch.randn(shape, device=device, dtype=dtype)

    def integers(values):
        return torch.tensor(values, dtype=torch.int32, device=device)

    def heads(batch, tokens, count=2):
        return floats(batch, tokens, count, dim)

    pages, delta = length + 16, layer_inputs(device, dtype, length, length, key_heads=1, heads=2)
    return {
        "attention": (
            lambda q, k, v: tw.attention(q, k, v, causal=True),
            [heads(2, length, 4), heads(2, length), heads(2, length)],
        ),
        "attention_varlen": (
            lambda q, k, v, bounds, sinks: tw.attention_varlen(q, k, v, bounds, bounds, causal=True, sinks=sinks),
            [*(floats(2 * length, 2, dim) for _ in range(3)), integers([0, 3, 2 * length]), floats(2)],
        ),
        "attention_cached": (
            attend_paged,
            [heads(1, 1, 4), heads(pages, 16), heads(pages, 16), integers([length]), integers([list(range(pages))])],
        ),
        "append_to_cache": (
            append,
            [heads(2, length + 3), heads(2, length + 3), heads(2, length), heads(2, length), integers([0, 3])],
        ),
        "gated_delta_rule": (
            delta_rule,
            [
                heads(1, length, 1),
                heads(1, length, 1),
                heads(1, length),
                floats(1, length, 2),
                floats(1, length, 2),
                floats(1, 2, dim, dim).float(),
            ],
        ),
        "gated_delta_step": (
            lambda *tensors: tw.gated_delta_step(**dict(zip(delta, tensors, strict=True))),
            list(delta.values()),
        ),
        "linear": (lambda x, weight, bias: tw.linear(x, weight, bias), [floats(1, 512), floats(16, 512), floats(16)]),
        "quantized_linear": (
            quantized_linear,
            [floats(3, 512), *tw.quantize(floats(16, 512), "int4").tensors().values(), floats(16)],
        ),
        "moe": (
            lambda x, gate_up, down, experts, weights: tw.moe(x, gate_up, down, experts, weights),
            [floats(3, 64), floats(4, 32, 64), floats(4, 64, 16), integers([[0, 3], [1, 0], [3, 0]]), floats(3, 2)],
        ),
        "route": (lambda logits: tw.route(logits, 2)[1], [floats(length, 8)]),
        "rms_norm": (
            lambda x, weight, residual: tw.rms_norm(x, weight, residual=residual)[0],
            [floats(length, 64), floats(64), floats(length, 64)],
        ),
        "rope": (
            lambda x, cos, sin, positions: tw.rope(x, cos, sin, positions),
            [heads(1, length), floats(length, 32), floats(length, 32), integers([list(range(length))])],
        ),
        "swiglu": (lambda gate, up: tw.swiglu(gate, up), [floats(length, 64), floats(length, 64)]),
        "deformable_attention": (
            lambda value, at, weights: tw.deformable_attention(value, [(3, length), (2, 2)], at, weights),
            [floats(1, 3 * length + 4, 2, 32), floats(1, 3, 2, 2, 4, 2), floats(1, 3, 2, 2, 4)],
        ),
        "argmax": (lambda x: tw.argmax(x), [floats(1, 5000 + length)]),
        "sample": (lambda x: tw.sample(x, top_k=9, top_p=0.9, seeds=1), [floats(2, 301 + 16 * length)]),
        "reduce": (lambda x: tw.reduce(x, "logsumexp"), [floats(1, 5000 + length)]),
        "scan": (lambda x: tw.scan(x, "sum"), [floats(1, 5000 + length)]),
        "sort": (lambda x: tw.sort(x).values, [floats(length, 12)]),
        "topk": (lambda x: tw.topk(x, 1).values, [floats(1, 1101 + length)]),
    }


NAMES = list(calls("meta"))
WITH_GRADIENTS = (
    "attention",
    "attention_varlen",
    "deformable_attention",
    "linear",
    "quantized_linear",
    "rms_norm",
    "rope",
    "swiglu",
)
