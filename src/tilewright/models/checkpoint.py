"""The files of a checkpoint, in a folder or on the Hugging Face Hub. None of its code is ever run."""

import functools
import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import huggingface_hub as hub  # whose names load on first use, which takes half a second
import torch
from safetensors import SafetensorError, safe_open

from tilewright.models import defaults

CONFIG, GENERATION_CONFIG, ADAPTER_CONFIG = "config.json", "generation_config.json", "adapter_config.json"
WEIGHTS, WEIGHTS_INDEX = "model.safetensors", "model.safetensors.index.json"
QUANTIZE_CONFIGS = {"quantize_config.json": "gptq", "quant_config.json": "awq"}  # and whose each is
_SMALL_FILES = [CONFIG, GENERATION_CONFIG, ADAPTER_CONFIG, "tokenizer*", "special_tokens_map.json", "added_tokens.json"]
_SMALL_FILES += ["vocab.json", "merges.txt", "tekken.json", "chat_template.*", "additional_chat_templates/*.jinja"]
_SMALL_FILES += QUANTIZE_CONFIGS
_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
_LOG_IN = "log in with `hf auth login` or set HF_TOKEN"
# By `model_type`, the checkpoints that hold a text model beside one for images: their class, and its default type.
MULTIMODAL = {
    "gemma3": ("Gemma3ForConditionalGeneration", "gemma3_text"),
    "mistral3": ("Mistral3ForConditionalGeneration", "mistral"),
    "gemma4": ("Gemma4ForConditionalGeneration", "gemma4_text"),
    "gemma4_unified": ("Gemma4UnifiedForConditionalGeneration", "gemma4_unified_text"),
    "qwen3_5": ("Qwen3_5ForConditionalGeneration", "qwen3_5_text"),
    "qwen3_5_moe": ("Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe_text"),
}


class Checkpoint:
    """Weights are fetched only when asked for, so a model that cannot run is refused before its download."""

    def __init__(self, model: str | os.PathLike[str], revision: str | None = None) -> None:
        self.name = os.fspath(model)
        if not self.name:
            raise ValueError("model is empty; it must be a folder or a Hugging Face name")
        self.folder = Path(model).expanduser()
        self._on_hub = not self.folder.exists() and isinstance(model, str) and _is_hub_name(model)
        if self._on_hub:
            with _hub_errors(self.name, f"{self.name} is not a folder, and"):
                self.folder = _fetch_small_files(self.name, revision)
        elif not self.folder.exists():
            raise FileNotFoundError(f"the model folder {self.name} does not exist")
        elif not self.folder.is_dir():
            raise NotADirectoryError(f"{self.name} is a file; give the folder that holds config.json and the weights")
        elif revision is not None:
            raise ValueError(f"revision is {revision!r}, but {self.name} is a folder; only the Hub has revisions")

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

    @property
    def is_multimodal(self) -> bool:
        return str(self.read_json(CONFIG).get("model_type")) in MULTIMODAL

    @functools.cached_property
    def config(self) -> Any:
        """transformers' view of config.json. It takes seconds."""
        config = self.read_config(defaults.as_transformers)
        config.name_or_path = self.name  # by which transformers mends some models' tokenizers
        return config

    def read_config(self, reader: Callable[..., Any] = defaults.with_defaults) -> Any:
        saved = self.read_json(CONFIG)
        try:
            return reader(saved, is_multimodal=self.is_multimodal)
        except Exception as error:  # transformers' validation raises many types, some of them its own
            raise ValueError(f"{self.path(CONFIG)} is not a valid config: {error}") from error

    def stop_tokens(self) -> set[int]:
        """As the files have them. A config class has a default, which in another vocabulary is an ordinary token."""
        tokens: set[int] = set()
        for name in filter(self.has, (GENERATION_CONFIG, CONFIG)):
            settings = self.read_json(name)
            text = settings.get("text_config") if self.is_multimodal else None
            saved = settings.get("eos_token_id", (text or {}).get("eos_token_id"))
            ids = saved if isinstance(saved, list) else [saved]
            if any(token is not None and type(token) is not int for token in ids):
                raise ValueError(
                    f"{name} of {self.name} has eos_token_id {saved!r}; it must be an integer or a list of them"
                )
            tokens.update(token for token in ids if token is not None)
        return tokens

    def suppressed_tokens(self) -> tuple[int, ...]:
        saved = self.read_json(GENERATION_CONFIG).get("suppress_tokens") if self.has(GENERATION_CONFIG) else None
        if saved and not (isinstance(saved, list) and all(type(token) is int for token in saved)):
            raise ValueError(
                f"{GENERATION_CONFIG} of {self.name} has suppress_tokens {saved!r:.80}; it must be a list of integers"
            )
        return tuple(saved or ())

    def weight_files(self) -> list[Path]:
        return [self._fetched(name) for name in self._weight_names()]

    def weights_dtype(self) -> torch.dtype | None:
        """That of the first floats in the first file, which transformers takes when the config names none."""
        if not self._on_hub and not any(self.folder.glob("*.safetensors")):
            return None  # loading will say what is missing
        with open_weights(self._fetched(self._weight_names()[0])) as file:
            dtypes = (_DTYPES.get(file.get_slice(name).get_dtype()) for name in sorted(file.keys()))
            return next(filter(None, dtypes), None)

    def _weight_names(self) -> list[str]:
        """As transformers chooses: the file that the config names, or else the single file, or else the index's."""
        named = self.read_json(CONFIG).get("transformers_weights")
        errors = []
        for name in [str(named)] if named else [WEIGHTS, WEIGHTS_INDEX]:
            try:
                self._fetched(name)
            except FileNotFoundError as error:
                if error.__cause__ and not isinstance(error.__cause__, hub.errors.EntryNotFoundError):
                    raise  # it may exist, but cannot be had
                errors.append(error)
                continue
            if not name.endswith(".index.json"):
                return [name]
            weight_map = self.read_json(name).get("weight_map")
            if not weight_map or not isinstance(weight_map, dict):
                raise ValueError(f"{self.path(name)} has no weight_map")
            return sorted(set(map(str, weight_map.values())))
        if any(self.folder.glob("pytorch_model*.bin")):
            raise FileNotFoundError(f"{errors[0]}; its pickled .bin weights are not read")
        raise errors[0]

    def _fetched(self, name: str) -> Path:
        if self._on_hub:
            with _hub_errors(self.name, f"{name} of {self.name}"):
                hub.hf_hub_download(self.name, name, revision=self.folder.name)  # a folder is named by its commit
        return self.path(name)


@contextmanager
def open_weights(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="pt") as file:
            yield file
    except SafetensorError as error:
        raise ValueError(f"the weights file {path} is damaged or incomplete ({error}); fetch it again") from None


def _is_hub_name(model: str) -> bool:
    return re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", model) is not None


def _fetch_small_files(name: str, revision: str | None) -> Path:
    from huggingface_hub.errors import EntryNotFoundError
    from huggingface_hub.utils.tqdm import tqdm

    class NoBar(tqdm):
        """It would show on every run, download or not."""

        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"disable": True})

    try:
        return Path(hub.snapshot_download(name, revision=revision, allow_patterns=_SMALL_FILES, tqdm_class=NoBar))
    except EntryNotFoundError as error:
        # Offline, the cache may hold only the files that transformers needed. Those are enough.
        cached = getattr(error, "snapshot_path", None)
        if cached is None or not Path(cached, CONFIG).is_file():
            raise
        return Path(cached)


@contextmanager
def _hub_errors(name: str, subject: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub's errors and its HTTP library's share no other base
        causes = error, error.__cause__  # a refusal may come wrapped in "not in the cache"
        if any(isinstance(cause, hub.errors.GatedRepoError) for cause in causes):
            reason = f"the model is gated; ask for access at https://huggingface.co/{name}, then {_LOG_IN}"
        elif any(isinstance(cause, hub.errors.RepositoryNotFoundError) for cause in causes):
            reason = f"there is no such model, or it is private; check the spelling, or {_LOG_IN}"
        else:
            reason = " ".join(str(error).split())
        raise FileNotFoundError(f"{subject} could not be fetched from the Hugging Face Hub: {reason}") from error
