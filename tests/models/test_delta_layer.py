"""The DeltaNet layer against transformers. test_families.py has what all families must do."""

import pytest
import torch

import quantized_checkpoints
import tilewright as tw
import tiny_models
from attention_cases import kernels_launched
from family_models import (
    HYBRID,
    TOKENS,
    assert_close,
    assert_generates_in_half_precision,
    assert_same_logits,
    logits_on_ranks,
    save,
)
from tilewright.engine import placement
from tilewright.engine.settings import Settings
from tilewright.models.checkpoint import Checkpoint
from tilewright.models.loader import WHOLE
from tiny_models import logits_along, their_logits


@pytest.mark.parametrize("place", ["cpu", tiny_models.PLACES[-1]])
def test_a_chunk_may_end_anywhere(tmp_path, place):
    """A longer and longer prompt goes first, and takes that much of the step."""
    model, prompt = save(tmp_path, "qwen3_5_text"), TOKENS[:9]
    llm = tiny_models.llm_on(place, tmp_path, prefill_chunk=len(prompt), max_batch=2, prefix_caching=False)
    params = tw.SamplingParams(max_tokens=2, temperature=0, ignore_eos=True, logprobs=True)
    for length in range(1, len(prompt)):
        _, ours = llm.generate([[7] * length, prompt], params)
        theirs = their_logits(model, prompt + ours.token_ids[:-1], len(prompt)).log_softmax(-1).max(-1)
        assert ours.logprobs == pytest.approx(theirs.values.tolist(), abs=1e-4)


@pytest.mark.parametrize("format", ["fp8-block", "awq"])
@pytest.mark.parametrize(
    ("family", "packed", "plain"),
    [("qwen3_5_text", ["qkv", "z"], ["a", "b"]), ("qwen3_next", ["qkvz"], ["ba"])],
    ids=["qwen3_5", "qwen3_next"],
)
def test_a_quantized_checkpoint_keeps_its_gates_plain(tmp_path, format, family, packed, plain):
    model = quantized_checkpoints.save(
        tmp_path,
        format,
        settings={"modules_to_not_convert": [f"linear_attn.in_proj_{part}" for part in plain]},
        makers={f"in_proj_{part}": quantized_checkpoints.FORMATS[format][1] for part in packed},
        **HYBRID | {"family": family, "num_hidden_layers": 2, "mlp_only_layers": [0, 1]},
    )
    assert_same_logits(tmp_path, model)
    assert_close(logits_on_ranks(tmp_path), model, torch.float32, TOKENS, 18)


@pytest.mark.gpu
def test_the_published_heads_in_half_precision(tmp_path):
    heads = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "head_dim": 256}
    model, tokens = save(tmp_path, "qwen3_5_text", **heads, rope_parameters=None), list(range(40, 200))
    llm = tw.LLM(tmp_path, dtype=torch.bfloat16)
    assert_close(logits_along(llm, tokens, 150), model, torch.bfloat16, tokens, 150)
    assert {"delta_chunks", "delta_step"} <= set(kernels_launched(lambda: logits_along(llm, tokens, 159)))
    assert_generates_in_half_precision(tmp_path, model)


def test_states_count_toward_the_share_of_memory_and_a_smaller_batch_is_told(tmp_path, monkeypatch, caplog):
    """Qwen3.5-9B, which is the config's default."""
    (tmp_path / "config.json").write_text('{"model_type": "qwen3_5_text", "dtype": "bfloat16"}')
    monkeypatch.setattr(placement, "free_bytes", lambda _: 80 * 10**9)
    plan = placement.Plan.of(Checkpoint(tmp_path), Settings(tmp_path, gpu_memory_share=0.5, max_batch=200))
    _, weight_bytes, cache_bytes = plan._needs(torch.device("cuda"), 80 * 10**9, WHOLE)
    assert 38e9 < weight_bytes + cache_bytes <= 40e9
    assert f"max_batch is {plan.fit(torch.device('cuda')).max_batch}, not 200" in caplog.text
