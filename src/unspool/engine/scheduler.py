"""Continuous batching: decide which tokens the next step computes.

Prefill, decoding, recomputing and verifying drafts are one thing here: computed tokens catching up with known tokens.
Older jobs come first. Younger ones wait, or are preempted when the KV cache is full.
"""

from unspool._utils.tokens import common_prefix
from unspool.backends.base import Chunk
from unspool.engine.kv_cache.manager import KVCacheManager, PrefixMatch
from unspool.engine.sequence import Job, Sequence, Status
from unspool.engine.window import Cut, Window, slide

Batch = list[tuple[Sequence, Chunk]]

_MIN_SHARED_PREFILL = 4  # tokens that a running sequence is about to compute, which make it worth waiting for
_PREFILL_CHUNK = 64  # prompt tokens in a step that also decodes, so that streams keep flowing
_BACKGROUND_CHUNK = 32  # tokens in a step of background work, which a request may have to wait for
_HEADROOM = 16  # cells beyond its prompt, so that a sequence is not admitted only to be preempted


class Scheduler:
    def __init__(self, cache: KVCacheManager) -> None:
        self.cache = cache
        self.jobs: list[Job] = []
        self.running: list[Sequence] = []
        self._info = cache.backend.info

    def add(self, job: Job) -> None:
        self.jobs.append(job)

    def remove(self, job: Job) -> None:
        if job in self.jobs:
            self.jobs.remove(job)
        job.sequences = []
        self.update(job)
        if job.policy.isolated:  # a repeat would not reuse these cells
            self.cache.discard_idle(lambda slot: slot.scope.is_related(job.first.scope))

    def update(self, job: Job) -> None:
        """Bring the KV cache in line with what a job did to its sequences."""
        for sequence in [s for s in self.running if s.job is job]:
            assert sequence.slot is not None
            if sequence not in job.sequences:
                self._release(sequence, retain=job.policy.retain)
            elif not sequence.num_logits:
                self._release(sequence, retain=True)
            elif sequence.num_uncomputed < sequence.num_logits:  # it took tokens back
                self.cache.truncate(sequence.slot, len(sequence.tokens) - sequence.num_logits)
        if finished := job.pop_finished_scopes():
            self.cache.discard_idle(lambda slot: slot.scope in finished)

    def schedule(self) -> Batch:
        """Plan one batch. Its tokens are counted as computed from here on."""
        jobs = [job for job in self.jobs if not job.policy.background] or self.jobs[:1]
        for sequence in self.running.copy():
            if sequence.job.policy.background and sequence.job not in jobs:
                self._preempt(sequence)
            else:
                self._slide(sequence)
        self._admit(jobs)
        counts = self._share_budget()
        while not self.cache.make_room(sum(counts.values())):
            self._preempt(self.running[-1])
            counts = self._share_budget()
        if self._info.can_rewind and all(s.num_uncomputed == s.num_logits == 1 for s in self.running):
            self._add_drafts(list(counts))
        return [(sequence, self._chunk(sequence, count)) for sequence, count in counts.items()]

    def undo(self, sequence: Sequence, chunk: Chunk) -> None:
        """Forget a chunk that was planned but not completed."""
        assert sequence.slot is not None
        self.cache.truncate(sequence.slot, chunk.start)
        sequence.draft = []

    def reschedule(self, undone: Batch) -> Batch:
        """Plan chunks of the same sizes once more."""
        return [(s, self._chunk(s, min(s.num_uncomputed, len(chunk.tokens)))) for s, chunk in undone]

    def drop_rejected(self, sequence: Sequence, num_rejected: int) -> None:
        assert sequence.slot is not None
        self.cache.truncate(sequence.slot, sequence.num_computed - num_rejected)
        sequence.draft = []

    def _release(self, sequence: Sequence, *, retain: bool) -> None:
        assert sequence.slot is not None
        self.cache.release(sequence.slot, retain=retain)
        self.running.remove(sequence)
        sequence.slot = None

    def _preempt(self, sequence: Sequence) -> None:
        """Its slot becomes a cached prefix, which it finds again like any other."""
        self._release(sequence, retain=True)
        if not any(other.slot for other in sequence.job.sequences):
            sequence.job.status = Status.WAITING

    def _shifts(self, sequence: Sequence) -> bool:
        return self._info.can_shift and not sequence.job.policy.exact

    def _next_window(self, sequence: Sequence) -> tuple[Window, list[Cut]]:
        length, context, shift = len(sequence.tokens), self._info.context, self._shifts(sequence)
        return slide(sequence.window, length, context, shift=shift, max_new_tokens=sequence.max_new_tokens)

    def _slide(self, sequence: Sequence) -> None:
        sequence.window, cuts = self._next_window(sequence)
        for cut in cuts:
            del sequence.tokens[cut.start : cut.end]
            if sequence.slot is not None:
                self.cache.cut(sequence.slot, cut, shift=self._shifts(sequence))
        if cuts and sequence.slot is not None:  # the cut may have taken the token that was to give the logits
            self.cache.truncate(sequence.slot, len(sequence.tokens) - sequence.num_logits)

    def _add_drafts(self, decoding: list[Sequence]) -> None:
        """Draft tokens take only cells that are free anyway, and never move the window."""
        spare = min(self.cache.pool.num_free, self._info.batch_size) - len(decoding)
        for sequence in decoding:
            limit = min(spare, self._info.context - 1 - len(sequence.tokens))
            sequence.draft = sequence.job.propose(sequence, limit, len(decoding)) if limit > 0 else []
            spare -= len(sequence.draft)

    def _admit(self, jobs: list[Job]) -> None:
        for job in jobs:
            if job.policy.isolated and job is not jobs[0]:
                break
            waiting = (s for s in job.sequences if s.slot is None and s.num_logits)
            if not all(map(self._try_start, waiting)) or job.policy.isolated:
                break

    def _try_start(self, sequence: Sequence) -> bool:
        """Give a sequence a slot if it should have one now. Returns False if those behind it must wait too."""
        if sequence.job.policy.isolated and sequence.num_cached is None and not self.running:
            self.cache.make_room(self.cache.pool.size)  # where cells lie in the pool changes the rounding
        fitted = sequence.tokens.copy()
        cuts = self._next_window(sequence)[1]
        for cut in cuts:
            del fitted[cut.start : cut.end]
        match = self._match(sequence, fitted)
        if self._is_being_prefilled(fitted, match):
            return True
        # The cache may hold the tokens as they were before the cuts. Shifting those can beat the plain match.
        uncut = self._match(sequence, sequence.tokens) if cuts and self._shifts(sequence) else PrefixMatch(None, 0)
        lost = sum(min(cut.end, uncut.length) - min(cut.start, uncut.length) for cut in cuts)
        if shift_after := uncut.length - lost > match.length:
            match = uncut
        if self.running:
            needed = max(match.length, min(len(fitted) + _HEADROOM, self._info.context))
            if self.cache.capacity(match) - sum(other.num_uncomputed for other in self.running) < needed:
                return False
        if not shift_after:
            self._slide(sequence)
        sequence.slot = self.cache.allocate(match, sequence.scope)
        self._slide(sequence)
        if sequence.num_cached is None:
            sequence.num_cached = sequence.num_computed
        sequence.job.status = Status.RUNNING
        self.running.append(sequence)
        self.running.sort(key=lambda running: self.jobs.index(running.job))
        return True

    def _is_being_prefilled(self, tokens: list[int], match: PrefixMatch) -> bool:
        """Whether a running sequence is about to compute a longer prefix of `tokens` than the cache has."""
        return any(
            common_prefix(other.tokens, tokens) - max(match.length, other.num_computed) >= _MIN_SHARED_PREFILL
            for other in self.running
            if other.num_uncomputed >= _MIN_SHARED_PREFILL and other.slot and other.slot.num_exact == other.num_computed
        )

    def _match(self, sequence: Sequence, tokens: list[int]) -> PrefixMatch:
        policy, limit = sequence.job.policy, len(tokens) - sequence.num_logits
        return self.cache.match(tokens, limit, sequence.scope, exact=policy.exact, isolated=policy.isolated)

    def _share_budget(self) -> dict[Sequence, int]:
        """Decoding sequences get their token first, and prefills share the rest of the batch."""
        budget = self._info.batch_size
        if self.running[0].job.policy.background:
            budget = min(budget, _BACKGROUND_CHUNK)
        counts = dict.fromkeys([sequence for sequence in self.running if sequence.num_uncomputed == 1][:budget], 1)
        budget = min(budget - len(counts), _PREFILL_CHUNK) if counts else budget
        for sequence in self.running:
            if budget and sequence not in counts:
                counts[sequence] = min(sequence.num_uncomputed, budget)
                budget -= counts[sequence]
        return counts

    def _chunk(self, sequence: Sequence, count: int) -> Chunk:
        slot, start = sequence.slot, sequence.num_computed
        assert slot is not None and slot.id is not None
        tokens = sequence.tokens[start : start + count] + sequence.draft
        num_logits = max(0, sequence.num_logits - (sequence.num_uncomputed - count)) + len(sequence.draft)
        self.cache.extend(slot, tokens)
        return Chunk(slot.id, tokens, start, min(len(tokens), num_logits))
