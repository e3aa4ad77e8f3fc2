from hypothesis import given, settings
from hypothesis import strategies as st

from tilewright.engine.detokenizer import Detokenizer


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
