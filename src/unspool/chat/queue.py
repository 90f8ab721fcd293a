"""One reply at a time for a conversation, without making the caller wait; and idle work between replies."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from unspool.engine.jobs.generation import GenerationResult
from unspool.engine.jobs.prefill import PrefillJob
from unspool.frontend.client import EngineClient, Prompt
from unspool.frontend.options import Options
from unspool.frontend.reply import Reply


class Commit(NamedTuple):
    started: Callable[[], None]
    ended: Callable[[GenerationResult | None], None]
    """With None if the reply failed."""


Begin = Callable[[], tuple[Prompt, Options, Commit]]
"""Reads the history when its turn comes, and changes nothing. Only the `Commit` does."""


@dataclass(frozen=True)
class Preparation:
    jobs: tuple[PrefillJob, ...] = ()

    def wait(self, timeout: float | None = None) -> None:
        """Until the idle work is done or replaced, or for `timeout` seconds for each speaker."""
        for job in self.jobs:
            job.done.wait(timeout)


class TurnQueue:
    def __init__(self, client: EngineClient) -> None:
        self.preparation = Preparation()
        self._client = client
        self._lock = threading.RLock()
        self._turns: deque[tuple[Reply, Begin]] = deque()

    def add(self, reply: Reply, begin: Begin) -> Reply:
        """With no turn ahead, a refusal is raised here; otherwise it reaches the reply's reader."""
        with self._lock:
            if not self._turns:
                self._start(reply, begin)
            self._turns.append((reply, begin))
        return reply

    @contextmanager
    def settled(self) -> Iterator[None]:
        """Wait for all replies, and hold off new ones."""
        while True:
            with self._lock:
                if not self._turns:
                    yield
                    return
                last = self._turns[-1][0]
            last.feed.wait(None)

    @contextmanager
    def if_settled(self) -> Iterator[bool]:
        """Hold off new replies, and tell whether none is running."""
        with self._lock:
            yield not self._turns

    def prepare(self, prompt: Prompt, options: Options) -> None:
        self.preparation = Preparation((*self.preparation.jobs, self._client.prefill(prompt, options)))

    def stop_preparing(self) -> Preparation:
        """A step in progress is left to finish, since most of its tokens will be wanted."""
        stopped, self.preparation = self.preparation, Preparation()
        for job in stopped.jobs:
            job.cancelled = True
        return stopped

    def _start(self, reply: Reply, begin: Begin) -> None:
        self.stop_preparing()
        prompt, options, commit = begin()
        job = self._client.job(prompt, options, reply)
        reply.feed.before_done = partial(self._finish, commit)
        commit.started()
        self._client.engine.submit([job])

    def _finish(self, commit: Commit, outcome: GenerationResult | None) -> None:
        with self._lock:
            try:
                commit.ended(outcome)
            finally:
                self._turns.popleft()
                self._start_next()

    def _start_next(self) -> None:
        while self._turns:
            try:
                self._start(*self._turns[0])
                return
            except Exception as error:
                feed = self._turns.popleft()[0].feed
                feed.before_done = None
                feed.done(error)
