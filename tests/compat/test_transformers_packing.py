"""Documents that are packed into one row give the results that they give alone."""

import pytest
import torch
import transformers

import oracle
from tilewright.compat.transformers import packing
from transformers_models import DECODER, LENGTH, TEXT, VOCABULARY, WINDOW, assert_matches_eager, build, prompts

ROWS = [8, 1, 11], [13, 7]
ENCODER = TEXT | {"initializer_range": 0.08, "auto": transformers.AutoModel}
CHUNKED = {"attention_chunk_size": WINDOW, "no_rope_layers": [1, 0], "moe_layers": [], "intermediate_size_mlp": 64}
SETTINGS = {
    "bert": ENCODER,
    "modernbert": ENCODER | {"local_attention": WINDOW, "cls_token_id": 1, "sep_token_id": 2},
    "llama4_text": DECODER | CHUNKED | {"attn_temperature_tuning": False},
}


def positions_of(rows, device="cpu"):
    return torch.stack([torch.cat([torch.arange(length, device=device) for length in row]) for row in rows])


def alone(model, ids, rows=ROWS):
    """(tokens, width)."""
    return torch.cat([model(part[None])[0][0] for part in ids.flatten().split([n for row in rows for n in row])])


@pytest.mark.parametrize(
    ("family", "given"),
    [
        ("llama", "position_ids"),
        ("gemma2", "position_ids without a cache"),
        ("gpt_oss", "position_ids and ones"),
        ("llama4_text", "position_ids"),
        ("bert", "position_ids and ones"),
        ("mistral", "cu_seq_lens without a cache"),
        ("modernbert", "cu_seq_lens and ones"),
    ],
)
@torch.no_grad()
def test_packing_is_found_and_needs_no_mask(fast_device, family, given, calls):
    ids, ones = prompts(fast_device)
    keywords = {"position_ids": positions_of(ROWS, fast_device)}
    if "cu_seq_lens" in given:
        bounds = torch.tensor([0, 8, 9, 20, 33, 40], dtype=torch.int32, device=fast_device)
        keywords |= {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds, "max_length_q": 13, "max_length_k": 13}
    keywords |= {"use_cache": False} if "cache" in given else {"attention_mask": ones} if "ones" in given else {}

    def run(model):
        return (
            alone(model, ids)
            if model.config._attn_implementation == "eager"
            else model(ids, **keywords)[0].flatten(0, 1)
        )

    assert_matches_eager(run, family, fast_device, **SETTINGS.get(family, {}))
    assert [name for name, _, _ in calls] == ["attention_varlen"] * 2


def padded_batch():
    """The first row has padding at both ends and inside a document."""
    ids, mask = prompts("cpu")
    mask[0, [0, 1, 5, 19]] = 0
    rows, positions = ([7, 9], [13, 7]), torch.zeros_like(ids)
    positions[mask == 1] = torch.cat([torch.arange(length) for row in rows for length in row])
    return ids, mask, positions, rows


@pytest.mark.parametrize("family", ["mistral", "bert"])
@torch.no_grad()
def test_packed_rows_may_be_padded_too(family, calls):
    ids, mask, positions, rows = padded_batch()
    model = build(family, "cpu", **SETTINGS.get(family, {}))
    out = model(ids, attention_mask=mask, position_ids=positions)[0]
    assert [name for name, _, _ in calls] == ["attention_varlen"] * 2
    torch.testing.assert_close(out[mask == 1], alone(model, ids[mask == 1], rows))


@pytest.mark.parametrize("checkpointing", [None, {"use_reentrant": False}, {"use_reentrant": True}], ids=str)
def test_training_on_the_flattening_collator(checkpointing, monkeypatch):
    documents = [torch.randint(3, VOCABULARY, (length,)) for length in (8, 12)]
    batch = transformers.DataCollatorWithFlattening()([{"input_ids": each} for each in documents])
    ours, eager = build("llama", "cpu").train(), build("llama", "cpu", "eager").train()
    if checkpointing is not None:
        ours.gradient_checkpointing_enable(checkpointing)
    looks, restarts = [], packing.restarts
    monkeypatch.setattr(packing, "restarts", lambda *arguments: looks.append(1) or restarts(*arguments))
    ours(**batch).loss.backward()
    assert len(looks) == 1  # since each one waits for the GPU
    sum(eager(each[None], labels=each[None]).loss * (len(each) - 1) / 18 for each in documents).backward()
    torch.testing.assert_close(*({name: x.grad for name, x in model.named_parameters()} for model in (ours, eager)))


@pytest.mark.parametrize(
    ("positions", "real", "starts"),
    [
        ([2, 3, 4, 2, 3, 2], None, [3, 5]),
        ([5, 6, 7, 0, 0, 1], None, [3, 4]),
        ([0, 1, 2, 2, 2, 3], None, []),  # an image's tokens share a position
        ([0, 1, 7, 8, 3, 3], None, []),
        ([1, 1, 0, 1, 2, 3], [0, 0, 1, 1, 1, 1], []),
        ([0, 0, 0, 1, 0, 0], [0, 0, 1, 1, 0, 0], []),
        ([0, 1, 0, 2, 0, 1], [1, 1, 0, 1, 1, 1], [4]),
        ([[[0, 1, 0, 0, 1, 2]]] * 3, None, []),  # mRoPE's
    ],
    ids=str,
)
def test_which_positions_start_a_document(positions, real, starts):
    real = None if real is None else torch.tensor([real]) == 1
    found = packing.restarts(torch.atleast_2d(torch.tensor(positions)), 1, 6, real)
    assert ([] if found is None else found[0].nonzero()[:, 0].tolist()) == starts


def test_a_pattern_that_is_no_window_keeps_documents_apart():
    config, positions = build("llama", "cpu").config, positions_of(ROWS)
    mask = transformers.masking_utils.create_causal_mask(
        config, torch.zeros(2, LENGTH, 1), torch.ones(2, LENGTH), None, positions, lambda b, h, query, key: key >= 0
    )
    blocks = [torch.block_diag(*(torch.ones(n, n) for n in row)) for row in ROWS]
    assert torch.equal(mask[:, 0] == 0, torch.stack(blocks) == 1)


@torch.no_grad()
def test_where_the_host_cannot_read_the_positions_a_mask_keeps_documents_apart(monkeypatch, calls):
    (ids, _), model = prompts("cpu"), build("mistral", "cpu")
    expected = alone(model, ids)
    monkeypatch.setattr(packing, "can_read", lambda _: False)
    torch.testing.assert_close(model(ids, position_ids=positions_of(ROWS)).logits.flatten(0, 1), expected)
    assert calls[-1] == ("attention", (WINDOW - 1, 0), None)


def test_one_compiled_model_serves_packed_padded_and_plain_batches(fast_device):
    ids, mask, positions, _ = (x.to(fast_device) if torch.is_tensor(x) else x for x in padded_batch())
    model = build("mistral", fast_device, num_hidden_layers=1)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    for each_mask, each_positions in ((mask, positions), (mask * 0 + 1, positions_of([[LENGTH]] * 2, fast_device))):
        keywords = {"attention_mask": each_mask, "position_ids": each_positions}
        ours, expected = (each(ids, **keywords).logits[each_mask == 1] for each in (compiled, model))
        assert oracle.row_errors(ours, expected.double()).max() < 1e-5
