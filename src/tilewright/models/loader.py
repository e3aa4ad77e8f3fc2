"""One rank's share of a model's tensors: allocating them under a checkpoint's names, and reading it into them."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from tilewright.models.checkpoint import Checkpoint, open_weights
from tilewright.ops.linear.weight import Cut, Part, Weight


class Shard(NamedTuple):
    rank: int
    ranks: int

    def of(self, size: int, unit: int | None = None) -> slice:
        """Its part of so many features, cut between units. The ranks' parts differ by one unit at most."""
        unit = unit or Weight.cut_unit(size, self.ranks)
        start, stop = (size // unit * rank // self.ranks * unit for rank in (self.rank, self.rank + 1))
        return slice(start, stop)


WHOLE = Shard(0, 1)


class Weights:
    """Layers ask it for their tensors, which come unfilled. On the meta device it tells sizes and takes no memory."""

    def __init__(self, dtype: torch.dtype, device: torch.device, shard: Shard) -> None:
        self.dtype, self.device, self.shard = dtype, device, shard
        self.parts: dict[str, Part] = {}  # by their names in a checkpoint
        self._ties: dict[str, str] = {}

    @property
    def nbytes(self) -> int:
        return sum(part.tensor.nbytes for part in self.parts.values())

    def norm(self, name: str, width: int) -> torch.Tensor:
        """Every rank has all of it."""
        tensor = torch.ones(width, dtype=self.dtype, device=self.device)
        self.parts[f"{name}.weight"] = Part(tensor, (width,))
        return tensor

    def by_rows(
        self, features: Mapping[str, int], *, width: int, bias: bool = False, unit: int | None = None
    ) -> Weight:
        """The named projections of one input, stacked. A rank computes some features of each, in whole units."""
        cuts = {name: Cut(size, width, self.shard.of(size, unit), slice(0, width)) for name, size in features.items()}
        return self._stack(cuts, bias)

    def by_columns(self, name: str, *, features: int, width: int, bias: bool, unit: int | None = None) -> Weight:
        """A projection of what `by_rows` left on this rank, so the ranks' results have to be summed."""
        return self._stack({name: Cut(features, width, slice(0, features), self.shard.of(width, unit))}, bias)

    def tie(self, name: str, original: str) -> None:
        """The checkpoint may hold `original` under either name. If it has both and they differ, `load` adds a part."""
        self._ties[name] = original

    def load(self, checkpoint: Checkpoint, check: Callable[[], None] | None = None) -> None:
        """`check` is called before each tensor, and may raise to give up."""
        missing, tied = set(self.parts), {}
        for file_name, file, name in self._saved_tensors(checkpoint):
            if check is not None:
                check()
            saved = self._read(file_name, file, name)
            if name in self._ties:
                tied[name] = saved.to(self.dtype, copy=True)  # kept off the card, where it would be a second copy
            else:
                self.parts[name].tensor.copy_(saved)
                missing.discard(name)
        for name, saved in tied.items():
            original = self._ties[name]
            if original in missing:
                self.parts[original].tensor.copy_(saved)
                missing.remove(original)
            elif not _equal(saved, self.parts[original].tensor):  # transformers unties them too
                self.parts[name] = self.parts[original]._replace(tensor=saved.to(self.device))
        if missing:
            others = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
            raise ValueError(f"the weights of {checkpoint.name} lack {min(missing)}{others}")

    def randomize(self) -> None:
        """The same model each time, however it is split, scaled so that activations stay of order one."""
        generator = torch.Generator(self.device).manual_seed(0)
        for tensor, shape, region in self.parts.values():
            if not region:  # a norm, which stays 1
                continue
            if tensor.shape == shape:
                tensor.normal_(std=shape[-1] ** -0.5, generator=generator)
            else:
                tensor.copy_(tensor.new_empty(shape).normal_(std=shape[-1] ** -0.5, generator=generator)[region])

    def _stack(self, cuts: Mapping[str, Cut], has_bias: bool) -> Weight:
        weight, parts = Weight.stack(cuts, has_bias=has_bias, dtype=self.dtype, device=self.device)
        self.parts.update(parts)
        return weight

    def _saved_tensors(self, checkpoint: Checkpoint) -> Iterator[tuple[str, Any, str]]:
        """The name of each, after its file's name and the open file."""
        modules = {name.partition(".")[0] for name in [*self.parts, *self._ties]}
        for path in checkpoint.weight_files():
            with open_weights(path) as file:
                for name in sorted(file.keys()):
                    # Old checkpoints saved their rotary tables, and fine-tuning may leave other heads behind.
                    if (name.partition(".")[0] in modules or ".lora_" in name) and ".rotary_emb." not in name:
                        yield path.name, file, name

    def _read(self, file_name: str, file: Any, name: str) -> torch.Tensor:
        part, unread = self.parts.get(self._ties.get(name, name)), file.get_slice(name)
        if part is None:
            raise ValueError(f"{file_name} holds {name}, which the model that config.json describes does not have")
        shape = tuple(unread.get_shape())
        saved = unread[part.region] if shape == part.saved_shape != part.tensor.shape else file.get_tensor(name)
        if shape != part.saved_shape or not saved.is_floating_point():
            raise ValueError(
                f"{name} in {file_name} is {saved.dtype} of shape {shape}; "
                f"config.json calls for floats of shape {part.saved_shape}"
            )
        return saved


def _equal(on_host: torch.Tensor, other: torch.Tensor) -> bool:
    return all(torch.equal(a, b.cpu()) for a, b in zip(on_host.chunk(64), other.chunk(64), strict=True))
