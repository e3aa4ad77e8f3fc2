"""Which kernels a workload launches. As a program, it runs the workloads that it is given."""

import faulthandler
import json
import sys
import time
import traceback
from collections import Counter
from pathlib import Path
from unittest import mock

import torch

import tile_kernels
import tilewright
from kernel_names import kernels_in
from sanitizer.workloads import WORKLOADS, past_the_end
from tilewright.runtime.launch import Launch
from tilewright.runtime.triton_kernel import TritonKernel

CONTROL = past_the_end.__name__
REPORT = "launched "
SLOW_SECONDS = 60  # after which the log shows where a workload is
KERNELS = kernels_in(Path(tilewright.__file__).parent) | tile_kernels.KERNELS


def launched_by(workload):
    launched, launch_triton, launch_cuda = Counter(), TritonKernel.launch, Launch.__call__

    def triton(kernel, device, grid, *arguments, **constants):
        launched[kernel.function.__name__] += 0 not in grid
        return launch_triton(kernel, device, grid, *arguments, **constants)

    def cuda(launch):
        launched[launch.kernel.name] += 1
        launch_cuda(launch)

    torch.manual_seed(0)
    with mock.patch.object(TritonKernel, "launch", triton), mock.patch.object(Launch, "__call__", cuda):
        (WORKLOADS | {CONTROL: past_the_end})[workload]()
    torch.cuda.synchronize()
    return +launched


def main(workloads):
    """One that raises does not keep the others from being checked."""
    failed = False
    for name in workloads:
        print(f"starting {name} after {time.process_time():.0f} s of CPU", flush=True)
        faulthandler.dump_traceback_later(SLOW_SECONDS, repeat=True)
        try:
            print(REPORT + json.dumps(launched_by(name)), flush=True)
        except Exception:
            traceback.print_exc()
            failed = True
    return failed


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
