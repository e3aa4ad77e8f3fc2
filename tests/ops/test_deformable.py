import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import oracle
import tilewright as tw
from op_calls import raises_by_the_next_call
from tilewright.compat.mmcv import MultiScaleDeformableAttnFunction
from tilewright.hardware.gpus import GPUS
from tilewright.ops.deformable import cuda, dispatch
from tilewright.ops.deformable.budget import COMMON_SHAPES
from tilewright.ops.deformable.reference import DeformableCall
from tilewright.runtime.tuning import store

SHAPES = [(7, 9), (4, 5), (1, 2)]
TMA = tw.DeformableTmaConfig(2, 4, 8)
on_hopper = [pytest.mark.gpu, pytest.mark.hopper]


def inputs(device, dtype, shapes=SHAPES, batch=2, queries=11, heads=2, channels=32, points=4):
    """Locations reach past the borders, and keep clear of the pixels' edges, where their gradient jumps."""
    size = torch.tensor([shape[::-1] for shape in shapes])[:, None]
    cells = (torch.rand(batch, queries, heads, len(shapes), points, 2) * (size + 3) - 2).floor()
    locations = (cells + 0.5 + torch.rand_like(cells) * 0.9 + 0.05) / size
    value = torch.randn(batch, sum(h * w for h, w in shapes), heads, channels)
    return value.to(device, dtype), locations.to(device), torch.rand(cells.shape[:-1]).to(device, dtype)


def both_passes(attend, value, locations, weights, incoming):
    leaves = [x.detach().requires_grad_() for x in (value, locations, weights)]
    out = attend(*leaves)
    gradients = torch.autograd.grad(out, leaves, incoming)
    # A row is a query's or a pixel's. Single pixels can cancel to nothing, so theirs go four at a time.
    pixels = torch.nn.functional.pad(gradients[0].flatten(2), (0, 0, 0, -value.shape[1] % 4))
    return [out.detach(), pixels.unflatten(1, (-1, 4)).flatten(2), gradients[1].flatten(2), gradients[2].flatten(2)]


def check(value, locations, weights, shapes=SHAPES, given_shapes=None, config=None):
    given_shapes = shapes if given_shapes is None else given_shapes
    arguments = (value, locations, weights, torch.randn_like(value[:, :1].flatten(2).expand(-1, weights.shape[1], -1)))
    found = both_passes(lambda v, at, w: tw.deformable_attention(v, given_shapes, at, w, config=config), *arguments)
    naive = [
        both_passes(lambda v, at, w: oracle.deformable_attention(v, shapes, at, w), *tensors)
        for tensors in (oracle.widened(arguments), arguments)
    ]
    for result, truth, own in zip(found, *naive, strict=True):
        oracle.assert_within_twice(result, truth, own)


def test_both_passes_match_the_oracle(device, dtype):
    check(*inputs(device, dtype, queries=11 if device == "cuda" else 5))


@pytest.mark.parametrize(("channels", "levels", "points"), [(3, 3, 3), (8, 1, 2), (48, 2, 9), (300, 1, 3)])
def test_any_channels_levels_and_points(fast_device, channels, levels, points):
    check(
        *inputs(fast_device, torch.float16, SHAPES[:levels], heads=3, channels=channels, points=points), SHAPES[:levels]
    )


@given(st.lists(st.tuples(st.integers(1, 9), st.integers(1, 9)), min_size=2, max_size=2), st.integers(1, 40))
def test_random_maps(fast_device, shapes, queries):
    torch.manual_seed(0)
    check(*inputs(fast_device, torch.float16, shapes, queries=queries), shapes)


def test_odd_sizes_and_strided_views(device):
    tensors = inputs(device, torch.float16, queries=3, channels=5, points=17)
    check(*(x.transpose(0, -1).contiguous().transpose(0, -1) for x in tensors))


def test_half_precision_locations(device):
    value, locations, weights = inputs(device, torch.float16)
    arguments = (value, SHAPES, locations.half(), weights.float())
    oracle.assert_accurate(tw.deformable_attention(*arguments), oracle.deformable_attention, *arguments)


@pytest.mark.gpu
@pytest.mark.parametrize(("on_device", "queries"), [(False, 900), (True, 900), (False, 12000), (True, 12000)])
def test_maps_of_a_real_size(dtype, on_device, queries):
    shapes = [(100, 167), (50, 84), (25, 42), (13, 21)]
    given_shapes = torch.tensor(shapes, device="cuda") if on_device else None
    check(*inputs("cuda", dtype, shapes, queries=queries), shapes, given_shapes)


@pytest.mark.parametrize("shape", [pytest.param(shape, marks=on_hopper) for shape in COMMON_SHAPES], ids=str)
def test_each_row_of_the_shared_memory_table(shape):
    check(*inputs("cuda", torch.float16, queries=301), config=tw.DeformableTmaConfig(*shape))


@pytest.mark.parametrize("channels", [pytest.param(channels, marks=on_hopper) for channels in (16, 48, 256)])
def test_the_tma_kernel_on_other_tiles(dtype, channels):
    check(*inputs("cuda", dtype, channels=channels, points=3), config=tw.DeformableTmaConfig(3, 2, 5))


@pytest.fixture
def keep_resident(monkeypatch):
    """Has the resident kernel serve every call, with so many of the last pixels in shared memory."""

    def keep(pixels):
        monkeypatch.setattr(dispatch.Forward, "choose", lambda *_: cuda.ResidentConfig(pixels * cuda.SLICE_BYTES))
        dispatch.forward.forget()

    yield keep
    dispatch.forward.forget()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "channels", "levels", "points"),
    [(torch.float16, 32, 3, 4), (torch.bfloat16, 96, 3, 3), (torch.float32, 32, 3, 3), (torch.float16, 32, 1, 1)],
    ids=str,
)
def test_the_resident_kernel_wherever_shared_memory_ends(keep_resident, dtype, channels, levels, points):
    value, *sampling = inputs("cuda", dtype, SHAPES[:levels], queries=2501, heads=3, channels=channels, points=points)
    for kept in (1, 22, 40, 999):
        keep_resident(kept)
        for shapes in (SHAPES[:levels], torch.tensor(SHAPES[:levels], device="cuda", dtype=torch.int32)):
            out = tw.deformable_attention(value, shapes, *sampling)
            oracle.assert_accurate(out, oracle.deformable_attention, value, SHAPES[:levels], *sampling)


@pytest.mark.gpu
@pytest.mark.hopper
def test_an_encoders_many_queries_take_the_resident_kernel():
    shapes = [(100, 167), (50, 84), (25, 42), (13, 21)]
    value, locations, weights = inputs("cuda", torch.float16, shapes, queries=22223, heads=8)
    kernels = [
        tw.explain(tw.deformable_attention, value, shapes, locations[:, :queries], weights[:, :queries]).kernel
        for queries in (22223, 100)
    ]
    assert kernels == ["resident", "direct"]
    arguments = (value, shapes, locations, weights)
    oracle.assert_accurate(tw.deformable_attention(*arguments), oracle.deformable_attention, *arguments)


@pytest.fixture(params=["direct", "resident"])
def either_kernel(request, device, keep_resident):
    if request.param == "resident":
        if device != "cuda":
            pytest.skip("needs a CUDA GPU")
        keep_resident(3)


@pytest.fixture(params=[None, TMA], ids=["default", "tma"])
def config(request, device, either_kernel):
    if request.param and (device != "cuda" or torch.cuda.get_device_capability() < (9, 0)):
        pytest.skip("needs a GPU with TMA")
    return request.param


def sample(image, points, device, config):
    value = torch.tensor(image, device=device, dtype=torch.float16)
    locations = torch.tensor(points, device=device).view(1, -1, 1, 1, 1, 2)
    maps, weights = value.view(1, -1, 1, 1).expand(-1, -1, 1, 32), torch.ones_like(locations[..., 0])
    return tw.deformable_attention(maps, [value.shape], locations, weights, config=config)[0, :, 0].tolist()


def test_the_borders(device, config):
    points = [(0, 0), (1, 1), (0.5, 0.5), (0.75, 0.25), (1, 0.25), (-0.25, 0.5)]
    assert sample([[1, 2], [3, 4]], points, device, config) == [0.25, 1, 2.5, 2, 1, 0]


def test_float32_locations_are_not_rounded(device, config):
    assert sample([[column == 150 for column in range(160)]], [(150.5 / 160, 0.5)], device, config) == [1]


def test_wild_locations_read_nothing(device, config):
    value, locations, weights = inputs(device, torch.float32, queries=6)
    wild = torch.tensor([torch.nan, torch.inf, -torch.inf, 1e30, -1e30, 2**31], device=device)
    locations[0, ..., 0], locations[1, ..., 1] = wild.view(6, 1, 1, 1), wild.view(6, 1, 1, 1)
    results = both_passes(
        lambda v, at, w: tw.deformable_attention(v, SHAPES, at, w, config=config),
        *(value, locations, weights, torch.ones(2, 6, 64, device=device)),
    )
    assert not any(result.any() for result in results)


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_maps_edge_does_not_reach_points_off_it(device, config, poison):
    value, locations, weights = inputs(device, torch.float32, [(5, 6)], queries=6)
    edge = torch.ones(5, 6, dtype=torch.bool, device=device)
    edge[1:-1, 1:-1] = False
    off = torch.tensor([(-1, 0.5), (2, 0.5), (0.5, -1), (0.5, 2), (-1, -1), (torch.nan, 0.5)], device=device)
    locations[:] = off.view(6, 1, 1, 1, 2)
    locations[..., 0, :] = 0.45  # each query also has one point well inside
    clean, poisoned = (
        both_passes(
            lambda v, at, w: tw.deformable_attention(v, [(5, 6)], at, w, config=config),
            value.masked_fill(edge.view(-1, 1, 1), filling),
            locations,
            weights,
            torch.ones(2, 6, 64, device=device),
        )
        for filling in (0, poison)
    )
    assert all(result.any() for result in clean)
    torch.testing.assert_close(poisoned, clean)


def with_shapes_in_a_tensor(value, shapes, locations, weights):
    """Which the kernel reads. On the CPU only a compiled call leaves them there, so this calls the operator."""
    shapes = torch.tensor(shapes, device=value.device)
    if value.is_cuda:
        return tw.deformable_attention(value, shapes, locations, weights)
    return torch.ops.tilewright.deformable_attention(value, locations, weights, shapes, [], None)


@pytest.mark.parametrize(
    "shapes", [[(99, 99)] * 3, [(2**40, 2**40), (-5, 3), (2**31, 1)], [(1, 1)] * 3, [(5, 17), (9, 9), (0, 0)]], ids=str
)
def test_wrong_shapes_in_a_tensor_are_an_error_and_stay_inside_value(device, either_kernel, shapes):
    value, locations, weights = inputs(device, torch.float32, queries=3)
    guarded = torch.full((2, 3 * value.shape[1], 2, 32), torch.nan, device=device)
    inside, out = guarded[:, value.shape[1] : 2 * value.shape[1]].copy_(value), torch.zeros(1)
    with raises_by_the_next_call(device, "spatial_shapes"):
        out = with_shapes_in_a_tensor(inside, shapes, locations, weights)
    assert out.isfinite().all()
    if device == "cuda":  # where a backward pass may run before the error comes
        arguments = (torch.ones_like(out), inside, locations, weights, torch.tensor(shapes, device=device), [])
        assert torch.ops.tilewright.deformable_value_gradient(*arguments).isfinite().all()


def test_an_empty_level_is_no_error_and_reads_nothing(device, either_kernel):
    value, locations, weights = inputs(device, torch.float32, [(9, 9), (1, 1)], queries=3)
    value, locations[:, :, :, 0] = value[:, :81], 0.5
    value[:, 0] = torch.nan
    out = with_shapes_in_a_tensor(value, [(9, 9), (0, 7)], locations, weights)
    alone = tw.deformable_attention(value, [(9, 9)], locations[:, :, :, :1], weights[:, :, :, :1])
    torch.testing.assert_close(out, alone)


def test_float64_passes_gradcheck(device):
    shapes = [(3, 2), (2, 1)]
    tensors = inputs(device, torch.float64, shapes, batch=1, queries=2, channels=2, points=2)
    value, locations, weights = (x.double().requires_grad_() for x in tensors)
    given_shapes = torch.tensor(shapes, device=device)
    out = tw.deformable_attention(value, given_shapes, locations, weights)
    torch.testing.assert_close(out, oracle.deformable_attention(value, shapes, locations, weights), rtol=0, atol=1e-13)
    assert torch.autograd.gradcheck(
        lambda v, at, w: tw.deformable_attention(v, given_shapes, at, w), (value, locations, weights)
    )
    assert tw.explain(tw.deformable_attention, value, shapes, locations, weights).kernel == "reference"


@pytest.mark.parametrize("sizes", [{"batch": 0}, {"queries": 0}, {"points": 0}], ids=str)
def test_empty(device, sizes):
    leaves = [x.requires_grad_() for x in inputs(device, torch.float16, **sizes)]
    out = tw.deformable_attention(leaves[0], SHAPES, *leaves[1:])
    assert not any(x.any() for x in (out, *torch.autograd.grad(out.sum(), leaves)))


def test_mmcv_with_a_batch_that_its_step_does_not_divide(fast_device):
    value, locations, weights = inputs(fast_device, torch.float16, batch=154, queries=2)
    shapes, starts = torch.tensor(SHAPES, device=fast_device), torch.tensor([0, 63, 83], device=fast_device)
    out = MultiScaleDeformableAttnFunction.apply(value, shapes, starts, locations, weights, 64)
    oracle.assert_accurate(out, oracle.deformable_attention, value, SHAPES, locations, weights)


def test_autocast_and_compile_train(fast_device, monkeypatch):
    monkeypatch.undo()
    value, locations, weights = inputs(fast_device, torch.float32)
    project = torch.nn.Linear(32, 32, device=fast_device)

    def loss(value, locations, weights):
        with torch.autocast(fast_device, torch.bfloat16):
            out = tw.deformable_attention(project(value), SHAPES, locations, weights.softmax(-1))
        assert out.dtype == torch.bfloat16
        return out.float().square().sum(-1, keepdim=True)

    incoming = torch.ones(2, 11, 1, device=fast_device)
    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    for found, expected in zip(
        *(both_passes(f, value, locations, weights, incoming) for f in (compiled, loss)), strict=True
    ):
        assert expected.any()
        assert (found - expected).norm() <= torch.finfo(torch.bfloat16).eps * expected.norm()


@pytest.mark.parametrize("as_given", [lambda image: [image.shape], lambda image: torch.tensor([image.shape])])
def test_compiles_with_sizes_that_change(fast_device, as_given, monkeypatch):
    monkeypatch.undo()
    torch.compiler.reset()

    def attend(value, image, locations, weights):
        return tw.deformable_attention(value, as_given(image), locations, weights)

    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend="aot_eager")
    for shape in SHAPES[:2]:
        value, *points = inputs(fast_device, torch.float32, [shape])
        assert torch.equal(compiled(value, torch.empty(shape), *points), attend(value, torch.empty(shape), *points))


@pytest.mark.gpu
def test_a_batch_past_65535():
    check(*inputs("cuda", torch.float16, [(2, 2)], batch=65540, queries=9, heads=1), [(2, 2)])


@pytest.mark.gpu
def test_no_buffer_of_sampled_values():
    leaves = [x.requires_grad_() for x in inputs("cuda", torch.float16, [(64, 64)], queries=1024)]
    incoming = torch.ones(2, 1024, 64, device="cuda", dtype=torch.float16)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    torch.autograd.grad(tw.deformable_attention(leaves[0], [(64, 64)], *leaves[1:]), leaves, incoming)
    results, chains = sum(x.nbytes for x in (incoming, *leaves)), 19 * leaves[2].numel() + 5 * leaves[0][..., 0].numel()
    assert torch.cuda.memory_stats()["requested_bytes.all.peak"] - before <= results + chains


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(7, 9), (4, 5), (2, 2)], "adds up to 87 pixels; value has 85"),
        (torch.tensor([(7, 9), (4, 5), (1, 1)]), "adds up to 84"),
        (SHAPES[:2], "each of the locations' 3 levels"),
        ([(7, 9), (-4, -5), (1, 2)], "must have sizes"),
        ([63, 20, 2], "pairs of integers"),
    ],
)
def test_host_shapes_that_do_not_fit_are_refused(shapes, message):
    value, locations, weights = inputs("cpu", torch.float32)
    with pytest.raises((ValueError, TypeError), match=message):
        tw.deformable_attention(value, shapes, locations, weights)


@pytest.mark.parametrize(
    ("channels", "config", "message"),
    [
        pytest.param(24, TMA, "multiple of 16 up to 256, not 24", marks=on_hopper),
        pytest.param(
            32, tw.DeformableTmaConfig(8, 16, 8), "too much shared memory.* try .*stages = 1", marks=on_hopper
        ),
    ],
)
def test_a_pinned_kernel_that_cannot_run_says_why(channels, config, message):
    value, locations, weights = inputs("cuda", torch.float16, channels=channels)
    with pytest.raises(ValueError, match=message):
        tw.deformable_attention(value, SHAPES, locations, weights, config=config)


@pytest.mark.gpu
def test_it_tunes_over_every_kernel(monkeypatch):
    monkeypatch.setattr(store, "save", lambda *_: None)
    value, locations, weights = inputs("cuda", torch.float16, SHAPES[:1])
    ranking = tw.tune(tw.deformable_attention, value, SHAPES[:1], locations, weights)
    assert not ranking.dropped
    kinds = {type(timed.config).__name__ for timed in ranking}
    assert {"DirectConfig", "ResidentConfig"} <= kinds
    assert ("DeformableTmaConfig" in kinds) == (torch.cuda.get_device_capability() >= (9, 0))


@pytest.mark.targets
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_the_cuda_kernels_compile_without_spills(dtype):
    call = DeformableCall(*inputs("cpu", dtype), None, [])
    for card in ("a100", "rtx4090", "h100", "b200", "rtx5090"):
        for kernel in (*cuda.gradient_kernels(call, cuda.CROWDED), *cuda.gradient_kernels(call, cuda.SPARSE)):
            assert (kernel.resources(card).spill_bytes, kernel.resources(card).stack_bytes) == (0, 0)
    for shape in COMMON_SHAPES:
        binary = cuda.staged_kernel(call, tw.DeformableTmaConfig(*shape))._build(GPUS["h100"])
        assert (binary.resources.spill_bytes, binary.resources.shared_bytes) == (0, 0)
        assert "cp.async.bulk.tensor.5d" in binary.ptx
        assert "fence.proxy.async" in binary.ptx  # between a lane's reads of a stage and TMA's next load into it
