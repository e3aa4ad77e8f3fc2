"""Two ranks train the example's Llama, each on half of every batch. `train_rank.py STEPS FOLDER` is the second."""

import runpy
import sys
from datetime import timedelta
from pathlib import Path

import torch
from torch import distributed
from torch.nn.parallel import DistributedDataParallel

PATIENCE = timedelta(minutes=3)


def train(rank, steps, folder):
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "train_llama.py"))
    model, batches = example["make_model"]("tilewright", "cpu"), example["make_batches"]("cpu", steps)
    distributed.init_process_group("gloo", (folder / "store").as_uri(), PATIENCE, world_size=2, rank=rank)
    try:
        run = example["train"](DistributedDataParallel(model), batches.chunk(2, 1)[rank])
    finally:
        distributed.destroy_process_group()
    torch.save((run.losses, [parameter.grad for parameter in model.parameters()]), folder / f"{rank}.pt")


if __name__ == "__main__":
    train(1, int(sys.argv[1]), Path(sys.argv[2]))
