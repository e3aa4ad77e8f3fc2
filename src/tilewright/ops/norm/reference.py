import torch


def rms_norm(x: torch.Tensor, weight: torch.Tensor, eps: float, residual: torch.Tensor | None) -> list[torch.Tensor]:
    total = (x if residual is None else x + residual).contiguous()
    if weight.dtype == x.dtype:
        normed = torch.rms_norm(total, weight.shape, weight, eps)
    else:
        normed = torch.rms_norm(total.float(), weight.shape, weight.float(), eps).to(x.dtype)
    return [normed] if residual is None else [normed, total]


def rms_norm_backward(
    out_gradient: torch.Tensor, total_gradient: torch.Tensor | None, x: torch.Tensor, weight: torch.Tensor, eps: float
) -> list[torch.Tensor]:
    values, gradients = x.float(), out_gradient.float()
    weighted = gradients * weight
    mean_square = values.square().mean(-1, keepdim=True) + eps
    along_x = (weighted * values).mean(-1, keepdim=True) / mean_square
    rms = mean_square.sqrt()
    x_gradient = (weighted - along_x * values) / rms
    if total_gradient is not None:
        x_gradient += total_gradient
    weight_gradient = (gradients * (values / rms)).sum_to_size(weight.shape)
    return [x_gradient.to(x.dtype).contiguous(), weight_gradient.to(weight.dtype).contiguous()]
