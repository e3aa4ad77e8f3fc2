import torch


def sort(x: torch.Tensor, dim: int, descending: bool) -> list[torch.Tensor]:
    return [result.contiguous() for result in torch.sort(x, stable=True, dim=dim, descending=descending)]
