"""Decide what the next batch holds. Older jobs come first; younger ones wait, or give their cells back."""

from unspool._utils.tokens import common_prefix
from unspool.backends.base import Chunk
from unspool.engine.kv_cache.manager import KVCacheManager, Match
from unspool.engine.sequence import Job, Sequence
from unspool.engine.window import Cut, Window, slide

_WORTH_WAITING = 4  # tokens that another sequence is about to compute anyway
_BESIDE_STREAMS = 64  # prompt tokens in a step that also feeds streams, so that these keep flowing
_WHILE_IDLE = 32  # tokens in a step of idle work, which real work may have to wait for
_HEADROOM = 16  # cells beyond its prompt, so that a sequence is not admitted only to give way again


class Scheduler:
    def __init__(self, cache: KVCacheManager) -> None:
        self.cache = cache
        self.jobs: list[Job] = []
        self.running: list[Sequence] = []
        self._info = cache.backend.info

    def remove(self, job: Job) -> None:
        self.jobs.remove(job)
        job.sequences = []
        self.tidy(job)
        if job.alone:  # a repeat would not take these cells
            self.cache.discard_idle(lambda slot: slot.owner.family is job.alone)

    def tidy(self, job: Job) -> None:
        """Bring the cache in line with what a job did to its sequences."""
        for sequence in [s for s in self.running if s.job is job]:
            assert sequence.slot is not None
            if sequence not in job.sequences:
                self._release(sequence, retain=job.retain)
            elif not sequence.num_logits:
                self._release(sequence, retain=True)
            elif sequence.gap < sequence.num_logits:  # it went back
                self.cache.truncate(sequence.slot, len(sequence.tokens) - sequence.num_logits)
        if spent := job.spent():
            self.cache.discard_idle(lambda slot: slot.owner in spent)

    def schedule(self) -> list[tuple[Sequence, Chunk]]:
        """Plan one batch. Its tokens are counted as computed from here on."""
        jobs = [job for job in self.jobs if not job.idle] or self.jobs[:1]
        for sequence in self.running.copy():
            if sequence.job.idle and sequence.job not in jobs:
                self._release(sequence, retain=True)
            else:
                self._slide(sequence)
        self._admit(jobs)
        counts = self._share_budget()
        while not self.cache.make_room(sum(counts.values())):
            self._release(self.running[-1], retain=True)
            counts = self._share_budget()
        if self._info.can_rewind and all(sequence.gap == sequence.num_logits == 1 for sequence in self.running):
            self._add_drafts(list(counts))
        return [(sequence, self._chunk(sequence, count)) for sequence, count in counts.items()]

    def undo(self, sequence: Sequence, chunk: Chunk) -> None:
        """Forget a chunk that was planned but not completed."""
        assert sequence.slot is not None
        self.cache.truncate(sequence.slot, chunk.start)
        sequence.draft = []

    def drop_guesses(self, sequence: Sequence, wrong: int) -> None:
        assert sequence.slot is not None
        self.cache.truncate(sequence.slot, sequence.computed - wrong)
        sequence.draft = []

    def again(self, undone: list[tuple[Sequence, Chunk]]) -> list[tuple[Sequence, Chunk]]:
        """Plan chunks of the same sizes once more."""
        return [(sequence, self._chunk(sequence, min(sequence.gap, len(chunk.tokens)))) for sequence, chunk in undone]

    def _release(self, sequence: Sequence, *, retain: bool) -> None:
        assert sequence.slot is not None
        self.cache.release(sequence.slot, retain=retain)
        self.running.remove(sequence)
        sequence.slot = None

    def _shifts(self, sequence: Sequence) -> bool:
        return self._info.can_shift and not sequence.job.exact

    def _next_window(self, sequence: Sequence) -> tuple[Window, list[Cut]]:
        length, context = len(sequence.tokens), self._info.context
        return slide(
            sequence.window, length, context, shift=self._shifts(sequence), max_new_tokens=sequence.max_new_tokens
        )

    def _slide(self, sequence: Sequence) -> None:
        sequence.window, cuts = self._next_window(sequence)
        for cut in cuts:
            del sequence.tokens[cut.start : cut.end]
            if sequence.slot is not None:
                self.cache.cut(sequence.slot, cut, shift=self._shifts(sequence))
        if cuts and sequence.slot is not None:  # the cut may have taken the token that was to give the logits
            self.cache.truncate(sequence.slot, len(sequence.tokens) - sequence.num_logits)

    def _add_drafts(self, streams: list[Sequence]) -> None:
        """Guesses take only cells that are free anyway, and never move the window."""
        spare = min(self.cache.cells.free, self._info.batch_size) - len(streams)
        for sequence in streams:
            limit = min(spare, self._info.context - 1 - len(sequence.tokens))
            sequence.draft = sequence.job.draft(sequence, limit, len(streams)) if limit > 0 else []
            spare -= len(sequence.draft)

    def _admit(self, jobs: list[Job]) -> None:
        for job in jobs:
            if job.alone and job is not jobs[0]:
                break
            if not all(self._start(s) for s in job.sequences if s.slot is None and s.num_logits) or job.alone:
                break

    def _start(self, sequence: Sequence) -> bool:
        """Give a sequence a slot if it should have one now. Returns False if those behind it must wait too."""
        job = sequence.job
        if job.alone and sequence.reused is None and not self.running:
            self.cache.make_room(self.cache.cells.size)  # where cells lie in the pool changes the rounding
        fitted = sequence.tokens.copy()
        cuts = self._next_window(sequence)[1]
        for cut in cuts:
            del fitted[cut.start : cut.end]
        match = self._match(sequence, fitted)
        if any(
            common_prefix(other.tokens, fitted) - max(match.length, other.computed) >= _WORTH_WAITING
            for other in self.running
            if other.gap >= _WORTH_WAITING and other.slot and other.slot.exact == other.computed
        ):
            return True
        unslid = self._match(sequence, sequence.tokens) if cuts and self._shifts(sequence) else Match(None, 0)
        shift_after = (
            unslid.length - sum(min(c.end, unslid.length) - min(c.start, unslid.length) for c in cuts) > match.length
        )
        match = unslid if shift_after else match
        if self.running:
            needed = max(match.length, min(len(fitted) + _HEADROOM, self._info.context))
            if self.cache.room(match) - sum(other.gap for other in self.running) < needed:
                return False
        if not shift_after:
            self._slide(sequence)
        sequence.slot = self.cache.lease(match, sequence.owner)
        self._slide(sequence)
        if sequence.reused is None:
            sequence.reused = sequence.computed
        self.running.append(sequence)
        self.running.sort(key=lambda running: self.jobs.index(running.job))
        return True

    def _match(self, sequence: Sequence, tokens: list[int]) -> Match:
        limit = len(tokens) - sequence.num_logits
        return self.cache.match(
            tokens, limit, sequence.owner, exact=sequence.job.exact, kin_only=bool(sequence.job.alone)
        )

    def _share_budget(self) -> dict[Sequence, int]:
        """Streams get their token first; prompts share the rest."""
        budget = min(self._info.batch_size, _WHILE_IDLE) if self.running[0].job.idle else self._info.batch_size
        counts = dict.fromkeys([sequence for sequence in self.running if sequence.gap == 1][:budget], 1)
        budget = min(budget - len(counts), _BESIDE_STREAMS) if counts else budget
        for sequence in self.running:
            if budget and sequence not in counts:
                counts[sequence] = min(sequence.gap, budget)
                budget -= counts[sequence]
        return counts

    def _chunk(self, sequence: Sequence, count: int) -> Chunk:
        slot, start = sequence.slot, sequence.computed
        assert slot is not None and slot.id is not None
        tokens = sequence.tokens[start : start + count] + sequence.draft
        num_logits = max(0, sequence.num_logits - (sequence.gap - count)) + len(sequence.draft)
        self.cache.extend(slot, tokens)
        return Chunk(slot.id, tokens, start, min(len(tokens), num_logits))
