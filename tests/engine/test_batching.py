import json
import random
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from torch.overrides import TorchFunctionMode

import tilewright as tw
import tiny_models
from tilewright.models.attention import Attention

GREEDY = tw.SamplingParams(max_tokens=12, temperature=0, ignore_eos=True)


def assert_no_page_leaked(llm):
    pool = llm._loop.scheduler.pool
    assert pool.free_pages == pool.pages


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen3"])
def test_ragged_requests_through_a_cache_far_too_small(tmp_path, fast_device, family):
    model = tiny_models.save(tmp_path, family=family, **{"sliding_window": 20} if family == "mistral" else {})
    draw = random.Random(0)
    stem = draw.choices(range(256), k=90)
    count = {"cuda": 1000, "cpu": 40}[fast_device] if family == "llama" else 20
    prompts = [stem[: draw.randrange(90)] + draw.choices(range(256), k=draw.randint(1, 40)) for _ in range(count)]
    params = [replace(GREEDY, max_tokens=draw.randint(1, 24), logprobs=True) for _ in prompts]
    llm = tw.LLM(tmp_path, device=fast_device, max_length=160, cache_tokens=512, prefill_chunk=300)
    for prompt, wanted, completion in zip(prompts, params, llm.generate(prompts, params), strict=True):
        assert len(completion.token_ids) == wanted.max_tokens
        theirs = tiny_models.their_logits(model, prompt + completion.token_ids[:-1], len(prompt)).log_softmax(-1)
        chosen = theirs[range(wanted.max_tokens), completion.token_ids]
        assert completion.logprobs == pytest.approx(chosen.tolist(), abs=1e-4)
        assert (chosen >= theirs.amax(-1) - 1e-4).all()
    assert_no_page_leaked(llm)


def test_a_large_batch_in_bfloat16_is_as_near_the_truth_as_transformers(tmp_path, fast_device):
    """Heads of 64 in halves take Hopper's own kernels, for decoding and for many tokens."""
    model, draw = tiny_models.save(tmp_path, family="qwen3", head_dim=64), random.Random(0)
    prompts = [draw.choices(range(256), k=draw.randint(1, 60)) for _ in range({"cuda": 90, "cpu": 9}[fast_device])]
    llm = tw.LLM(tmp_path, device=fast_device, dtype="bfloat16", speculate=False)
    completions = llm.generate(prompts, replace(GREEDY, logprobs=True))

    def scores(dtype):
        for weight in model.parameters():  # and not RoPE's frequencies
            weight.data = weight.data.to(dtype)
        return [
            tiny_models.their_logits(model, prompt + made.token_ids[:-1], len(prompt))
            .double()
            .log_softmax(-1)[range(12), made.token_ids]
            for prompt, made in zip(prompts, completions, strict=True)
        ]

    own, truth = torch.stack(scores(torch.bfloat16)), torch.stack(scores(torch.float64))
    errors = torch.tensor([made.logprobs for made in completions]) - truth
    assert errors.norm(dim=1).max() <= 2 * (own - truth).norm(dim=1).max()


def test_generate_starts_the_longest_answers_first(tmp_path):
    tiny_models.save(tmp_path, num_hidden_layers=1)
    llm, lengths = tw.LLM(tmp_path, device="cpu", max_batch=2, speculate=False), [10, 10, 10, 30]
    completions = llm.generate([[1, 2]] * 4, [replace(GREEDY, max_tokens=length) for length in lengths])
    assert [len(completion.token_ids) for completion in completions] == lengths
    assert llm._loop.scheduler.steps == 30


def test_prefill_beside_decode_on_the_kernels(tmp_path, kernel_device):
    tiny_models.save(tmp_path, num_hidden_layers=1)
    prompts, params = [[1, 2], list(range(3, 10))], replace(GREEDY, max_tokens=2)
    found = tw.LLM(tmp_path, device=kernel_device, prefill_chunk=5).generate(prompts, params)
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("TRITON_INTERPRET", raising=False)
        assert found == tw.LLM(tmp_path, device="cpu").generate(prompts, params)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_long_contexts_in_half_precision(tmp_path, family):
    model = tiny_models.save(tmp_path, family=family, max_position_embeddings=4000).cuda()
    prompts = [torch.randint(256, (length,)).tolist() for length in (3, 505, 2040, 700)]
    llm = tw.LLM(tmp_path, dtype="float16", prefill_chunk=600)
    completions = llm.generate(prompts, replace(GREEDY, max_tokens=20, logprobs=True))
    errors = {"ours": [], "theirs": []}
    for prompt, completion in zip(prompts, completions, strict=True):
        tokens, chosen = prompt + completion.token_ids[:-1], (range(20), completion.token_ids)
        truth, theirs = (
            tiny_models.their_logits(type(model).from_pretrained(tmp_path, dtype=dtype).cuda(), tokens, len(prompt))
            .float()
            .log_softmax(-1)[chosen]
            for dtype in (torch.float32, torch.float16)
        )
        errors["ours"].append((torch.tensor(completion.logprobs) - truth).abs().max())
        errors["theirs"].append((theirs - truth).abs().max())
    assert max(errors["ours"]) <= 2 * max(errors["theirs"])


def test_a_seed_draws_the_same_whatever_shares_its_batch(tmp_path, fast_device):
    tiny_models.save(tmp_path)
    seeded = tw.SamplingParams(max_tokens=40, top_k=50, top_p=0.9, seed=2**64 - 1, ignore_eos=True)
    (expected,) = tw.LLM(tmp_path, device="cpu").generate("seeded", seeded)
    crowded = tw.LLM(tmp_path, device=fast_device, max_length=64, cache_tokens=128, prefill_chunk=4)
    others = [replace(seeded, seed=None), replace(GREEDY, max_tokens=50), replace(seeded, temperature=3)]
    assert crowded.generate(["a", "b", "c", "seeded"], [*others, seeded])[3] == expected


def test_threads_share_their_steps(tmp_path, fast_device):
    tiny_models.save(tmp_path)
    llm = tw.LLM(tmp_path, device=fast_device)
    runner, sizes = llm._loop.model, []
    launch = runner.launch
    runner.launch = lambda pieces, drafts: (sizes.append(len(pieces)), launch(pieces, drafts))[1]
    params = replace(GREEDY, max_tokens=100)
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda prompt: llm.generate(prompt, params)[0], "abcd"))
    assert max(sizes) > 1
    assert found == llm.generate(list("abcd"), params)


def test_a_thread_that_waits_its_turn_does_not_freeze_a_stream(tmp_path):
    tiny_models.save(tmp_path)
    llm = tw.LLM(tmp_path, device="cpu", max_batch=1)
    stream = llm.stream("a", replace(GREEDY, max_tokens=200))
    next(stream)
    (job,) = llm._loop.scheduler.jobs
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(llm.generate, "b", GREEDY)
        seen = {len(job.tokens) for _ in stream}
    assert len(seen) > 30
    assert waiting.result() == llm.generate("b", GREEDY)


def test_steps_shaped_for_graphs_give_the_same(tmp_path):
    tiny_models.save(tmp_path)
    llm, sampled = tw.LLM(tmp_path, device="cpu", prefill_chunk=9), replace(GREEDY, temperature=1, seed=1)
    prompts, params = ["a", "b" * 20, "cd"], [replace(sampled, logprobs=2), sampled, replace(GREEDY, logprobs=True)]
    expected = llm.generate(prompts, params)
    found = tiny_models.as_on_a_gpu(llm).generate(prompts, params)
    assert [completion.token_ids for completion in found] == [completion.token_ids for completion in expected]
    assert found[2].logprobs == pytest.approx(expected[2].logprobs, abs=1e-4)
    assert found[0].top_logprobs == [pytest.approx(likeliest, abs=1e-4) for likeliest in expected[0].top_logprobs]


def test_only_the_rows_that_ask_are_scored_and_ranked(tmp_path):
    tiny_models.save(tmp_path)
    llm, shapes = tw.LLM(tmp_path, device="cpu"), {}

    class Watch(TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), options=None):
            if function.__name__ in ("log_softmax", "sort", "topk"):
                shapes.setdefault(function.__name__.replace("sort", "topk"), tuple(arguments[0].shape))
            return function(*arguments, **options or {})

    prompts, params = [[token] for token in range(8)], [replace(GREEDY, max_tokens=2)] * 8
    params[2], params[5] = replace(params[2], logprobs=True), replace(params[5], top_logprobs=3)
    with Watch():
        together = llm.generate(prompts, params)
    assert shapes == {"log_softmax": (2, 257), "topk": (1, 257)}
    (alone,) = llm.generate(prompts[5:6], params[5])
    assert together[5].top_logprobs == [pytest.approx(likeliest, abs=1e-4) for likeliest in alone.top_logprobs]


@pytest.mark.gpu
def test_another_thread_may_draw_random_numbers_during_a_capture(tmp_path, monkeypatch):
    tiny_models.save(tmp_path)
    forward, drawn = Attention.forward, []

    def forward_beside_a_draw(*arguments):
        if torch.cuda.is_current_stream_capturing():
            drawn.append(pool.submit(lambda: torch.randn(4, device="cuda").tolist()).result())
        return forward(*arguments)

    expected = tw.LLM(tmp_path, device="cpu").generate("a", GREEDY)
    monkeypatch.setattr(Attention, "forward", forward_beside_a_draw)
    torch.manual_seed(1)
    with ThreadPoolExecutor(1) as pool:
        assert tw.LLM(tmp_path).generate("a", GREEDY) == expected
    torch.manual_seed(1)
    assert drawn == [torch.randn(4, device="cuda").tolist() for _ in range(2)]  # one for each layer


def test_a_kept_error_does_not_keep_the_model(tmp_path, monkeypatch):
    tiny_models.save(tmp_path)
    llm = tw.LLM(tmp_path, device="cpu")
    cache = weakref.ref(llm._loop.model.cache)

    def out_of_memory(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Attention, "forward", out_of_memory)
    ((_, error),) = llm.as_completed("hello")
    llm.close()
    assert isinstance(error, MemoryError)
    assert cache() is None


def test_a_bad_request_fails_alone(tmp_path, fast_device):
    model = tiny_models.save(tmp_path)
    model.model.embed_tokens.weight[255] = torch.nan
    model.lm_head.weight[255] = 0
    model.save_pretrained(tmp_path)
    llm = tw.LLM(tmp_path, device=fast_device, max_length=64, cache_tokens=64, max_batch=2)
    prompts = [[1, 2], [3, 255, 4], [], [1] * 70, [999], [5] * 30]
    results = dict(llm.as_completed(prompts, GREEDY))
    assert [results[0], results[5]] == llm.generate([prompts[0], prompts[5]], GREEDY)
    causes = ["logits are NaN", "is empty", "too long", "token id 999"]
    assert all(cause in str(results[i]) for i, cause in enumerate(causes, 1))
    assert_no_page_leaked(llm)


def test_ctrl_c_leaves_the_engine_and_other_streams_usable(tmp_path, fast_device, monkeypatch):
    tiny_models.save(tmp_path)
    llm = tw.LLM(tmp_path, device=fast_device)
    (expected,) = llm.generate("a", GREEDY)
    bystander = llm.stream("a", GREEDY)
    first = next(bystander)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(Attention, "forward", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        llm.generate(["b" * 290, "c"], GREEDY)
    assert first + "".join(bystander) == expected.text
    assert llm.generate("a", GREEDY) == [expected]
    assert_no_page_leaked(llm)


@pytest.mark.gpu
def test_loading_takes_little_beyond_the_weights_and_dropping_frees_it_all(tmp_path):
    shape = {"vocab_size": 32000, "hidden_size": 512, "max_position_embeddings": 1024}
    model = tiny_models.save(tmp_path, tokenizer=False, **shape)
    model.lm_head.weight.copy_(model.model.embed_tokens.weight)
    model.save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(model.config.to_dict() | {"tie_word_embeddings": True}))
    tw.LLM(tmp_path, dtype="bfloat16").generate([[1] * 300, [2] * 9], GREEDY)  # cuBLAS keeps its workspaces
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    llm = tw.LLM(tmp_path, dtype="bfloat16", cache_tokens=1024)
    runner = llm._loop.model
    assert torch.cuda.max_memory_allocated() - before - runner.cache.nbytes <= 1.1 * runner.decoder.weights.nbytes
    llm.generate([[1] * 300, [2] * 9], GREEDY)
    del llm, runner
    assert torch.cuda.memory_allocated() == before
