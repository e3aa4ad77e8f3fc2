import pytest
import torch

import tilewright as tw
from attention_cases import VIEWS, integers, kernels_launched, tensors


def test_cpu_tensors_take_the_reference():
    explained = tw.explain(tw.attention, *tensors("cpu", torch.float16, 1, 4, 4), causal=True)
    assert (explained.kernel, explained.config) == ("reference", None)
    assert "on cpu" in str(explained)


def test_the_arguments_are_checked_and_nothing_is_run(kernel_device):
    q, k, v = tensors(kernel_device, torch.float16, 1, 4, 4)
    cache = torch.zeros_like(k)
    assert tw.explain(tw.append_to_cache, cache, cache, k, v, 0).kernel == "append_to_cache"
    assert not cache.any()
    with pytest.raises(ValueError, match="k has dim 8"):
        tw.explain(tw.attention, q, k[..., :8], v)
    with pytest.raises(TypeError, match="it must be one of tilewright's ops"):
        tw.explain(torch.add, q, q)


def test_other_ops_name_their_config(kernel_device):
    x, weight = torch.randn(40, 64, device=kernel_device), torch.randn(8, 64, device=kernel_device)
    assert "Gemv(" in str(tw.explain(tw.linear, x[:1], weight))
    assert "Cublas(" in str(tw.explain(tw.linear, x, weight))


def decoding(page_size, queries):
    q, k, v = tensors("cuda", torch.float16, 1, queries, page_size)
    return tw.attention_cached, (q, k, v, integers([page_size], "cuda")), {"block_table": integers([[0, 0]], "cuda")}


def dense(*shape, dtype=torch.float16, layout="fused", dim=64, **options):
    q, k, v = tensors("cuda", dtype, *shape, dim=dim)
    return tw.attention, (q, k, v) if layout == "fused" else VIEWS[layout](q, k, v), options


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize(
    ("make", "kernel", "why"),
    [
        (lambda: dense(1, 200, 200), "hopper", "the config is the default"),
        (lambda: dense(1, 200, 200, config=tw.HopperAttentionConfig()), "hopper", "config pins it"),
        (lambda: dense(1, 200, 200, dim=50), "hopper", "first copies q, k, v"),
        (lambda: dense(1, 64, 4096), "hopper", "keys are split 8 ways"),
        (lambda: dense(1, 200, 200, dtype=torch.float32), "general", "not torch.float32"),
        (lambda: dense(1, 200, 200, layout="v transposed"), "general", "a copy of v"),
        (lambda: decoding(16, queries=1), "general", "once for each head"),
        (lambda: decoding(4, queries=40), "mma", "takes pages of 16 tokens or more, not 4"),
    ],
)
def test_names_the_kernel_that_then_runs_and_why(make, kernel, why):
    op, arguments, options = make()
    explained = tw.explain(op, *arguments, **options)
    assert explained.kernel == kernel
    assert why in str(explained)
    assert f"{kernel}_attention" in kernels_launched(lambda: op(*arguments, **options))
