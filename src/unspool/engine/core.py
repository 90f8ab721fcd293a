"""One step of the loop: schedule, run, hand out the logits."""

import time
from contextlib import suppress

from unspool.backends.base import Backend, Chunk, Interrupted, Logits
from unspool.engine.kv_cache.manager import KVCacheManager
from unspool.engine.scheduler import Scheduler
from unspool.engine.sequence import Job, Sequence
from unspool.engine.speculative.speculator import SpeculationState

Batch = list[tuple[Sequence, Chunk]]


class EngineCore:
    """The engine without its thread, so that tests can drive it step by step."""

    def __init__(self, backend: Backend, parking_bytes: int, draft_model: Backend | None = None) -> None:
        self.backend = backend
        self._parking_bytes = parking_bytes
        self.cache = KVCacheManager(backend, parking_bytes)
        self.scheduler = Scheduler(self.cache)
        self.batch: Batch = []
        """What the backend is working on."""
        self.drafts = SpeculationState(backend, draft_model)
        self.guessed = self.held = 0
        self.evaluated = 0
        """Tokens that the backend has computed."""

    def step(self) -> None:
        for job in [job for job in self.scheduler.jobs if job.cancelled or not job.sequences]:
            self.end(job, None)
        if not self.scheduler.jobs:
            return
        self.batch = self.scheduler.schedule()
        assert self.batch, "jobs are waiting, but none can run"
        try:
            self._run(self.batch)
        finally:
            self.batch = []

    def end(self, job: Job, error: BaseException | None) -> None:
        if job in self.scheduler.jobs:
            try:
                self.scheduler.remove(job)
            finally:
                job.finish(error)

    def reset(self, error: Exception) -> None:
        """Fail every job, and start again with an empty pool."""
        jobs = self.scheduler.jobs
        self.cache = KVCacheManager(self.backend, self._parking_bytes)
        self.scheduler = Scheduler(self.cache)
        with suppress(Exception):  # a backend that is past saving will fail the next job too
            for sequence in range(self.backend.info.max_sequences):
                self.backend.truncate(sequence, 0)
        for job in jobs:
            job.finish(error)

    def _run(self, batch: Batch) -> None:
        started = time.perf_counter()
        try:
            results = self.backend.forward([chunk for _, chunk in batch])
        except Exception as error:
            self._recover(batch, error)
            return
        width = sum(len(chunk.tokens) for _, chunk in batch)
        self.evaluated += width
        if all(chunk.num_logits == len(chunk.tokens) for _, chunk in batch):
            self.drafts.costs.note(width, time.perf_counter() - started)
        failed: dict[Job, BaseException] = {}
        held: dict[Sequence, int] = {}
        for (sequence, chunk), logits in zip(batch, results, strict=True):
            if chunk.num_logits and sequence.job not in failed:
                try:
                    held[sequence] = self._deliver(sequence, logits)
                except BaseException as error:  # users' code may even call sys.exit
                    failed[sequence.job] = error
        # Only now, since any call to the backend may overwrite the logits.
        for sequence, _ in batch:
            if sequence.draft:
                self.guessed, self.held = self.guessed + len(sequence.draft), self.held + held.get(sequence, 0)
                self.scheduler.drop_guesses(sequence, len(sequence.draft) - held.get(sequence, 0))
        for job in dict.fromkeys(sequence.job for sequence, _ in batch):
            if job in failed or not job.sequences:
                self.end(job, failed.get(job))
            else:
                self.scheduler.tidy(job)

    @staticmethod
    def _deliver(sequence: Sequence, logits: Logits) -> int:
        """Hand over logits; those after a guess only if the job has drawn that very token. Returns how many held."""
        known = len(logits) - len(sequence.draft)
        length = len(sequence.tokens)
        sequence.num_logits -= known
        sequence.job.advance(sequence, logits[:known])
        for held, guess in enumerate(sequence.draft):
            went_on = sequence in sequence.job.sequences and len(sequence.tokens) == length + held + 1
            if not went_on or sequence.tokens[-1] != guess:
                return held
            sequence.num_logits = 0
            sequence.job.advance(sequence, logits[known + held : known + held + 1])
        return len(sequence.draft)

    def _recover(self, batch: Batch, error: Exception) -> None:
        """Undo a failed batch. If it mixed jobs, run each by itself, so that only the one at fault fails."""
        jobs = list(dict.fromkeys(sequence.job for sequence, _ in batch))
        for sequence, chunk in batch:
            self.scheduler.undo(sequence, chunk)
        if isinstance(error, Interrupted):
            return
        if len(jobs) == 1:
            self.end(jobs[0], error)
            return
        for job in jobs:
            if retry := self.scheduler.again([(s, chunk) for s, chunk in batch if s.job is job]):
                self._run(retry)
