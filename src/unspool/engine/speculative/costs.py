"""The measured cost of a step by its width, which decides how many draft tokens pay off."""

from dataclasses import dataclass

from unspool.backends.base import Info
from unspool.engine.step import StepResult

MAX_DRAFT = 15  # tokens for one sequence in one step
MAX_DECODING = 4  # sequences; with more, the batch is already wide, and speculation stops


def _prior_cost(info: Info, width: int) -> float:
    """Of a step of several tokens, before any has been timed."""
    if info.gpu_layers:
        return 1 + 0.05 * width
    if info.kernels.startswith("unspool"):  # bound by memory up to three tokens, and by arithmetic from there
        return max(0.85 + 0.15 * width, 0.65 + 0.24 * width)
    return 1.15 + 0.3 * (width + width % 2)  # a second token costs most of a first, and each further pair 0.6


@dataclass
class DraftModelRecord:
    """How the draft model, or the prediction heads, have done so far."""

    name: str
    follows_all: bool = False
    """Whether it keeps up with several sequences."""
    seconds: float = 0.0
    """For one token, on average."""
    has_failed: bool = False
    """If so, it is not asked again."""

    def observe(self, seconds: float) -> None:
        """An outlier moves the estimate only a little."""
        self.seconds += (min(seconds, 2 * self.seconds or seconds) - self.seconds) * 0.2


class StepCosts:
    """What a step of each width takes, as a multiple of a step of one token."""

    def __init__(self, info: Info) -> None:
        self.single = 0.0
        """Seconds."""
        self._ratios = [0.0, 1.0, *(_prior_cost(info, width) for width in range(2, MAX_DRAFT + MAX_DECODING + 1))]
        self._since_single = 0

    def __getitem__(self, width: int) -> float:
        return self._ratios[min(width, len(self._ratios) - 1)]

    @property
    def marginal(self) -> float:
        """Of one more token in a step."""
        return max(0.0, self._ratios[MAX_DRAFT + 1] - 1) / MAX_DRAFT

    def observe(self, result: StepResult) -> None:
        """Only a step that did nothing but decode is a measure."""
        if result.logits and (width := sum(map(len, result.logits))) == result.num_tokens:
            self.record(width, result.seconds)

    def record(self, width: int, seconds: float) -> None:
        """An outlier moves an estimate only a little: the machine may have been busy."""
        self._since_single = 0 if width == 1 else self._since_single + 1
        if width == 1:
            self.single += (min(seconds, 1.5 * self.single) - self.single) * 0.3 if self.single else seconds
        elif self.single and width < len(self._ratios) and self._since_single <= 8:  # while `single` is fresh
            ratio = self._ratios[width]
            self._ratios[width] += (max(1, min(seconds / self.single, 1.5 * ratio, width)) - ratio) * 0.2
