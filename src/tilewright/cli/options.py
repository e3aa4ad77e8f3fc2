"""The options that several commands share."""

from typing import Annotated, Any

import typer

from tilewright.cli.output import note
from tilewright.engine.request import SamplingParams

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
Model = Annotated[str, typer.Option(help="A Hugging Face name or a folder.")]
Device = Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N.  [default: the GPU, if there is one]")]
Dtype = Annotated[str, typer.Option(help="auto (the checkpoint's), bfloat16, float16 or float32.")]
MaxLength = Annotated[int | None, typer.Option(help="The most tokens of prompt and answer together.")]
CacheTokens = Annotated[int | None, typer.Option(help="The size of the KV cache.")]
TensorParallel = Annotated[int, typer.Option(help="Split the model over this many GPUs, or processes on a CPU.")]

MaxTokens = Annotated[int, typer.Option(help="The most new tokens.")]
Temperature = Annotated[float, typer.Option(help="0 takes the likeliest token each time.")]
TopK = Annotated[int, typer.Option(help="Sample among this many tokens; 0 is all.")]
TopP = Annotated[float, typer.Option(help="Sample among the likeliest tokens that add up to this.")]
MinP = Annotated[float, typer.Option(help="Drop tokens less likely than this share of the likeliest.")]
Seed = Annotated[int | None, typer.Option(help="Makes sampling repeatable.")]
Stop = Annotated[list[str] | None, typer.Option(help="End before this text; may be repeated.")]


def sampling_params(**options: Any) -> SamplingParams:
    params = SamplingParams(**options)
    if params.temperature == 0 and (params.top_k or params.top_p < 1 or params.min_p or params.seed is not None):
        note("At temperature 0 nothing is sampled: set --temperature for --top-k, --top-p, --min-p and --seed to act.")
    return params
