"""A checkpoint's tensors under the names that layers ask for, however its files or transformers' modules have them."""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open

from tilewright.models.checkpoint import Checkpoint, open_weights

Region = tuple[slice | list[int], ...]
Pick = Callable[[torch.Tensor], torch.Tensor]
MAPPED_BYTES = 2**26  # are read through one mapping of a file, and leave the process's memory with it

_NOT_TEXT = re.compile(
    r"(model\.)?(vision_tower|vision_embedder|multi_modal_projector|visual|audio_tower|embed_vision|embed_audio|mtp)\."
)
_RENAMED = {  # as Mixtral's and Granite's files have it, and as we do
    ".block_sparse_moe.": ".mlp.",
    ".w1.": ".gate_proj.",
    ".w3.": ".up_proj.",
    ".w2.": ".down_proj.",
    ".input_linear.weight": ".experts.gate_up_proj",
    ".output_linear.weight": ".experts.down_proj",
    ".router.layer.": ".router.",
}
_STACK = re.compile(r"(.*\.experts)\.(gate_up|down)_proj(?:\.weight)?(_\w+)?")


@dataclass(frozen=True)
class Naming:
    """Our names are those of a text model's own checkpoint with a tensor for each projection of each expert."""

    unused: str | None = None  # a pattern for the start of the names of tensors that the model does not need
    alternating_experts: bool = False  # as gpt-oss stacks them: gate and up alternate, and floats are transposed

    def pieces(self, name: str, shape: tuple[int, ...]) -> dict[str, Pick]:
        """By our names, what a tensor of the files or of transformers' model holds, and how to pick each out."""
        name = name.replace("language_model.", "", 1)
        if _NOT_TEXT.match(name) or (self.unused and re.match(self.unused, name)):
            return {}
        if "block_sparse_moe" in name:
            for theirs, ours in _RENAMED.items():
                name = name.replace(theirs, ours)
        stack = _STACK.fullmatch(name)
        if not stack or len(shape) < (1 if stack[3] else 3) or 0 in shape:
            return {name: lambda whole: whole}
        module, projections, suffix = stack.groups("")
        role = suffix[1:] if suffix in ("_bias", "_activation_scale") else f"weight{suffix}"
        return {
            f"{module}.{expert}.{projection}_proj.{role}": functools.partial(self._pick, expert, projection, role)
            for expert in range(shape[0])
            for projection in projections.split("_")
        }

    def _pick(self, expert: int, projection: str, role: str, stack: torch.Tensor) -> torch.Tensor:
        own = stack[expert].mT if self.alternating_experts and role == "weight" else stack[expert]
        if projection == "down" or own.shape[:1] in ((), (1,)):  # one scale may serve both gate and up
            return own
        is_up = int(projection == "up")
        return own[is_up::2] if self.alternating_experts else own.tensor_split(2)[is_up]


def spellings(module: str) -> list[str]:
    """What a checkpoint's settings may call one of our modules."""
    names = [module, f"language_model.{module}", module.replace("model.", "model.language_model.", 1)]
    if ".experts." in module:
        saved = f"{module}."
        for theirs, ours in _RENAMED.items():
            saved = saved.replace(ours, theirs)
        names.append(saved[:-1])
    return names


class Header(NamedTuple):
    path: Path
    key: str  # the name there of the tensor that holds it
    dtype: str  # as safetensors names it
    shape: tuple[int, ...]
    pick: Pick


class SavedTensors(dict[str, Header]):
    """By our names, those of all the weight files. `check` is called before each is read, and may raise to give up."""

    def __init__(self, checkpoint: Checkpoint, naming: Naming, check: Callable[[], None] | None = None) -> None:
        self.checkpoint, self._check = checkpoint, check
        self._mapped: dict[Path, Any] = {}
        self._bytes_read = 0
        for path in checkpoint.weight_files():
            with open_weights(path) as file:
                for key in file.keys():  # noqa: SIM118, it is no dict
                    unread = file.get_slice(key)
                    whole = torch.empty(unread.get_shape(), device="meta")
                    for name, pick in naming.pieces(key, whole.shape).items():
                        self[name] = Header(path, key, unread.get_dtype(), tuple(pick(whole).shape), pick)

    def read(self, name: str, region: Region = ()) -> torch.Tensor:
        if self._check is not None:
            self._check()
        path, key, _, _, pick = self[name]
        if path not in self._mapped or self._bytes_read > MAPPED_BYTES:
            self._mapped, self._bytes_read = {path: safe_open(path, framework="pt")}, 0
        tensor = pick(self._mapped[path].get_tensor(key))
        self._bytes_read += tensor.nbytes
        return tensor[region]

    def describe(self, name: str) -> str:
        return f"{self[name].key} in {self[name].path.name}"
