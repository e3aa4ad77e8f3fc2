import random
from dataclasses import replace

import pytest
import torch
from cuda.bindings import driver

import oracle
import tilewright as tw
from attention_cases import VIEWS, check, kernels_launched, tensors
from attention_kernels import forced
from tilewright.hardware.driver import check as driver_result
from tilewright.ops.attention.call import AttentionCall, Variant
from tilewright.ops.attention.hopper import forward as hopper
from tilewright.ops.attention.hopper.config import Layout
from tilewright.ops.attention.mma import config as configs
from tilewright.ops.attention.mma import forward as mma
from tilewright.ops.attention.mma.config import D_HEADS
from tilewright.runtime.device import gpu_of

pytestmark = pytest.mark.gpu
BASE = tw.FlashForwardKernelConfig(torch.float16, 128, 64, 64, 4, True, True, True, 0, 2, 2, False, True)
SYNCHRONOUS = {"async_copy": False, "eager_load_blocks": False}


def tiles(q, k, v):
    return {"Q_mma_load_K_tiles": q, "K_mma_load_K_tiles": k, "V_mma_load_K_tiles": v}


OFF_THE_GRID = [
    SYNCHRONOUS,
    {"eager_load_blocks": False},
    {"swizzled": False},
    {**SYNCHRONOUS, **tiles(2, 2, 0), "swizzled": False, "optimized_softmax": False, "d_head": 96},
    {**tiles(4, 4, 4), "mma_double_buffer_loads": True},
    tiles(16, 16, 8),
    {**tiles(8, 8, 2), "d_head": 96},  # a last step that is cut short
    {**tiles(0, 4, 8), "d_head": 80, "B_c": 128, "mma_double_buffer_loads": True},
    {"B_r": 128, "B_c": 128, "n_warps": 8},
    {"B_r": 128},  # pruned, and spills
    {"d_head": 48, "B_r": 128, "B_c": 32, "n_warps": 8},  # more threads than a tile has chunks to copy
    {"d_head": 256, "B_r": 128, "B_c": 32, "n_warps": 8, **tiles(2, 2, 2)},
]


def assert_the_planner_agrees_with_the_driver(launch, planned_shared_bytes):
    kernel, attributes = launch.kernel, driver.CUfunction_attribute

    def attribute(name):
        which = getattr(attributes, f"CU_FUNC_ATTRIBUTE_{name}")
        return driver_result(driver.cuFuncGetAttribute(which, kernel.function), name)

    assert attribute("SHARED_SIZE_BYTES") + attribute("MAX_DYNAMIC_SHARED_SIZE_BYTES") == planned_shared_bytes
    assert attribute("NUM_REGS") == kernel.resources.registers
    resident = driver.cuOccupancyMaxActiveBlocksPerMultiprocessor(kernel.function, launch.threads, kernel.shared_bytes)
    assert driver_result(resident, "occupancy") == kernel.occupancy(launch.threads).blocks_per_sm


def check_config(config, causal):
    for shape in [(1, 1, 77, 3, 3), (2, 333, 900, 6, 2), (2, 500, 100, 2, 2)]:
        q, k, v = tensors("cuda", config.dtype, *shape, dim=config.d_head)
        check(q, k, v, causal=causal, config=config)
    plan = mma.prepare(AttentionCall(q, k, v, right=0 if causal else None), config)
    assert_the_planner_agrees_with_the_driver(plan.launch, configs.shared_bytes(config))


def grid():
    """Each shape once, in a dtype drawn for it."""
    draw = random.Random(0)
    shapes = (config for config in tw.autotune_configs() if config.dtype == torch.float16)
    return [replace(config, dtype=draw.choice([torch.float16, torch.bfloat16])) for config in shapes]


@pytest.mark.parametrize("config", grid(), ids=lambda config: "-".join(map(str, vars(config).values())))
def test_the_grid(config):
    check_config(config, causal=config.dtype == torch.bfloat16)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("changes", OFF_THE_GRID, ids=str)
def test_off_the_grid(changes, causal):
    check_config(replace(BASE, **changes), causal)


@pytest.mark.hopper
@pytest.mark.parametrize(("queries", "dim"), [(8, 128), (4096, 64), (4096, 128), (4096, 256)])
def test_the_planner_agrees_with_the_driver_on_the_hopper_kernel(queries, dim):
    call = AttentionCall(*tensors("cuda", torch.bfloat16, 2, queries, 8, dim=dim))
    config = hopper.default_config(call)
    planned = Layout(config, Variant.of(call)).shared_bytes
    assert_the_planner_agrees_with_the_driver(hopper.prepare(call, config).launch, planned)


@pytest.fixture
def not_hopper():
    with forced("mma"):
        yield


@pytest.mark.usefixtures("not_hopper")
class TestAsTheDefault:
    @pytest.mark.parametrize("dim", [8, 56, 72, *D_HEADS])
    def test_any_dim(self, dim):
        check(*tensors("cuda", torch.bfloat16, 3, 700, 777, 28, 4, dim), causal=True)

    @pytest.mark.parametrize(("dim", "v_dim"), [(192, 128), (32, 64)])
    def test_a_different_v_dim(self, dim, v_dim):
        check(*tensors("cuda", torch.float16, 2, 100, 150, dim=dim, v_dim=v_dim))

    @pytest.mark.parametrize("layout", ["fused", "heads first", "broadcast"])
    def test_views_take_one_kernel_and_no_copy(self, layout):
        q, k, v = VIEWS[layout](*tensors("cuda", torch.float16, 2, 200, 200))
        check(q, k, v)
        assert kernels_launched(lambda: tw.attention(q, k, v)) == ["mma_attention"]

    def test_what_lies_around_a_view_never_matters(self):
        surrounded = torch.full((3, 1, 200, 2, 80), torch.nan, device="cuda", dtype=torch.float16)
        check(*surrounded[:, :, :150, :, :56].normal_())

    def test_maxima_that_keep_growing(self):
        q, k, v = tensors("cuda", torch.float16, 1, 2048, 2048)
        check(q * 4, k * torch.linspace(4, 0.1, 2048, device="cuda").half()[:, None, None], v)

    def test_past_2_to_the_31_elements_and_65535_sequences(self):
        q, k, v = tensors("cuda", torch.float16, 2**17 + 1, 64, 4, heads=4, kv_heads=1)
        oracle.assert_accurate(tw.attention(q, k, v)[-1:], oracle.attention, q[-1:], k[-1:], v[-1:])


def test_a_pinned_config_copies_a_view_it_cannot_read_and_refuses_a_negative_scale():
    q, k, v = VIEWS["off alignment"](*tensors("cuda", torch.float16, 2, 40, 40, dim=128))
    check(q, k, v, config=BASE)
    with pytest.raises(ValueError, match="pins the mma kernel, which takes a positive scale"):
        tw.attention(q, k, v, scale=-1.0, config=BASE)


@pytest.mark.hopper
def test_reserved_sms_shrink_the_persistent_grid():
    q, k, v = tensors("cuda", torch.bfloat16, 4, 1024, 1024, 16, 16)
    call, sms = AttentionCall(q, k, v, right=0), gpu_of(q.device).sm_count
    whole = tw.attention(q, k, v, causal=True)
    with tw.reserve_sms(9):
        assert hopper.prepare(call, hopper.default_config(call)).launch.blocks == sms - 9
        assert torch.equal(tw.attention(q, k, v, causal=True), whole)
    with tw.reserve_sms(sms), pytest.raises(ValueError, match=f"reserved_sms is {sms}"):
        tw.attention(q, k, v, causal=True)
