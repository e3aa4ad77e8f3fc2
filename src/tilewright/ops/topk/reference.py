import torch


def topk(x: torch.Tensor, k: int, dim: int, largest: bool) -> list[torch.Tensor]:
    """`torch.topk` would not break ties by index."""
    results = torch.sort(x, stable=True, dim=dim, descending=largest)
    return [result.narrow(dim, 0, k).clone(memory_format=torch.contiguous_format) for result in results]
