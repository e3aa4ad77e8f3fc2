"""A config with all that transformers fills in, as plain data.

Beside torch, transformers takes seconds to import its config classes, since they import torch's compiler. So this
module also runs as a process that lacks torch, and its answers are kept on disk.
"""

import json
import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from tilewright.runtime import cache


def as_transformers(saved: dict[str, Any], *, is_multimodal: bool) -> Any:
    """The same whether version 4 or 5 saved it."""
    from transformers import AutoConfig

    config = AutoConfig.for_model(**saved)
    # Again, as a model does: it moves more in once all the keys are set.
    (config.text_config if is_multimodal else config).standardize_rope_params()
    return config


def with_defaults(saved: dict[str, Any], *, is_multimodal: bool) -> SimpleNamespace:
    """The text model's. `per_layer` has, for each key that differs between layers, a list of its values."""
    question = json.dumps([saved, is_multimodal])
    key = question, Path(__file__).read_bytes(), metadata.version("transformers")
    answer = cache.remembered("config", key, lambda: _answer_apart(question) or _answer(question))
    return SimpleNamespace(**json.loads(answer))


def _answer_apart(question: str) -> bytes | None:
    """None if it would save no time, or if it fails: then this process can give the reason."""
    if "transformers.activations" in sys.modules or not sys.executable:
        return None
    folders = [folder for folder in sys.path if isinstance(folder, str)]  # imports pass over any other
    command, paths = [sys.executable, "-P", "-m", __name__], {"PYTHONPATH": os.pathsep.join(folders)}
    try:
        ended = subprocess.run(
            command, input=question.encode(), env=os.environ | paths, capture_output=True, check=True
        )
    except (OSError, subprocess.CalledProcessError):
        return None
    return ended.stdout.rpartition(b"\n")[2]  # a site may print as Python starts


def _answer(question: str) -> bytes:
    saved, is_multimodal = json.loads(question)
    whole = as_transformers(saved, is_multimodal=is_multimodal)
    config = whole.text_config if is_multimodal else whole
    values = {name: value for name, value in vars(config).items() if not name.startswith("_")}
    values |= {alias: values[name] for alias, name in config.attribute_map.items() if name in values}
    dtype, varying = whole.dtype or config.dtype, config.per_layer_attributes or ()
    values |= {
        "model_type": config.model_type,
        "dtype": dtype and str(dtype).removeprefix("torch."),
        "per_layer": {name: [getattr(layer, name) for layer in config.per_layer_config] for name in varying},
    }
    return json.dumps(values, default=lambda _: None).encode()


if __name__ == "__main__":
    sys.modules["torch"] = None  # type: ignore[assignment]
    sys.stdout.buffer.write(b"\n" + _answer(sys.stdin.read()))
