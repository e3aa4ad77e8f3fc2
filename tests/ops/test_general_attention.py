import pytest
import torch

from attention_cases import check, check_gradients, tensors


@pytest.mark.gpu
@pytest.mark.parametrize(("dim", "v_dim"), [(66, 30), (30, 66), (30, 10), (130, 66)])
def test_unequal_dims_whose_tiles_may_share_memory(dim, v_dim):
    """Loads that are not aligned are not pipelined, so one tile may take another's place. See `_block_dims`."""
    from attention_kernels import forced

    q, k, v = tensors("cuda", torch.float16, 2, 100, 100, dim=dim, v_dim=v_dim)
    with forced("general"):
        check(q, k, v)
        check_gradients(q, k, v)
