"""The job that samples one reply, or several from one prompt."""

from unspool.backends.base import Logits
from unspool.engine.jobs.branch import Branch
from unspool.engine.jobs.generation import GenerationJob, Listener
from unspool.engine.sequence import Policy, Sequence
from unspool.engine.speculative.speculator import Speculator


class SamplingJob(GenerationJob):
    """Independent samples.

    Branches that have sampled the same tokens so far share one sequence, and so one evaluation of them.
    """

    def __init__(
        self, branches: list[Branch], policy: Policy, listener: Listener, speculator: Speculator | None
    ) -> None:
        super().__init__(branches[0], policy, listener)
        for branch in branches:
            branch.sequence.job = self
        self._branches = branches
        self._groups = {} if branches[0].finish_reason else {self.first: branches}
        self._speculator = speculator
        self._streamed = {branch: (choice, 0, 0) for choice, branch in enumerate(branches)}  # pieces and reports
        self.sequences = list(self._groups)

    def advance(self, sequence: Sequence, logits: Logits) -> None:
        group = self._groups.pop(sequence)
        for branch in group[1:]:
            other = branch.sequence
            if other.window is not sequence.window:
                other.tokens, other.window = sequence.tokens.copy(), sequence.window
            other.num_cached, other.is_trimmed = sequence.num_cached, False
        regrouped: dict[tuple[int, ...], list[Branch]] = {}
        for branch in group:
            branch.take(branch.chain.pick(logits[-1], traced=branch.wants_logprobs))
            if not branch.finish_reason:
                regrouped.setdefault((len(branch.tokens), *branch.tokens[-1:]), []).append(branch)
        self._groups |= {branches[0].sequence: branches for branches in regrouped.values()}
        self.sequences = list(self._groups)
        if not regrouped and sequence is not self.first:
            self._finished_scopes.append(sequence.scope)
        if self._speculator is not None and regrouped and group[0].tokens:
            self._speculator.observe(group[0].tokens)
        for branch in group:
            self._stream(branch)

    def propose(self, sequence: Sequence, limit: int, num_decoding: int) -> list[int]:
        if self._speculator is None:
            return []
        branch = self._branches[0]
        limit = limit if branch.remaining is None else min(limit, branch.remaining - 1)
        return self._speculator.propose(sequence.tokens, branch.chain, limit, num_decoding)

    def _stream(self, branch: Branch) -> None:
        (choice, num_pieces, num_reports), pieces = self._streamed[branch], branch.text.pieces
        if len(pieces) > num_pieces or (branch.finish_reason and len(branch.reports) > num_reports):
            reports = branch.reports[num_reports : branch.text.settled]
            self._listener.on_text(choice, "".join(pieces[num_pieces:]), reports)
            self._streamed[branch] = choice, len(pieces), num_reports + len(reports)

    def _conclude(self) -> list[Branch]:
        for branch in self._branches:
            if not branch.finish_reason:
                branch.end("cancelled")
            self._stream(branch)
        if self._speculator is not None:
            self._speculator.shared.replies(self.policy.salt).add(self._branches[0].tokens)
        return self._branches
