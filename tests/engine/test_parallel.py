"""A process takes seconds to start, so wherever a thread can stand for a rank, it does."""

import copy
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
import torch

import command_line
import oracle
import tilewright as tw
import tiny_models
from family_models import HYBRID
from tilewright.engine import placement
from tilewright.engine.loop import EngineError
from tilewright.engine.parallel import follower
from tilewright.engine.parallel.group import Group, file_store
from tilewright.engine.parallel.leader import Leader, Team
from tilewright.engine.parallel.link import GOODBYE, Link
from tilewright.engine.runner import Sizes
from tilewright.engine.settings import Settings
from tilewright.models.attention import Attention
from tilewright.models.checkpoint import Checkpoint
from tilewright.models.decoder import Decoder
from tilewright.models.loader import Shard

CPU = torch.device("cpu")
PROGRAM = Path(__file__).with_name("parallel_program.py")
GREEDY = tw.SamplingParams(max_tokens=12, temperature=0, ignore_eos=True)
SAMPLED = replace(GREEDY, temperature=1, top_k=50, seed=7, top_logprobs=3)
PATIENCE = 120  # seconds, after which a hang is a failure


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    torch.manual_seed(0)
    heads = {"num_attention_heads": 12, "num_key_value_heads": 6}
    tiny_models.save(folder, hidden_size=96, attention_bias=True, mlp_bias=True, **heads)
    return folder


@pytest.fixture
def ranks_in_threads(monkeypatch, tmp_path):
    """The followers' own code, over real links and gloo. A rank's error is not followed by its death here."""

    def follow(link, store):
        follower._serve(link, file_store(store), None)
        link.close()

    def start(team, ranks):
        store = str(tmp_path / f"store-{id(team)}")
        for _ in range(1, ranks):
            ours, theirs = socket.socketpair()
            threading.Thread(target=follow, args=(Link(theirs), store), daemon=True).start()
            team.add(Link(ours))
        return file_store(store)

    monkeypatch.setattr(Team, "start", start)
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    monkeypatch.setattr(follower, "FAULT_POLL", None)


def plan_for(folder, **options):
    return placement.Plan.of(Checkpoint(folder), Settings(folder, max_batch=8, prefill_chunk=512, **options))


def processes_of(llm):
    return {rank: psutil.Process(process.pid) for rank, process in llm._loop.model.team.processes.items()}


def assert_same_completions(llm, alone):
    """A prompt of several chunks beside short ones, and one too long for a graph."""
    prompts, params = ["a", "bc" * 140, "def" * 9], [SAMPLED, replace(GREEDY, logprobs=True), SAMPLED]
    for found, expected in zip(llm.generate(prompts, params), alone.generate(prompts, params), strict=True):
        assert (found.text, found.token_ids) == (expected.text, expected.token_ids)
        assert found.logprobs == pytest.approx(expected.logprobs, abs=1e-4)
        assert found.top_logprobs == (
            expected.top_logprobs and [pytest.approx(likeliest, abs=1e-4) for likeliest in expected.top_logprobs]
        )


@pytest.mark.parametrize("speculate", ["lookup", "draft"])
def test_drafts_reach_every_rank(folder, ranks_in_threads, speculate):
    prompts, params = ["a", "bc"], [replace(SAMPLED, regex="(abc){4}"), SAMPLED]
    with tw.LLM(
        folder, device="cpu", tensor_parallel=2, speculate=folder if speculate == "draft" else speculate
    ) as llm:
        found = llm.generate(prompts[:1], params[:1]) + llm.generate(prompts[1:], params[1:])
    for ours, plain in zip(found, tw.LLM(folder, device="cpu", speculate=False).generate(prompts, params), strict=True):
        assert ours.token_ids == plain.token_ids
        assert ours.logprobs == pytest.approx(plain.logprobs, abs=1e-4)
    assert sum(ours.accepted_tokens for ours in found) > 2


def test_recurrent_states_follow_drafts_preemption_and_the_next_turn_on_two_ranks(ranks_in_threads, tmp_path):
    tiny_models.save(tmp_path, family="qwen3_5_text", **HYBRID)
    alone = tw.LLM(tmp_path, device="cpu", speculate=False, prefix_caching=False)
    with tw.LLM(tmp_path, device="cpu", tensor_parallel=2, prefill_chunk=23, max_length=96, cache_tokens=96) as llm:

        def checked(prompts, params):
            found = llm.generate(prompts, params)
            for ours, plain in zip(found, alone.generate(prompts, params), strict=True):
                assert ours.logprobs == pytest.approx(plain.logprobs, abs=1e-4)
            return found[0]

        first = checked([[7] * 24], replace(SAMPLED, regex="(abc){4}"))
        assert first.accepted_tokens > 2
        assert checked([[7] * 24 + first.token_ids + [9], [9]], SAMPLED).cached_tokens == 32
        checked(["a" * 40, "b" * 40], SAMPLED)
        assert llm._loop.scheduler.preemptions > 0


def test_grammars_penalties_scores_and_new_weights_on_two_ranks(folder, ranks_in_threads, tmp_path):
    heads = {"num_attention_heads": 12, "num_key_value_heads": 6}
    trained = tiny_models.save(tmp_path, hidden_size=96, attention_bias=True, mlp_bias=True, **heads)
    prompts = ["a", "bc" * 140, "def"]
    params = [
        replace(SAMPLED, regex="[a-f]{9}"),
        replace(GREEDY, prompt_logprobs=True),
        replace(GREEDY, presence_penalty=2),
    ]
    with tw.LLM(folder, device="cpu", tensor_parallel=2, prefill_chunk=270) as llm:
        for source in (folder, tmp_path):
            found, expected = llm.generate(prompts, params), tw.LLM(source, device="cpu").generate(prompts, params)
            assert [one.token_ids for one in found] == [one.token_ids for one in expected]
            assert found[1].prompt_logprobs[1:] == pytest.approx(expected[1].prompt_logprobs[1:], abs=1e-4)
            llm.update_weights(trained.named_parameters())


@pytest.mark.parametrize(
    ("ranks", "dtype", "options", "saved"),
    [
        (2, torch.float32, {}, {}),
        (2, torch.float32, {}, {"tie_word_embeddings": True}),  # though the head differs
        (2, torch.bfloat16, {"family": "qwen2", "max_shard_size": "60KB"}, {}),
        (2, torch.float16, {"family": "qwen3", "tie_word_embeddings": True}, {}),
        (4, torch.float32, {"num_key_value_heads": 4, "intermediate_size": 99, "attention_bias": True}, {}),
        (2, torch.float32, {"intermediate_size": 80, "mlp_bias": True}, {}),
    ],
    ids=str,
)
def test_shards_give_transformers_logits(tmp_path, fast_device, ranks, dtype, options, saved):
    model = tiny_models.save(tmp_path, tokenizer=False, **options)
    tiny_models.edit_json(tmp_path / "config.json", **saved)
    plan, device = plan_for(tmp_path, dtype=dtype), placement.choose_device(fast_device)
    tokens = [0, 256, 127, 128, 129, *range(3, 256, 16)]

    def logits(rank):
        group = Group(Shard(rank, ranks), [device] * ranks)
        runner = plan.load(Checkpoint(tmp_path), device, Sizes(4, 64, 1, 64), group)
        group.connect(file_store(str(tmp_path / "store")))
        return tiny_models.runner_logits(runner, tokens, 16)

    with ThreadPoolExecutor(ranks) as pool:
        first, *others = pool.map(logits, range(ranks))
    assert all(torch.equal(first, other) for other in others)
    truth = tiny_models.their_logits(copy.deepcopy(model).double(), tokens, 16)
    oracle.assert_within_twice(first, truth, tiny_models.their_logits(model.to(dtype), tokens, 16))


@pytest.mark.parametrize("weights", ["checkpoint", "random"])
def test_a_rank_holds_its_shard_of_the_same_model_and_no_more(folder, weights):
    plan, groups = plan_for(folder, weights=weights), [None, *(Group(Shard(rank, 3), [CPU] * 3) for rank in range(3))]
    whole, *shards = (
        plan.load(Checkpoint(folder), CPU, Sizes(1, 16, 1, 16), group).decoder.weights for group in groups
    )
    for name, part in whole.parts.items():
        tensors = [shard.parts[name].tensor for shard in shards]
        if name.endswith(("norm.weight", "o_proj.bias", "down_proj.bias")):
            assert all(torch.equal(tensor, part.tensor) for tensor in tensors)
        else:
            assert torch.equal(torch.cat(tensors, int("o_proj" in name or "down_proj" in name)), part.tensor)
    for shard in shards:
        storages = [part.tensor.untyped_storage() for part in shard.parts.values()]
        held = sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
        assert held == shard.nbytes < 0.34 * whole.nbytes


def test_the_cache_is_split_and_is_the_smallest_that_any_rank_fits(folder, ranks_in_threads, monkeypatch):
    weight_bytes = plan_for(folder).architecture.weight_bytes(torch.float32, Shard(1, 2))
    token_bytes = 2 * 2 * 3 * 32 * 4
    scarce = 2 * (weight_bytes + 128 * token_bytes)  # the two ranks share it
    monkeypatch.setattr(
        placement, "free_bytes", lambda _: 2**40 if threading.current_thread() is threading.main_thread() else scarce
    )
    with tw.LLM(folder, device="cpu", tensor_parallel=2) as llm:
        assert (llm.max_length, llm.cache_tokens) == (64, 64)
        assert llm._loop.model.runner.cache.nbytes == 64 * token_bytes
    with pytest.raises(MemoryError, match=r"rank 1 failed: .* a cache of 200 tokens .* for each rank"):
        tw.LLM(folder, device="cpu", tensor_parallel=2, max_length=200)


@pytest.mark.parametrize(
    ("error", "message"),
    [(ValueError("the file is damaged"), "the file is damaged"), (torch.OutOfMemoryError(), "the GPU ran out of")],
)
def test_a_followers_error_in_loading_is_the_callers(folder, ranks_in_threads, monkeypatch, error, message):
    def load(decoder, *_):
        if decoder.shard.rank == 2:
            raise error

    monkeypatch.setattr(Decoder, "load", load)
    with pytest.raises(ValueError if isinstance(error, ValueError) else MemoryError, match=f"rank 2 failed: {message}"):
        tw.LLM(folder, device="cpu", tensor_parallel=3)


@pytest.mark.parametrize("rank", [0, 1])
def test_an_error_within_a_step_ends_the_engine(folder, ranks_in_threads, monkeypatch, rank):
    attend = Attention.forward

    def out_of_memory(layer, *arguments):
        if layer.rank.shard.rank == rank:
            raise torch.OutOfMemoryError
        return attend(layer, *arguments)

    monkeypatch.setattr(Attention, "forward", out_of_memory)
    with tw.LLM(folder, device="cpu", tensor_parallel=2) as llm:
        for _ in range(2):
            with pytest.raises(EngineError, match=f"rank {rank} failed: the GPU ran out of memory"):
                llm.generate("a")


def test_ctrl_c_within_a_step_ends_only_its_call(folder, ranks_in_threads, monkeypatch):
    attend, interrupted = Attention.forward, threading.Event()

    def press_ctrl_c(layer, *arguments):
        if layer.rank.shard.rank == 0 and not interrupted.is_set():
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            interrupted.wait(PATIENCE)
        return attend(layer, *arguments)

    with tw.LLM(folder, device="cpu", tensor_parallel=2) as llm:
        (expected,) = llm.generate("a", GREEDY)
        bystander = llm.stream("a", GREEDY)
        first = next(bystander)
        monkeypatch.setattr(Attention, "forward", press_ctrl_c)
        handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
        with pytest.raises(KeyboardInterrupt):
            llm.generate("b" * 200, GREEDY)
        signal.signal(signal.SIGINT, handler)
        interrupted.set()
        assert first + "".join(bystander) == expected.text
        assert llm.generate("a", GREEDY) == [expected]


def test_the_command_line(folder, ranks_in_threads):
    asked = "generate", "Hello", "--model", folder, "--device", "cpu", "--max-tokens", 12
    assert command_line.run(*asked, "--tensor-parallel", 3)[:2] == (0, command_line.run(*asked).out)
    for command in (asked, ("chat", *asked[2:])):
        code, _, error = command_line.run(*command, "--tensor-parallel", 4)
        assert (code, error.count("\n")) == (1, 1)
        assert "the sizes that work" in error


def test_what_cannot_work_is_refused_before_anything_starts(folder, monkeypatch):
    monkeypatch.delattr(Team, "start")
    monkeypatch.delattr(Checkpoint, "weight_files")
    with pytest.raises(ValueError, match=r"tensor_parallel is 4, .* key-value heads .* that work are 1, 2, 3, 6, 12$"):
        tw.LLM(folder, device="cpu", tensor_parallel=4)

    monkeypatch.setattr(placement, "choose_device", torch.device)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    assert placement.devices_from(torch.device("cuda:1"), 2) == [torch.device("cuda:1"), torch.device("cuda:2")]
    with pytest.raises(ValueError, match=r"needs 3 GPUs .* from cuda:1 on, but PyTorch sees 3; there is room for 2"):
        tw.LLM(folder, device="cuda:1", tensor_parallel=3)

    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "3")
    with pytest.raises(ValueError, match="tensor_parallel is 2, but WORLD_SIZE is 3"):
        tw.LLM(folder, device="cpu", tensor_parallel=2)
    assert len(tw.LLM(folder, device="cpu", weights="random").generate("a", GREEDY)) == 1


def test_ranks_in_processes_agree_with_one_and_a_death_mid_step_is_named(folder, monkeypatch, capfd):
    environment = dict(os.environ)
    llm = tw.LLM(folder, device="cpu", tensor_parallel=2, prefill_chunk=100)
    (process,) = processes_of(llm).values()
    process.terminate()  # as when a whole service is told to stop
    assert_same_completions(llm, tw.LLM(folder, device="cpu"))
    assert os.environ == environment
    assert os.getsid(process.pid) != os.getsid(0)
    assert {connection.laddr.ip for connection in process.net_connections()} == {"127.0.0.1"}

    forward, victims = Attention.forward, [process]
    monkeypatch.setattr(Attention, "forward", lambda *given: (victims and victims.pop().kill(), forward(*given))[1])
    with pytest.raises(EngineError, match="rank 1 has died: signal 9"):
        llm.generate("a", GREEDY)
    store = llm._loop.model.team._folder
    llm.close()
    assert not process.is_running()
    assert not store.exists()
    assert "Traceback" not in capfd.readouterr().err


def test_two_split_engines_work_side_by_side_and_one_that_is_dropped_ends(folder, ranks_in_threads):
    alone = tw.LLM(folder, device="cpu")
    pair, trio = (tw.LLM(folder, device="cpu", tensor_parallel=ranks, prefill_chunk=100) for ranks in (2, 3))
    assert_same_completions(pair, alone)
    cache, team = weakref.ref(pair._loop.model.runner.cache), pair._loop.model.team
    del pair
    assert "closed" in str(team.failure)
    assert cache() is None
    assert_same_completions(trio, alone)


def test_a_rank_that_dies_while_loading_is_named(folder, monkeypatch):
    start, teams = Team.start, []

    def start_and_kill(team, ranks):
        store = start(team, ranks)
        teams.append(team)
        team.processes[1].kill()
        return store

    monkeypatch.setattr(Team, "start", start_and_kill)
    with pytest.raises(EngineError, match="rank 1 has died: signal 9"):
        tw.LLM(folder, device="cpu", tensor_parallel=3)
    assert all(process.poll() is not None for process in teams[0].processes.values())


def test_a_rank_that_goes_while_idle_is_named(folder, ranks_in_threads):
    with tw.LLM(folder, device="cpu", tensor_parallel=3) as llm:
        team = llm._loop.model.team
        team._links[1].send(GOODBYE)
        assert team.failed.wait(PATIENCE)
        with pytest.raises(EngineError, match="rank 2 has died"):
            llm.generate("a")


def test_a_follower_ends_and_tidies_up_when_rank_0_goes_without_a_word():
    team = Team(on_failure=lambda: None)
    team.failure = EngineError("killed")  # so that it ends nobody
    team.start(2)
    team._links[0].close()  # as the system does for a program that is killed
    try:
        assert team.processes[1].wait(PATIENCE) == 0
        assert not team._folder.exists()
    finally:
        team.close()


def test_under_torchrun(folder):
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *meeting, PROGRAM, folder]
    result = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert result.returncode == 0, result.stderr
    (expected,) = tw.LLM(folder, device="cpu").generate([[1, 2, 3]], GREEDY)
    assert json.loads(result.stdout) == [expected.token_ids, []]


@pytest.mark.parametrize(
    ("ranks", "chosen", "expected"), [(2, None, "lo"), (2, "ib0", "ib0"), (4, None, None)], ids=str
)
def test_nccl_stays_on_loopback_on_one_machine(monkeypatch, ranks, chosen, expected):
    seen = []

    def nccl(*_):
        seen.append(os.environ.get("NCCL_SOCKET_IFNAME"))
        raise RuntimeError("no GPU")

    monkeypatch.setattr(torch.distributed, "ProcessGroupNCCL", nccl, raising=False)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    monkeypatch.delenv("NCCL_SOCKET_IFNAME", raising=False)
    if chosen:
        monkeypatch.setenv("NCCL_SOCKET_IFNAME", chosen)
    environment = dict(os.environ)
    with pytest.raises(RuntimeError, match="no GPU"):
        Group(Shard(0, ranks), [torch.device("cuda", 0), torch.device("cuda", 1)]).connect(None)
    assert seen == [expected]
    assert os.environ == environment


def test_a_link_carries_plain_data_and_no_code(folder):
    ours, theirs = map(Link, socket.socketpair())
    plan = plan_for(folder)
    ours.send(plan)
    assert theirs.receive() == plan
    for code in (print, Path, Leader):
        ours.send([code])
        assert theirs.receive() is None
    ours.close()
    theirs.close()


def one_nccl_rank(folder):
    """An LLM on all the code of a split one, with a group of one."""
    llm, model = tw.LLM(folder, max_batch=8, cache_tokens=1024), Leader(1, None)
    model.load(plan_for(folder, cache_tokens=1024), Checkpoint(folder), llm.device)
    llm._loop.model = model
    return llm, model


@pytest.mark.gpu
def test_nccl_is_captured_in_graphs_and_can_be_aborted(folder):
    for fails in (False, True):
        llm, model = one_nccl_rank(folder)
        try:
            assert_same_completions(llm, tw.LLM(folder, device="cpu"))
            assert model._group.is_nccl
            assert model.runner.graphs
            listening = {c.laddr.ip for c in psutil.Process().net_connections() if c.status == psutil.CONN_LISTEN}
            assert listening <= {"127.0.0.1", "::1"}
            if fails:
                stream = llm.stream("a", replace(GREEDY, max_tokens=200))
                next(stream)
                model.team.fail(EngineError("rank 1 has died"))
                with pytest.raises(EngineError, match="rank 1 has died"):
                    list(stream)
        finally:
            model.close()
        assert model._aborted.wait(PATIENCE)
    torch.cuda.synchronize()


@pytest.mark.gpu
@pytest.mark.parametrize("cards", [1, 2])
def test_two_processes_on_gpus(folder, monkeypatch, cards):
    """Ranks that share a card use gloo, and no graphs."""
    if cards > torch.cuda.device_count():
        pytest.skip("needs two GPUs")
    if cards == 1:
        monkeypatch.setattr(placement, "devices_from", lambda first, ranks: [first] * ranks)
    with tw.LLM(folder, device="cuda:0", tensor_parallel=2, cache_tokens=1024) as llm:
        assert_same_completions(llm, tw.LLM(folder, device="cpu"))
        assert bool(llm._loop.model.runner.graphs) == (cards == 2)
        stream = llm.stream("a", replace(GREEDY, max_tokens=290))
        next(stream)
        processes_of(llm)[1].kill()
        with pytest.raises(EngineError, match="rank 1 has died: signal 9"):
            list(stream)
    torch.cuda.synchronize()
