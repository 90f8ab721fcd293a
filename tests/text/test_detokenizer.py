import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.fake import FakeTokenizer, fake_model, saying
from unspool.text.detokenizer import Detokenizer

letters = st.text("abé🦙", max_size=30)


def in_pieces(data, cuts):
    edges = [0, *sorted(cut % (len(data) + 1) for cut in cuts), len(data)]
    return [data[start:end] for start, end in zip(edges, edges[1:], strict=False)]  # noqa: RUF007


@given(letters, st.lists(st.integers(0, 200), max_size=40), st.text("abé🦙", min_size=1, max_size=4))
def test_text_ends_before_the_stop_however_it_is_split(text, cuts, stop):
    stream = Detokenizer([stop])
    for piece in in_pieces(text.encode(), cuts):
        stream.push(piece)
    stream.finish()
    assert "".join(stream.pieces) == text.split(stop)[0] and stream.stopped == (stop in text)


@pytest.mark.parametrize("text", ["🦙 привет 你好", "x" * 300, " the cat"])
def test_pieces_are_whole_characters(text):
    reply = fake_model(saying(text), context=128, tokenizer=FakeTokenizer(adds_space=True)).generate("a")
    assert "".join(reply) == reply.text == text and reply.finish_reason == "stop"


def test_a_reply_cut_within_a_character_drops_its_bytes():
    assert fake_model(saying("a🦙")).generate("p", max_tokens=3).text == "a"


@pytest.mark.parametrize(("said", "shown"), [("one STOP two", "one "), ("one STO", "one STO"), ("SSTOP", "S")])
def test_stop_strings(said, shown):
    assert "".join(fake_model(saying(said)).generate("p", stop="STOP")) == shown
