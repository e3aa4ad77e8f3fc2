import torch

from tilewright.ops import checks


def rope(
    x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, positions: torch.Tensor, interleaved: bool
) -> torch.Tensor:
    checks.require_within("positions", positions.flatten().tolist(), cos.shape[0] - 1, "the last row of cos and sin")
    for_each_head = positions.unsqueeze(-1)
    cos, sin = torch.embedding(cos, for_each_head).float(), torch.embedding(sin, for_each_head).float()
    out = x.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    pairs = cos.shape[-1]
    if interleaved:
        real, imaginary = out[..., 0 : 2 * pairs : 2], out[..., 1 : 2 * pairs : 2]
    else:
        real, imaginary, _ = out.tensor_split((pairs, 2 * pairs), -1)
    real_sin = real * sin
    real.mul_(cos).addcmul_(imaginary, sin, value=-1)
    imaginary.mul_(cos).add_(real_sin)
    return out.to(x.dtype)
