"""A user's script, with no `__main__` guard: `parallel_program.py MODEL`. Prints its tokens and its children."""

import json
import sys

import psutil
import torch

import tilewright as tw

llm = tw.LLM(sys.argv[1], device="cpu", tensor_parallel=2)
(completion,) = llm.generate([[1, 2, 3]], tw.SamplingParams(max_tokens=12, temperature=0, ignore_eos=True))
assert not torch.distributed.is_initialized()
print(json.dumps([completion.token_ids, [child.pid for child in psutil.Process().children()]]), flush=True)
