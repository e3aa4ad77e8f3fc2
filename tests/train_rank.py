"""One of two ranks that train the example's Llama, each on half of every batch: `train_rank.py RANK STEPS FOLDER`."""

import runpy
import sys
from pathlib import Path

import torch
from torch import distributed
from torch.nn.parallel import DistributedDataParallel

example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "train_llama.py"))
rank, steps, folder = int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3])

distributed.init_process_group("gloo", (folder / "store").as_uri(), rank=rank, world_size=2)
model = example["make_model"]("tilewright", "cpu")
run = example["train"](DistributedDataParallel(model), example["make_batches"]("cpu", steps).chunk(2, 1)[rank])
torch.save((run.losses, [parameter.grad for parameter in model.parameters()]), folder / f"{rank}.pt")
distributed.destroy_process_group()
