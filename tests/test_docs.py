"""The manual's examples run, its commands parse, and its links lead somewhere."""

import re
import runpy
import shlex
from pathlib import Path

import pytest
import typer

import tilewright as tw
import tiny_models
from command_line import run
from tilewright.cli import app

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"(<!-- needs (?P<needs>[^>]*) -->\n)?```(?P<language>\w*)\n(?P<code>.*?)```", re.DOTALL)
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SERVER = "127.0.0.1:8000"
NEEDS = {"a GPU": pytest.mark.gpu}


def blocks(language):
    for page in PAGES:
        text = page.read_text(encoding="utf-8")
        for block in BLOCK.finditer(text):
            if block["language"] == language:
                yield f"{page.name}:{text.count(chr(10), 0, block.start('code')) + 1}", block


def examples():
    for place, block in blocks("python"):
        marks = [NEEDS[block["needs"]]] if block["needs"] else []
        marks += [pytest.mark.real_weights] if place.startswith("README") and MODEL in block["code"] else []
        yield pytest.param(block["code"], id=place, marks=marks)


def commands():
    for _, block in blocks("sh"):
        for line in block["code"].replace("\\\n", "").splitlines():
            if line.startswith("tilewright "):
                yield pytest.param(shlex.split(line, comments=True)[1:], id=line[11:60])


@pytest.fixture
def server(tmp_path):
    """The address of one on a free port."""
    harness = pytest.importorskip("serve.harness", exc_type=ModuleNotFoundError)
    tiny_models.save(tmp_path / "served")
    with tw.LLM(tmp_path / "served", device="cpu") as llm, harness.serving(llm._engine) as served:
        yield f"127.0.0.1:{served.port}"


@pytest.mark.parametrize("code", list(examples()))
def test_an_example_runs(code, tmp_path, monkeypatch, request):
    """The README's runs on the model that it names. For the rest a tiny one stands in, since a CPU is slow."""
    if SERVER in code:
        code = code.replace(SERVER, request.getfixturevalue("server")).replace(MODEL, "tiny/model")
    if MODEL in code and not request.node.get_closest_marker("real_weights"):
        tiny_models.save(tmp_path / "model", vocab_size=4096)
        code = code.replace(MODEL, (tmp_path / "model").as_posix())
    if "tw.tune" in code:
        monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path))
    (tmp_path / "example.py").write_text(code, encoding="utf-8")
    runpy.run_path(str(tmp_path / "example.py"))


@pytest.mark.parametrize("words", list(commands()))
def test_a_command_parses_and_a_plan_is_made(words):
    command, rest = typer.main.get_command(app), words
    while hasattr(command, "commands"):
        _, command, rest = command.resolve_command(typer.Context(command), rest)
    command.make_context("tilewright", list(rest))
    if words[0] == "plan":
        assert run(*words).code == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", BLOCK.sub("", page.read_text(encoding="utf-8"))):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_api_page_names_all_that_is_public():
    page = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    names = [*tw.__all__, *typer.main.get_command(app).commands]
    assert [name for name in names if not re.search(rf"`(tw\.|tilewright\.)?{name}\b", page)] == []
