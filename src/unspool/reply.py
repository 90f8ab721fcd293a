"""A reply that is being written in the background."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable, Generator, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from unspool.engine.branch import Choice, FinishReason
from unspool.engine.generation import Outcome
from unspool.engine.loop import Engine
from unspool.engine.sequence import Job
from unspool.sampling.report import TokenReport
from unspool.text import reasoning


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
        self.recalled: list[int] = []
        """The indices of the messages that recall brought back."""
        self.feed = Feed(engine)

    def __iter__(self) -> Iterator[str]:
        feed, count = self.feed, 0
        try:
            while feed.wait(count):
                count += 1
                yield feed.pieces[count - 1]
        finally:
            self.cancel()
        feed.outcome()

    async def __aiter__(self) -> AsyncIterator[str]:
        feed, count = self.feed, 0
        try:
            while await feed.wait_async(count):
                count += 1
                yield feed.pieces[count - 1]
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
        return f"<Reply {''.join(self.feed.pieces)!r:.60}{'' if self.done else ', running'}>"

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


class Feed:
    """The engine's side of a reply: it takes what the job reports, and wakes the readers."""

    def __init__(self, engine: Engine) -> None:
        self.pieces: list[str] = []
        self.result: Outcome | BaseException | None = None
        self.prompt_tokens = 0
        self.before_done: Callable[[Outcome | None], None] | None = None
        """Runs before any reader hears of the end, with None if the reply failed."""
        self._engine = engine
        self._changed = threading.Condition()
        self._sleepers: list[tuple[asyncio.AbstractEventLoop, asyncio.Event, bool]] = []
        self._streamers = 0
        self._job: Job | None = None
        self._cancelled = False
        self._opening: str | None = None
        self._splitter: reasoning.Splitter | None = None

    def attach(self, job: Job, prompt_tokens: int, opening: str | None) -> None:
        """With an `opening`, even an empty one, a reasoning block is set apart."""
        self.prompt_tokens, self._opening = prompt_tokens, opening
        self._splitter = None if opening is None else reasoning.Splitter(opening)
        with self._changed:
            self._job, job.cancelled = job, self._cancelled

    def cancel(self) -> None:
        with self._changed:
            self._cancelled, job = True, self._job
        if job is not None:
            self._engine.cancel(job)

    def piece(self, text: str) -> None:
        if text := self._splitter.push(text) if self._splitter else text:
            with self._changed:
                self.pieces.append(text)
                self._wake()

    def done(self, result: Outcome | BaseException) -> None:
        if self._splitter and isinstance(result, Outcome):
            rest, self._splitter = self._splitter.finish(), None
            self.piece(rest)
            result = replace(result, choices=[self._set_apart(choice) for choice in result.choices])
        hook, self.before_done = self.before_done, None
        try:
            if hook is not None:
                hook(result if isinstance(result, Outcome) else None)
        except Exception as error:
            result = error
        with self._changed:
            self.result, self._job = result, None
            self._wake()

    def wait(self, count: int | None) -> bool:
        """Wait for more than `count` pieces, or for the end. Returns whether there are more."""
        with self._changed:
            self._streamers += count is not None
            try:
                while not self._has(count):
                    self._engine.check_may_wait()
                    self._changed.wait()
            except KeyboardInterrupt:
                self.cancel()
                raise
            finally:
                self._streamers -= count is not None
            return count is not None and len(self.pieces) > count

    async def wait_async(self, count: int | None) -> bool:
        while True:
            woken = asyncio.Event()
            with self._changed:
                if self._has(count):
                    return count is not None and len(self.pieces) > count
                self._sleepers.append((asyncio.get_running_loop(), woken, count is not None))
            await woken.wait()

    def outcome(self) -> Outcome:
        self.wait(None)
        if isinstance(self.result, BaseException):
            raise self.result
        assert self.result is not None
        return self.result

    def _has(self, count: int | None) -> bool:
        return self.result is not None or (count is not None and len(self.pieces) > count)

    def _wake(self) -> None:
        """Readers who want only the end sleep on, since each waking takes a core from the arithmetic."""
        ended = self.result is not None
        if ended or self._streamers:
            self._changed.notify_all()
        sleepers, self._sleepers = self._sleepers, []
        for loop, woken, streaming in sleepers:
            if ended or streaming:
                with suppress(RuntimeError):  # its loop has closed
                    loop.call_soon_threadsafe(woken.set)
            else:
                self._sleepers.append((loop, woken, streaming))

    def _set_apart(self, choice: Choice) -> Choice:
        thought, answer = reasoning.split(choice.text, self._opening or "")
        return replace(choice, text=answer, reasoning=thought)
