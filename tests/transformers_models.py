"""Small transformers models, on our attention and on eager attention."""

import copy

import pytest
import torch
import transformers
from transformers import masking_utils

import oracle
from tilewright.compat.transformers import register

LENGTH, WINDOW, VOCABULARY = 20, 6, 96
SIZES = {"hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = SIZES | {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = TEXT | {"num_key_value_heads": 1, "head_dim": 64, "initializer_range": 0.08}  # so attention is not uniform
SLIDING = DECODER | {"sliding_window": WINDOW}
EXPERTS = {"num_local_experts": 1, "num_experts_per_tok": 1, "experts_implementation": "eager"}
DECODERS = {
    "llama": DECODER,
    "mistral": SLIDING,
    "gemma2": SLIDING | {"attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 40},
    "gpt_oss": SLIDING | EXPERTS,
}


def build(family, device, implementation="tilewright", auto=transformers.AutoModelForCausalLM, **settings):
    """The same weights on every call."""
    register()
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(DECODERS.get(family, {}) | settings))
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(1)
        return auto.from_config(config, attn_implementation=implementation).eval().to(device)


def assert_matches_eager(run, family, device, dtype=torch.float32, **settings):
    """`run` gives a model's rows to compare. The yardstick is eager attention's own error in that dtype."""
    eager = build(family, device, "eager", **settings).to(dtype)
    ours = build(family, device, **settings).to(dtype)
    result, own = run(ours), run(eager)
    with pytest.MonkeyPatch.context() as patch:  # eager softmax is in float32, where float64's mask value gives NaN
        patch.setitem(masking_utils.AttentionMaskInterface._global_mapping, "eager", float32_mask)
        truth = run(eager.to(torch.float64 if dtype == torch.float32 else torch.float32))
    oracle.assert_within_twice(result, truth.double(), own)


def float32_mask(**arguments):
    return masking_utils.eager_mask(**arguments | {"dtype": torch.float32})


def prompts(device, padding=None):
    ids = torch.randint(3, VOCABULARY, (2, LENGTH), device=device)
    mask = torch.ones_like(ids)
    if padding is not None:
        mask[0, {"left": slice(4), "right": slice(-4, None)}[padding]] = 0
    return ids, mask


def static_cache(model):
    return transformers.StaticCache(model.config, max_cache_len=LENGTH + 12)
