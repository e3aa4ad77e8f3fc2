"""Loading by name, through the real client, from a stand-in for the Hub on the loopback interface."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
from huggingface_hub import constants, snapshot_download

import tilewright as tw
import tiny_models

NAME, COMMIT = "someone/tiny", "c" * 40
GREEDY = tw.SamplingParams(max_tokens=4, temperature=0, logprobs=True)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        files = {file.name: file.read_bytes() for file in hub.folder.iterdir()}
        name = path.rpartition("/")[2]
        if NAME not in path:
            self.answer(401, b"", {"X-Error-Code": "RepoNotFound"})
        elif "/tree/" in path:
            listing = [{"type": "file", "path": n, "size": len(data), "oid": digest(data)} for n, data in files.items()]
            self.answer(200, json.dumps(listing).encode())
        elif path.startswith("/api/"):
            info = {"id": NAME, "sha": COMMIT, "siblings": [{"rfilename": n} for n in files]}
            self.answer(200, json.dumps(info).encode())
        elif hub.gated:
            self.answer(401, b"", {"X-Error-Code": "GatedRepo"})
        elif name not in files:
            self.answer(404, b"", {"X-Error-Code": "EntryNotFound"})
        else:
            hub.asked.add(name)
            self.answer(200, files[name], {"ETag": f'"{digest(files[name])}"'})

    do_HEAD = do_GET

    def answer(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), "X-Repo-Commit": COMMIT, **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def digest(data):
    return hashlib.sha1(data).hexdigest()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder, server.gated, server.asked = tmp_path / "repository", False, set()
        server.folder.mkdir()
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def assert_loads_as_its_folder(hub):
    by_name, by_folder = (tw.LLM(model, device="cpu").generate("Hi", GREEDY)[0] for model in (NAME, hub.folder))
    assert (by_name.token_ids, by_name.logprobs) == (by_folder.token_ids, by_folder.logprobs)


def test_a_sharded_model_loads_and_then_loads_offline(hub, monkeypatch):
    tiny_models.save(hub.folder, max_shard_size="60KB")
    (hub.folder / "consolidated.safetensors").write_text("a second copy")
    assert_loads_as_its_folder(hub)
    assert "consolidated.safetensors" not in hub.asked
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_loads_as_its_folder(hub)


def test_offline_the_files_that_transformers_cached_are_enough(hub, monkeypatch):
    tiny_models.save(hub.folder, max_shard_size="60KB")
    (hub.folder / "merges.txt").write_text("")
    snapshot_download(NAME, ignore_patterns=["merges.txt"])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_loads_as_its_folder(hub)


def test_offline_a_shard_that_was_never_cached_is_named(hub, monkeypatch):
    tiny_models.save(hub.folder, max_shard_size="60KB")
    snapshot_download(NAME, ignore_patterns=["model-00002-*"])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(FileNotFoundError, match=f"model-00002-.* of {NAME} could not be fetched"):
        tw.LLM(NAME, device="cpu")


def test_a_single_file_wins_over_a_stale_index(hub):
    tiny_models.save(hub.folder)
    index = {"weight_map": {"lm_head.weight": "model-00001-of-00002.safetensors"}}
    (hub.folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert_loads_as_its_folder(hub)


def test_an_adapter_is_refused_before_any_weights_are_fetched(hub):
    tiny_models.save(hub.folder)
    (hub.folder / "adapter_config.json").write_text("{}")
    with pytest.raises(ValueError, match=r"adapter_config\.json"):
        tw.LLM(NAME, device="cpu")
    assert "model.safetensors" not in hub.asked


@pytest.mark.parametrize(("name", "reason"), [(NAME, "is gated; ask for access"), ("someone/tinny", "no such model")])
def test_a_name_that_the_hub_refuses_says_why_and_how_to_log_in(hub, name, reason):
    (hub.folder / "config.json").write_text("{}")
    hub.gated = True
    with pytest.raises(FileNotFoundError, match=f"^{name} .*{reason}.*hf auth login"):
        tw.LLM(name, device="cpu")
