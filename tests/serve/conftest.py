import pytest

import tilewright as tw
import tiny_models
from serve.harness import Parrot, serving
from tilewright.engine.core import Engine
from tilewright.engine.settings import Settings


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    tiny_models.save(folder, max_position_embeddings=2**17)
    return folder


@pytest.fixture(scope="module")
def llm(checkpoint):
    with tw.LLM(checkpoint, device="cpu", max_length=100) as llm:
        yield llm


@pytest.fixture(scope="module")
def served(checkpoint):
    """The same model as `llm`."""
    with serving(Engine(Settings(checkpoint, device="cpu", max_length=100))) as served:
        yield served


def parrot_engine(checkpoint):
    engine = Engine(Settings(checkpoint, device="cpu", max_batch=2, speculate=False))
    engine.loop.model = Parrot()
    return engine


@pytest.fixture
def parrot(checkpoint):
    """An engine that runs two completions at a time, and would take minutes over an endless one."""
    return parrot_engine(checkpoint)


@pytest.fixture(scope="module")
def echo(checkpoint):
    """A server on such an engine, for tests that leave it as they found it."""
    with serving(parrot_engine(checkpoint)) as served:
        yield served
