"""What `sanitize.py` makes of a tool's output. The tool here is a script that prints what it is told to."""

import json
import os

import pytest

import sanitize
from sanitizer import launches

KERNELS = launches.KERNELS
ALL_RAN = f"echo '{launches.REPORT}{json.dumps(dict.fromkeys(KERNELS, 1))}'"
CLEAN = "echo '========= ERROR SUMMARY: 0 errors'"
FAULTY = "echo '========= ERROR SUMMARY: 1 error'"
RACY = "echo '========= RACECHECK SUMMARY: 3 hazards displayed (1 error, 2 warnings)'"


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setattr(sanitize, "compile_everything", lambda timeout: None)

    def run(script, *arguments):
        (tmp_path / "compute-sanitizer").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "compute-sanitizer").chmod(0o755)
        sanitize.main([*arguments, "--logs", str(tmp_path / "logs")])

    return run


def test_kernels_are_found_however_they_are_declared():
    assert {"gemv", "general_attention", "tma_move", "tma_transpose", "hopper_attention_backward"} < KERNELS


def test_a_clean_run_prints_the_counts(run, capsys):
    run(f"{ALL_RAN}; case $* in *{launches.CONTROL}) {FAULTY};; *) {CLEAN};; esac")
    count = len(KERNELS)
    assert capsys.readouterr().out.splitlines() == [
        f"{tool}: {count} of {count} kernels, {shards * count} launches, 0 errors"
        for tool, shards in sanitize.SHARDS.items()
    ]


@pytest.mark.parametrize(
    ("script", "arguments", "message"),
    [
        (f"{ALL_RAN}; {FAULTY}", ["synccheck"], r"synccheck-0\.log: 1 errors"),
        (f"{ALL_RAN}; {RACY}", ["racecheck"], r"racecheck-0\.log: 3 errors"),
        (f"{ALL_RAN}; {CLEAN}", ["memcheck"], "a deliberate fault went unnoticed"),
        (f"{ALL_RAN}; {CLEAN}; exit 3", ["synccheck"], "ended with status 3"),
        (ALL_RAN, ["synccheck"], "printed no summary"),
        (CLEAN, ["synccheck"], "synccheck never ran .*append_to_cache"),
        ("sleep 600", ["synccheck", "--timeout=1"], "not finished after 1 s"),
    ],
    ids=["error", "race", "blind", "crash", "silence", "left out", "hang"],
)
def test_what_fails_the_run(run, script, arguments, message):
    with pytest.raises(SystemExit, match=message):
        run(script, *arguments)
