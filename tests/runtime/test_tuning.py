import json
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

import tilewright as tw
from attention_cases import kernels_launched, tensors
from command_line import run
from op_calls import calls
from tilewright.runtime.tuning import store, tuner
from tilewright.runtime.tuning.tunable import PACKAGE, Tunable, kernel_sources, report_spills, rounded

pytestmark = pytest.mark.usefixtures("empty_store")


class Call(NamedTuple):
    x: torch.Tensor


@dataclass(frozen=True)
class Way:
    name: str


SECONDS = {"default": 3, "slow": 4, "fast": 2, "pruned": 1, "broken": 1, "spilling": 1, "one bad row": 1}


class Doubling(Tunable):
    def __init__(self, release="today"):
        super().__init__("doubling", Call)
        self._source_digest = release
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
        report_spills(8 if config.name == "spilling" else 0)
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


def test_later_calls_in_the_bucket_use_the_winner_and_nothing_tunes_unasked():
    tunable = Doubling()
    assert (way_taken(tunable), tunable.ran) == ("default", ["default"])
    search(tunable)
    assert [way_taken(tunable, rows) for rows in (1000, 513, 512)] == ["fast", "fast", "default"]
    assert way_taken(Doubling()) == "fast"


def test_another_cards_winner_is_not_used():
    key = Doubling().key(Call(torch.ones(1000)))
    store.save(replace(key, gpu=key.gpu + " MIG"), {"kind": "Way", "name": "fast"}, 1.0)
    assert way_taken(Doubling()) == "default"


def test_the_winner_for_todays_kernel_comes_first_and_then_the_newest():
    def tuned(release, winner, time):
        os.utime(search(Doubling(release), seconds=SECONDS | {winner: 0}).path, (time, time))
        return way_taken(Doubling()), "older kernel" in Doubling().origin(Call(torch.ones(1000)))

    assert tuned("first", "fast", time=2) == ("fast", True)
    assert tuned("second", "slow", time=3) == ("slow", True)
    assert tuned("today", "default", time=1) == ("default", False)


@pytest.mark.parametrize(
    ("config", "taken"),
    [
        ({"kind": "Way", "name": "not searched"}, "not searched"),
        ({"kind": "Way", "name": "illegal"}, "slow"),
        ({"kind": "Way", "name": 5}, "slow"),
        ({"kind": "Way", "name": "fast", "unknown": 1}, "slow"),
        ({"kind": "Other", "name": "fast"}, "slow"),
    ],
)
def test_a_winner_applies_while_it_is_legal_though_no_longer_a_candidate(config, taken):
    os.utime(search(Doubling("first"), seconds=SECONDS | {"slow": 0}).path, (1, 1))
    store.save(Doubling("second").key(Call(torch.ones(1000))), config, 1.0)
    tunable = Doubling()
    tunable.is_legal = lambda call, way: way.name != "illegal"
    assert way_taken(tunable) == taken


def test_the_digest_covers_what_an_op_imports_and_not_other_ops():
    sources = set(kernel_sources(PACKAGE / "ops/attention"))
    own = [path for pattern in ("*.py", "*.cu*") for path in (PACKAGE / "ops/attention").rglob(pattern)]
    shared = [*PACKAGE.glob("ops/cache/*.py"), *PACKAGE.rglob("wgmma.cuh"), PACKAGE / "runtime/triton_kernel.py"]
    assert sources >= {*own, *shared}
    assert sources.isdisjoint(PACKAGE.glob("ops/deformable/*"))
    assert set(kernel_sources(PACKAGE / "ops/sort")) >= {*PACKAGE.glob("ops/reduce/*.py")}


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


def test_a_winner_that_finds_the_disk_full_is_announced_and_used(monkeypatch, caplog):
    def fail(*_):
        raise OSError(28, "No space left on device")

    tunable = Doubling()
    search(tunable, seconds=SECONDS | {"slow": 0})
    monkeypatch.setattr(store.os, "fsync", fail)
    ranking = search(tunable)
    assert (ranking[0].config.name, ranking.path, way_taken(tunable)) == ("fast", None, "fast")
    assert "Cannot store the winner, Way(name='fast') ([Errno 28] No space" in caplog.text
    assert way_taken(Doubling()) == "slow"


@pytest.mark.parametrize(
    "damage", [lambda text: "", lambda text: text[:99], lambda text: "[]", lambda text: text.replace("fast", "pruned")]
)
def test_a_damaged_result_gives_the_default_until_tuned_again(damage):
    path = search(Doubling()).path
    path.write_text(damage(path.read_text()))
    assert way_taken(Doubling()) == "default"
    search(Doubling())
    assert way_taken(Doubling()) == "fast"


def test_tuners_at_once_lose_nothing_and_never_show_half_a_file():
    def tune(name):
        for i in range(20):
            store.save(store.Key("own", "card", "source", {"tuner": name, "i": i}), {"i": i}, 1.0)
            store.save(store.Key("shared", "card", "source", {}), {"padding": name * 99999}, 1.0)
            assert len(store.load("shared")) == 1

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(tune, "ab"))
    assert sorted(record.config["i"] for record in store.load("own")) == sorted([*range(20)] * 2)


def test_a_store_that_cannot_be_written_is_refused_before_the_work(tmp_path):
    (tmp_path / "tuning").write_text("a file where the folder should be")
    tunable = Doubling()
    with pytest.raises(OSError, match="set TILEWRIGHT_CACHE_DIR"):
        search(tunable)
    assert not tunable.ran


def test_files_are_written_in_format_1(empty_store):
    """So that the releases before this one read them too."""
    released = next(Path(__file__).parent.glob("released_store/linear-gemv/*"))
    content = json.loads(released.read_text())
    key = store.Key(*(content[name] for name in ("op", "gpu", "source", "bucket")))
    store.save(key, content["config"], content["seconds"])
    assert (empty_store / released.name).read_bytes() == released.read_bytes()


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
