"""A call of the kernel between a model's projections and latent attention."""

import torch


def store_call(device, dtype, rank=512, tail=64, interleaved=True):
    """Of four tokens, the first two of which are absorbed and one has no slot."""
    shapes = (2, 4, 1, rank + tail), (4, 35, 8 + tail), (2, 35, rank + tail), (4, 8 + rank + tail), (rank,)
    pages, q, wide_q, down, norm = (torch.randn(shape).to(device, dtype) for shape in shapes)
    places = torch.tensor([[8, 0, 3, 5], [7, -1, 0, 2]], dtype=torch.int32).to(device)
    angles = torch.randn(9, tail // 2)
    tables = angles.cos().to(device), angles.sin().to(device)
    return pages, q, wide_q, down[:, 8:], norm, *places, *tables, 1e-6, interleaved
