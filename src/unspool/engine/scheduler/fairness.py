"""Time slicing: which waiting job is admitted next, which running job gives way to it, and which sits a step out.

Time is counted in steps. A job that is admitted gets a quantum, which starts with its first token. After that it runs
on until a waiting job needs its place. Jobs that were submitted together, as a batch, let each other finish.
"""

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass

from unspool.engine.sequence import Job

QUANTUM = 64
"""Steps."""

_MAX_BACKLOG = 32  # preempted jobs; beyond it, taking turns would only overflow the swap space
_ISOLATED_WAIT = 8 * QUANTUM  # a job that runs alone stops all others, so it comes back less often
_CPU_SHARE, _CPU_FLOOR = 0.1, 3e-4  # one job's sampling may take this share of a step, and these seconds more
_CPU_SLACK = 0.02  # seconds that a job may overdraw


class _RoundRobin:
    """A queue that takes the batches in turn, and each batch's jobs in order. Every operation takes constant time."""

    def __init__(self) -> None:
        self._batches: OrderedDict[object, OrderedDict[Job, int]] = OrderedDict()
        self.size = 0

    def add(self, job: Job, now: int) -> None:
        self._batches.setdefault(job.batch, OrderedDict())[job] = now
        self.size += 1

    def remove(self, job: Job) -> None:
        if (jobs := self._batches.get(job.batch)) and job in jobs:
            del jobs[job]
            self.size -= 1
            if not jobs:
                del self._batches[job.batch]

    def head(self) -> tuple[Job, int] | None:
        """With the step since which it has waited."""
        return next(iter(next(iter(self._batches.values())).items())) if self._batches else None

    def rotate(self, batch: object) -> None:
        if batch in self._batches:
            self._batches.move_to_end(batch)


@dataclass
class _Share:
    """What an admitted job has had."""

    quantum: int
    is_resumed: bool
    served_at: int | None = None
    """The step of its first logits."""
    cpu_debt: float = 0
    """Seconds of sampling beyond its share."""


@dataclass(frozen=True)
class Claim:
    """A job at the head of a queue."""

    job: Job
    is_resumed: bool
    is_due: bool
    """Whether it has waited long enough to preempt another."""


class TimeSlicer:
    """The queues of waiting jobs, and what each admitted job has had. It knows nothing of cells."""

    def __init__(self) -> None:
        self.active: dict[Job, _Share] = {}
        """In the order of their admission."""
        self._fresh, self._preempted = _RoundRobin(), _RoundRobin()
        self._prefer_preempted = False
        self.now = 0

    def add(self, job: Job) -> None:
        self._fresh.add(job, self.now)

    def remove(self, job: Job) -> None:
        self.active.pop(job, None)
        self._fresh.remove(job)
        self._preempted.remove(job)

    def claims(self) -> list[Claim]:
        """The heads of the two queues, which go first in turn."""
        found = []
        if head := self._fresh.head():
            found.append(Claim(head[0], is_resumed=False, is_due=True))
        if head := self._preempted.head():
            wait = _ISOLATED_WAIT if head[0].policy.isolated else QUANTUM
            found.append(Claim(head[0], is_resumed=True, is_due=self.now - head[1] >= wait))
        return found[::-1] if self._prefer_preempted else found

    def admit(self, claim: Claim, num_uncomputed: int) -> None:
        """A resumed job that has lost its cells gets a step for each, so that recomputing stays a small part."""
        self.pass_over(claim)
        self.remove(claim.job)
        self.active[claim.job] = _Share(max(QUANTUM, num_uncomputed * claim.is_resumed), claim.is_resumed)
        self._prefer_preempted = not claim.is_resumed

    def pass_over(self, claim: Claim) -> None:
        (self._preempted if claim.is_resumed else self._fresh).rotate(claim.job.batch)

    def requeue(self, job: Job) -> None:
        share = self.active.pop(job)
        if share.served_at is None:  # its queue has not had its turn after all
            self._prefer_preempted = share.is_resumed
        (self._preempted if share.is_resumed or share.served_at is not None else self._fresh).add(job, self.now)

    def victims(self, claim: Claim) -> Iterator[Job]:
        """The active jobs that must give way to a claim now, longest running first."""
        for job, share in self.active.items() if claim.is_due else ():
            at_once = job.policy.endless and not (claim.is_resumed or share.is_resumed or claim.job.policy.isolated)
            had_enough = self.is_spent(job) or (at_once and job.batch is not claim.job.batch and self.is_served(job))
            if had_enough and self._yields_to(job, claim):
                yield job

    def holds_back_others(self, claim: Claim) -> bool:
        """Whether room that comes free is kept for a claim that does not fit yet. Without that, a large one starves."""
        return claim.is_due and not any(job.batch is claim.job.batch and not job.policy.endless for job in self.active)

    def is_served(self, job: Job) -> bool:
        return self.active[job].served_at is not None

    def is_spent(self, job: Job) -> bool:
        share = self.active[job]
        return share.served_at is not None and self.now - share.served_at >= share.quantum

    def throttled(self) -> set[Job]:
        """The jobs that sit this step out, since their sampling has taken more than its share from other callers."""
        over = {job for job, share in self.active.items() if share.cpu_debt > _CPU_SLACK}
        if not over:
            return over
        others = {job.batch for job in self.active if job not in over}
        for job in [job for job in over if not others - {job.batch}]:
            self.active[job].cpu_debt = _CPU_SLACK
            over.remove(job)
        return over

    def charge(self, job: Job, seconds: float) -> None:
        if share := self.active.get(job):
            share.cpu_debt += seconds

    def end_step(self, served: set[Job], forward_seconds: float) -> None:
        self.now += 1
        allowance = _CPU_SHARE * forward_seconds + _CPU_FLOOR
        for job, share in self.active.items():
            share.cpu_debt = max(0.0, share.cpu_debt - allowance)
            if share.served_at is None and job in served:
                share.served_at = self.now

    def _yields_to(self, job: Job, claim: Claim) -> bool:
        if job.policy.endless:
            return True
        return job.batch is not claim.job.batch and (claim.is_resumed or self._preempted.size < _MAX_BACKLOG)
