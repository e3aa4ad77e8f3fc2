import torch

from tilewright.ops.sample.adjust import AdjustCall


def adjust_call(device, dtype, length):
    """Four rows: with nothing to change, with penalties, with a mask, and with both."""
    call = AdjustCall(
        logits=(5 * torch.randn(4, length)).to(dtype),
        seats=torch.tensor([0, 2, 0, 1], dtype=torch.int32),
        mask_rows=torch.tensor([-1, -1, 1, 0], dtype=torch.int32),
        penalties=torch.tensor([[1, 0, 0], [1.3, 0.5, -0.25], [1, 0, 0], [0.7, -2, 1.5]]),
        seen=torch.randint(8, (3, length), dtype=torch.int32),
        biases=torch.randn(3, length) * torch.tensor([0, 1, 1])[:, None],
        masks=torch.randint(-(2**31), 2**31, (2, -(-length // 32))).int(),
        drafts=torch.tensor([[-1, -1], [5, 5], [-1, -1], [-1, 30]], dtype=torch.int32),
    )
    return call._make(None if tensor is None else tensor.to(device) for tensor in call)
