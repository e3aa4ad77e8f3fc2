"""What fits: the pages that sliding windows give back, and the advice for a model that is too large."""

import json
from types import SimpleNamespace

import pytest
import torch

import tilewright as tw
import tiny_models
from tilewright.engine import placement
from tilewright.engine.settings import Settings
from tilewright.models.attention import Attention
from tilewright.models.checkpoint import Checkpoint
from tilewright.models.kv_cache import KVCache
from tilewright.models.rotary import Rotary

SCORED = tw.SamplingParams(max_tokens=20, temperature=0, ignore_eos=True, logprobs=True)
GEMMA = {"num_hidden_layers": 4, "layer_types": ["sliding_attention"] * 3 + ["full_attention"], "pad_token_id": None}
WINDOWED = {"mistral": {}, "gemma3_text": GEMMA}


def assert_as_transformers(model, prompts, completions):
    for prompt, ours in zip(prompts, completions, strict=True):
        theirs = tiny_models.their_logits(model, prompt + ours.token_ids[:-1], len(prompt)).log_softmax(-1).max(-1)
        assert ours.token_ids == theirs.indices.tolist()
        assert ours.logprobs == pytest.approx(theirs.values.tolist(), abs=1e-4)


@pytest.mark.parametrize("family", WINDOWED)
@pytest.mark.parametrize("place", tiny_models.PLACES[1:])
def test_requests_longer_than_the_cache_are_preempted_and_share_prefixes(tmp_path, place, family):
    model = tiny_models.save(tmp_path, family=family, tokenizer=False, sliding_window=20, **WINDOWED[family])
    llm = tiny_models.llm_on(place, tmp_path, cache_tokens=128, max_length=240)
    stem = torch.randint(256, (210,)).tolist()
    prompts = [stem, [*stem[:200], 1], stem[:30], stem[100:130], stem[50:80], stem[60:90], stem[70:100]]
    completions = llm.generate(prompts, SCORED)
    assert_as_transformers(model, prompts, completions)
    assert completions[1].cached_tokens == 192
    assert llm._loop.scheduler.preemptions > 0


def test_max_length_is_what_the_cache_can_hold(tmp_path):
    tiny_models.save(tmp_path, family="gemma3_text", sliding_window=16, max_position_embeddings=9000, **GEMMA)
    llm = tw.LLM(tmp_path, device="cpu", cache_tokens=512, prefill_chunk=32)
    assert llm.max_length == 4 * 512 - 3 * (16 + 32 + 16)
    assert llm._loop.model.cache.nbytes == 512 * 4 * 2 * 2 * 32 * 4
    with pytest.raises(ValueError, match="at least 560 for a max_length of 2,048"):
        tw.LLM(tmp_path, device="cpu", cache_tokens=512, prefill_chunk=32, max_length=2048)


@pytest.mark.parametrize(("sliding", "full", "groups"), [(10, 2, 11), (5, 4, 4), (1, 5, 4)])
def test_layers_of_any_size_overlap_only_on_the_same_page(sliding, full, groups):
    def layer(name, dim, window, **options):
        sizes = {"heads": 1, "kv_heads": 1, "head_dim": dim, "hidden_size": 8, "eps": 1}
        return Attention(name=name, norm_name=None, rotary=Rotary(dim, 1), window=window, **sizes, **options)

    layers = [layer(f"s{i}", 8, 5) for i in range(sliding)] + [layer(f"f{i}", 4, None) for i in range(full)]
    cache = KVCache(layers, pages=3, page_size=16, dtype=torch.float32, device=torch.device("cpu"))
    assert len(cache.layout.groups) <= groups
    owners = {}
    for page in range(3 * len(cache.layout.groups)):
        for group, tensors in zip(cache.groups, cache.tensors, strict=True):
            for tensor in tensors:
                part = tensor[page * cache.layout.groups[group].stride]
                assert tensor.is_contiguous()
                for element in range(part.storage_offset(), part.storage_offset() + part.numel(), 64):
                    first_page, users = owners.setdefault(element, (page, set()))
                    assert first_page == page
                    assert group not in users
                    users.add(group)


@pytest.mark.parametrize(
    ("gigabytes", "options", "advice"),
    [
        (14, {}, "with quantize='fp8' or 'int8' or 'int4', or with tensor_parallel=2$"),
        (8, {}, "with quantize='int4', or with tensor_parallel=4$"),
        (8, {"quantize": "fp8"}, "in fp8, .* with quantize='int4', or with tensor_parallel=2$"),
        (17, {"max_length": 30000}, "with a lower max_length and cache_tokens, or with quantize='fp8'"),
        (0.01, {}, "neither quantize nor tensor_parallel"),
    ],
)
def test_a_model_that_does_not_fit_says_what_would(tmp_path, monkeypatch, gigabytes, options, advice):
    shape = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}
    config = {"model_type": "llama", "dtype": "bfloat16", "max_position_embeddings": 32768}
    (tmp_path / "config.json").write_text(json.dumps(config | shape))
    monkeypatch.setattr(placement, "free_bytes", lambda device: int(gigabytes * 1e9))
    monkeypatch.setattr(placement, "gpu_of", lambda device: SimpleNamespace(name="the card"))
    with pytest.raises(MemoryError, match=advice):
        placement.Plan.of(Checkpoint(tmp_path), Settings(tmp_path, **options)).fit(torch.device("cuda"))
