"""How many guessed tokens are worth checking, given how often guesses hold and what a wider batch costs."""

from dataclasses import dataclass, field

from unspool.backends.base import Backend, Info
from unspool.engine.speculative.ngram import LONGEST_MATCH, DraftModelProposer, NgramProposer, Proposal, RecentReplies
from unspool.sampling.chain import SamplerChain

LONGEST = 15  # guessed tokens in one step
_BUSY = 4  # streams; with more, the batch is already wide, and guessing stops
_LEAST_GAIN = 1.05
_MEMORY = 0.9  # how much of a tally outlives each new outcome
_FROM_MODEL = 0  # the kind of a guess that no match stands behind
# Before any evidence: how often the token after a match of this length comes again.
_USUAL = [0.6, 0.1, 0.2, 0.3, 0.35, 0.45, 0.5, 0.55, 0.6, 0.65, 0.7, 0.75, 0.85]


def _usual_cost(info: Info, width: int) -> float:
    """Of a step of several tokens, before any has been timed."""
    if info.gpu_layers:
        return 1 + 0.05 * width
    if info.kernels.startswith("unspool"):  # bound by memory up to three tokens, and by arithmetic from there
        return max(0.85 + 0.15 * width, 0.65 + 0.24 * width)
    return 1.15 + 0.3 * (width + width % 2)  # a second token costs most of a first, and each further pair 0.6


class StepCosts:
    """What a step of each width takes, as a multiple of a step of one token."""

    def __init__(self, info: Info) -> None:
        self.single = 0.0
        """Seconds."""
        self._ratios = [0.0, 1.0, *(_usual_cost(info, width) for width in range(2, LONGEST + _BUSY + 1))]
        self._since_single = 0

    def __getitem__(self, width: int) -> float:
        return self._ratios[min(width, len(self._ratios) - 1)]

    def note(self, width: int, seconds: float) -> None:
        """An outlier moves an estimate only a little: the machine may have been busy."""
        self._since_single = 0 if width == 1 else self._since_single + 1
        if width == 1:
            self.single += (min(seconds, 1.5 * self.single) - self.single) * 0.3 if self.single else seconds
        elif self.single and width < len(self._ratios) and self._since_single <= 8:  # while `single` is fresh
            ratio = self._ratios[width]
            self._ratios[width] += (max(1, min(seconds / self.single, 1.5 * ratio, width)) - ratio) * 0.2


class SpeculationState:
    """What all of an engine's replies share."""

    def __init__(self, target: Backend, small: Backend | None) -> None:
        self.costs = StepCosts(target.info)
        self.replies = RecentReplies()
        self.usual = _USUAL.copy()
        """How often each kind of guess has held lately, in any reply."""
        self.small = None if small is None else DraftModelProposer(small)


@dataclass
class Speculator:
    """One reply's guesser. It learns from every guess that it could have made, checked or not."""

    shared: SpeculationState
    prompt: list[int]
    temperature: float
    _lookup: NgramProposer | None = None
    _last: Proposal = field(default_factory=lambda: Proposal([], 0))
    _from_model: list[int] = field(default_factory=list)
    _resting: bool = False

    def __post_init__(self) -> None:
        self._tallies = [(2 * usual, 2.0) for usual in self.shared.usual]

    def follow(self, reply: list[int]) -> None:
        """Called after each token."""
        if self._resting:
            self._last = Proposal([], 0)
            return
        if self._from_model:
            self._tally(_FROM_MODEL, held := self._from_model[0] == reply[-1])
            self._from_model = self._from_model[1:] if held else []
        if self._last.tokens:
            self._tally(self._last.match, self._last.tokens[0] == reply[-1])
        self._lookup = self._lookup or NgramProposer(self.prompt, self.shared.replies)
        self._last = self._lookup.guess(reply, LONGEST)

    def draft(self, view: list[int], chain: SamplerChain, limit: int, streams: int) -> list[int]:
        if forced := chain.forced():
            return forced[:limit]
        self._resting = streams > _BUSY
        if self._resting:
            return []
        tokens, match = self._last
        odds = [self._odds(min(match + ahead, LONGEST_MATCH)) for ahead in range(min(limit, len(tokens)))]
        gain, count = self._best(odds, streams, 0)
        small = self.shared.small
        if small is not None and streams == 1 and self.shared.costs.single:
            each = small.seconds / self.shared.costs.single
            model_gain, model_count = self._best([self._odds(_FROM_MODEL)] * min(limit, LONGEST), streams, each)
            if model_gain > gain or (limit and not count and chain.position % 32 == 2):  # now and then, to learn
                noise = {"seed": chain.seed, "position": chain.position}
                self._from_model = small.guess(view, max(1, model_count), temperature=self.temperature, **noise)
                return self._from_model
        return tokens[:count]

    def _best(self, odds: list[float], streams: int, each: float) -> tuple[float, int]:
        """The best speed-up, and the number of guesses that gives it. Guessing itself costs `each` a token."""
        costs = self.shared.costs
        best, expected, alive = (_LEAST_GAIN, 0), float(streams), 1.0
        for count, chance in enumerate(odds, 1):
            alive *= chance
            expected += alive
            best = max(best, (expected / streams * costs[streams] / (costs[streams + count] + each * count), count))
        return best

    def _odds(self, kind: int) -> float:
        held, total = self._tallies[kind]
        return held / total

    def _tally(self, kind: int, held: bool) -> None:
        self.shared.usual[kind] += (held - self.shared.usual[kind]) * 0.05
        old, total = self._tallies[kind]
        memory = _MEMORY if kind != LONGEST_MATCH else 0.98
        self._tallies[kind] = (old * memory + held, total * memory + 1)
