"""Times kernels that take less than their launch does, by replaying CUDA graphs of them."""

from functools import partial

import torch

from tilewright.runtime import timing
from tilewright.runtime.graph import Recorder
from tilewright.runtime.timing import Work

BEYOND_L2 = 2**28  # bytes; a memory-bound kernel takes copies of its input in turn, so that none is found in L2


def replayed_seconds(contenders: dict[str, list[Work]]) -> dict[str, float]:
    """Of one of each contender's calls."""
    recorder = Recorder(torch.device("cuda", torch.cuda.current_device()))
    graphs = {name: recorder.capture(partial(_call_each, calls))[0] for name, calls in contenders.items()}
    seconds = timing.gpu_seconds({name: graph.replay for name, graph in graphs.items()})
    return {name: seconds[name] / len(calls) for name, calls in contenders.items()}


def _call_each(calls: list[Work]) -> None:
    for call in calls:
        call()
