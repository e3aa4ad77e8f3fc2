"""The three things that live in the cache folder, each used as a process with no GPU can use it.

Processes fork from a server that has imported this, since a process either interprets Triton or compiles it.
"""

import ctypes
import errno
import hashlib
import logging
import logging.handlers
import os
import resource
import signal
import sys
from types import SimpleNamespace

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.runtime.cache import triton_key

from tilewright.runtime.cache import cache_dir
from tilewright.runtime.compiler import Source, compile_kernel, nvrtc_version
from tilewright.runtime.triton_kernel import triton_kernel
from tilewright.runtime.tuning import store

SOURCE = Source("fill", 'extern "C" __global__ void fill(int* out) { out[threadIdx.x] = 7; }', "fill.cu")
KEY, CONFIG = store.Key("fill", "a card", "a digest", {"rows": 8}), {"warps": 4}


@triton_kernel()
def fill(out):
    tl.store(out + tl.arange(0, 32), 7)


def nvrtc():
    return compile_kernel(SOURCE, "sm_80", {}).cubin


def triton_():
    target = GPUTarget("cuda", 80, 32)
    driver = SimpleNamespace(get_current_device=int, get_current_stream=int, get_current_target=lambda: target)
    triton.runtime.driver.set_active(driver)
    return fill.function.warmup(torch.int32, grid=(1,)).asm["cubin"]


def tuning():
    if not store.load("fill"):
        store.log.warning("Tuning")
        store.require_writable(KEY)
        store.save(KEY, CONFIG, 1.0)
    return repr(store.load("fill")[0].config).encode()


USERS = {"nvrtc": nvrtc, "triton": triton_, "tuning": tuning}


def use(user, folder, hardship, start, results):
    """Sends a digest of what it got, or the error, and what it logged."""
    os.environ["TILEWRIGHT_CACHE_DIR"] = str(folder)
    heard = logging.handlers.BufferingHandler(capacity=100)
    logging.getLogger("tilewright").addHandler(heard)
    sys.dont_write_bytecode = True
    start.wait()
    if hardship:
        hardship()
    try:
        result = hashlib.sha256(USERS[user]()).hexdigest()
    except OSError as error:
        result = repr(error)
    results.send((result, "\n".join(record.getMessage() for record in heard.buffer)))


def full_disk():
    """Only the cache's: the temporary folder is on another."""

    def refuse(event, arguments):
        if event == "open" and arguments[2] & os.O_WRONLY and str(arguments[0]).startswith(str(cache_dir())):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    sys.addaudithook(refuse)


def every_disk_full():
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))


def killed_in_mid_write():
    """By the system, at the 101st byte of a file."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    store.ROOM_BYTES = 0  # so that it is the result that gets cut
    every_disk_full()


def bound_by_modes():
    """Root is not, until it gives up its capabilities."""
    header, no_capabilities = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
    assert ctypes.CDLL(None).capset(header, no_capabilities) == 0


# Both are slow the first time, which the forks are then spared.
triton_key()
nvrtc_version()
