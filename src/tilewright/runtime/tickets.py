"""Counters from which the blocks of a persistent grid draw their work. A kernel finds one at 0, and leaves it so."""

import torch

_by_stream: dict[tuple[int, int], torch.Tensor] = {}


def counter(device: torch.device) -> torch.Tensor:
    """For a launch on the current stream, whose kernels run one after another and so can share it."""
    with torch.cuda.device(device):
        if torch.cuda.is_current_stream_capturing():  # a graph may be replayed on any stream, beside any other
            return torch.zeros(1, dtype=torch.int32, device=device)
    key = (device.index, torch._C._cuda_getCurrentRawStream(device.index))
    if key not in _by_stream:
        _by_stream[key] = torch.zeros(1, dtype=torch.int32, device=device)
    return _by_stream[key]
