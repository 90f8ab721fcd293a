import re
import textwrap

from hypothesis import given
from hypothesis import strategies as st

from unspool.cli.wrapping import Wrapper


def on_screen(written):
    while erase := re.search(r"\x1b\[(\d+)D\x1b\[K", written):
        written = written[: erase.start() - int(erase[1])] + written[erase.end() :]
    return [line.rstrip() for line in written.split("\n")]


@given(st.lists(st.text("ab", min_size=1, max_size=9), min_size=1), st.integers(20, 40))
def test_it_breaks_where_textwrap_does(words, width):
    text, wrapper = " ".join(words), Wrapper(width, "  ")
    written = "".join(wrapper.push(text[at : at + 3]) for at in range(0, len(text), 3))
    assert on_screen(written) == textwrap.wrap(text, width - 1, subsequent_indent="  ")


def test_endless_words_and_wide_characters_stay_within_the_width():
    assert on_screen(Wrapper(20).push("a" * 40)) == ["a" * 19, "a" * 19, "aa"]
    assert on_screen(Wrapper(20).push("好" * 10)) == ["好" * 9, "好"]
