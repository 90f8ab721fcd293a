"""Whatever the mix of requests, each sequence sees exactly its own tokens, no cell leaks, and every job makes progress."""

from collections import Counter

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from tests.support.fake import FakeBackend, checksum
from unspool._utils.tokens import common_prefix
from unspool.engine.core import EngineCore
from unspool.engine.fairness import QUANTUM
from unspool.engine.kv_cache.slot import CacheScope
from unspool.engine.sequence import Job, Policy, Sequence
from unspool.engine.window import Segment, Window

CONTEXT = 48


def fingerprint(tokens, size):
    return np.full(size, checksum(tokens) % 2**20, np.float32)


class Probe(Job):
    """Appends, forks and goes back as its script says, and checks each row of logits against its own tokens."""

    def __init__(self, tokens, window, scope, policy, script, backend):
        super().__init__(Sequence(tokens.copy(), window, scope), policy)
        self.script, self.backend = list(script), backend
        self.head, self.full = tokens[: window.segments[0].length], {self.first: tokens.copy()}
        self.ended, self.error, self.fresh = 0, None, True
        self.last_served = len(backend.batches)

    def advance(self, sequence, logits):
        tokens, self.last_served = sequence.tokens, len(self.backend.batches)
        assert logits[-1][0] == checksum(tokens) % 2**20 and len(tokens) < CONTEXT
        assert tokens[: len(self.head)] == self.head
        assert len(tokens) + sequence.window.dropped == len(self.full[sequence])
        flowing = tokens[sequence.window.tail_start :]
        assert flowing == self.full[sequence][len(self.full[sequence]) - len(flowing) :]
        if self.policy.exact or (self.fresh and not sequence.window.dropped):
            assert all(cell.exact for cell in self.backend.sequences[sequence.slot.id])
        action = self.script.pop() if self.script else "add" if self.policy.endless else "end"
        if action == "end":
            self.sequences.remove(sequence)
        elif action == "back" and len(flowing) > 2:
            sequence.retract(2)
            del self.full[sequence][-2:]
        else:
            if action == "fork":
                twin = sequence.fork()
                self.full[twin] = [*self.full[sequence], 9]
                twin.push(9)
                self.sequences.append(twin)
            sequence.push(len(self.script) % 3)
            self.full[sequence].append(len(self.script) % 3)

    def finish(self, error):
        self.ended += 1
        self.error = error


scripts = st.lists(st.sampled_from(["add"] * 12 + ["fork", "back"]), min_size=5, max_size=70)


class Engine(RuleBasedStateMachine):
    @initialize(
        cells=st.sampled_from([CONTEXT, CONTEXT + 9, 4 * CONTEXT]),
        ids=st.sampled_from([1, 2, 6]),
        batch=st.sampled_from([1, 7, 64]),
        kind=st.sampled_from(["shift", "shift", "recompute", "recurrent"]),
        swap_bytes=st.sampled_from([0, 2000, 10**9]),
    )
    def start(self, cells, ids, batch, kind, swap_bytes):
        self.backend = FakeBackend(
            fingerprint, context=CONTEXT, cache_tokens=cells, max_sequences=ids, batch_size=batch,
            can_shift=kind == "shift", recurrent=kind == "recurrent",
        )  # fmt: skip
        self.core, self.jobs = EngineCore(self.backend, swap_bytes), []

    def add(self, job):
        self.jobs.append(job)
        self.core.add(job)

    @rule(
        shared=st.integers(4, 60),
        tail=st.lists(st.integers(0, 2), max_size=20),
        turns=st.booleans(),
        script=scripts,
        mode=st.sampled_from(["", "", "exact", "alone"]),
        endless=st.sampled_from([False, False, True]),
    )
    def submit(self, shared, tail, turns, script, mode, endless):
        tokens = [token % 7 for token in range(shared)] + tail
        middle = [Segment(5, index == 1) for index in range((len(tokens) - 4) // 5)] if turns else []
        policy = Policy(
            exact=mode == "exact", isolated=mode == "alone", retain=len(self.jobs) % 2 == 0, endless=endless
        )
        job = Probe(tokens, Window((Segment(4, True), *middle)), CacheScope(), policy, script, self.backend)
        self.add(job)

    @precondition(lambda self: self.jobs)
    @rule(which=st.integers(0, 99), fork=st.booleans(), script=scripts)
    def go_on(self, which, fork, script):
        old = self.jobs[which % len(self.jobs)]
        if not old.policy.isolated:
            scope = old.first.scope.fork() if fork else old.first.scope
            job = Probe(
                [*old.first.tokens, 5, 6],
                Window(old.first.window.segments),
                scope,
                Policy(retain=len(self.jobs) % 2 == 0),
                script,
                self.backend,
            )
            job.fresh = False
            self.add(job)

    @precondition(lambda self: self.jobs)
    @rule(which=st.integers(0, 99))
    def cancel(self, which):
        self.core.cancel(self.jobs[which % len(self.jobs)])

    @rule(count=st.integers(1, 40))
    def run(self, count):
        for _ in range(count):
            self.core.step()

    @invariant()
    def the_count_matches_the_pool(self):
        cache = self.core.cache
        assert cache.pool.size - cache.pool.num_free == self.backend.used
        held = Counter(cell for slot in cache.slots for cell in slot.cells.tolist())
        assert held == {cell: count for cell, count in enumerate(cache.pool.ref_counts.tolist()) if count}
        in_backend = {id: [cell.token for cell in cells] for id, cells in self.backend.sequences.items() if cells}
        assert in_backend == {slot.id: slot.tokens for slot in cache.slots if slot.id is not None and slot.tokens}
        for job in self.jobs:
            if job.error:
                raise job.error

    def every_job_makes_progress(self):
        """Each gets another token within a bound, although the endless ones never make room by ending."""
        start, waiting = len(self.backend.batches), list(self.core.scheduler.jobs)
        for _ in range(len(waiting) * 4 * (QUANTUM + CONTEXT) + 9 * QUANTUM):
            if not (waiting := [job for job in waiting if job.last_served <= start and not job.ended]):
                return
            self.core.step()
        raise AssertionError(f"{len(waiting)} jobs starve")

    def teardown(self):
        if not hasattr(self, "core"):
            return
        self.every_job_makes_progress()
        for job in self.jobs:
            if job.policy.endless:
                self.core.cancel(job)
        for _ in range(100_000):
            if not self.core.scheduler.jobs:
                break
            self.core.step()
        self.the_count_matches_the_pool()
        assert [job.ended for job in self.jobs] == [1] * len(self.jobs)
        assert self.core.cache.make_room(self.core.cache.pool.size) and self.backend.used == 0


TestEngine = Engine.TestCase
TestEngine.settings = settings(max_examples=120, stateful_step_count=25)


def test_common_prefix_at_every_length():
    for length in range(70):
        for shared in range(length + 1):
            first, second = [1] * length, [1] * shared + [2] * 5
            assert common_prefix(first, second) == common_prefix(second, first) == shared
