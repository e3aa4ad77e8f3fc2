import pytest
import torch
import transformers
from transformers import masking_utils

import oracle
from tilewright.compat.transformers import attention as layer
from tilewright.compat.transformers import masks, register
from transformers_models import (
    DECODER,
    DECODERS,
    LENGTH,
    SIZES,
    SLIDING,
    TEXT,
    VOCABULARY,
    WINDOW,
    assert_matches_eager,
    build,
    prompts,
    static_cache,
)

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")  # the name that every 5.x takes


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


def in_steps(model, ids, mask, cache, stops):
    logits = []
    for start, stop in zip((0, *stops), stops, strict=False):
        so_far = None if mask is None else mask[:, :stop]
        logits.append(model(ids[:, start:stop], attention_mask=so_far, past_key_values=cache).logits)
    return torch.cat(logits, 1)


@pytest.mark.parametrize(("padding", "dtype"), [(None, torch.bfloat16), ("left", torch.float32)], ids=str)
@pytest.mark.parametrize("family", DECODERS)
def test_decoders_match_eager_attention(fast_device, family, padding, dtype):
    ids, mask = prompts(fast_device, padding)
    assert_matches_eager(lambda model: model(ids, attention_mask=mask).logits[mask == 1], family, fast_device, dtype)


@pytest.mark.parametrize(("family", "keyword"), [("gemma2", "softcap"), ("gpt_oss", "s_aux")])
def test_the_softcap_and_the_sinks_of_these_models_matter(family, keyword):
    transformers.AttentionInterface.register("forgetful", lambda *a, **k: layer.attend(*a, **k | {keyword: None}))
    transformers.AttentionMaskInterface.register("forgetful", masks.make_mask)
    ids, _ = prompts("cpu")
    with_it, without = (build(family, "cpu", name)(ids).logits for name in ("tilewright", "forgetful"))
    assert oracle.row_errors(without, with_it.double()).max() > 0.2


@pytest.mark.parametrize(("padding", "static"), [("left", False), ("no mask", True), (None, True), ("left", True)])
def test_caches_through_prefill_and_decode(fast_device, padding, static):
    ids, mask = prompts(fast_device, "left" if padding == "left" else None)

    def run(model):
        cache = static_cache(model) if static else transformers.DynamicCache(config=model.config)
        stops = (2, 4, 5, 9, 10, 11, 19, 20)  # chunks and single tokens before, across and past the window
        return in_steps(model, ids, None if padding == "no mask" else mask, cache, stops)[mask == 1]

    assert_matches_eager(run, "gemma2", fast_device, torch.bfloat16 if static else torch.float32)  # both kinds of layer


@pytest.mark.parametrize(("family", "cache"), [("gemma2", "dynamic"), ("gemma2", "static"), ("mistral", "static")])
def test_generate(fast_device, family, cache):
    ids, mask = prompts(fast_device, "left")
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False, "disable_compile": True}
    options |= {"cache_implementation": cache, "output_logits": True, "return_dict_in_generate": True}
    assert_matches_eager(
        lambda model: torch.stack(model.generate(ids, attention_mask=mask, **options).logits), family, fast_device
    )


@pytest.mark.parametrize(
    ("family", "padding", "static", "expected"),
    [
        ("llama", None, False, ("attention", (None, 0), None)),
        ("llama", "left", False, ("attention", (None, 0), (2, 1, 1, LENGTH))),
        ("mistral", None, False, ("attention", (WINDOW - 1, 0), None)),
        ("llama", None, True, ("attention_cached", (None, 0), None)),
        ("llama", "left", True, ("attention_cached", (None, 0), (2, 1, 1, LENGTH + 12))),
    ],
)
def test_common_cases_build_no_quadratic_mask(family, padding, static, expected, calls):
    (ids, mask), model = prompts("cpu", padding), build(family, "cpu")
    model.generate(ids, attention_mask=mask, max_new_tokens=2, past_key_values=static_cache(model) if static else None)
    assert calls[:2] == [expected] * 2
    assert [call[:2] for call in calls[2:]] == [expected[:2]] * 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_users_own_mask_replaces_the_causal_one(fast_device, dtype):
    ids, _ = prompts(fast_device)
    hidden = torch.rand(2, 1, LENGTH, LENGTH, device=fast_device) < 0.5
    hidden[:, :, 0] = hidden[..., 0] = True  # as for padding, whose row must not spread a NaN
    additive = hidden * torch.finfo(dtype).min
    assert_matches_eager(
        lambda model: model(ids, attention_mask=additive.to(model.dtype)).logits[:, 1:], "llama", fast_device, dtype
    )


@pytest.mark.parametrize(
    ("create", "settings", "overlay"),
    [
        ("create_chunked_causal_mask", {"attention_chunk_size": WINDOW}, {}),
        ("create_causal_mask", {}, {"or_mask_function": lambda batch, head, query, key: key < 3}),
        ("create_sliding_window_causal_mask", {}, {"and_mask_function": lambda batch, head, query, key: key != 3}),
        ("create_bidirectional_sliding_window_mask", {}, {"or_mask_function": lambda batch, head, query, key: key < 1}),
    ],
)
def test_other_patterns_are_handed_over_as_functions(create, settings, overlay):
    register()

    def made(implementation):
        config = transformers.MistralConfig(**SLIDING, **settings, attn_implementation=implementation)
        return getattr(masking_utils, create)(config, torch.zeros(2, LENGTH, 1), None, None, **overlay)

    ours, eager = made("tilewright"), made("eager")
    q, k, v = torch.randn(3, 2, 2, LENGTH, 8)
    for bias in (None, torch.randn(1, 2, LENGTH, LENGTH)):
        torch.testing.assert_close(*(layer.attend(None, q, k, v, x, position_bias=bias)[0] for x in (ours, eager)))
    assert isinstance(ours, masks.FunctionMask)
    assert ours.built is None
    assert torch.equal(ours, eager)


def test_a_function_that_is_not_elementwise_gets_eager_attentions_tensor():
    codes = torch.randint(2, (LENGTH, 3))
    arguments = {"batch_size": 1, "q_length": LENGTH, "kv_length": LENGTH}
    arguments["mask_function"] = lambda b, h, i, j: (codes[i] == codes[j]).any(-1)
    assert torch.equal(masks.make_mask(**arguments), masking_utils.eager_mask(**arguments))


@pytest.mark.parametrize("way", ["static cache", "compiled"])
def test_chunked_attention(fast_device, way):
    settings = DECODER | {"attention_chunk_size": WINDOW, "moe_layers": [], "intermediate_size_mlp": 64}
    ids, mask = prompts(fast_device, "left")

    def run(model):
        cache = static_cache(model) if way == "static cache" else None
        if cache is None and model.config._attn_implementation == "tilewright":
            model = torch.compile(model, fullgraph=True, backend="eager")
        return model(ids, attention_mask=mask, past_key_values=cache, use_cache=cache is not None).logits[mask == 1]

    assert_matches_eager(run, "llama4_text", fast_device, **settings)


@pytest.mark.parametrize("offset", [0, 3, torch.tensor(3), 7], ids=str)
def test_a_described_mask_acts_as_eager_attentions_tensor(offset):
    arguments = {"batch_size": 2, "q_length": 5, "kv_length": 12, "q_offset": offset, "local_size": 4}
    arguments |= {"mask_function": masking_utils.sliding_window_causal_mask_function(4), "allow_is_causal_skip": True}
    arguments |= {"attention_mask": torch.rand(2, 12) > 0.3, "config": transformers.MistralConfig(sliding_window=4)}
    ours, eager = masks.make_mask(**arguments), masking_utils.eager_mask(**arguments)
    assert isinstance(ours, masks.BandMask)
    for use in (lambda x: x != 0, lambda x: x[:, 0], lambda x: eager + x, lambda x: torch.cat([x, x]), lambda x: x.mT):
        assert torch.equal(use(ours), use(eager))

    ours[..., 1:] = -torch.inf
    ours[..., 0] = 0
    q, k, v = (torch.randn(2, 1, length, 8) for length in (5, 12, 12))
    assert torch.equal(layer.attend(None, q, k, v, ours)[0], v[:, :, :1].expand(2, 5, 1, 8))


@pytest.mark.parametrize(
    ("family", "settings"),
    [("doge", DECODER), ("bloom", {"vocab_size": VOCABULARY, "hidden_size": 32, "n_head": 2})],
    ids=["edits its mask", "has its own attention"],
)
def test_models_that_compute_with_their_mask(fast_device, family, settings):
    ids, mask = prompts(fast_device, "left")
    assert_matches_eager(
        lambda model: model(ids, attention_mask=mask).logits[mask == 1], family, fast_device, torch.bfloat16, **settings
    )


@pytest.mark.parametrize(("padding", "dtype"), [(None, torch.bfloat16), ("right", torch.float32)], ids=str)
@pytest.mark.parametrize(
    ("family", "settings"),
    [("bert", {}), ("modernbert", {"local_attention": WINDOW, "cls_token_id": 1, "sep_token_id": 2})],
    ids=["bert", "modernbert"],
)
def test_text_encoders(fast_device, family, settings, padding, dtype, calls):
    ids, mask = prompts(fast_device, padding)
    settings = settings | TEXT | {"initializer_range": 0.08, "auto": transformers.AutoModel}
    assert_matches_eager(
        lambda model: model(ids, attention_mask=mask)[0][mask == 1], family, fast_device, dtype, **settings
    )
    assert [shape for _, _, shape in calls] == [(2, 1, 1, LENGTH) if padding else None] * 2


def test_vit(fast_device, calls, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    images = torch.randn(2, 3, 16, 16, device=fast_device)
    settings = SIZES | {"image_size": 16, "patch_size": 4, "initializer_range": 0.08, "auto": transformers.AutoModel}
    assert_matches_eager(lambda model: model(images.to(model.dtype))[0], "vit", fast_device, **settings)
    assert calls == [("attention", (None, None), None)] * 2


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("bart", {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}),
        ("t5", {"num_layers": 1, "d_ff": 32}),  # it adds a position bias
    ],
    ids=["bart", "t5"],
)
def test_cross_attention(fast_device, family, settings):
    ids, mask = prompts(fast_device, "right")
    heads = {"encoder_attention_heads": 2, "decoder_attention_heads": 2} if family == "bart" else {"num_heads": 2}
    settings = settings | heads | {"vocab_size": VOCABULARY, "d_model": 128, "auto": transformers.AutoModelForSeq2SeqLM}

    def run(model):
        first = model(ids, attention_mask=mask, decoder_input_ids=ids[:, :7], use_cache=True)
        step = model(ids, attention_mask=mask, decoder_input_ids=ids[:, 7:8], past_key_values=first.past_key_values)
        return torch.cat([first.logits, step.logits], 1)

    assert_matches_eager(run, family, fast_device, **settings)


@pytest.mark.parametrize(("queries", "keys"), [(5, 12), (1, 1), (12, 5)])
def test_a_causal_layer_with_no_mask_is_aligned_top_left(fast_device, queries, keys):
    q, k, v = (torch.randn(2, 2, length, 64, device=fast_device).bfloat16() for length in (queries, keys, keys))
    out, _ = layer.attend(None, q, k, v, None, is_causal=True)
    mask = torch.ones(queries, keys, dtype=torch.bool, device=fast_device).tril()
    oracle.assert_accurate(out, oracle.attention, *(x.transpose(1, 2) for x in (q, k, v)), mask=mask)


def test_float64_and_head_sizes_past_256():
    ids, mask = prompts("cpu", "left")
    ours, theirs = (build("mistral", "cpu", name, head_dim=320).double() for name in ("tilewright", "sdpa"))
    torch.testing.assert_close(*(model(ids, attention_mask=mask).logits[mask == 1] for model in (ours, theirs)))


def test_autocast(fast_device):
    ids, _ = prompts(fast_device)
    ours, eager = build("llama", fast_device), build("llama", fast_device, "eager")
    with torch.autocast(fast_device, torch.bfloat16):
        result, own = ours(ids).logits, eager(ids).logits
    oracle.assert_within_twice(result, eager.double()(ids).logits, own)


def test_generate_compiles_one_decode_step(fast_device):
    (ids, mask), model = prompts(fast_device, "left"), build("llama", fast_device)
    graphs = []
    config = transformers.CompileConfig(fullgraph=True, mode=None, backend=lambda graph, _: graphs.append(1) or graph)
    config._compile_all_devices = True
    options = {"attention_mask": mask, "max_new_tokens": 5, "min_new_tokens": 5, "cache_implementation": "static"}
    expected = model.generate(ids, **options, disable_compile=True)
    assert torch.equal(model.generate(ids, **options, compile_config=config), expected)
    assert len(graphs) == 1


@pytest.mark.parametrize("family", ["gemma2", "gpt_oss", "t5"])
def test_gradients_match_eager_attention(family):
    ids, mask = prompts("cpu", "right")
    t5 = {"auto": transformers.AutoModelForSeq2SeqLM, "vocab_size": VOCABULARY, "decoder_start_token_id": 0}
    settings = t5 | {"d_model": 32, "d_ff": 32, "num_layers": 1} if family == "t5" else {}

    def gradients(implementation):
        model = build(family, "cpu", implementation, **settings)
        with torch.enable_grad():
            model(ids, attention_mask=mask, labels=ids.masked_fill(mask == 0, -100)).loss.backward()
        return {name: weight.grad for name, weight in model.named_parameters()}

    torch.testing.assert_close(gradients("tilewright"), gradients("eager"))


def test_attention_dropout_acts_only_in_training():
    (ids, _), model = prompts("cpu"), build("llama", "cpu", attention_dropout=0.1)
    assert torch.equal(model(ids).logits, model(ids).logits)
    assert not torch.equal(model.train()(ids).logits, model(ids).logits)


def test_what_cannot_be_honoured_is_refused():
    (ids, mask), model = prompts("cpu", "left"), build("llama", "cpu")
    bounds = torch.tensor([0, LENGTH, 2 * LENGTH])
    for keywords in (
        {"output_attentions": True},
        {"head_mask": torch.ones(2)},
        {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds, "attention_mask": mask},
        {"position_ids": torch.arange(LENGTH)[None] % 8, "past_key_values": static_cache(model)},
    ):
        with pytest.raises(NotImplementedError, match=next(iter(keywords))):
            model(ids, **keywords)
    asked_by_its_config = build("llama", "cpu", "eager", output_attentions=True)
    asked_by_its_config.set_attn_implementation("tilewright")
    with pytest.raises(NotImplementedError, match="output_attentions"):
        asked_by_its_config(ids)
    qkv = torch.ones(3, 2, 1, 2, 8)
    with pytest.raises(NotImplementedError, match="sliding_window=1"):
        layer.attend(None, *qkv, None, sliding_window=1)
    with pytest.raises(ValueError, match=r"attention_mask has shape \(2, 2\)"):
        layer.attend(None, *qkv, torch.ones(2, 2))
