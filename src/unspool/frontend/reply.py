"""A reply that is being written in the background."""

from collections.abc import AsyncGenerator, AsyncIterator, Generator, Iterator
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

from unspool.engine.jobs.branch import Choice, FinishReason
from unspool.engine.thread import Engine
from unspool.frontend.output import Delta, OutputStream
from unspool.sampling.logprobs import TokenReport


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    """The whole prompt or history, in the window or not."""
    completion_tokens: int
    """Of all choices together."""
    cached_tokens: int
    """Prompt tokens that did not have to be evaluated."""
    dropped_tokens: int
    """All that is outside the window when the reply ends."""

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens


class Reply:
    """Iterate over it to stream, or read any result to wait for the end. `await reply` waits without blocking."""

    def __init__(self, engine: Engine, seed: int) -> None:
        self.seed = seed
        self.speaker: str | None = None
        """Who is speaking, in a room."""
        self.feed = OutputStream(engine)

    def __iter__(self) -> Iterator[str]:
        feed, count = self.feed, 0
        try:
            while feed.wait(count):
                count += 1
                if text := feed.deltas[count - 1].text:
                    yield text
        finally:
            self.cancel()
        feed.outcome()

    async def __aiter__(self) -> AsyncIterator[str]:
        async with aclosing(self.deltas()) as deltas:
            async for delta in deltas:
                if delta.text:
                    yield delta.text

    async def deltas(self) -> AsyncGenerator[Delta, None]:
        """Stream all that the first choice has: text, reasoning, tool calls and odds."""
        feed, count = self.feed, 0
        try:
            while await feed.wait_async(count):
                count += 1
                yield feed.deltas[count - 1]
        finally:
            self.cancel()
        feed.outcome()

    def __await__(self) -> Generator[Any, None, "Reply"]:
        try:
            yield from self.feed.wait_async(None).__await__()
        finally:
            self.cancel()
        self.feed.outcome()
        return self

    def __str__(self) -> str:
        return self.text

    def __repr__(self) -> str:
        return f"<Reply {''.join(delta.text for delta in self.feed.deltas)!r:.60}{'' if self.done else ', running'}>"

    def cancel(self) -> None:
        """Stop writing, and keep what there is. Does nothing once the reply is done."""
        self.feed.cancel()

    def wait(self) -> "Reply":
        self.feed.outcome()
        return self

    @property
    def done(self) -> bool:
        return self.feed.result is not None

    @property
    def recalled(self) -> list[int]:
        """The indices of the messages that recall brought back. Waits only for the replies ahead of this one."""
        self.feed.wait_for_start()
        return self.feed.recalled

    @property
    def choices(self) -> list[Choice]:
        """One for each of `n`; under `beams`, best first. The other properties speak of the first."""
        return self.feed.outcome().choices

    @property
    def text(self) -> str:
        return self.choices[0].text

    @property
    def reasoning(self) -> str | None:
        return self.choices[0].reasoning

    @property
    def tool_calls(self) -> list[dict[str, Any]]:
        return self.choices[0].tool_calls or []

    @property
    def tokens(self) -> list[int]:
        return self.choices[0].tokens

    @property
    def finish_reason(self) -> FinishReason:
        return self.choices[0].finish_reason

    @property
    def logprobs(self) -> list[TokenReport] | None:
        return self.choices[0].logprobs

    @property
    def usage(self) -> Usage:
        outcome = self.feed.outcome()
        written = sum(len(choice.tokens) for choice in outcome.choices)
        return Usage(self.feed.prompt_tokens, written, outcome.cached, outcome.window.dropped)
