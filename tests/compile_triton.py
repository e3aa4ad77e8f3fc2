"""Compiles the Triton kernels for the card named on the command line, with no GPU, and prints what came of it.

A program of its own, since a process either interprets Triton or compiles it.
"""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

import tilewright as tw
from op_calls import calls
from tilewright.hardware.gpus import GPUS
from tilewright.models.architecture import Architecture
from tilewright.models.decoder import Decoder, Step, cache_shape
from tilewright.models.rotary import Rotary
from tilewright.models.weights import Weights
from tilewright.ops.sort import launcher as sort
from tilewright.runtime import registration
from tilewright.runtime.triton_kernel import _CachedJitFunction

gpu = GPUS["a100"] = GPUS[sys.argv[1]]  # the card that CPU tensors stand for
compiled = {}


class Driver:
    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", 10 * gpu.capability[0] + gpu.capability[1], 32)


def compile_only(function, *arguments, **options):
    kernel = triton.JITFunction.run(function, *arguments, **options | {"warmup": True})
    compiled[kernel.hash] = {"name": kernel.name, "shared_bytes": kernel.metadata.shared, "ptx": kernel.asm["ptx"]}


def run_all(**options):
    for name, (function, tensors) in calls("cpu", **options).items():
        function(*tensors)
        if name == "attention_varlen":
            function(tensors[0].requires_grad_(), *tensors[1:]).sum().backward()


triton.runtime.driver.set_active(Driver())
registration.uses_kernels = lambda tensor: True
_CachedJitFunction.run = compile_only

run_all(dtype=torch.bfloat16)
before = len(compiled)
for length in (17, 32, 33, 64, 127):
    run_all(dtype=torch.bfloat16, length=length)
recompiles = len(compiled) - before
run_all(dtype=torch.float32)
for dtype in (torch.float16, torch.float32):  # the largest tiles
    tw.attention(*torch.zeros(3, 1, 64, 1, 256, dtype=dtype, requires_grad=True)).sum().backward()
qkv, bias = torch.zeros(3, 1, 64, 1, 128, dtype=torch.float16), torch.zeros(64, 64, requires_grad=True)
tw.attention(*qkv, mask=bias, dropout=0.1, softcap=1.0).sum().backward()
value, locations, weights = calls("cpu")["deformable_attention"][1]
tw.deformable_attention(value, [(8, 8), (0, 0)], locations.requires_grad_(), weights).sum().backward()
sort.launch.run(sort.launch.describe(torch.zeros(600), 0, False), sort.Network(256, 8))  # merges, of small tiles
tw.sample(torch.zeros(1, 9000), temperature=torch.ones(1), top_k=torch.ones(1, dtype=torch.int32))
for head_norms in (False, True):  # every prologue and epilogue
    rotary = Rotary(64, {"rope_theta": 1e4, "rope_type": "default"})
    shape = Architecture(
        64, 256, 512, 1, 4, 2, 64, 32, 1e-5, True, None, True, False, False, head_norms, (None,), rotary
    )
    decoder, one = Decoder(shape, Weights(shape, torch.bfloat16, "cpu"), 32), torch.zeros(1, dtype=torch.int32)
    decoder(Step(one, one, one, one[None], one, one, one, None), torch.zeros(cache_shape(shape, 1, 16)).bfloat16())
json.dump({"kernels": list(compiled.values()), "recompiles": recompiles}, sys.stdout)
