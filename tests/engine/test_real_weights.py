import pytest
import torch
from transformers import AutoModelForCausalLM

import oracle
import tilewright as tw
from attention_cases import kernels_launched
from tilewright.cli.options import DEFAULT_MODEL
from tiny_models import logits_along, their_logits

pytestmark = pytest.mark.real_weights
QUESTION = [{"role": "user", "content": "Why is the sky blue?"}]


def test_logits_within_twice_transformers_own_bfloat16_error(fast_device):
    llm = tw.LLM(DEFAULT_MODEL, device=fast_device, dtype="bfloat16")
    prompt = llm.encode_chat(QUESTION)
    params = tw.SamplingParams(max_tokens=256 if fast_device == "cuda" else 16, temperature=0, ignore_eos=True)
    (answer,) = llm.generate([prompt], params)
    assert "blue" in answer.text

    tokens = prompt + answer.token_ids
    models = (AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=d) for d in (torch.float32, torch.bfloat16))
    truth, theirs = (their_logits(model.to(fast_device), tokens, len(prompt)) for model in models)
    ours = logits_along(llm, tokens, len(prompt))
    errors = [oracle.row_errors(logits, truth.double()).max().item() for logits in (ours, theirs)]
    largest = [(logits - truth).abs().max().item() for logits in (ours, theirs)]
    print(f"ours, then transformers' bfloat16: worst row {errors}, largest difference {largest}")
    assert errors[0] <= 2 * errors[1]
    assert largest[0] <= 2 * largest[1]


@pytest.mark.gpu
@pytest.mark.hopper
def test_the_prompt_and_the_new_tokens_take_our_kernels():
    llm = tw.LLM(DEFAULT_MODEL)
    llm.generate([[5] * 300], tw.SamplingParams(max_tokens=3, ignore_eos=True))  # captures the graph
    names = kernels_launched(lambda: llm.generate([[6] * 300], tw.SamplingParams(max_tokens=3, ignore_eos=True)))
    assert (names.count("hopper_attention"), names.count("general_attention")) == (30, 2 * 30)
    assert (names.count("gemv"), names.count("sample")) == (1 + 2 * (4 * 30 + 1), 3)
    assert (names.count("rms_norm"), names.count("rotate_and_cache"), names.count("swiglu")) == (60, 30, 30)
