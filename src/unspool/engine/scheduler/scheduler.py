"""Decide what the next step computes, and take its result. Nothing here touches the backend.

Prefill, decoding, recomputing and verifying drafts are one thing here: computed tokens catching up with known tokens.
When the KV cache or its sequences run out, jobs take turns, by the rules of `fairness.py`.
"""

import time
from contextlib import suppress
from dataclasses import replace

from unspool._utils.tokens import common_prefix
from unspool.backends.base import Chunk, Interrupted, Logits
from unspool.engine.kv_cache.manager import KVCacheManager
from unspool.engine.scheduler.budget import PREFILL_CHUNK, prefill_chunk, share_budget
from unspool.engine.scheduler.fairness import Claim, TimeSlicer
from unspool.engine.scheduler.placement import Placer
from unspool.engine.sequence import Job, Sequence, Status
from unspool.engine.step import DraftRequest, Step, StepResult, Work
from unspool.sampling.fused import NativeDraw, draw_all

_BACKGROUND_CHUNK = 32  # tokens in a step of background work, which a request may have to wait for
_MAX_REPLAYED = 6  # tokens that a rejected draft has taken with it, beyond which they are computed without another
_MAX_FORCED = 64  # tokens in a step, since each has a row of logits as wide as the vocabulary


class Scheduler:
    """Holds the engine's jobs. Each `schedule` is followed by an `update`, with no other change between the two."""

    def __init__(self, cache: KVCacheManager) -> None:
        self.cache = cache
        self.num_evaluated = self.num_drafted = self.num_accepted = 0
        self._info, self._prefill_chunk = cache.info, PREFILL_CHUNK
        self.clear()

    def clear(self) -> None:
        """Forget all jobs, and all that is cached."""
        self.cache.clear()
        self.jobs: dict[Job, None] = {}
        """All that have not ended."""
        self.batch: list[Sequence] = []
        """The sequences of the step in progress."""
        self._placer, self._slicer = Placer(self.cache), TimeSlicer()
        self.running = self._placer.running
        self._background: dict[Job, None] = {}
        self._suspects: list[Job] = []  # of a step that failed; each runs alone until it gets logits or fails
        self._skipped_decoding = False

    def add(self, job: Job) -> None:
        if not job.sequences:
            self.end(job, Status.FINISHED)
        elif not job.status.has_ended:
            self.jobs[job] = None
            if job.policy.background:
                self._background[job] = None
            else:
                self._slicer.add(job)

    def cached_prefix(self, job: Job) -> tuple[list[int], int]:
        return self._placer.cached_prefix(job.first)

    def promote(self, job: Job) -> None:
        """Let a background job run like any other."""
        if job in self._background:
            self._preempt(job)
            del self._background[job]
            job.policy = replace(job.policy, background=0)
            self._slicer.add(job)

    def end(self, job: Job, status: Status, error: BaseException | None = None) -> None:
        if job.status.has_ended:
            return
        job.status, job.sequences = status, []
        try:
            self.jobs.pop(job, None)
            self._background.pop(job, None)
            self._slicer.remove(job)
            self._placer.follow(job)
            if job.policy.isolated:  # a repeat would not reuse these cells
                self.cache.discard_idle(lambda slot: slot.scope.is_related(job.first.scope))
        finally:
            job.finish(error)

    def schedule(self) -> Step:
        """Plan one step. The cache's books show it as done from here on."""
        if not self.jobs:
            return self.cache.take_step()
        self._choose_running()
        counts = self._share_budget()
        while not self.cache.make_room(sum(counts.values())):
            self._free_cells()
            counts = self._share_budget()
        self._skipped_decoding = any(s.num_uncomputed == 1 and s not in counts for s in self.running)
        may_draft = self._info.can_rewind or len(counts) <= self._info.max_tentative
        is_decoding = may_draft and all(self._is_decoding(s, counts) for s in self.running)
        asked = self._add_drafts(counts) if is_decoding else {}
        self.batch = list(counts)
        work = [Work(self._chunk(s, count, s in asked), asked.get(s)) for s, count in counts.items()]
        return self.cache.take_step(work)

    def look_ahead(self) -> None:
        """While a step runs, let the jobs that will draw from it do what they can without its logits."""
        started = self._clock()
        for sequence in self.batch:
            if sequence.num_uncomputed <= 0:
                sequence.job.look_ahead(sequence)
                started = self._charge(sequence.job, started)

    def update(self, result: StepResult) -> list[Job]:
        """Take the outcome of the last step, and return the jobs that it computed for and that go on."""
        planned, self.batch = {sequence.slot.id: sequence for sequence in self.batch if sequence.slot}, []
        self.cache.settle(result)
        self._placer.recompute(result.lost)
        computed = {planned[chunk.sequence]: chunk for chunk in result.chunks}
        jobs = list(dict.fromkeys(sequence.job for sequence in computed))
        if result.error is not None:
            self._recover(computed, jobs, result.error)
        elif computed:
            num_tokens = result.num_tokens
            self._prefill_chunk = prefill_chunk(self._prefill_chunk, num_tokens, result.seconds)
            self.num_evaluated += num_tokens
            for sequence, chunk in computed.items():
                if drafted := chunk.tokens[sequence.num_computed - chunk.start :]:  # by the draft model
                    sequence.draft = list(drafted)
                    self.cache.extend(sequence.placed, drafted)
            failed = self._draw_rows(computed, result)
            placed = self._placer.by_job()
            for job in jobs:
                if job in failed:
                    self.end(job, Status.FAILED, failed[job])
                elif not job.sequences:
                    self.end(job, Status.FINISHED)
                else:
                    self._placer.follow(job, placed.get(job))
        return [job for job in jobs if job in self.jobs]

    def _draw_rows(self, chunks: dict[Sequence, Chunk], result: StepResult) -> dict[Job, BaseException]:
        """All of a step's draws are made here. Returns the errors of the jobs that failed."""
        now, served, failed = time.perf_counter(), set[Job](), dict[Job, BaseException]()
        rows = dict(zip(chunks, result.logits, strict=True))
        if len(rows) > 1:
            self._draw_natively(rows)
        started = self._clock()
        for sequence, logits in rows.items():
            job, accepted = sequence.job, 0
            if not job.times.first_logits and sequence is job.first:
                job.prefilled = None if len(logits) else (sequence.num_computed, len(sequence.tokens))
            if len(logits) and job not in failed:
                job.times.note_logits(now)
                try:
                    accepted = self._draw(sequence, logits)
                    served.add(job)
                except BaseException as error:  # users' code may even call sys.exit
                    failed[job] = error
                started = self._charge(job, started)
            if sequence.draft:
                self.num_drafted += len(sequence.draft)
                self.num_accepted += accepted
                if chunks[sequence].is_tentative and accepted < len(sequence.draft):
                    self.num_drafted += len(chunks[sequence].tokens) - len(sequence.draft) + accepted
                    self.cache.undo(sequence.placed, chunks[sequence].start)
                self._placer.take_back(sequence, chunks[sequence].end - len(sequence.draft) + accepted)
            if sequence.num_computed in sequence.checkpoint_at:
                self.cache.add_checkpoint(sequence.placed)
        self._slicer.end_step(served, result.seconds)
        if self._suspects:
            self._suspects = [job for job in self._suspects if job not in served and job in self.jobs]
        return failed

    def _draw_natively(self, rows: dict[Sequence, Logits]) -> None:
        """Draw each sequence's first token in one call, where its stages allow that. Its job then finds it drawn."""
        draws = list[NativeDraw]()
        for sequence, logits in rows.items():
            if known := len(logits) - len(sequence.draft):
                with suppress(Exception):  # it comes again in `advance`, where it fails that job alone
                    draws += filter(None, [sequence.job.prepare(sequence, logits[:known])])
        if draws:
            draw_all(draws, self._info.threads)

    @staticmethod
    def _draw(sequence: Sequence, logits: Logits) -> int:
        """Give a job its logits, and return how many draft tokens were accepted.

        It gets those after a draft token only if it has just sampled that very token, so drafts never change a reply.
        """
        known = len(logits) - len(sequence.draft)
        length = len(sequence.tokens)
        sequence.num_logits -= known
        sequence.job.advance(sequence, logits[:known])
        accepted = 0
        while accepted < len(sequence.draft) and sequence in sequence.job.sequences:
            new = sequence.tokens[length:]  # forced tokens come several at a time
            if len(new) <= accepted:
                break
            if (accepted := common_prefix(new, sequence.draft)) < len(new):
                break
            sequence.num_logits = 0
            sequence.job.advance(sequence, logits[known + accepted - 1 : known + accepted])
        return accepted

    def _clock(self) -> float:
        """This thread's CPU time. That is slow to read, and a lone job takes it from nobody."""
        return time.thread_time() if len(self._slicer.active) > 1 else 0.0

    def _charge(self, job: Job, started: float) -> float:
        """Count the time since `started` against a job, and return the clock."""
        if not started:
            return started
        now = time.thread_time()
        self._slicer.charge(job, now - started)
        return now

    def _recover(self, computed: dict[Sequence, Chunk], jobs: list[Job], error: Exception) -> None:
        """Undo a failed step. If it mixed jobs, each runs by itself, so that only the one at fault fails."""
        for sequence, chunk in computed.items():
            self._placer.take_back(sequence, chunk.start)
        if isinstance(error, Interrupted):
            return
        if len(jobs) == 1:
            self.end(jobs[0], Status.FAILED, error)
        else:
            self._suspects = jobs

    def _choose_running(self) -> None:
        """Slide full windows, and admit waiting jobs. Background work runs only while there is no other."""
        is_idle = len(self._background) == len(self.jobs)
        idle_work = min(self._background, key=lambda job: job.policy.background) if is_idle else None
        for sequence in self.running.copy():
            if sequence.job.policy.background and sequence.job is not idle_work:
                self._preempt(sequence.job)
            else:
                self._placer.slide(sequence)
        if idle_work:
            self._placer.place(idle_work)
            return
        self._place_active()
        while len(self._slicer.active) < len(self.jobs) - len(self._background) and self._admit_next():
            pass
        if not self.running:  # a job was waiting for the prefill of one that has been preempted
            self._place_active()

    def _place_active(self) -> None:
        """Give slots to the sequences that active jobs have forked or lost."""
        slicer = self._slicer
        for job in list(slicer.active):
            while job in slicer.active and not self._placer.place(job):
                is_placed = any(sequence.slot for sequence in job.sequences)
                # One that was admitted to wait for another's prefill has not had its turn, and is owed the room.
                owing = () if is_placed or slicer.is_served(job) else slicer.victims(Claim(job, True, is_due=True))
                if victim := next(iter(owing), None):
                    self._preempt(victim)
                # An endless job with more sequences than fit takes turns with itself.
                elif not is_placed or (job.policy.endless and slicer.is_spent(job)):
                    self._preempt(job)
                else:
                    break

    def _admit_next(self) -> bool:
        for claim in self._slicer.claims():
            admitted = self._admit(claim)
            while not admitted and (victim := next(self._slicer.victims(claim), None)):
                self._preempt(victim)
                admitted = self._admit(claim)
            if admitted or self._slicer.holds_back_others(claim):
                return admitted
            self._slicer.pass_over(claim)
        return False

    def _admit(self, claim: Claim) -> bool:
        job, active = claim.job, self._slicer.active
        alone = job.policy.isolated or any(other.policy.isolated for other in active)
        if len(active) >= (1 if alone else self._info.max_sequences):
            return False
        if self._placer.needs_own_layout(job):
            self.cache.swap_out_idle()
        if not self._placer.place(job) and not any(s.slot for s in job.sequences):
            return False
        self._slicer.admit(claim, sum(s.num_uncomputed for s in job.sequences if s.slot))
        return True

    def _preempt(self, job: Job) -> None:
        """Its slots become cached prefixes, which it finds again like any others."""
        for sequence in self._placer.of(job):
            self._placer.release(sequence, retain=True)
        job.status = Status.WAITING
        if job in self._slicer.active:
            self._slicer.requeue(job)

    def _free_cells(self) -> None:
        """The KV cache is full. The newest job gives way, unless one owes it a turn or it has had no token yet."""
        slicer, placed = self._slicer, {sequence.job for sequence in self.running}
        jobs = [job for job in slicer.active if job in placed]
        owing = [job for job in slicer.victims(Claim(jobs[-1], is_resumed=True, is_due=True)) if job in placed]
        victim = owing[0] if owing else (list(filter(slicer.is_served, jobs)) or jobs)[-1]
        *others, last = self._placer.of(victim)
        if others:
            self._placer.release(last, retain=True)
        else:
            self._preempt(victim)

    def _share_budget(self) -> dict[Sequence, int]:
        budget, throttled = self._info.batch_size, self._slicer.throttled()
        if self.running[0].job.policy.background:
            budget = min(budget, _BACKGROUND_CHUNK)
        suspect = next(filter(None, map(self._placer.of, self._suspects)), None)
        ready = suspect or [sequence for sequence in self.running if sequence.job not in throttled] or self.running
        return share_budget(ready, budget, self._slicer.now, self._prefill_chunk, must_decode=self._skipped_decoding)

    def _is_decoding(self, sequence: Sequence, counts: dict[Sequence, int]) -> bool:
        """Where a rejected draft takes its whole chunk with it, so is a sequence that computes a few tokens again."""
        count = sequence.num_uncomputed
        if count == 1 or self._info.can_rewind:
            return count == sequence.num_logits == 1
        has_stop = max(sequence.checkpoint_at, default=0) > sequence.num_computed
        is_short = counts.get(sequence) == count <= 1 + _MAX_REPLAYED and not has_stop
        return is_short and sequence.num_logits == 1 and sequence.job.times.first_logits > 0

    def _add_drafts(self, decoding: dict[Sequence, int]) -> dict[Sequence, DraftRequest]:
        """Draft tokens never move the window. Unless they are forced, they take only cells that are free anyway.

        Returns what is asked of the draft model.
        """
        forced = {sequence: sequence.job.forced(sequence)[:_MAX_FORCED] for sequence in decoding}
        num_known = sum(decoding.values())
        self.cache.make_room(num_known + sum(map(len, forced.values())))
        spare, asked = min(self.cache.pool.num_free, self._info.batch_size) - num_known, {}
        started = self._clock()
        for sequence in decoding:
            if (limit := min(spare, self._info.context - 1 - len(sequence.tokens))) <= 0:
                continue
            draft = forced[sequence][:limit] or sequence.job.propose(sequence, limit, len(decoding))
            started = self._charge(sequence.job, started)
            if isinstance(draft, DraftRequest):
                asked[sequence], spare = draft, spare - draft.length
            else:
                sequence.draft, spare = draft, spare - len(draft)
        return asked

    def _chunk(self, sequence: Sequence, count: int, asks_for_draft: bool) -> Chunk:
        slot, start = sequence.placed, sequence.num_computed
        if sequence.checkpoint_at:
            count = min([count, *(at - start for at in sequence.checkpoint_at if at > start)])
        tokens = sequence.tokens[start : start + count] + sequence.draft
        num_logits = max(0, sequence.num_logits - (sequence.num_uncomputed - count)) + len(sequence.draft)
        self.cache.extend(slot, tokens)
        has_draft = asks_for_draft or bool(sequence.draft)
        picks = self._info.picks_candidates and num_logits == 1 and not has_draft
        return Chunk(
            slot.number, tokens, start, min(len(tokens), num_logits), sequence.contrast,
            has_draft and not self._info.can_rewind, sequence.job.num_candidates(sequence) if picks else 0,
        )  # fmt: skip
