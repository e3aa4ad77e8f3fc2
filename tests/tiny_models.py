"""Small checkpoints with random weights, saved by transformers."""

import itertools
import json
from array import array
from collections import defaultdict
from types import SimpleNamespace

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

import tilewright as tw
from tilewright.engine.params import NEUTRAL
from tilewright.engine.request import Job, Piece

EOS = 256
PLACES = ["cpu", "ahead", pytest.param("cuda", marks=pytest.mark.gpu)]
TEMPLATE = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}{% if add_generation_prompt %}>{% endif %}"


def byte_tokenizer():
    """One token for each byte, and an end token."""
    vocabulary = {symbol: i for i, symbol in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>", chat_template=TEMPLATE)


def save(folder, *, family="llama", tokenizer=True, max_shard_size="1GB", **changes):
    """Returns transformers' model, to compare with."""
    shape = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
    shape |= {"num_hidden_layers": 2, "vocab_size": 257, "max_position_embeddings": 300, "head_dim": 32}
    config = AutoConfig.for_model(family, **shape | {"bos_token_id": None, "eos_token_id": EOS} | changes)
    capped = {"attn_implementation": "eager"} if family == "gemma2" else {}  # SDPA would leave the scores' cap out
    model = randomized(AutoModelForCausalLM.from_config(config, **capped, experts_implementation="eager"))
    model.save_pretrained(folder, max_shard_size=max_shard_size)
    if tokenizer:
        byte_tokenizer().save_pretrained(folder)
    return model


def randomized(model):
    family = model.config.get_text_config().model_type
    offset_norms = family.startswith(("gemma2", "gemma3", "qwen3_5", "qwen3_next"))
    buffers = [each for each in model.named_buffers() if each[0].endswith(("layer_scalar", "correction_bias"))]
    for name, tensor in [*model.requires_grad_(False).named_parameters(), *buffers]:
        is_factor = ("norm" in name and not offset_norms) or name.endswith(
            ("scale", "scalar", "linear_attn.norm.weight")
        )
        tensor.normal_(mean=float(is_factor), std=1 if name.endswith("sinks") else 0.15)
    return model.eval()


def edit_json(path, **changes):
    """None removes a key."""
    content = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in content.items() if changes.get(key, True) is not None}))


def as_on_a_gpu(llm):
    """On the CPU: steps have spare rows and prompts as tokens to decode, and are launched before the last is read."""
    runner = llm._loop.model
    draw = runner.sampler.draw

    def draw_and_copy(*arguments):
        return draw(*arguments)._replace(
            tokens_and_scores=runner.sampler._results.clone(), likeliest=runner.sampler._likeliest.clone()
        )

    runner._uses_graphs, runner.sampler.draw = True, draw_and_copy
    runner.graphs = runner.sampler.graphs = SimpleNamespace(run=lambda key, work, *arguments: work(*arguments))
    if draft := getattr(getattr(llm._loop.speculator, "proposer", None), "runner", None):
        draft._uses_graphs, draft.graphs = True, runner.graphs
    llm._loop.model = SimpleNamespace(runs_ahead=True, launch=runner.launch)
    return llm


def llm_on(place, folder, **options):
    """`place` is a device, or "ahead"."""
    if place == "ahead":
        return as_on_a_gpu(tw.LLM(folder, device="cpu", **options))
    return tw.LLM(folder, device=place, **options)


def logits_along(llm, tokens, prompt_length):
    """The logits after the prompt and after each later token, through prefill and then decode steps."""
    return runner_logits(llm._loop.model, tokens, prompt_length)


def runner_logits(runner, tokens, prompt_length):
    rows = []
    job = Job(list(tokens), tw.SamplingParams(**NEUTRAL), seed=0, limit=len(tokens) + 1)
    job.states = defaultdict(int)
    count, switch = len(tokens) // 16 + 1, runner.decoder.architecture.rope_switch
    job.shift = switch if switch and prompt_length > switch else 0
    for number, (_, stride) in enumerate(runner.groups):
        job.pages.append(array("i", [(number * count + page) * stride for page in reversed(range(count))]))
    for start, stop in itertools.pairwise([0, *range(prompt_length, len(tokens) + 1)]):
        with torch.inference_mode():
            batch, packed = runner.pack([Piece(job, start, stop, samples=True)])
            rows.append(runner.forward(batch)[packed.logits_row[job]].clone())
    return torch.stack(rows).cpu()


def their_logits(model, tokens, prompt_length):
    with torch.no_grad():
        return model(torch.tensor([tokens], device=model.device)).logits[0, prompt_length - 1 :].cpu()
