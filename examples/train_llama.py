"""Trains a small transformers Llama twice from one seed, on tilewright's attention and on PyTorch's, and compares.

Each sequence is drawn from a few tokens of its own. Only attention can tell the model which, so only attention can
take the loss from log(VOCABULARY) towards log(TOKENS_IN_USE).
"""

import argparse
import statistics
import time
from typing import NamedTuple

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import tilewright.compat.transformers

STEPS, WARM_UP = 100, 10
VOCABULARY, TOKENS_IN_USE = 32, 4


class Size(NamedTuple):
    layers: int
    heads: int
    head_dim: int
    batch: int
    length: int
    learning_rate: float


class Run(NamedTuple):
    losses: list[float]
    seconds: list[float]


SIZES = {
    "cuda": Size(layers=4, heads=4, head_dim=128, batch=8, length=2048, learning_rate=3e-4),
    "cpu": Size(layers=1, heads=2, head_dim=64, batch=8, length=64, learning_rate=2e-3),
}


def make_batches(device: str, steps: int = STEPS) -> torch.Tensor:
    """Token ids, (steps, batch, length)."""
    size, generator = SIZES[device], torch.Generator().manual_seed(0)
    in_use = torch.randint(VOCABULARY, (steps, size.batch, TOKENS_IN_USE), generator=generator)
    choices = torch.randint(TOKENS_IN_USE, (steps, size.batch, size.length), generator=generator)
    return in_use.gather(-1, choices).to(device)


def make_model(attention: str, device: str) -> torch.nn.Module:
    tilewright.compat.transformers.register()
    size = SIZES[device]
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=size.heads * size.head_dim,
        intermediate_size=2 * size.heads * size.head_dim,
        num_hidden_layers=size.layers,
        num_attention_heads=size.heads,
        num_key_value_heads=size.heads // 2,
        max_position_embeddings=size.length,
        use_cache=False,
    )
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config, attn_implementation=attention).to(device).train()


def train(model: torch.nn.Module, batches: torch.Tensor) -> Run:
    device = batches.device.type
    optimizer = torch.optim.AdamW(model.parameters(), SIZES[device].learning_rate, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1 / WARM_UP, total_iters=WARM_UP)
    run = Run([], [])
    for tokens in batches:
        start = time.perf_counter()
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            loss = model(tokens, labels=tokens).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        run.losses.append(loss.item())  # waits for the GPU, so the time is the whole step's
        run.seconds.append(time.perf_counter() - start)
    return run


def report(ours: Run, theirs: Run) -> None:
    print(f"{'step':>8}{'tilewright':>12}{'sdpa':>12}")
    for step, losses in enumerate(zip(ours.losses, theirs.losses, strict=True), 1):
        if step == 1 or step % 10 == 0:
            print(f"{step:>8}" + "".join(f"{loss:>12.4f}" for loss in losses))
    medians = (statistics.median(run.seconds[WARM_UP:]) for run in (ours, theirs))
    print(f"{'ms/step':>8}" + "".join(f"{1000 * seconds:>12.2f}" for seconds in medians))


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=SIZES[device].length, help="of each sequence")
    SIZES[device] = SIZES[device]._replace(length=parser.parse_args().length)
    batches = make_batches(device)
    report(*(train(make_model(attention, device), batches) for attention in ("tilewright", "sdpa")))
