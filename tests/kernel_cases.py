"""Calls that between them reach every kernel, in groups. compile_kernels.py runs them with launches turned off."""

import torch

import tilewright as tw
from adjust_calls import adjust_call
from delta_cases import mix_call, rule_inputs
from latent_calls import store_call
from op_calls import WITH_GRADIENTS, calls
from tilewright.models.attention import Attention
from tilewright.models.decoder import Architecture, Decoder
from tilewright.models.kv_cache import KVCache
from tilewright.models.layers import Mlp
from tilewright.models.rotary import Rotary
from tilewright.models.step import Step
from tilewright.ops.attention import widening
from tilewright.ops.attention.call import AttentionCall, Variant
from tilewright.ops.attention.decode import forward as decode
from tilewright.ops.attention.hopper import backward
from tilewright.ops.attention.hopper import forward as hopper
from tilewright.ops.attention.hopper.config import DIMS, Layout
from tilewright.ops.attention.latent import forward as latent
from tilewright.ops.attention.latent.store import STORE_LATENT
from tilewright.ops.attention.mma import config as mma_configs
from tilewright.ops.attention.mma import forward as mma
from tilewright.ops.attention.mma.config import D_HEADS
from tilewright.ops.attention.score import lists
from tilewright.ops.attention.score.trace import trace
from tilewright.ops.deformable import cuda as deformable_cuda
from tilewright.ops.deformable.budget import COMMON_SHAPES
from tilewright.ops.deformable.dispatch import forward as deformable
from tilewright.ops.deformable.reference import DeformableCall
from tilewright.ops.delta.mixer import mix
from tilewright.ops.linear import fp8_kernel
from tilewright.ops.linear.hopper import gemm
from tilewright.ops.linear.weight import Weight
from tilewright.ops.linear.wide import gemm as wide
from tilewright.ops.sample import shortlist
from tilewright.ops.sample.adjust import ADJUST
from tilewright.ops.sort import launcher as sort

HALF, FLOAT, FP8 = torch.bfloat16, torch.float32, torch.float8_e4m3fn


def every_op(dtype=HALF, length=20):
    for name, (function, tensors) in calls("cpu", dtype, length).items():
        function(*tensors)
        if name in WITH_GRADIENTS and name != "attention":  # the packed call has the same backward kernels
            for tensor in tensors[: 1 if name in ("rope", "quantized_linear") else 3]:
                tensor.requires_grad_()
            function(*tensors).sum().backward()


def each_kernel(gpu, record):
    """Once, in half precision."""
    every_op()
    sort.launch.run(sort.launch.describe(torch.zeros(600), 0, False), sort.Network(256, 8))  # merges, of small tiles
    tw.scan(torch.zeros(2**20), "sum")
    tw.sort(torch.zeros(2000, dtype=torch.float64))
    tw.sample(torch.zeros(1, 9000), temperature=torch.ones(1), top_k=torch.ones(1, dtype=torch.int32))
    ADJUST(*adjust_call("cpu", HALF, 9000))
    for head_norms in (False, True):
        _decode(head_norms)
    _fp8_cache()
    _listed(backward=False)
    mix(mix_call("cpu", HALF, dim=128, v_dim=128))
    tw.gated_delta_rule(*rule_inputs("cpu", HALF, 1))
    _experts(1, HALF)
    fp8_kernel.rounded_tokens(torch.zeros(8, 256, dtype=HALF), None, groups=1)
    _cuda_attention(gpu, record, 64, HALF)
    _resident()
    shortlist.kernel(torch.zeros(1), seeds=None, offsets=None, top_ks=None).launch(1, shortlist.THREADS)
    STORE_LATENT(*store_call("cpu", HALF))
    if gpu.is_hopper:
        variant = Variant(HALF, latent.QK_DIM, latent.V_DIM, causal=True, ragged=True, page_size=16)
        record(latent.build(variant, heads=128), latent.THREADS, latent.SHARED_BYTES)
        call = gemm.GemmCall(torch.zeros(8, 64, dtype=HALF), torch.zeros(8, 64, dtype=HALF))
        listed = {"block_total": 8, "block_pairs": torch.zeros(1)}
        packed = gemm.GemmCall.of(call.x, Weight(tw.quantize(call.data, "mxfp4")))
        for each in (call, call._replace(block_size=288, **listed), packed._replace(block_size=1, **listed)):
            config = gemm.default_config(each)
            record(gemm.build(each, config), gemm.threads(config), gemm.shared_bytes(each, config))
        call = wide.WideCall(torch.zeros(4096, 64, dtype=HALF), torch.zeros(4096, 64, dtype=HALF))
        record(wide.build(call, wide.WideGemm(256, sharers=2, splits=1)), wide.THREADS, wide.SHARED_BYTES)
        call, config = (
            AttentionCall(*(torch.zeros(1, 1, n, 128, dtype=HALF) for n in (16, 1, 1))),
            decode.DecodeConfig(1, 1),
        )
        record(decode.build(call, config), 32 * decode.WARPS, decode.defines(call, config)["CONFIG_SHARED_BYTES"])
    if gpu.capability >= (9, 0):
        _tma(HALF, 2)
        _staged(HALF, COMMON_SHAPES[:1])


def largest_tiles(gpu, record):
    """Those that come nearest to filling a card with 100 KB of shared memory."""
    for dim in (128, 256):
        _general(dim, HALF, mask=True, backward=True)
    _experts(2000, HALF)


def other_tiles(gpu, record):
    """Of the Triton kernels: the other dims of attention, float32, and the longest rows."""
    for dim in (16, 64, 128, 256):
        _general(dim, HALF if dim == 256 else torch.float16, backward=True)
    for dim in (64, 128, 256):
        _general(dim, HALF, mask=True, backward=dim == 64)  # the larger ones' are in `largest_tiles`
        _general(dim, FLOAT, mask=True, backward=dim != 128)  # which has the tiles of 256
        tw.attention_cached(*_paged(dim), block_table=torch.zeros(1, 64, dtype=torch.int32))
    for queries, dtype, cache_dtype in ((1, HALF, HALF), (9, HALF, HALF), (9, HALF, FP8), (1, FLOAT, FLOAT)):
        q, cache = torch.zeros(1, queries, 4, 576, dtype=dtype), torch.zeros(1, 16, 1, 576, dtype=cache_dtype)
        tw.attention_cached(q, cache, cache[..., :512], torch.ones(1, dtype=torch.int32))
    _listed(backward=True)
    every_op(FLOAT)
    for tokens, dtype, format in ((2000, FLOAT, None), (2000, HALF, "int4"), (20, HALF, "mxfp4")):
        _experts(tokens, dtype, format)
    rows = torch.zeros(2, 8192, dtype=HALF, requires_grad=True)
    tw.rms_norm(rows, rows[0]).sum().backward()
    tw.sort(torch.zeros(2, 9000))
    tw.topk(torch.zeros(2, 128256, dtype=HALF), 50)
    tw.sample(torch.zeros(2, 128256, dtype=HALF), top_k=50, top_p=0.9)


def other_cuda(gpu, record):
    """The defaults at every dim of attention, and the other ranks, dtypes and stagings of TMA."""
    for dim in D_HEADS:
        _cuda_attention(gpu, record, dim, torch.float16 if dim % 64 else HALF)
    if gpu.capability >= (9, 0):
        for dtype, rank in ((torch.uint8, 2), (torch.float16, 3), (FLOAT, 4), (torch.int64, 5)):
            _tma(dtype, rank)
        for dtype in (HALF, FLOAT):
            _staged(dtype, COMMON_SHAPES)


GROUPS = {group.__name__: group for group in (each_kernel, largest_tiles, other_tiles, other_cuda)}


def _general(dim, dtype, mask=False, backward=False):
    """A float32 mask is the option that takes the most shared memory."""
    qkv = torch.zeros(3, 1, 64, 1, dim, dtype=dtype, requires_grad=backward)
    options = {"mask": torch.zeros(64, 64, requires_grad=backward), "dropout": 0.1, "softcap": 1.0} if mask else {}
    out = tw.attention(*qkv, **options)
    if backward:
        out.sum().backward()


def _listed(backward):
    """Large enough for the mask's blocks to be listed."""
    qkv, table = torch.zeros(3, 1, 512, 64, 16, dtype=HALF, requires_grad=backward), torch.zeros(512)

    def visible(b, h, i, j):
        return table[i] == table[j // 3]

    lists.for_block_mask(trace(None, visible, table.device), (1, 1, 512, 512), table)
    out = tw.attention(*qkv, mask_mod=visible)
    if backward:
        out.sum().backward()


def _experts(tokens, dtype, format=None):
    stacks = torch.zeros(2, 512, 256, dtype=dtype), torch.zeros(2, 256, 256, dtype=dtype)
    stacks = [tw.quantize(stack, format) if format else stack for stack in stacks]
    tw.moe(torch.zeros(tokens, 256, dtype=dtype), *stacks, torch.zeros(tokens, 2).int(), torch.zeros(tokens, 2))


def _paged(dim):
    cache = torch.zeros(1, 16, 1, dim, dtype=HALF)
    return torch.zeros(1, 1, 4, dim, dtype=HALF), cache, cache, torch.ones(1, dtype=torch.int32)


def _fp8_cache():
    q, cache, _, one = _paged(128)
    cache, table = cache.to(torch.float8_e4m3fn), torch.zeros(1, 64, dtype=torch.int32)
    tw.append_to_cache(cache, cache, q[:, :, :1], q[:, :, :1], one, block_table=table)
    tw.attention_cached(q, cache, cache, one, block_table=table)
    call = AttentionCall(q, cache, cache, lengths=one, block_table=table)
    widening.prepare(call, lambda wide: lambda *fields: [])(*call)


def _decode(head_norms):
    """With and without the norms, this has every prologue and epilogue of the GEMV."""
    sizes, place = {"hidden_size": 256, "eps": 1e-5}, {"dtype": HALF, "device": torch.device("cpu")}
    heads = {"heads": 4, "kv_heads": 2, "head_dim": 64, "rotary": Rotary(64, 1e4), "head_norms": head_norms}
    layers = (
        Attention(name="a", norm_name="b", qkv_bias=True, **heads, **sizes),
        Mlp(name="c", norm_name="d", intermediate_size=512, **sizes),
    )
    model = Architecture(vocab_size=64, layers=layers, tied=True, context_length=32, dtype=None, **sizes)
    one = torch.zeros(1, dtype=torch.int32)
    step = Step(one, one, one, one[None], one, one, one, wanted=None)
    Decoder(model, max_length=32, **place)(step, KVCache(layers, pages=1, page_size=16, **place))


def _cuda_attention(gpu, record, dim, dtype):
    q = torch.zeros(1, 1, 1, dim, dtype=dtype).expand(2, 4096, 32, dim)  # enough to take the tallest tiles
    call = AttentionCall(q, q, q, right=0)
    config, variant = mma.default_config(call), Variant.of(call)
    record(mma.build(config, gpu, variant), mma_configs.threads(config), mma_configs.shared_bytes(config))
    if gpu.is_hopper and dim in DIMS:
        layout = Layout(hopper.default_config(call), variant)
        record(hopper.build(layout), layout.threads, layout.shared_bytes)
        layout = backward.Layout.of(variant, in_turn=False)
        prepare, main, finish = layout.build()
        record(main, backward.THREADS, layout.shared_bytes)
        for binary in (prepare, finish):
            record(binary, 2 * layout.queries, 0)


def _tma(dtype, rank):
    x = torch.zeros(*[2] * (rank - 2), 256, 256, dtype=dtype)
    tw.tma.copy(tw.tma.transpose(x))
    tw.tma.broadcast(x[0], 4)
    tw.tma.gather_tiles(x, torch.zeros(1, rank, dtype=torch.int32), [*[1] * (rank - 2), 16, 16])
    if dtype != torch.uint8:
        tw.tma.reduce(x, x.clone())


def _resident():
    value, points = torch.zeros(1, 4, 8, 32, dtype=HALF), torch.zeros(1, 1, 8, 4, 4, 2)
    call = DeformableCall(value, points, points[..., 0], None, [1] * 8)
    deformable_cuda.resident_kernel(call).launch(1, deformable_cuda.RESIDENT_THREADS, shared_bytes=0)


def _staged(dtype, shapes):
    call = DeformableCall(*calls("cpu", dtype)["deformable_attention"][1], None, [3, 20, 2, 2])
    for config in (tw.DeformableTmaConfig(*shape) for shape in shapes):
        if not deformable.pruned(call, config):
            threads, _, shared_bytes = deformable_cuda.staging(call, config).footprint
            deformable_cuda.staged_kernel(call, config).launch(1, threads, shared_bytes=shared_bytes)
