"""One rank's share of a model's tensors: allocating them under a checkpoint's names, and reading it into them."""

import functools
import itertools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch

from tilewright.models.checkpoint import Checkpoint, Region, SavedTensors
from tilewright.models.formats import FLOATS, UNUSED, Expected, Scheme
from tilewright.models.quantization import PLAIN, Quantization
from tilewright.ops.linear.quantized import QuantizedWeight
from tilewright.ops.linear.weight import Cut, Matrix, Weight, stack

ALIGNMENT = 16  # elements; cuBLAS is slower on sizes that are not multiples of this
PLAIN_DTYPES = (*FLOATS, "F64")
# Old checkpoints saved their rotary tables, and attention's other scales are for kernels that round more than ours.
IGNORED = re.compile(r"\.rotary_emb\.|\.self_attn\.(q_scale|prob_scale|[qkv]_zero_point|q_proj\.output_scale)$")


class Shard(NamedTuple):
    rank: int
    ranks: int

    def of(self, size: int, unit: int | None = None) -> slice:
        """Its part of so many features, cut between units. The ranks' parts differ by one unit at most."""
        unit = unit or (math.gcd(size, ALIGNMENT) if size >= ALIGNMENT * self.ranks else 1)
        start, stop = (size // unit * rank // self.ranks * unit for rank in (self.rank, self.rank + 1))
        return slice(start, stop)


WHOLE = Shard(0, 1)


class Part(NamedTuple):
    """Where a plain tensor of a checkpoint goes: it has `saved_shape`, and its `region` is read into `tensor`."""

    tensor: torch.Tensor
    saved_shape: tuple[int, ...]
    region: Region = ()
    offset: float = 0.0  # is added to what is read

    def fill(self, values: torch.Tensor) -> None:
        self.tensor.copy_(values.float() + self.offset if self.offset else values)


class Projection(NamedTuple):
    name: str
    cut: Cut
    scheme: Scheme | None


class Weights:
    """Layers ask it for their tensors, which come unfilled. On the meta device it tells sizes and takes no memory.

    A quantized weight gets its data only when it is filled, since the files settle how that is laid out.
    """

    def __init__(
        self, dtype: torch.dtype, device: torch.device, shard: Shard, quantization: Quantization = PLAIN
    ) -> None:
        self.dtype, self.device, self.shard, self._quantization = dtype, device, shard, quantization
        self.parts: dict[str, Part] = {}  # by their names in a checkpoint
        self._quantized: list[tuple[Weight, list[Projection]]] = []
        self._scales: dict[str, tuple[dict[str, float], list[str]]] = {}
        self._ties: dict[str, str] = {}

    @property
    def nbytes(self) -> int:
        quantized = sum(matrix.nbytes for weight, _ in self._quantized for matrix in weight.matrices)
        return quantized + sum(part.tensor.nbytes for part in self.parts.values())

    def norm(self, name: str, width: int, offset: float = 0.0) -> torch.Tensor:
        """Every rank has all of it. With an offset it is float32, since half precision would round the sum."""
        tensor = torch.ones(width, dtype=torch.float32 if offset else self.dtype, device=self.device)
        self.parts[f"{name}.weight"] = Part(tensor, (width,), offset=offset)
        return tensor

    def embedding(self, name: str, vocabulary: int, width: int) -> torch.Tensor:
        return self._plain({name: Cut(vocabulary, width, self.shard.of(vocabulary), slice(0, width))})

    def by_rows(
        self, features: Mapping[str, int], *, width: int, bias: bool = False, unit: int | None = None
    ) -> Weight:
        """The named projections of one input, stacked. A rank computes some features of each, in whole units."""
        cuts = {name: Cut(size, width, self.shard.of(size, unit), slice(0, width)) for name, size in features.items()}
        return self._stack(cuts, bias)

    def by_rows_of_stack(self, name: str, features: Sequence[int], *, width: int, unit: int | None = None) -> Weight:
        """As `by_rows`, for projections that a checkpoint holds as one."""
        cuts, total = [], sum(features)
        for start, size in zip(itertools.accumulate(features, initial=0), features, strict=False):
            own = self.shard.of(size, unit)
            cuts.append(Cut(total, width, slice(start + own.start, start + own.stop), slice(0, width)))
        if scheme := self._quantization.scheme_of(name):
            return self._unfilled([Projection(name, cut, scheme) for cut in cuts])
        rows = [row for cut in cuts for row in range(total)[cut.rows]]
        data = torch.empty(len(rows), width, dtype=self.dtype, device=self.device)
        self.parts[f"{name}.weight"] = Part(data, (total, width), (rows,))
        return Weight(data)

    def by_columns(self, name: str, *, features: int, width: int, bias: bool, unit: int | None = None) -> Weight:
        """A projection of what `by_rows` left on this rank, so the ranks' results have to be summed."""
        return self._stack({name: Cut(features, width, slice(0, features), self.shard.of(width, unit))}, bias)

    def scales(self, spellings: Mapping[str, Sequence[str]]) -> dict[str, float]:
        """Under each key, `load` puts the number that the checkpoint has by one of the key's names, if it has any."""
        found: dict[str, float] = {}
        for key, names in spellings.items():
            for name in names:
                self._scales.setdefault(name, (found, []))[1].append(key)
        return found

    def tie(self, name: str, original: str) -> None:
        """The checkpoint may hold `original` under either name. If it has both and they differ, `load` adds a part."""
        self._ties[name] = original

    def load(self, checkpoint: Checkpoint, check: Callable[[], None] | None = None) -> None:
        """All names, shapes and dtypes are checked first. `check` is called before each tensor, and may raise."""
        saved = SavedTensors(checkpoint, check)
        # The name that each part is read from.
        sources = {name: name for name in self.parts}
        sources |= {original: name for name, original in self._ties.items() if original not in saved and name in saved}
        plans = {each.name: _plan(saved, each) for _, projections in self._quantized for each in projections}
        self._check_headers(saved, sources, plans)

        for name, part in self.parts.items():
            part.fill(saved.read(sources[name], part.region))
        for name, original in self._ties.items():
            if name in saved and original in saved:
                part = self.parts[original]
                other = saved.read(name, part.region).to(self.dtype)  # kept off the card, where it would be a copy
                if not _equal(other, part.tensor):  # transformers unties them too
                    self.parts[name] = part._replace(tensor=other.to(self.device, copy=True))
        for weight, projections in self._quantized:
            _fill(weight, [self._read(saved, each, plans[each.name]) for each in projections])
        for name in filter(saved.__contains__, self._scales):
            (found, keys), values = self._scales[name], saved.read(name).float()
            if not values.numel() or not (values.isfinite() & (values > 0)).all():
                raise ValueError(f"{saved.describe(name)} is damaged: a scale must be positive and finite")
            found.update(dict.fromkeys(keys, values.max().item()))  # if each head has one, the largest serves all

    def randomize(self) -> None:
        """The same model each time, however it is split, scaled so that activations stay of order one."""
        generator = torch.Generator(self.device).manual_seed(0)
        empty = functools.partial(torch.empty, dtype=self.dtype, device=self.device)

        def drawn(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.normal_(std=tensor.shape[-1] ** -0.5, generator=generator)

        for tensor, shape, region, _ in self.parts.values():
            if region:  # or it is a norm, which stays 1
                tensor.copy_(drawn(tensor if tensor.shape == shape else empty(shape))[region])
        for weight, projections in self._quantized:
            _fill(weight, [self._convert(drawn(empty(each.cut[:2])), each) for each in projections])

    def check_update(self, name: str, tensor: torch.Tensor) -> None:
        """Raises if `update` cannot take these."""
        if part := self._part(name):
            shape = part.saved_shape
        else:
            _, projections, place = self._quantized_home(name)
            shape = projections[place].cut[:2]
            if any(each.scheme is None or each.scheme.layout for each in projections):
                raise ValueError(
                    f"{name} comes quantized from the checkpoint, and cannot be updated; "
                    "load a plain checkpoint, with quantize if you like"
                )
        if tensor.shape != shape or not tensor.is_floating_point():
            raise ValueError(f"{name} is {tensor.dtype} of shape {tuple(tensor.shape)}; it must be floats of {shape}")
        if part is None and not tensor.to(self.dtype).isfinite().all():
            raise ValueError(f"{name} holds NaN or infinity, which cannot be quantized")

    def update(self, name: str, whole: torch.Tensor) -> None:
        """Writes this rank's share of it in place, since graphs hold the addresses."""
        if part := self._part(name):
            part.fill(whole[part.region])
            return
        weight, projections, place = self._quantized_home(name)
        (new,) = stack([self._convert(whole, each) for each in projections if name == f"{each.name}.weight"])
        old = weight.data
        assert isinstance(old, QuantizedWeight)
        assert isinstance(new, QuantizedWeight)
        start = sum(each.cut.shape[0] for each in projections[:place])
        for field, tensor in new.tensors().items():
            getattr(old, field)[start : start + len(tensor)] = tensor

    def _part(self, name: str) -> Part | None:
        return self.parts.get(name) or self.parts.get(self._ties.get(name, name))

    def _quantized_home(self, name: str) -> tuple[Weight, list[Projection], int]:
        for weight, projections in self._quantized:
            for place, projection in enumerate(projections):
                if name == f"{projection.name}.weight":
                    return weight, projections, place
        raise ValueError(f"the model has no tensor called {name}")

    def _stack(self, cuts: Mapping[str, Cut], has_bias: bool) -> Weight:
        """Stacked, the projections of one input are one launch."""
        projections = [Projection(name, cut, self._quantization.scheme_of(name)) for name, cut in cuts.items()]
        weight = self._unfilled(projections) if any(each.scheme for each in projections) else Weight(self._plain(cuts))
        if has_bias:
            heights = [cut.shape[0] for cut in cuts.values()]
            weight.bias = torch.empty(sum(heights), dtype=self.dtype, device=self.device)
            for (name, cut), part in zip(cuts.items(), weight.bias.split(heights), strict=True):
                self.parts[f"{name}.bias"] = Part(part, (cut.features,), (cut.rows,))
        return weight

    def _unfilled(self, projections: list[Projection]) -> Weight:
        """Of projections some of which are quantized."""
        size = sum(
            scheme.bytes_of(cut) if scheme else math.prod(cut.shape) * self.dtype.itemsize
            for _, cut, scheme in projections
        )
        in_fp8 = all(each.scheme and each.scheme.fp8_activations for each in projections)
        weight = Weight(torch.empty(size, dtype=torch.uint8, device="meta"), fp8_activations=in_fp8)
        self._quantized.append((weight, projections))
        return weight

    def _plain(self, cuts: Mapping[str, Cut]) -> torch.Tensor:
        """The parts are views of it, so loading needs no second copy."""
        heights, widths = zip(*(cut.shape for cut in cuts.values()), strict=True)
        data = torch.empty(sum(heights), widths[0], dtype=self.dtype, device=self.device)
        for (name, cut), part in zip(cuts.items(), data.split(heights), strict=True):
            self.parts[f"{name}.weight"] = Part(part, cut[:2], cut[2:])
        return data

    def _check_headers(
        self, saved: SavedTensors, sources: Mapping[str, str], plans: Mapping[str, Mapping[str, Expected]]
    ) -> None:
        expected = {each.name: each for plan in plans.values() for each in plan.values()}
        for name in [*sources.values(), *filter(saved.__contains__, self._ties)]:
            expected[name] = Expected(name, PLAIN_DTYPES, self.parts[self._ties.get(name, name)].saved_shape)
        modules = {name.partition(".")[0] for name in expected}
        for name, (_, _, dtype, shape) in sorted(saved.items()):
            module, _, suffix = name.rpartition(".")
            if name in expected:
                _, dtypes, wanted = expected[name]
                if dtype not in dtypes or not (shape == wanted or math.prod(shape) == math.prod(wanted) == 1):
                    raise ValueError(
                        f"{saved.describe(name)} is {dtype} of shape {shape}; "
                        f"config.json calls for {' or '.join(dtypes)} of shape {wanted}"
                    )
            elif module in plans and (suffix in UNUSED or (suffix == "bias" and not saved.read(name).any())):
                continue  # early GPTQ tools gave every projection a bias, of zeros
            elif name in self._scales or IGNORED.search(name):
                continue
            elif name.partition(".")[0] in modules or ".lora_" in name:  # fine-tuning may leave other heads behind
                file = saved[name].path.name
                raise ValueError(f"{file} holds {name}, which the model that config.json describes does not have")
        if missing := expected.keys() - saved.keys():
            others = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
            raise ValueError(f"the weights of {saved.checkpoint.name} lack {min(missing)}{others}")

    def _read(self, saved: SavedTensors, projection: Projection, plan: Mapping[str, Expected]) -> Matrix:
        _, cut, scheme = projection
        if scheme and "codes" in plan:
            return scheme.read(saved, plan, cut, self.device)
        whole = saved.read(name := plan["plain"].name)
        try:
            return self._convert(whole, projection._replace(scheme=None) if scheme and scheme.layout else projection)
        except ValueError as error:
            raise ValueError(f"{saved.describe(name)} cannot be quantized: {error}") from None

    def _convert(self, whole: torch.Tensor, projection: Projection) -> Matrix:
        _, cut, scheme = projection
        whole = whole.to(self.device, self.dtype)
        return scheme.round(whole, cut) if scheme else whole[cut.rows, cut.columns]


def _plan(saved: SavedTensors, projection: Projection) -> dict[str, Expected]:
    """Tools differ in how they list the layers that they left out, so one that the files hold plain is read so."""
    name, cut, scheme = projection
    plain = Expected(f"{name}.weight", PLAIN_DTYPES, cut[:2])
    if scheme and scheme.layout:
        expected = scheme.expected(saved, name, cut)
        if expected["scales"].name in saved or plain.name not in saved or saved[plain.name].dtype not in PLAIN_DTYPES:
            return expected
    return {"plain": plain}


def _fill(weight: Weight, matrices: Sequence[Matrix]) -> None:
    weight.data, *below = stack(matrices)
    weight.below = tuple(below)


def _equal(on_host: torch.Tensor, other: torch.Tensor) -> bool:
    return all(torch.equal(a, b.cpu()) for a, b in zip(on_host.chunk(64), other.chunk(64), strict=True))
