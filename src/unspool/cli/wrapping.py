"""Break streamed text between words, where a terminal would break it within one."""

from prompt_toolkit.utils import get_cwidth


class Wrapper:
    """Nothing is held back: a word that reaches the edge is erased, and written again on the next line."""

    def __init__(self, width: int, indent: str = "") -> None:
        self._width, self._indent = width, indent
        self._column = 0
        self._word = ""

    def push(self, text: str) -> str:
        """What to write for `text`, which has no control characters but newlines and tabs."""
        return "".join(map(self._character, text))

    def _character(self, character: str) -> str:
        size = 8 - self._column % 8 if character == "\t" else get_cwidth(character)
        written = ""
        if character == "\n" or self._column + size >= self._width:
            moved = self._word if not character.isspace() and get_cwidth(self._word) < self._width // 2 else ""
            written = f"\x1b[{get_cwidth(moved)}D\x1b[K" * bool(moved) + "\n" + self._indent + moved
            self._column, self._word = get_cwidth(self._indent + moved), moved
            if character.isspace():
                return written
        self._column += size
        self._word = "" if character.isspace() or size > 1 else self._word + character  # wide scripts break anywhere
        return written + character
