import torch


def rms_norm(x: torch.Tensor, weight: torch.Tensor, eps: float, residual: torch.Tensor | None) -> list[torch.Tensor]:
    total = (x if residual is None else x + residual).contiguous()
    if weight.dtype == x.dtype:
        normed = torch.rms_norm(total, weight.shape, weight, eps)
    else:
        normed = torch.rms_norm(total.float(), weight.shape, weight.float(), eps).to(x.dtype)
    return [normed] if residual is None else [normed, total]
