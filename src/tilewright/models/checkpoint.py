"""The files of a checkpoint, in a folder or on the Hugging Face Hub. None of its code is ever run."""

import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, snapshot_download
from huggingface_hub.utils.tqdm import tqdm
from safetensors import SafetensorError, safe_open

WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
_SMALL_FILES = ["config.json", "generation_config.json", WEIGHTS_INDEX, "tokenizer*", "chat_template.*"]
_SMALL_FILES += ["special_tokens_map.json", "added_tokens.json", "vocab.json", "merges.txt"]


class Checkpoint:
    """Weights are fetched only when asked for, so a model that cannot run is refused before its download."""

    def __init__(self, model: str | os.PathLike[str]) -> None:
        self.name = os.fspath(model)
        if not self.name:
            raise ValueError("model is empty; it must be a folder or a Hugging Face name")
        self.folder = Path(model).expanduser()
        self._on_hub = not self.folder.exists() and isinstance(model, str) and _is_hub_name(model)
        if self._on_hub:
            self.folder = self._fetch(snapshot_download, allow_patterns=_SMALL_FILES, tqdm_class=_NoProgressBar)
        elif not self.folder.exists():
            raise FileNotFoundError(f"the model folder {self.name} does not exist")
        elif not self.folder.is_dir():
            raise NotADirectoryError(f"{self.name} is a file; give the folder that holds config.json and the weights")

    def has(self, name: str) -> bool:
        return (self.folder / name).is_file()

    def path(self, name: str) -> Path:
        if not self.has(name):
            raise FileNotFoundError(f"{name} is missing from {self.name}")
        return self.folder / name

    def read_json(self, name: str) -> dict[str, Any]:
        path = self.path(name)
        try:
            content = json.loads(path.read_bytes())
        except ValueError as error:
            raise ValueError(f"{path} is not valid JSON: {error}") from None
        if not isinstance(content, dict):
            raise ValueError(f"{path} must hold a JSON object, not a {type(content).__name__}")
        return content

    def weight_files(self) -> list[Path]:
        names = [WEIGHTS]
        if self.has(WEIGHTS_INDEX) and not self.has(WEIGHTS):
            weight_map = self.read_json(WEIGHTS_INDEX).get("weight_map")
            if not isinstance(weight_map, dict):
                raise ValueError(f"{self.path(WEIGHTS_INDEX)} has no weight_map")
            names = sorted(set(map(str, weight_map.values())))
        if self._on_hub:
            for name in names:
                self._fetch(hf_hub_download, filename=name, revision=self.folder.name)  # the folder is named by commit
        if not self.has(names[0]) and any(self.folder.glob("pytorch_model*.bin")):
            raise FileNotFoundError(f"{names[0]} is missing from {self.name}; its pickled .bin weights are not read")
        return [self.path(name) for name in names]

    def _fetch(self, download: Callable[..., Any], **options: Any) -> Path:
        try:
            return Path(download(self.name, **options))
        except Exception as error:  # the hub's errors and its HTTP library's share no other base
            reason = str(error).strip().partition("\n")[0]
            what = (
                f"{options['filename']} of {self.name}"
                if "filename" in options
                else f"{self.name} is not a folder, and"
            )
            raise FileNotFoundError(f"{what} could not be fetched from the Hugging Face Hub: {reason}") from error


class _NoProgressBar(tqdm):
    """For the small files, whose bar would show on every run, download or not."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"disable": True})


def _is_hub_name(model: str) -> bool:
    return re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", model) is not None


@contextmanager
def open_weights(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="pt") as file:
            yield file
    except SafetensorError as error:
        raise ValueError(f"the weights file {path} is damaged or incomplete ({error}); fetch it again") from None
