"""A tiny checkpoint of each family, and its comparison with transformers."""

import copy
from concurrent.futures import ThreadPoolExecutor

import torch

import oracle
import tilewright as tw
import tiny_models
from tilewright.engine import placement
from tilewright.engine.parallel.group import Group, file_store
from tilewright.engine.runner import Sizes
from tilewright.engine.settings import Settings
from tilewright.models.checkpoint import Checkpoint
from tilewright.models.loader import Shard
from tiny_models import logits_along, their_logits

TOKENS = list(range(40, 62))
YARN = {"rope_type": "yarn", "rope_theta": 50.0, "factor": 4.0, "original_max_position_embeddings": 16}
PLAIN, LINEAR = {"rope_type": "default", "rope_theta": 20.0}, {"rope_type": "linear", "rope_theta": 90.0, "factor": 8.0}
MIXED = {"sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"]}
MULTIPLIERS = {"embedding_multiplier": 12, "attention_multiplier": 0.1, "residual_multiplier": 0.22}
GROWTH = {"llama_4_scaling_beta": 0.5, "original_max_position_embeddings": 4, "mscale": 1.0, "mscale_all_dim": 1.0}
FACTORS = {"short_factor": [1.0, 1.5, 1.1, 2.0, 1.2, 3.0], "long_factor": [2.0, 1.0, 5.0, 9.0, 3.0, 20.0]}
LONG = {"rope_type": "longrope", "rope_theta": 50.0, "partial_rotary_factor": 0.75} | FACTORS
LOCAL = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 64}
QWEN = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
SHARED = QWEN | {"shared_expert_intermediate_size": 32}
LATENT = {"q_lora_rank": 32, "kv_lora_rank": 32, "qk_nope_head_dim": 16, "qk_rope_head_dim": 16, "v_head_dim": 32}
LATENT |= {"head_dim": 16, "num_key_value_heads": 4, "n_routed_experts": 4, "num_experts_per_tok": 2}
LATENT |= {"moe_intermediate_size": 32}
HYBRID = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2, "linear_num_value_heads": 4}
HYBRID |= {"linear_key_head_dim": 16, "linear_value_head_dim": 32}
GEMMA4 = MIXED | {"global_head_dim": 64, "hidden_size_per_layer_input": 0, "final_logit_softcapping": 3.0}
FAMILIES = {  # a name is a `model_type`, and after any space, which of its sizes
    "mixtral": LOCAL | {"sliding_window": 3},
    "qwen2_moe": SHARED | {"mlp_only_layers": [0]},
    "qwen3_moe": QWEN | {"norm_topk_prob": True, "rope_parameters": YARN},
    "qwen3_next": HYBRID | SHARED,
    "qwen3_5_text": HYBRID | {"rope_parameters": YARN | {"mrope_section": [2, 1, 1], "mrope_interleaved": True}},
    "qwen3_5_moe_text": HYBRID | SHARED | {"attention_bias": True},
    "granitemoe": LOCAL | MULTIPLIERS | {"logits_scaling": 6.0, "tie_word_embeddings": True},
    "gpt_oss": LOCAL | {"sliding_window": 3, "swiglu_limit": 1.5, "rope_parameters": YARN | {"truncate": False}},
    "deepseek_v3": LATENT
    | {"first_k_dense_replace": 1, "n_group": 2, "topk_group": 1, "n_shared_experts": 2}
    | {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    "glm4_moe_lite": LATENT,
    "phi3 mini": {"head_dim": 16, "rope_parameters": LONG, "original_max_position_embeddings": 16},
    "gemma4_text small": GEMMA4
    | {"hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": 257, "use_double_wide_mlp": True}
    | {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "layer_types": MIXED["layer_types"] * 2},
    "gemma4_unified_text": MIXED | {"global_head_dim": 64, "attention_k_eq_v": True},
    "gemma4_text large": GEMMA4
    | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "enable_moe_block": True}
    | {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64},
    "granite": MULTIPLIERS | {"logits_scaling": 8.0, "attention_bias": True, "mlp_bias": True},
    "smollm3": {"no_rope_layers": [1, 0], "use_sliding_window": True, "sliding_window": 3, "rope_parameters": YARN},
    "phi3": {"sliding_window": 3, "head_dim": 96},
    "ministral3": {"rope_parameters": YARN | GROWTH, "max_position_embeddings": 64},
    "olmo2": {"attention_bias": True},
    "olmo3": MIXED | {"rope_parameters": {"sliding_attention": PLAIN, "full_attention": YARN}},
    "gemma2": MIXED | {"query_pre_attn_scalar": 20, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": MIXED | {"rope_parameters": {"sliding_attention": PLAIN, "full_attention": LINEAR}},
}


def save(folder, family, **changes):
    settings = copy.deepcopy(FAMILIES.get(family, {}) | changes)
    model = tiny_models.save(folder, family=family.split()[0], tokenizer=False, pad_token_id=None, **settings)
    for layer in model.model.layers if family == "gpt_oss" else ():
        layer.mlp.experts.limit = settings["swiglu_limit"]  # which older transformers do not read
    return model


def choosing_every_expert(family):
    """In half precision, a close choice between experts is a matter of luck, for transformers too."""
    changes = {"num_experts_per_tok": 4, "top_k_experts": 4, "topk_group": 2}
    return {key: value for key, value in changes.items() if key in FAMILIES[family]}


def next_logits(model, tokens, prompt_length):
    """Under longrope, those after the first 16 tokens do not come from the same tables as the later ones."""
    logits = their_logits(model, tokens, prompt_length)
    if "long_factor" in model.config.rope_parameters and prompt_length <= 16:
        logits[: 17 - prompt_length] = their_logits(model, tokens[:16], prompt_length)
    return logits


def assert_close(ours, model, dtype, tokens, prompt_length):
    truth = their_logits(copy.deepcopy(model).double(), tokens, prompt_length)
    own = their_logits(copy.deepcopy(model).to(dtype), tokens, prompt_length)
    assert oracle.row_errors(ours, truth).max() <= 2 * oracle.row_errors(own, truth).max()


def assert_same_logits(folder, model, device="cpu", dtype=torch.float32, tokens=TOKENS, prompt_length=18):
    ours = logits_along(tw.LLM(folder, device=device, dtype=dtype), tokens, prompt_length)
    assert_close(ours, model, dtype, tokens, prompt_length)


def assert_generates_in_half_precision(folder, model, place="cuda"):
    """With chunks, a prefix hit and preemption, on the kernels that float32 does not take.

    Greedy tokens may part from transformers' at a near tie, so this compares the log-probabilities along ours.
    """
    sizes = {"prefill_chunk": 90, "max_batch": 3, "max_length": 256, "cache_tokens": 256}
    llm = tiny_models.llm_on(place, folder, dtype=torch.bfloat16, **sizes)
    models, errors = [copy.deepcopy(model).to(dtype) for dtype in (torch.float64, torch.bfloat16)], []

    def generate(prompts, tokens):
        params = tw.SamplingParams(max_tokens=tokens, temperature=0, ignore_eos=True, logprobs=True)
        completions = llm.generate(prompts, params)
        for prompt, ours in zip(prompts, completions, strict=True):
            logits = (their_logits(each, prompt + ours.token_ids[:-1], len(prompt)) for each in models)
            truth, own = (x.double().log_softmax(-1)[range(tokens), ours.token_ids] for x in logits)
            errors.append(torch.stack([torch.tensor(ours.logprobs), own]) - truth)
        return completions[0]

    long = list(range(50, 200))
    first = generate([long], 12)
    assert generate([long + first.token_ids + list(range(20)), [9]], 4).cached_tokens == 160
    generate([long[:70], long[70:140], long[:5:-2]], 30)
    assert llm._loop.scheduler.preemptions > 0
    ours, own = torch.cat(errors, 1).abs().amax(1)
    assert ours <= 2 * own


def logits_on_ranks(folder, ranks=2, **options):
    plan = placement.Plan.of(Checkpoint(folder), Settings(folder, max_batch=8, **options))
    plan.architecture.require_divisible(ranks)

    def logits(rank):
        group = Group(Shard(rank, ranks), [torch.device("cpu")] * ranks)
        runner = plan.load(Checkpoint(folder), torch.device("cpu"), Sizes(4, 64, 1, 64, 1), group)
        group.connect(file_store(str(folder / "store")))
        return tiny_models.runner_logits(runner, TOKENS, 18)

    with ThreadPoolExecutor(ranks) as pool:
        first, *others = pool.map(logits, range(ranks))
    assert all(torch.equal(first, other) for other in others)
    return first
