"""One rank's share of a model's tensors: allocating them under a checkpoint's names, and reading it into them."""

import functools
import itertools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch

from tilewright.models.checkpoint import Checkpoint
from tilewright.models.formats import FLOATS, UNUSED, Expected, Scheme
from tilewright.models.quantization import PLAIN, Quantization
from tilewright.models.tensors import Naming, Region, SavedTensors
from tilewright.models.upload import Upload, copy_into
from tilewright.ops.linear.quantized import QuantizedWeight
from tilewright.ops.linear.weight import Cut, Matrix, Weight, cut_out, stack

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

    def shared_by(self, heads: int) -> "Shard":
        """Where ranks outnumber heads, neighbours have the same one."""
        return self if self.ranks <= heads else Shard(self.rank * heads // self.ranks, heads)


WHOLE = Shard(0, 1)


def shifted(rows: slice, by: int) -> slice:
    return slice(rows.start + by, rows.stop + by)


class Part(NamedTuple):
    """Where a plain tensor of a checkpoint goes: it has `saved_shape`, and its `region` is read into `tensor`."""

    tensor: torch.Tensor
    saved_shape: tuple[int, ...]
    region: Region = ()
    offset: float = 0.0  # is added to what is read
    factor: float = 1.0  # and then multiplies it
    is_random: bool = True  # or else all ones, in a model with random weights

    def adjusted(self, values: torch.Tensor) -> torch.Tensor:
        return (values.float() + self.offset) * self.factor if self.offset or self.factor != 1 else values


class Projection(NamedTuple):
    name: str
    cuts: list[Cut]  # what a rank holds of it, one below the other
    scheme: Scheme | None

    @property
    def saved_shape(self) -> tuple[int, int]:
        return self.cuts[0][:2]

    @property
    def height(self) -> int:
        return sum(cut.shape[0] for cut in self.cuts)

    @property
    def region(self) -> Region:
        first, *others = self.cuts
        rows = [row for cut in self.cuts for row in range(cut.features)[cut.rows]] if others else first.rows
        return rows, first.columns


class Stack(NamedTuple):
    """A weight some of whose projections are quantized in the checkpoint, or are rounded as they load."""

    weight: Weight
    projections: list[Projection]
    plain: bool  # it holds their values
    one_matrix: bool  # it does so too, if they turn out to be stored in different ways


class Weights:
    """Layers ask it for their tensors, which come unfilled. On the meta device it tells sizes and takes no memory.

    A quantized weight gets its data only when it is filled, since the files settle how that is laid out.
    """

    def __init__(
        self,
        dtype: torch.dtype,
        device: torch.device,
        shard: Shard,
        quantization: Quantization = PLAIN,
        naming: Naming = Naming(),  # noqa: B008, it is frozen
    ) -> None:
        self.dtype, self.device, self.shard = dtype, device, shard
        self._quantization, self._naming = quantization, naming
        self.parts: dict[str, Part] = {}  # by their names in a checkpoint
        self._stacks: list[Stack] = []
        self._homes: dict[str, tuple[Stack, int]] = {}  # of the stacks' projections, with the place of each
        self._scales: dict[str, list[tuple[dict[str, float], str]]] = {}
        self._ties: dict[str, str] = {}

    @property
    def nbytes(self) -> int:
        quantized = sum(matrix.nbytes for each in self._stacks for matrix in each.weight.matrices)
        return quantized + sum(part.tensor.nbytes for part in self.parts.values())

    def tensor(
        self, name: str, shape: tuple[int, ...], region: Region = (), dtype: torch.dtype | None = None
    ) -> torch.Tensor:
        """A region of one that is never quantized."""
        own = [len(range(size)[at] if isinstance(at, slice) else at) for size, at in zip(shape, region, strict=False)]
        tensor = torch.empty(*own, *shape[len(own) :], dtype=dtype or self.dtype, device=self.device)
        self.parts[name] = Part(tensor, shape, region)
        return tensor

    def factors(self, name: str, width: int, *, offset: float = 0.0, factor: float = 1.0) -> torch.Tensor:
        """Every rank has them all. If they are not as saved they are float32, which half precision would round."""
        tensor = torch.ones(width, dtype=torch.float32 if offset or factor != 1 else self.dtype, device=self.device)
        self.parts[name] = Part(tensor, (width,), offset=offset, factor=factor, is_random=False)
        return tensor

    def norm(self, name: str, width: int, offset: float = 0.0) -> torch.Tensor:
        return self.factors(f"{name}.weight", width, offset=offset)

    def embedding(self, name: str, vocabulary: int, width: int) -> torch.Tensor:
        return self.tensor(f"{name}.weight", (vocabulary, width), (self.shard.of(vocabulary),))

    def by_rows(
        self, features: Mapping[str, int | tuple[int, ...]], *, width: int, bias: bool = False, unit: int | None = None
    ) -> Weight:
        """The named projections of one input, stacked. A rank computes some features of each, in whole units.

        A tuple has the sizes of several that the checkpoint holds as one.
        """
        rows, totals = [], dict.fromkeys(features, 0)
        for name, sizes in features.items():
            for size in sizes if isinstance(sizes, tuple) else [sizes]:
                rows.append((name, shifted(self.shard.of(size, unit), totals[name])))
                totals[name] += size
        return self.stack(rows, features=totals, width=width, bias=bias)

    def stack(
        self,
        rows: Sequence[tuple[str, slice]],
        *,
        features: Mapping[str, int],
        width: int,
        bias: bool = False,
        plain: bool = False,
        dtype: torch.dtype | None = None,  # of a plain one, if not the model's
    ) -> Weight:
        """Any rows of the named projections, as one launch. Those of one projection must come together.

        A `plain` weight is a tensor from the start, and holds the values of any that the checkpoint has quantized.
        """
        projections = []
        for name, own in itertools.groupby(rows, lambda each: each[0]):
            scheme = self._quantization.scheme_of(name)
            cuts = [Cut(features[name], width, each, slice(0, width)) for _, each in own]
            projections.append(Projection(name, cuts, None if plain and scheme and not scheme.layout else scheme))
        return self._stack(projections, bias=bias, plain=plain, dtype=dtype)

    def by_columns(self, name: str, *, features: int, width: int, bias: bool, unit: int | None = None) -> Weight:
        """A projection of what `by_rows` left on this rank, so the ranks' results have to be summed."""
        cut = Cut(features, width, slice(0, features), self.shard.of(width, unit))
        return self._stack([Projection(name, [cut], self._quantization.scheme_of(name))], bias=bias)

    def experts(self, name: str, count: int, cuts: Mapping[str, Cut], *, bias: bool) -> Weight:
        """These projections of each expert in turn, as one matrix. Kernels take no scattered groups, nor a mixture."""
        schemes = {each: self._quantization.scheme_of(f"{name}.0.{each}") for each in cuts}
        projections = [
            Projection(f"{name}.{expert}.{each}", [cut], schemes[each])
            for expert in range(count)
            for each, cut in cuts.items()
        ]
        plain = len(set(schemes.values())) > 1 or any(scheme and scheme.scattered for scheme in schemes.values())
        return self._stack(projections, bias=bias, plain=plain, one_matrix=True)

    def scales(self, spellings: Mapping[str, Sequence[str]]) -> dict[str, float]:
        """Under each key, `load` puts the number that the checkpoint has by one of the key's names, if it has any."""
        found: dict[str, float] = {}
        for key, names in spellings.items():
            for name in names:
                self._scales.setdefault(name, []).append((found, key))
        return found

    def tie(self, name: str, original: str) -> None:
        """The checkpoint may hold `original` under either name. If it has both and they differ, `load` adds a part."""
        self._ties[name] = original

    def load(self, checkpoint: Checkpoint, check: Callable[[], None] | None = None) -> None:
        """All names, shapes and dtypes are checked first. `check` is called before each tensor, and may raise."""
        saved = SavedTensors(checkpoint, self._naming, check)
        # The name that each part is read from.
        sources = {name: name for name in self.parts}
        sources |= {original: name for name, original in self._ties.items() if original not in saved and name in saved}
        plans = {each.name: _plan(saved, each) for home in self._stacks for each in home.projections}
        self._check_headers(saved, sources, plans)

        plain = (part.adjusted(saved.read(sources[name], part.region)) for name, part in self.parts.items())
        upload = Upload(plain, self.device)
        for part in self.parts.values():
            upload.next(part.tensor)
        for name, original in self._ties.items():
            if name in saved and original in saved:
                part = self.parts[original]
                other = saved.read(name, part.region).to(self.dtype)  # kept off the card, where it would be a copy
                if not _equal(other, part.tensor):  # transformers unties them too
                    self.parts[name] = part._replace(tensor=other.to(self.device, copy=True))
        planned = [plans[each.name] for home in self._stacks for each in home.projections]  # as `_read` takes them
        upload = Upload((saved.read(each.name) for plan in planned for each in plan.values()), self.device)
        for home in self._stacks:
            self._fill(home, [self._read(saved, each, plans[each.name], upload) for each in home.projections])
        for name in filter(saved.__contains__, self._scales):
            values = saved.read(name).float()
            if not values.numel() or not (values.isfinite() & (values > 0)).all():
                raise ValueError(f"{saved.describe(name)} is damaged: a scale must be positive and finite")
            for found, key in self._scales[name]:
                found[key] = values.max().item()  # if each head has one, the largest serves all

    def randomize(self, gain: Callable[[str], float]) -> None:
        """The same model each time, however it is split. A `gain` of 1 keeps activations of order one."""
        generator = torch.Generator(self.device).manual_seed(0)

        def drawn(name: str, shape: tuple[int, ...], into: torch.Tensor | None = None) -> torch.Tensor:
            into = torch.empty(shape, dtype=self.dtype, device=self.device) if into is None else into
            return into.normal_(std=gain(name) * shape[-1] ** -0.5, generator=generator)

        for name, (tensor, shape, region, _, factor, is_random) in self.parts.items():
            if not is_random:
                tensor.fill_(factor)
            elif tensor.shape == shape and tensor.dtype == self.dtype and list not in map(type, region):
                drawn(name, shape, tensor)
            else:
                tensor.copy_(drawn(name, shape)[region])
        for home in self._stacks:
            wholes = ((each, drawn(f"{each.name}.weight", each.saved_shape)) for each in home.projections)
            self._fill(home, [self._convert(whole, each) for each, whole in wholes])

    def check_update(self, name: str, tensor: torch.Tensor) -> None:
        """Raises if `update` cannot take these."""
        for own, pick in self._naming.pieces(name, tensor.shape).items():
            piece, part = pick(tensor), self._part(own)
            if part is not None:
                shape = part.saved_shape
            elif own not in self._homes:
                raise ValueError(f"the model has no tensor called {own}")
            else:
                home, place = self._homes[own]
                shape = home.projections[place].saved_shape
                if any(each.scheme is None or each.scheme.layout for each in home.projections):
                    raise ValueError(
                        f"{name} comes quantized from the checkpoint, and cannot be updated; "
                        "load a plain checkpoint, with quantize if you like"
                    )
            if piece.shape != shape or not piece.is_floating_point():
                raise ValueError(f"{own} is {piece.dtype} of shape {tuple(piece.shape)}; it must be floats of {shape}")
            if part is None and not piece.to(self.dtype).isfinite().all():
                raise ValueError(f"{name} holds NaN or infinity, which cannot be quantized")

    def update(self, name: str, whole: torch.Tensor) -> None:
        """Writes this rank's share of it in place, since graphs hold the addresses."""
        for own, pick in self._naming.pieces(name, whole.shape).items():
            if part := self._part(own):
                copy_into(part.tensor, part.adjusted(pick(whole)[part.region]))
                continue
            home, place = self._homes[own]
            (new,) = stack(self._convert(pick(whole), home.projections[place]))
            assert isinstance(new, QuantizedWeight)
            start = sum(each.height for each in home.projections[:place])
            for field, tensor in new.tensors().items():
                getattr(home.weight.data, field)[start : start + len(tensor)] = tensor

    def _part(self, name: str) -> Part | None:
        return self.parts.get(name) or self.parts.get(self._ties.get(name, name))

    def _stack(
        self,
        projections: list[Projection],
        *,
        bias: bool,
        plain: bool = False,
        one_matrix: bool = False,
        dtype: torch.dtype | None = None,
    ) -> Weight:
        """The parts are views of its tensors, so loading needs no second copy."""
        empty = functools.partial(torch.empty, dtype=dtype or self.dtype, device=self.device)
        heights, is_quantized = [each.height for each in projections], any(each.scheme for each in projections)
        if plain or not is_quantized:
            weight = Weight(data := empty(sum(heights), projections[0].cuts[0].shape[1]))
        else:
            size = sum(
                each.scheme.bytes_of(cut) if each.scheme else math.prod(cut.shape) * self.dtype.itemsize
                for each in projections
                for cut in each.cuts
            )
            in_fp8 = all(each.scheme and each.scheme.fp8_activations for each in projections)
            weight = Weight(torch.empty(size, dtype=torch.uint8, device="meta"), fp8_activations=in_fp8)
        if is_quantized:
            self._stacks.append(home := Stack(weight, projections, plain, one_matrix))
            self._homes |= {f"{each.name}.weight": (home, place) for place, each in enumerate(projections)}
        else:
            for each, part in zip(projections, data.split(heights), strict=True):
                self.parts[f"{each.name}.weight"] = Part(part, each.saved_shape, each.region)
        if bias:
            weight.bias = empty(sum(heights))
            for each, part in zip(projections, weight.bias.split(heights), strict=True):
                self.parts[f"{each.name}.bias"] = Part(part, each.saved_shape[:1], each.region[:1])
        return weight

    def _fill(self, home: Stack, of_each: Sequence[Sequence[Matrix]]) -> None:
        weight, matrices = home.weight, list(itertools.chain(*of_each))
        if not home.plain:
            weight.data, *below = stack(matrices)
            weight.below = tuple(below)
            if weight.is_one_matrix or not home.one_matrix:
                return
        values = torch.cat(
            [each if isinstance(each, torch.Tensor) else each.dequantize(self.dtype) for each in matrices]
        )
        if home.plain and isinstance(weight.data, torch.Tensor):
            weight.data.copy_(values)
        else:
            weight.data, weight.below = values, ()

    def _check_headers(
        self, saved: SavedTensors, sources: Mapping[str, str], plans: Mapping[str, Mapping[str, Expected]]
    ) -> None:
        expected = {each.name: each for plan in plans.values() for each in plan.values()}
        for name in [*sources.values(), *filter(saved.__contains__, self._ties)]:
            expected[name] = Expected(name, PLAIN_DTYPES, self.parts[self._ties.get(name, name)].saved_shape)
        modules = {name.partition(".")[0] for name in expected}
        for name, (_, _, dtype, shape, _) in sorted(saved.items()):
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
                raise ValueError(
                    f"{file} holds {saved[name].key}, which the model that config.json describes does not have"
                )
        if missing := expected.keys() - saved.keys():
            others = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
            raise ValueError(f"the weights of {saved.checkpoint.name} lack {min(missing)}{others}")

    def _read(
        self, saved: SavedTensors, projection: Projection, plan: Mapping[str, Expected], upload: Upload
    ) -> Sequence[Matrix]:
        """The plan's tensors are the upload's next."""
        _, cuts, scheme = projection
        if scheme and "codes" in plan:
            return scheme.read(saved, plan, {role: upload.next() for role in plan}, cuts)
        whole, name = upload.next().to(self.dtype), plan["plain"].name
        try:
            return self._convert(whole, projection._replace(scheme=None) if scheme and scheme.layout else projection)
        except ValueError as error:
            raise ValueError(f"{saved.describe(name)} cannot be quantized: {error}") from None

    def _convert(self, whole: torch.Tensor, projection: Projection) -> Sequence[Matrix]:
        """All of it is rounded, so that the model is the same however it is split."""
        whole = whole.to(self.device).to(self.dtype)
        if projection.scheme is None:
            return [whole[projection.region]]
        rounded = projection.scheme.round(whole)
        return [cut_out(rounded, cut) for cut in projection.cuts]


def _plan(saved: SavedTensors, projection: Projection) -> dict[str, Expected]:
    """Tools differ in how they list the layers that they left out, so one that the files hold plain is read so."""
    name, (cut, *_), scheme = projection
    plain = Expected(f"{name}.weight", PLAIN_DTYPES, cut[:2])
    if scheme and scheme.layout:
        expected = scheme.expected(saved, name, cut)
        if expected["scales"].name in saved or plain.name not in saved or saved[plain.name].dtype not in PLAIN_DTYPES:
            return expected
    return {"plain": plain}


def _equal(on_host: torch.Tensor, other: torch.Tensor) -> bool:
    return all(torch.equal(a, b.cpu()) for a, b in zip(on_host.chunk(64), other.chunk(64), strict=True))
