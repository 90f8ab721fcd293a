"""Tell a reply's reasoning block from its answer, while it streams."""

from unspool.text.phrases import partial_match

_BLOCKS = {
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "[THINK]": "[/THINK]",
    "<seed:think>": "</seed:think>",
    "<|START_THINKING|>": "<|END_THINKING|>",
    "<|channel>thought": "<channel|>",
    "<|channel|>analysis<|message|>": "<|end|><|start|>assistant<|channel|>final<|message|>",
}


def left_open(prompt: str) -> str:
    """The opening of a block that a template has itself begun, at the very end of the prompt."""
    return next((opening for opening in _BLOCKS if prompt.rstrip().endswith(opening)), "")


def closing_of(opening: str) -> str:
    return _BLOCKS[opening]


class ReasoningParser:
    """A block counts only at the start of a reply. Whitespace before the answer is dropped."""

    def __init__(self, opening: str = "") -> None:
        self.reasoning: str | None = None
        self._held = opening
        self._closing: str | None = None
        self._answering = False

    def push(self, text: str) -> str:
        """Returns the new part of the answer."""
        if self._answering:
            return text
        self._held += text
        if self.reasoning is None:
            self._held = self._held.lstrip()
            opening = next((opening for opening in _BLOCKS if self._held.startswith(opening)), None)
            if opening is None:
                return "" if any(opening.startswith(self._held) for opening in _BLOCKS) else self._answer()
            self.reasoning, self._closing, self._held = "", _BLOCKS[opening], self._held[len(opening) :]
        if self._closing is not None:
            thought, closed, rest = self._held.partition(self._closing)
            if not closed:
                safe = partial_match(thought, self._closing)
                thought, rest = thought[:safe], thought[safe:]
            self.reasoning, self._held = self.reasoning + thought, rest
            if not closed:
                return ""
            self._closing = None
        self._held = self._held.lstrip()
        return self._answer() if self._held else ""

    def finish(self) -> str:
        if self.reasoning is not None:
            self.reasoning = (self.reasoning + (self._held if self._closing else "")).strip()
        return "" if self._closing else self._answer()

    def _answer(self) -> str:
        text, self._held, self._answering = self._held, "", True
        return text


def split(text: str, opening: str = "") -> tuple[str | None, str]:
    """A whole reply's reasoning, if it has any, and its answer."""
    splitter = ReasoningParser(opening)
    answer = splitter.push(text) + splitter.finish()
    return splitter.reasoning, answer
