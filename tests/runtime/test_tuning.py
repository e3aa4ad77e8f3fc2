import json
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

import tilewright as tw
from attention_cases import kernels_launched, tensors
from command_line import run
from op_calls import calls
from tilewright.runtime import registration
from tilewright.runtime.tuning import spills, store, tuner
from tilewright.runtime.tuning.tunable import Tunable, rounded


@pytest.fixture(autouse=True)
def empty_store(tmp_path, monkeypatch):
    """The kernels stay cached as they were; only the store is new."""
    kernels = store.cache.cache_dir() / "kernels"
    kernels.mkdir(parents=True, exist_ok=True)
    (tmp_path / "kernels").symlink_to(kernels)
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path))
    yield
    for operator in registration._operators.values():
        getattr(vars(operator).get("_kernel"), "forget", list)()


class Call(NamedTuple):
    x: torch.Tensor


@dataclass(frozen=True)
class Way:
    name: str


SECONDS = {"default": 3, "slow": 4, "fast": 2, "pruned": 1, "broken": 1, "spilling": 1, "one bad row": 1}


class Doubling(Tunable):
    def __init__(self, source=Path(__file__)):
        super().__init__("doubling", Call, [source])
        self.ran = []

    def bucket(self, call):
        return {"rows": rounded(len(call.x))}

    def default(self, call):
        return Way("default")

    def candidates(self, call):
        return list(map(Way, SECONDS))

    def pruned(self, call, config):
        return "rule: it says so" if config.name == "pruned" else None

    def run(self, call, config):
        self.ran.append(config.name)
        if config.name == "broken":
            raise RuntimeError("it does not compile")
        spills.report(8 if config.name == "spilling" else 0)
        out = call.x * 2
        out[-1] *= config.name != "one bad row"
        return out


def search(tunable, rows=1000, seconds=SECONDS):
    return tuner.search(
        tunable, Call(torch.randn(rows, 4)), lambda _, __, ways: {way: seconds[way.name] for way in ways}
    )


def way_taken(tunable, rows=1000):
    tunable(torch.randn(rows, 4))
    return tunable.ran[-1]


def test_only_right_candidates_are_ranked_and_the_rest_have_reasons():
    tunable = Doubling()
    ranking = search(tunable)
    assert [(timed.config.name, timed.seconds) for timed in ranking] == [("fast", 2), ("default", 3), ("slow", 4)]
    reasons = {dropped.config.name: dropped.reason.partition(":")[0] for dropped in ranking.dropped}
    assert reasons == {"pruned": "rule", "broken": "failure", "spilling": "spill", "one bad row": "wrong-result"}
    assert "pruned" not in tunable.ran
    assert "2 (default)" in str(ranking)


def test_later_calls_in_the_bucket_use_the_winner_and_nothing_tunes_unasked(tmp_path):
    tunable = Doubling()
    assert (way_taken(tunable), tunable.ran) == ("default", ["default"])
    search(tunable)
    assert [way_taken(tunable, rows) for rows in (1000, 513, 512)] == ["fast", "fast", "default"]
    assert way_taken(Doubling()) == "fast"
    (tmp_path / "changed.py").write_text("another kernel")
    assert way_taken(Doubling(tmp_path / "changed.py")) == "default"
    assert store.load(replace(tunable.key(Call(torch.ones(1000))), gpu="another card")) is None


def test_only_so_many_buckets_are_remembered(monkeypatch):
    monkeypatch.setattr("tilewright.runtime.tuning.tunable.MOST_BUCKETS", 2)
    tunable = Doubling()
    search(tunable)
    assert [way_taken(tunable, rows) for rows in (1000, 2, 4, 8, 1000)] == ["fast", *["default"] * 3, "fast"]
    assert len(tunable._winners) <= 2


def test_an_interrupted_run_keeps_the_result_before_it(monkeypatch):
    search(Doubling())

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(store.os, "fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        search(Doubling(), seconds=SECONDS | {"slow": 0})
    assert way_taken(Doubling()) == "fast"


@pytest.mark.parametrize("content", ["", '{"config": {"ki', "[]", '{"config": {"kind": "Way", "name": "pruned"}}'])
def test_a_damaged_result_gives_the_default_until_tuned_again(content):
    search(Doubling()).path.write_text(content)
    assert way_taken(Doubling()) == "default"
    search(Doubling())
    assert way_taken(Doubling()) == "fast"


def test_tuners_at_once_lose_nothing_and_never_show_half_a_file():
    program = """
import sys
from tilewright.runtime.tuning import store
for i in range(40):
    store.save(store.Key("op", "card", "source", {"tuner": sys.argv[1], "i": i}), {"i": i}, 1.0)
    shared = store.Key("op", "card", "source", {})
    store.save(shared, {"padding": sys.argv[1] * 99999}, 1.0)
    assert store.load(shared)
"""
    tuners = [subprocess.Popen([sys.executable, "-c", program, name]) for name in "ab"]
    assert [process.wait() for process in tuners] == [0, 0]
    keys = [store.Key("op", "card", "source", {"tuner": name, "i": i}) for name in "ab" for i in range(40)]
    assert [store.load(key) for key in keys] == [{"i": key.bucket["i"]} for key in keys]


def test_a_store_that_cannot_be_written_is_refused_before_the_work(tmp_path):
    (tmp_path / "tuning").write_text("a file where the folder should be")
    tunable = Doubling()
    with pytest.raises(OSError, match="set TILEWRIGHT_CACHE_DIR"):
        search(tunable)
    assert not tunable.ran


def test_format_1_still_opens(tmp_path):
    """Users have files like this one. Change neither its name nor its content: add a migration."""
    (tmp_path / "tuning").mkdir()
    (tmp_path / "tuning" / "linear-15a57680de88423ea23c5bb29c1916ba.v1.json").write_text(
        '{"format": 1, "op": "linear", "gpu": "NVIDIA H100 80GB HBM3", "source": "0123", "bucket": {"width": 4096},'
        ' "config": {"kind": "Gemv", "features": 4, "step": 1024, "warps": 4}, "seconds": 1.2e-05}'
    )
    found = store.load(store.Key("linear", "NVIDIA H100 80GB HBM3", "0123", {"width": 4096}))
    assert found == {"kind": "Gemv", "features": 4, "step": 1024, "warps": 4}


def test_what_cannot_be_tuned_says_why():
    x = torch.zeros(1, 4, 1, 64, dtype=torch.float16)
    with pytest.raises(ValueError, match="must be on a GPU"):
        tw.tune(tw.attention, x, x, x)
    with pytest.raises(ValueError, match="nothing to tune"):
        tw.tune(tw.attention, x, x, x, config=tw.HopperAttentionConfig())
    with pytest.raises(ValueError, match="k has dim 8"):
        tw.tune(tw.attention, x, x[..., :8], x)
    with pytest.raises(TypeError, match="one of tilewright's ops"):
        tw.tune(torch.add, x, x)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["attention", "attention_cached", "linear", "rms_norm", "rope", "swiglu", "argmax"])
def test_every_op_tunes_and_no_candidate_is_wrong(name, monkeypatch):
    monkeypatch.setattr(tuner, "PACE", replace(tuner.PACE, rest_seconds=0, rounds=1))
    function, arguments = calls("cuda", length=300)[name]
    before = function(*arguments)
    keyword = {"attention_cached": "block_table", "rms_norm": "residual"}.get(name)
    options = {"causal": True} if "attention" in name else {}
    positional = arguments[:-1] if keyword else arguments
    ranking = tw.tune(getattr(tw, name), *positional, **options, **{keyword: arguments[-1]} if keyword else {})
    assert len(ranking) > 3
    assert [d for d in ranking.dropped if d.reason.startswith(("wrong-result", "failure"))] == []
    assert tuner._agree(function(*arguments), before)


@pytest.mark.gpu
@pytest.mark.hopper
def test_attention_takes_the_stored_winner_at_once(monkeypatch):
    q, k, v = tensors("cuda", torch.float16, 2, 300, 300)
    assert kernels_launched(lambda: tw.attention(q, k, v, causal=True)) == ["hopper_attention"]
    monkeypatch.setattr(tuner, "_time_by_replay", lambda _, __, configs: {c: -i for i, c in enumerate(configs)})
    assert isinstance(tw.tune(tw.attention, q, k, v, causal=True)[0].config, tw.FlashForwardKernelConfig)
    assert kernels_launched(lambda: tw.attention(q, k, v, causal=True)) == ["mma_attention"]
    assert kernels_launched(lambda: tw.attention(q, k, v)) == ["hopper_attention"]


@pytest.mark.gpu
@pytest.mark.parametrize(
    "command", ["linear --width 512 --features 16", "attention-cached --length 300 --page-size 16"]
)
def test_the_command(command, monkeypatch):
    monkeypatch.setattr(tuner, "PACE", replace(tuner.PACE, rest_seconds=0, rounds=1))
    found = json.loads(run("tune", *command.split(), "--json").out)
    assert json.loads(Path(found["stored"]).read_text())["config"] == found["ranking"][0]["config"]


def test_the_command_needs_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "tuning needs a CUDA GPU" in run("tune", "attention").err
