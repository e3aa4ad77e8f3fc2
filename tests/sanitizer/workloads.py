"""Calls that between them launch every kernel.

They are small, since racecheck is slow, but have ragged edges, more steps than their pipelines have stages, splits,
and persistent blocks that take several tiles. Inputs are made on the host and no result is read.
"""

from contextlib import nullcontext
from functools import partial

import torch

import tile_kernels
import tilewright as tw
from adjust_calls import adjust_call
from attention_kernels import forced
from delta_cases import mix_call, rule_inputs
from latent_calls import store_call
from tilewright.ops.attention.call import AttentionCall
from tilewright.ops.attention.decode import forward as decode
from tilewright.ops.attention.latent.store import STORE_LATENT
from tilewright.ops.deformable.dispatch import ResidentConfig
from tilewright.ops.deformable.dispatch import forward as deformable_forward
from tilewright.ops.delta.mixer import mix
from tilewright.ops.linear import fp8_kernel
from tilewright.ops.linear.api import fused_linear_for
from tilewright.ops.linear.epilogue import Norm, Residual, Rotation, SwiGlu
from tilewright.ops.linear.gemm_kernel import Gemm
from tilewright.ops.linear.weight import Weight
from tilewright.ops.linear.wide import gemm as wide
from tilewright.ops.sample.adjust import ADJUST
from tilewright.ops.sort import launcher as sort_launcher
from tilewright.runtime.device import gpu_of

DEVICE = torch.device("cuda", 0)


def floats(*shape, dtype=torch.bfloat16):
    return torch.randn(shape).to(dtype).to(DEVICE)


def integers(values):
    return torch.tensor(values, dtype=torch.int32).to(DEVICE)


def weights(format, *shape):
    return tw.quantize(torch.randn(shape).bfloat16(), format).to(DEVICE) if format else floats(*shape)


def qkv(batch, queries, keys, dim=64):
    return floats(batch, queries, 2, dim), floats(batch, keys, 1, dim), floats(batch, keys, 1, dim)


def both_passes(function, *inputs):
    results = function(*(x.requires_grad_() for x in inputs))
    results = results if isinstance(results, tuple) else (results,)
    torch.autograd.grad(results, inputs, [floats(*result.shape, dtype=result.dtype) for result in results])


def on_two_sms():
    return tw.reserve_sms(gpu_of(DEVICE).sm_count - 2)


def dense_attention(kernel):
    with forced(kernel):
        with on_two_sms():
            tw.attention(*qkv(1, 150, 420, 128), causal=True, return_lse=True)
        tw.attention(*qkv(1, 5, 2100, 40))  # its keys are split


def ragged_attention(kernel):
    with forced(kernel), on_two_sms():
        q, k, v = (x[0] for x in qkv(1, 100, 300))
        scores = {"softcap": 5.0, "alibi_slopes": floats(2, dtype=torch.float32), "sinks": floats(2)}
        tw.attention_varlen(q, k, v, integers([0, 3, 3, 95]), integers([0, 20, 30, 300]), window=(200, 9), **scores)
        pages, table = [floats(9, 16, 1, 64) for _ in "kv"], integers([[8, 1, 5, 0, 7, 3], [2, -1, -1, -1, -1, -1]])
        mask = (torch.rand(2, 1, 19, 96) < 0.8).to(DEVICE)
        tw.attention_cached(floats(2, 19, 2, 64), *pages, integers([91, 7]), block_table=table, mask=mask)


def with_functions(kernel):
    """Blocks that are hidden, partial and whole; and captured tensors, one of them learned and indexed past its end."""
    documents, (q, k, v) = integers([0] * 140 + [1] * 130), qkv(1, 270, 270)
    mask = tw.block_mask(lambda b, h, i, j: documents[i] == documents[j], None, None, 270, 270, DEVICE)

    def attend(q, k, v, table):
        return tw.attention(q, k, v, mask=mask, score_mod=lambda score, b, h, i, j: score + table[h, i - j])

    with forced(kernel), on_two_sms():
        if kernel == "mma":  # whose gradients are the general kernel's
            attend(q, k, v, floats(2, 99))
        else:
            both_passes(attend, q, k, v, floats(2, 99, dtype=torch.float32))


def fp8_cache():
    """Its write; a decode step, which reads it as it is; and a prompt, for which it is widened."""
    pages, lengths = [floats(9, 16, 1, 64, dtype=torch.float8_e4m3fn) for _ in "kv"], integers([91, 7])
    options = {"block_table": integers([[8, 1, 5, 0, 7, 3], [2, -1, -1, -1, -1, -1]]), "k_scale": 0.5}
    tw.append_to_cache(*pages, floats(2, 3, 1, 64), floats(2, 3, 1, 64), integers([88, 4]), **options)
    for kernel, queries in (("general", 1), ("hopper", 70)):
        with forced(kernel):
            tw.attention_cached(floats(2, queries, 2, 64), *pages, lengths, causal=True, **options)


def decode_attention():
    """Blocks that share a long sequence; then so many sequences that a block takes several heads."""
    for lengths, width in (([900, 0, 7], 64), ([17, 0, 1, 32] * 16, 2)):
        table = integers(torch.randint(9, (len(lengths), width)).tolist())
        q, k, v = floats(len(lengths), 1, 6, 128), floats(9, 16, 2, 128), floats(9, 16, 2, 128)
        decode.for_decoder()(*AttentionCall(q, k, v, right=0, lengths=integers(lengths), block_table=table))


def latent_attention():
    pages, table = floats(9, 64, 1, 576), integers([[8, 1, 5, 0, 7], [2, -1, -1, -1, -1]])
    for sms in (on_two_sms, nullcontext):  # on all of them its keys are split
        with sms():
            q, lengths = floats(2, 2, 20, 576), integers([300, 7])
            tw.attention_cached(q, pages, pages[..., :512], lengths, block_table=table, causal=True, return_lse=True)
    STORE_LATENT(*store_call(DEVICE, torch.bfloat16))


def pinned_attention(config):
    with on_two_sms() if isinstance(config, tw.HopperAttentionConfig) else nullcontext():
        tw.attention(*qkv(1, 200, 270), config=config)


def dense_backward(dim, v_dim=None, **options):
    q, k, _ = qkv(1, 200, 150, dim)
    with on_two_sms():
        both_passes(partial(tw.attention, causal=True, **options), q, k, floats(1, 150, 1, v_dim or dim))


def packed_backward(**options):
    bounds = {"cu_seqlens_q": integers([0, 5, 5, 270]), "cu_seqlens_k": integers([0, 9, 20, 160])}
    both_passes(partial(tw.attention_varlen, **bounds, **options), *(x[0] for x in qkv(1, 275, 163)))


def deformable(queries):
    """With many queries to a pixel, value's gradient takes kernels of another shape."""
    shapes = [(7, 9), (4, 5)]
    value, weights = floats(2, 83, 2, 32), floats(2, queries, 2, 2, 3)
    locations = (torch.rand(2, queries, 2, 2, 3, 2) * 1.4 - 0.2).to(DEVICE)
    tw.deformable_attention(value, shapes, locations, weights, config=tw.DeformableTmaConfig(2, 4, 8))
    deformable_forward.run(
        deformable_forward.describe(value, locations, weights, None, [7, 9, 4, 5]), ResidentConfig(2048)
    )
    both_passes(lambda value, *points: tw.deformable_attention(value, shapes, *points), value, locations, weights)


def layers():
    for width in (111, 8200):
        x, weight, residual = floats(3, width), floats(width), floats(3, width)
        both_passes(lambda x, weight, residual: tw.rms_norm(x, weight, residual=residual), x, weight, residual)
    both_passes(tw.swiglu, floats(3, 1100), floats(3, 1100))
    both_passes(partial(tw.rope, cos=floats(5, 12), sin=floats(5, 12), positions=integers([4, 0])), floats(2, 3, 80))
    caches, new = [floats(3, 4, 3, 24) for _ in "kv"], [floats(1, 5, 3, 24) for _ in "kv"]
    tw.append_to_cache(*caches, *new, integers([3]), block_table=integers([[0, 2]]))


def quantized_projections():
    """The GEMM, the unpacking for cuBLAS and the rounding to FP8, on sizes that fill no tile."""
    for format in ("fp8-block", "int4"):
        weight = weights(format, 150, 330)
        Gemm(32, 128, 4, 3).launch(floats(5, 330), Weight(weight, floats(150)), then=Residual(floats(5, 150)))
        weight.dequantize(torch.float16)
    fp8_kernel.rounded_tokens(floats(5, 660), SwiGlu(), groups=3)


def hopper_projections():
    """Several rounds of ragged tiles, and a norm."""
    for format, tokens in ((None, 40), ("int4", 5)):
        x, weight = floats(tokens, 352), Weight(weights(format, 9008, 352), floats(9008))
        fused_linear_for(x)(x, weight, before=Norm(floats(352), 1e-6), then=SwiGlu())
        tw.linear(x, weight.data)


def wide_projections():
    """Several ragged tiles to a block, alone and around a norm; and blocks that share a tile's steps."""
    with on_two_sms():
        wide.run(wide.WideCall.of(floats(300, 352), floats(528, 352), None, SwiGlu()), wide.WideGemm(256, 2, 1))
        norm, config = Norm(floats(328), 1e-6), wide.WideGemm(96, 1, 1)
        call = wide.WideCall.of(floats(90, 352), floats(328, 352), None, Residual(floats(90, 328), norm))
        wide.run_and_begin(call._replace(ahead=floats(9000).view(torch.uint8)), config, norm)
        call = wide.WideCall.of(norm.begun.weighted, floats(528, 328), None, SwiGlu())
        wide.run(call._replace(squares=norm.begun.squares), config)
    x, data, bias = floats(70, 840), floats(192, 840), floats(192)
    tables, caches = [floats(70, 32, dtype=torch.float32) for _ in "12"], [floats(5, 16, 1, 64) for _ in "kv"]
    places = integers(list(range(70))), integers(list(range(-1, 69)))
    for then in (Residual(floats(70, 192)), Rotation(*tables, *places, *caches, (Norm(floats(64), 1e-6),) * 2)):
        wide.run(wide.WideCall.of(x, data, bias, then), wide.WideGemm(96, 1, 3))


def experts():
    """Every GEMV and GEMM, on sizes that fill no tile. The Hopper kernels take no rows of 100 columns."""
    packed = (1, 96, "mxfp4"), (9, 96, "mxfp4"), (9, 100, "int4")
    for tokens, inner, format in ((1, 104, None), (9, 104, None), (300, 104, None), *packed):
        hidden = 352 if format == "mxfp4" else 328
        stacks = weights(format, 5, 2 * inner, hidden), weights(format, 5, hidden, inner)
        tw.moe(floats(tokens, hidden), *stacks, *tw.route(floats(tokens, 5), 3))
    tw.route(floats(5, 60), 4, sigmoid=True, selection_bias=floats(60), groups=6, top_groups=2)


def projections(tokens):
    """Every prologue and epilogue of the GEMV, and the rotation as a kernel of its own."""
    x, norm, features = floats(tokens, 2200), Norm(floats(2200), 1e-6), 3 * 48
    linear, weight = fused_linear_for(x), Weight(floats(features, 2200), floats(features))
    tables, caches = (
        [floats(*shape, dtype=t) for _ in "12"] for shape, t in (((9, 24), torch.float32), ((2, 4, 1, 48), x.dtype))
    )
    rotation = Rotation(*tables, integers([8, 0][:tokens]), integers([7, -1][:tokens]), *caches)
    tw.linear(x, floats(37, 2200), floats(37))
    linear(x, weight, then=Residual(floats(tokens, features)))
    for epilogue in (SwiGlu(), rotation, rotation._replace(head_norms=(Norm(floats(48), 1e-6),) * 2)):
        linear(x, weight, before=norm, then=epilogue)


def reductions():
    for x, op, dim in ((floats(2, 3500), "logsumexp", 1), (floats(70, 37), "sum", 0), (floats(99, 7), "max", 1)):
        tw.reduce(x, op, dim)
        tw.scan(x, op, dim)
    tw.argmax(floats(2, 3500))
    tw.scan(floats(2**20 + 9000), "sum")  # in one pass, with a second window


def sort():
    """Smaller tiles than the default, which takes long to compile, and enough of them to merge twice."""
    call = sort_launcher.launch.describe(floats(2, 1300, dtype=torch.float32), 1, False)
    sort_launcher.launch.run(call, sort_launcher.Network(512, 8))
    sort_launcher.launch.run(call, sort_launcher.TorchRadixSort())


def delta_rule():
    mix(mix_call(DEVICE, torch.bfloat16, dim=128, v_dim=128))
    tw.gated_delta_rule(*(x.to(DEVICE) for x in rule_inputs("cpu", torch.float32, 5, dim=24, v_dim=40)))


def topk():
    tw.topk(floats(3, 1203), 3)


def sample():
    for length, top_k in ((200, 40), (9001, 40), (9001, 300)):
        tw.sample(floats(2, length), top_k=top_k, top_p=0.7, min_p=0.01, seeds=1)
    ADJUST(*adjust_call(floats(1).device, torch.bfloat16, 2077))


def tma():
    src = floats(700, 264)[:, :259]
    tw.tma.copy(src, floats(700, 272)[:, :259])
    tw.tma.reduce(floats(70, 264), floats(5, 70, 264))
    tw.tma.broadcast(floats(70, 264), 6)
    tw.tma.transpose(floats(2, 200, 72))
    tw.tma.gather_tiles(src, integers([[-2, -3], [698, 200], [5, 11]]), (5, 150))


def past_the_end():
    """The fault that memcheck must find, or its silence about the others means nothing."""
    source = 'extern "C" __global__ void past_the_end(int* x) { x[0] = x[3]; }'
    tw.Kernel(source, "past_the_end").launch(1, 1, integers([1, 2, 3]))


MMA_BY_REGISTERS = tw.FlashForwardKernelConfig(
    torch.bfloat16, 64, 128, 32, 8, False, False, False, 2, 2, 2, True, False
)
WORKLOADS = {
    **{f"dense_{kernel}": partial(dense_attention, kernel) for kernel in ("hopper", "mma", "general")},
    **{f"ragged_{kernel}": partial(ragged_attention, kernel) for kernel in ("hopper", "mma", "general")},
    **{f"functions_{kernel}": partial(with_functions, kernel) for kernel in ("hopper", "mma", "general")},
    "fp8_cache": fp8_cache,
    "two_warpgroups": partial(pinned_attention, tw.HopperAttentionConfig(block_m=128, block_n=80)),
    "three_warpgroups": partial(pinned_attention, tw.HopperAttentionConfig(block_m=192, block_n=64, stages=3)),
    "mma_by_registers": partial(pinned_attention, MMA_BY_REGISTERS),
    **{f"backward_{dim}": partial(dense_backward, dim) for dim in (72, 128, 256)},
    "backward_192": partial(dense_backward, 192, v_dim=128),
    "packed_backward": packed_backward,
    "deterministic_backward": partial(dense_backward, 64, deterministic=True, dropout=0.1),
    "general_backward": partial(packed_backward, dropout=0.1, softcap=5.0),
    "deformable_sparse": partial(deformable, 11),
    "deformable_crowded": partial(deformable, 130),
    "one_token": partial(projections, 1),
    "quantized": quantized_projections,
    "users_tiles": tile_kernels.under_sanitizer,
    "hopper_gemm": hopper_projections,
    "wide_gemm": wide_projections,
    "decode_attention": decode_attention,
    "experts": experts,
    "two_tokens": partial(projections, 2),
    **{work.__name__: work for work in (latent_attention, delta_rule, layers, reductions, sort, topk, sample, tma)},
}
