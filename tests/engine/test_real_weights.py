import json

import jsonschema
import pytest
import torch
from transformers import AutoModelForCausalLM

import oracle
import tilewright as tw
from attention_cases import kernels_launched
from json_schemas import SCHEMAS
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
    assert (names.count("hopper_attention"), names.count("decode_attention")) == (30, 2 * 30)
    # Of the prompt, only the last token goes through the last MLP and the head.
    assert (names.count("gemv"), names.count("sample")) == (3 + 2 * (4 * 30 + 1), 3)
    assert (names.count("rms_norm"), names.count("rotate_and_cache"), names.count("swiglu")) == (59, 30, 29)


def test_every_sampled_answer_that_finishes_is_valid(fast_device):
    llm = tw.LLM(DEFAULT_MODEL, device=fast_device, dtype="float32" if fast_device == "cpu" else "auto")
    n = 10 if fast_device == "cuda" else 1
    prompts = [llm.encode_chat([{"role": "user", "content": f"Give {subject} as JSON."}]) for subject in SCHEMAS]
    params = [tw.SamplingParams(max_tokens=48, n=n, seed=0, json_schema=schema) for schema in SCHEMAS.values()]
    answers = llm.generate(prompts, params)
    finished = [(params[i // n], answer) for i, answer in enumerate(answers) if answer.finish_reason == "stop"]
    print(f"{len(finished)} of {len(answers)} finished, under {len({id(its) for its, _ in finished})} schemas")
    for its_params, answer in finished:
        jsonschema.validate(json.loads(answer.text), its_params.json_schema, format_checker=jsonschema.FormatChecker())
    assert len(finished) > len(answers) * 3 // 4


def test_prompt_logprobs_are_transformers(fast_device):
    llm = tw.LLM(DEFAULT_MODEL, device=fast_device, dtype="float32", prefill_chunk=20)
    prompt = llm.encode_chat(QUESTION)
    (scored,) = llm.generate([prompt], tw.SamplingParams(max_tokens=0, prompt_logprobs=True))
    model = AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=torch.float32)
    expected = their_logits(model, prompt[:-1], 1).log_softmax(-1)[range(len(prompt) - 1), prompt[1:]]
    largest = (torch.tensor(scored.prompt_logprobs[1:]) - expected).abs().max().item()
    print(f"largest difference over {len(expected)} tokens: {largest}")
    assert largest < 1e-3
