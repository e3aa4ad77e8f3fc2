from collections.abc import Callable
from typing import Annotated, Any, Literal

import typer

import tilewright as tw
from tilewright.cli.output import AsJson, note, print_json

app = typer.Typer(no_args_is_help=True, help="Find the fastest config for a shape, and store it for later calls.")

Size = Annotated[int, typer.Option(min=1)]
KvHeads = Annotated[int | None, typer.Option(min=1, help="[default: as --heads]")]
Dtype = Annotated[Literal["bfloat16", "float16", "float32"], typer.Option()]
Top = Annotated[int, typer.Option(min=1, help="Rows of the table.")]


@app.command()
def attention(
    batch: Size = 4,
    length: Size = 4096,
    keys: Annotated[int | None, typer.Option(min=1, help="[default: as --length]")] = None,
    heads: Size = 16,
    kv_heads: KvHeads = None,
    dim: Size = 128,
    causal: Annotated[bool, typer.Option("--causal", help="With the causal mask.")] = False,
    dtype: Dtype = "bfloat16",
    top: Top = 10,
    as_json: AsJson = False,
) -> None:
    """tw.attention, over every kernel that this card has for the shape."""
    kv_shape = (batch, keys or length, kv_heads or heads, dim)
    q, k, v = _random(dtype, (batch, length, heads, dim), kv_shape, kv_shape)
    _tune(top, as_json, tw.attention, q, k, v, causal=causal)


@app.command()
def attention_cached(
    batch: Size = 1,
    length: Annotated[int, typer.Option(min=1, help="The cache's capacity, which every sequence fills.")] = 4096,
    queries: Size = 1,
    heads: Size = 32,
    kv_heads: KvHeads = None,
    dim: Size = 128,
    page_size: Annotated[int | None, typer.Option(min=1, help="[default: a contiguous cache]")] = None,
    dtype: Dtype = "bfloat16",
    top: Top = 10,
    as_json: AsJson = False,
) -> None:
    """tw.attention_cached."""
    import torch

    pages = -(-length // (page_size or length))
    cache_shape = (batch * pages, page_size or length, kv_heads or heads, dim)
    q, k, v = _random(dtype, (batch, queries, heads, dim), cache_shape, cache_shape)
    lengths = torch.full((batch,), length, dtype=torch.int32, device="cuda")
    table = torch.randperm(batch * pages, dtype=torch.int32, device="cuda").view(batch, pages) if page_size else None
    _tune(top, as_json, tw.attention_cached, q, k, v, lengths, block_table=table, causal=True)


@app.command()
def linear(
    features: Size = 4096,
    width: Size = 4096,
    tokens: Size = 1,
    dtype: Dtype = "bfloat16",
    top: Top = 10,
    as_json: AsJson = False,
) -> None:
    """tw.linear, for a weight of (features, width)."""
    _tune(top, as_json, tw.linear, *_random(dtype, (tokens, width), (features, width)))


def _random(dtype: str, *shapes: tuple[int, ...]) -> list[Any]:
    import torch

    if not torch.cuda.is_available():
        raise ValueError("tuning needs a CUDA GPU, and PyTorch sees none; `tilewright plan` works without one")
    return [torch.randn(shape, device="cuda", dtype=getattr(torch, dtype)) for shape in shapes]


def _tune(top: int, as_json: bool, op: Callable[..., Any], *arguments: Any, **options: Any) -> None:
    from tilewright.runtime.tuning.tunable import as_data

    ranking = tw.tune(op, *arguments, **options)
    if as_json:
        timed = [{"config": as_data(entry.config), "seconds": entry.seconds} for entry in ranking]
        dropped = [{"config": as_data(entry.config), "reason": entry.reason} for entry in ranking.dropped]
        stored = ranking.path and str(ranking.path)
        print_json({"ranking": timed, "default": as_data(ranking.default), "dropped": dropped, "stored": stored})
    else:
        print(ranking.table(top))
    if ranking.path is None:
        raise OSError("the winner was not stored; free some space or set TILEWRIGHT_CACHE_DIR, and tune again")
    note(f"The winner is stored in {ranking.path}")
