import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoConfig, LlamaTokenizer

import tilewright as tw
import tiny_models
from tilewright.engine.detokenizer import Detokenizer
from tilewright.engine.job import Job
from tilewright.engine.reader import Reader
from tilewright.engine.tokenizer import Tokenizer
from tilewright.models.checkpoint import Checkpoint


def decoder(vocabulary):
    return lambda ids: b"".join(vocabulary[i] for i in ids).decode(errors="replace")


def test_a_character_split_over_two_tokens_comes_whole():
    detokenizer = Detokenizer(decoder([b"\xf0\x9f", b"\x98\x80"]), prompt=[], stop=())
    assert [detokenizer.add(0), detokenizer.add(1), detokenizer.finish()] == ["", "😀", ""]


def test_a_character_cut_short_is_left_out():
    detokenizer = Detokenizer(decoder([b"a\xf0\x9f"]), prompt=[], stop=())
    assert [detokenizer.add(0), detokenizer.finish()] == ["", "a"]


def test_a_leading_space_survives_a_tokenizer_that_strips_it():
    detokenizer = Detokenizer(
        lambda ids: decoder([b" a", b"", b" b", b"\xc3", b"\xa9"])(ids).removeprefix(" "), [3, 4], stop=()
    )
    assert [detokenizer.add(token) for token in (2, 1, 0)] == [" b", "", " a"]


@settings(max_examples=300)
@given(st.text("abé😀", max_size=12), st.text("abé", min_size=1, max_size=3), st.integers(1, 3))
def test_pieces_join_to_the_text_before_the_stop_string(text, stop, token_bytes):
    data = text.encode()
    vocabulary = [data[i : i + token_bytes] for i in range(0, len(data), token_bytes)]
    detokenizer, pieces = Detokenizer(decoder(vocabulary), prompt=[], stop=[stop]), []
    for token in range(len(vocabulary)):
        if not detokenizer.stopped:
            pieces.append(detokenizer.add(token))
    assert "".join(pieces) + detokenizer.finish() == text.partition(stop)[0]
    assert detokenizer.stopped == (stop in text)


@pytest.fixture(scope="module", params=["byte-level", "sentencepiece"])
def tokenizers(request, tmp_path_factory):
    """Ours, and transformers'."""
    theirs = tiny_models.byte_tokenizer()
    if request.param == "sentencepiece":
        spellings = ["<unk>", "<s>", "</s>", "▁", "a", "b", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
        theirs = LlamaTokenizer(vocab={spelling: i for i, spelling in enumerate(spellings)}, merges=[("▁", "a")])
    folder = tmp_path_factory.mktemp("tokenizer")
    theirs.save_pretrained(folder)
    checkpoint = Checkpoint(folder)
    return Tokenizer(checkpoint, AutoConfig.for_model("llama")), theirs


def test_the_bytes_of_tokens_join_to_the_text(tokenizers):
    ours, theirs = tokenizers
    text = "b a\n\x7f\xadé😀 a"
    ids = theirs.encode(text, add_special_tokens=False)
    assert b"".join(map(ours.token_bytes, [*ids, theirs.eos_token_id])).decode().lstrip() == text + theirs.eos_token
    assert ours.token_bytes(len(theirs) + 5) == b""


@settings(max_examples=200)
@given(st.data(), st.sampled_from([(), ("b a",)]))
def test_reading_several_tokens_at_once_changes_nothing(tokenizers, data, stop):
    ours, theirs = tokenizers
    words = [theirs.encode(text, add_special_tokens=False) for text in ("a", "b a", " ", "é", "😀", theirs.eos_token)]
    words += [word[-1:] for word in words]  # among them stray bytes
    runs = data.draw(st.lists(st.lists(st.sampled_from(words), min_size=1, max_size=5), min_size=2, max_size=6))
    prompt, *runs = ([token for word in run for token in word] for run in runs)
    limit = len(prompt) + sum(map(len, runs))
    jobs = [Job(prompt[:], tw.SamplingParams(stop=stop), 0, limit) for _ in range(2)]
    at_once = Reader(jobs[0], ours.decode)
    singly = Reader(jobs[1], lambda ids: theirs.decode(ids, skip_special_tokens=True))
    for run in runs:
        for job in jobs:
            job.tokens += run
        assert at_once.read_all() == "".join(singly.read() for _ in run if singly.result is None)
    assert at_once.result == singly.result
