"""The engine's side of a reply: it takes what the job reports, sorts it, and wakes the readers."""

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace

from unspool.engine.jobs.branch import Choice
from unspool.engine.jobs.generation import GenerationResult
from unspool.engine.sequence import Job
from unspool.engine.thread import Engine
from unspool.sampling.logprobs import TokenReport
from unspool.text import reasoning
from unspool.text.tool_calls import CallPiece, ToolCallParser, ToolFormat


@dataclass(frozen=True, slots=True)
class Delta:
    """What is new since the last one."""

    text: str = ""
    reasoning: str = ""
    calls: list[CallPiece] = field(default_factory=list)
    logprobs: list[TokenReport] = field(default_factory=list)


class _Sorter:
    """Sets a chat reply's reasoning and tool calls apart from its text."""

    def __init__(self, opening: str, tools: ToolFormat | None) -> None:
        self.splitter = reasoning.ReasoningParser(opening)
        self.reader = tools and ToolCallParser(tools)

    def push(self, text: str, *, last: bool = False) -> Delta:
        before = len(self.splitter.reasoning or "")
        text = self.splitter.push(text)
        thought = (self.splitter.reasoning or "")[before:]
        text += self.splitter.finish() if last else ""
        text, calls = self.reader.push(text, last=last) if self.reader else (text, [])
        return Delta(text, thought, calls)


class OutputStream:
    def __init__(self, engine: Engine) -> None:
        self.deltas: list[Delta] = []
        self.result: GenerationResult | BaseException | None = None
        self.prompt_tokens = 0
        self.recalled: list[int] = []
        self.before_done: Callable[[GenerationResult | None], None] | None = None
        """Runs before any reader hears of the end, with None if the reply failed."""
        self._engine = engine
        self._changed = threading.Condition()
        self._sleepers: list[tuple[asyncio.AbstractEventLoop, asyncio.Event, bool]] = []
        self._streamers = 0
        self._job: Job | None = None
        self._cancelled = False
        self._sorting: tuple[str, ToolFormat | None] = ("", None)
        self._sorter: _Sorter | None = None

    def attach(self, job: Job, prompt_tokens: int, opening: str | None, tools: ToolFormat | None) -> None:
        """With an `opening`, even an empty one, reasoning and tool calls are set apart."""
        self.prompt_tokens, self._sorting = prompt_tokens, (opening or "", tools)
        self._sorter = None if opening is None else _Sorter(*self._sorting)
        with self._changed:
            self._job, job.cancelled = job, self._cancelled
            self._changed.notify_all()

    def cancel(self) -> None:
        with self._changed:
            self._cancelled, job = True, self._job
        if job is not None:
            self._engine.cancel(job)

    def piece(self, text: str, reports: list[TokenReport]) -> None:
        self._add(replace(self._sorter.push(text), logprobs=reports) if self._sorter else Delta(text, logprobs=reports))

    def _add(self, delta: Delta) -> None:
        if delta.text or delta.reasoning or delta.calls or delta.logprobs:
            with self._changed:
                self.deltas.append(delta)
                self._wake()

    def done(self, result: GenerationResult | BaseException) -> None:
        if self._sorter and isinstance(result, GenerationResult):
            self._add(self._sorter.push("", last=True))
            result = replace(
                result, choices=[self._sorted(choice, first=not at) for at, choice in enumerate(result.choices)]
            )
        hook, self.before_done = self.before_done, None
        try:
            if hook is not None:
                hook(result if isinstance(result, GenerationResult) else None)
        except Exception as error:
            result = error
        with self._changed:
            self.result, self._job = result, None
            self._wake()

    def wait_for_start(self) -> None:
        with self._changed:
            while self._job is None and self.result is None:
                self._engine.check_may_wait()
                self._changed.wait()

    def wait(self, count: int | None) -> bool:
        """Wait for more than `count` deltas, or for the end. Returns whether there are more."""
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
            return count is not None and len(self.deltas) > count

    async def wait_async(self, count: int | None) -> bool:
        while True:
            woken = asyncio.Event()
            with self._changed:
                if self._has(count):
                    return count is not None and len(self.deltas) > count
                self._sleepers.append((asyncio.get_running_loop(), woken, count is not None))
            await woken.wait()

    def outcome(self) -> GenerationResult:
        self.wait(None)
        if isinstance(self.result, BaseException):
            raise self.result
        assert self.result is not None
        return self.result

    def _has(self, count: int | None) -> bool:
        return self.result is not None or (count is not None and len(self.deltas) > count)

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

    def _sorted(self, choice: Choice, *, first: bool) -> Choice:
        """The first choice keeps the call ids that were streamed."""
        sorter = self._sorter if first and self._sorter else _Sorter(*self._sorting)
        deltas = self.deltas if sorter is self._sorter else [sorter.push(choice.text, last=True)]
        calls = sorter.reader.calls if sorter.reader else []
        text = "".join(delta.text for delta in deltas)
        return replace(choice, text=text, reasoning=sorter.splitter.reasoning, tool_calls=calls or None)
