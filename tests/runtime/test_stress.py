"""The runtime among other processes and threads, on a bad disk, and over a long life."""

import gc
import itertools
import multiprocessing
import os
import random
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import psutil
import pytest
import torch

import cache_users
import tilewright as tw
from op_calls import calls

each_user = pytest.mark.parametrize("user", cache_users.USERS)
each_compiler = pytest.mark.parametrize("user", ["nvrtc", "triton"])


class Use(NamedTuple):
    result: str | None
    log: str
    status: int

    @property
    def worked(self):
        return "Compiling" in self.log or "Tuning" in self.log


@pytest.fixture(scope="module")
def processes(pytestconfig):
    """Runs so many at once, each of which uses the folder."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([cache_users.__name__])

    def run(user, folder, hardship=None, count=1):
        start, pipes = context.Barrier(count), [context.Pipe(duplex=False) for _ in range(count)]
        started = [
            context.Process(target=cache_users.use, args=(user, folder, hardship, start, end), daemon=True)
            for _, end in pipes
        ]
        for process in started:
            process.start()
        for process in started:
            process.join(120)
        answers = (end.recv() if end.poll() else (None, "") for end, _ in pipes)
        return [Use(*answer, process.exitcode) for answer, process in zip(answers, started, strict=True)]

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(pytestconfig.rootpath / "tests"), prepend=os.pathsep)
        yield run


@pytest.fixture(scope="module")
def filled(processes, tmp_path_factory):
    """A cache that each user has used once, and what each got."""
    folder = tmp_path_factory.mktemp("filled")
    uses = {user: processes(user, folder)[0] for user in cache_users.USERS}
    assert all(use.worked and use.result.isalnum() for use in uses.values()), uses
    moved = folder.rename(folder.with_name("moved"))  # so that no copy can lean on the files' first place
    return moved, {user: use.result for user, use in uses.items()}


@pytest.fixture
def use(processes, filled, user, tmp_path):
    """Has one process use the test's folder, and come by the right result."""

    def run(hardship=None):
        (outcome,) = processes(user, tmp_path, hardship)
        assert (outcome.result, outcome.status) == (filled[1][user], 0)
        return outcome

    yield run
    for path in (tmp_path, *tmp_path.rglob("*")):
        path.chmod(0o700)


@pytest.fixture
def copy(filled, tmp_path):
    return shutil.copytree(filled[0], tmp_path, dirs_exist_ok=True)


def files_in(folder):
    return [path for path in folder.rglob("*") if path.is_file() and path.suffix != ".lock"]


def make_read_only(folder):
    for path in (folder, *folder.rglob("*")):
        path.chmod(0o555)


@each_user
def test_four_processes_start_on_an_empty_cache(processes, filled, user, tmp_path):
    uses = processes(user, tmp_path, count=4)
    assert {(use.result, use.status) for use in uses} == {(filled[1][user], 0)}
    assert user == "tuning" or sum(use.worked for use in uses) == 1  # tuners take no lock
    assert "damaged" not in "".join(use.log for use in uses)


@each_user
def test_a_kill_in_mid_write_leaves_nothing_that_counts(processes, use, user, tmp_path):
    (killed,) = processes(user, tmp_path, cache_users.killed_in_mid_write)
    assert killed.status == -signal.SIGXFSZ
    assert 100 in [path.stat().st_size for path in files_in(tmp_path)]
    assert [use().worked, use().worked] == [True, False]


@each_compiler
def test_a_full_disk_only_costs_time_and_leaves_nothing_behind(use, tmp_path):
    assert "No space left on device" in use(cache_users.full_disk).log
    assert files_in(tmp_path) == []


def test_with_every_disk_full_nvrtc_carries_on_and_the_others_say_what_to_set(processes, filled, tmp_path):
    nvrtc, triton, tuning = (processes(user, tmp_path, cache_users.every_disk_full)[0] for user in cache_users.USERS)
    assert nvrtc.result == filled[1]["nvrtc"]
    assert "set TMPDIR" in triton.result
    assert "set TILEWRIGHT_CACHE_DIR" in tuning.result


@each_user
def test_damaged_files_are_replaced(use, copy):
    for path in files_in(copy):
        if path.name != "seal":
            path.write_bytes(bytes(path.stat().st_size))
    assert [use().worked, use().worked] == [True, False]


@each_user
def test_a_cache_serves_after_it_is_moved_and_made_read_only(use, copy):
    """As in a container's image."""
    make_read_only(copy)
    assert use(cache_users.bound_by_modes).log == ""


@each_compiler
def test_an_empty_read_only_cache_only_costs_time(use, tmp_path):
    make_read_only(tmp_path)
    assert "set TILEWRIGHT_CACHE_DIR" in use(cache_users.bound_by_modes).log


@pytest.mark.parametrize("user", ["nvrtc"])
def test_so_does_a_damaged_entry_that_cannot_be_replaced(use, copy):
    """As another user's in a shared folder, where the lock is still to be had."""
    for entry in copy.glob("kernels/*/"):
        (entry / "seal").write_text("broken")
        make_read_only(entry)
    assert "set TILEWRIGHT_CACHE_DIR" in use(cache_users.bound_by_modes).log


def test_a_read_only_store_refuses_to_tune(processes, tmp_path):
    make_read_only(tmp_path)
    (refused,) = processes("tuning", tmp_path, cache_users.bound_by_modes)
    assert "set TILEWRIGHT_CACHE_DIR to a writable folder" in refused.result


@pytest.mark.gpu
def test_four_threads_on_four_streams(monkeypatch):
    """Their shapes are the same, so they share every prepared launch; their values are not."""
    monkeypatch.undo()  # poisoning would keep their launches apart

    def persistent(q, k, v):
        with tw.reserve_sms(torch.cuda.get_device_properties().multi_processor_count - 4):
            return tw.attention(q, k, v, causal=True)  # its blocks draw tiles from a counter

    def new_work():
        work = calls("cuda")
        step, inputs = work["gated_delta_step"]  # which moves its states on
        work["gated_delta_step"] = lambda *tensors: step(*(x.clone() for x in tensors)), inputs
        return [*work.values(), (persistent, calls("cuda", length=1000)["attention"][1])]

    works, start = [new_work() for _ in range(4)], threading.Barrier(4, timeout=60)
    expected = [[function(*tensors) for function, tensors in work] for work in works]
    torch.cuda.synchronize()

    def wrong_results(work, results):
        with torch.cuda.stream(torch.cuda.Stream()):
            start.wait()
            torch.cuda._sleep(100_000_000)  # so that the streams fill up, and then run side by side
            rounds = [[function(*tensors) for function, tensors in work] for _ in range(50)]
            return sum(not torch.equal(*pair) for found in rounds for pair in zip(found, results, strict=True))

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(wrong_results, works, expected)) == [0] * 4


def calls_of_changing_shapes(device):
    """Without end. Hardly any shape comes twice, and all take the same few kernels."""
    draw = random.Random(0).randint
    x = torch.randn(64, 512, 2, 64, device=device, dtype=torch.float16)
    rows, lengths = x.view(-1, 2048), torch.full((64,), 9, dtype=torch.int32, device=device)

    def matrix():
        return rows[: draw(2, 2048), : 16 * draw(65, 127)]

    def qkv(most_batch=64):
        batch, keys = draw(1, most_batch), draw(17, 512)
        return x[:batch, : draw(17, 64)], x[:batch, :keys], x[:batch, :keys]

    def train():
        leaves = [part.detach().requires_grad_() for part in qkv(16)]
        out = tw.attention(*leaves, causal=True)
        torch.autograd.grad(out, leaves, out.detach())

    def decode():
        q, k, v = qkv()
        tw.attention_cached(q[:, :1], k, v, lengths[: len(q)])

    cheap = [
        lambda: tw.rms_norm(part := matrix(), part[0]),
        lambda: tw.swiglu(*[matrix()] * 2),
        lambda: tw.linear((part := matrix())[0], part),
        lambda: tw.argmax(matrix()),
        lambda: tw.reduce(matrix(), "sum"),
    ]
    return itertools.cycle([*cheap * 9, decode, decode, *[lambda: tw.attention(*qkv(), causal=True)] * 2, train])


@pytest.mark.gpu
def test_memory_is_flat_over_100_000_calls_of_changing_shapes(monkeypatch):
    monkeypatch.undo()
    stream = calls_of_changing_shapes("cuda")

    def memory_after(count):
        for call in itertools.islice(stream, count):
            call()
        torch.cuda.synchronize()
        gc.collect()
        return psutil.Process().memory_info().rss, torch.cuda.memory_allocated(), torch.cuda.memory_reserved()

    before = memory_after(25_000)  # by then all is compiled, and the caches of plans have been full
    host, allocated, reserved = (b - a for a, b in zip(before, memory_after(75_000), strict=True))
    assert host < 8 * 2**20
    assert allocated == 0
    assert reserved <= 20 * 2**20  # one more of the allocator's blocks
