"""A generated text, as it goes from a generator to the metrics."""

from typing import NamedTuple


class Output(NamedTuple):
    text: str
    logprob: float | None = None
    """The generating model's mean log-probability for its tokens."""
