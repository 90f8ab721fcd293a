"""The engine's thread: the only one that touches the backend. Other threads submit and cancel."""

import atexit
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, TypeVar

from unspool._utils import machine
from unspool.backends.base import Backend
from unspool.engine.core import EngineCore
from unspool.engine.sequence import Job
from unspool.errors import ModelClosed, UnspoolError

T = TypeVar("T")

_MOST_PARKING_BYTES = 2**30


@dataclass(frozen=True)
class Stats:
    """The pool's cells are `free`, `busy` in running sequences, or `cached` until their room is needed."""

    cells: int
    free: int
    busy: int
    cached: int
    parked_bytes: int
    running: int
    waiting: int
    evaluated: int
    """Tokens computed since the model was loaded."""
    guessed: int
    """Of those, the ones that were drafts."""
    guessed_right: int


class Engine:
    def __init__(self, backend: Backend, draft_model: Backend | None = None) -> None:
        self._core = EngineCore(backend, min(_MOST_PARKING_BYTES, machine.free_memory() // 8), draft_model)
        self.drafts = self._core.drafts
        """To be used only on the engine's thread."""
        self._changed = threading.Condition()
        self._inbox: list[Job] = []
        self._errands: list[tuple[Callable[[EngineCore], Any], Future[Any]]] = []
        self._closing = False
        self._draining = False
        self._thread = threading.Thread(target=self._serve, name="unspool-engine", daemon=True)
        self._thread.start()
        atexit.register(self.close)  # a daemon thread must not be inside native code when that is unloaded

    @property
    def is_open(self) -> bool:
        return not self._closing

    def check_open(self) -> None:
        if self._closing:
            raise ModelClosed

    def check_may_wait(self) -> None:
        if threading.current_thread() is self._thread:
            raise UnspoolError(
                "A stage, transform or callback cannot wait for its own model, whose engine is running it. "
                "Load a second model for that."
            )

    def submit(self, jobs: Iterable[Job]) -> None:
        """Jobs submitted together start in the same step."""
        with self._changed:
            self.check_open()
            self._inbox += jobs
            # Idle work gives way at once, unless it is on the very tokens that are now wanted.
            families = {sequence.owner.family for job in self._inbox for sequence in job.sequences}
            real = any(not job.idle for job in self._inbox)
            if real and any(s.job.idle and s.owner.family not in families for s, _ in self._core.batch):
                self._core.backend.interrupt()
            self._changed.notify()

    def cancel(self, job: Job) -> None:
        job.cancelled = True
        batch = self._core.batch
        if batch and all(sequence.job.cancelled for sequence, _ in batch):
            self._core.backend.interrupt()

    def call(self, errand: Callable[[EngineCore], T]) -> T:
        """Run something on the engine's thread between two steps, and wait for it."""
        self.check_may_wait()
        result: Future[T] = Future()
        with self._changed:
            self.check_open()
            self._errands.append((errand, result))
            self._changed.notify()
        return result.result()

    def stats(self) -> Stats:
        return self.call(_stats)

    def close_when_idle(self) -> None:
        with self._changed:
            self._draining = True
            self._changed.notify()

    def close(self) -> None:
        """Cancel what is running, and free the backend."""
        with self._changed:
            self._closing = True
            self._changed.notify()
        self._core.backend.interrupt()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _serve(self) -> None:
        while self._turn():
            pass
        self._core.backend.close()
        if self.drafts.small is not None:
            self.drafts.small.backend.close()
        self._core.cache.slots.clear()
        atexit.unregister(self.close)

    def _turn(self) -> bool:
        core = self._core
        with self._changed:
            while not (core.scheduler.jobs or self._inbox or self._errands or self._closing):
                if self._draining:
                    self._closing = True
                else:
                    self._changed.wait()
            core.scheduler.jobs += self._inbox
            errands, closing = self._errands, self._closing
            self._inbox, self._errands = [], []
        for errand, result in errands:
            try:
                result.set_result(errand(core))
            except Exception as error:
                result.set_exception(error)
        for job in core.scheduler.jobs if closing else ():
            job.cancelled = True
        try:
            core.step()
        except Exception as error:  # no one job is at fault, and the cache cannot be trusted
            core.reset(error)
        return not closing


def _stats(core: EngineCore) -> Stats:
    cache, scheduler = core.cache, core.scheduler
    available = cache.cells.outside(slot.cells for slot in cache.slots if slot.busy)
    running = len({sequence.job for sequence in scheduler.running})
    return Stats(
        cells=cache.cells.size,
        free=cache.cells.free,
        busy=cache.cells.size - available,
        cached=available - cache.cells.free,
        parked_bytes=sum(len(slot.state) for slot in cache.slots),
        running=running,
        waiting=len(scheduler.jobs) - running,
        evaluated=core.evaluated,
        guessed=core.guessed,
        guessed_right=core.held,
    )
