import torch
import torch.nn.functional as F

# Without half-precision instructions, PyTorch multiplies several rows of halves three times slower than floats.
_HAS_INSTRUCTIONS = {
    torch.bfloat16: torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported(),
    torch.float16: torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_fp16_supported(),
    torch.float32: True,
}
ROWS_WORTH_WIDENING = 8


def linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    if _HAS_INSTRUCTIONS[x.dtype] or x.numel() < ROWS_WORTH_WIDENING * x.shape[-1]:
        return F.linear(x, weight, bias)
    return F.linear(x.float(), weight.float(), None if bias is None else bias.float()).to(x.dtype)
