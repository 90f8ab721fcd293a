"""A list of stages, and the way from keywords to one and back."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from unspool.config.params import params_of
from unspool.errors import OptionError, suggest
from unspool.sampling.stage import (
    STAGES,
    Stage,
    StageFunction,
    as_stage,
    built_in_keywords,
    is_built_in,
    keywords_of,
    stage_options,
)

ORDERS: dict[str, dict[str, float]] = {
    "llama.cpp": {},
    "transformers": {
        "Temperature": 19, "DynamicTemperature": 19, "TopP": 22.1, "MinP": 22.2, "Typical": 22.3, "NoRepeatNGram": 14
    },
}  # fmt: skip
"""For each named order, the stages that do not stand at their own rank."""


@dataclass(frozen=True, init=False, repr=False)
class StageList:
    """The part of `Sampler` that knows nothing of files or other libraries."""

    stages: tuple[Stage, ...]

    def __init__(self, *stages: Stage | StageFunction) -> None:
        for stage in stages:
            if isinstance(stage, type) or not (isinstance(stage, Stage) or callable(stage)):
                raise OptionError(f"{stage!r:.60} is not a stage. Pass stages such as TopK(40), or functions.")
        object.__setattr__(self, "stages", tuple(map(as_stage, stages)))

    def __iter__(self) -> Iterator[Stage]:
        return iter(self.stages)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, self.stages))})"

    @classmethod
    def from_options(cls, order: str = "llama.cpp", **options: Any) -> Self:
        """The stages that these keywords turn on, in llama.cpp's order or in transformers'."""
        return cls().with_options(order, **options)

    def with_options(self, order: str = "llama.cpp", **options: Any) -> Self:
        """A copy with these keywords set. A stage that they turn on is added at its rank."""
        known = stage_options()
        for name in options.keys() - known.keys():
            raise OptionError(f"No stage has the option {name!r}.{suggest(name, known)}")
        stages = [_with(stage, options) for stage in self.stages]
        result, taken = type(self)(*stages), built_in_keywords()
        for kind in STAGES.values():
            # A built-in keyword does not turn on a user's class that inherits or repeats it.
            own = options if is_built_in(kind) else {name: options[name] for name in options.keys() - taken}
            if not any(type(stage) is kind for stage in stages) and _switched_on(kind, own):
                # Of two stages with one rank and a keyword in common, the later one is the wider form.
                narrow = [s for s in result if s.rank == kind.rank and keywords_of(s).keys() & keywords_of(kind).keys()]
                stage = _with(kind(), {**StageList(*narrow).options(), **options})
                if narrow:
                    result = type(self)(*(stage if old is narrow[0] else old for old in result))
                elif not any(
                    set(keywords_of(kind)) < set(keywords_of(old)) and old.rank == kind.rank for old in result
                ):
                    result = result.adding(stage, order=order)
        return result

    def adding(self, *stages: Stage | StageFunction, order: str = "llama.cpp") -> Self:
        """A copy with more stages, each before the first that ranks after it."""
        if order not in ORDERS:
            raise OptionError(f"The order of stages must be one of {', '.join(ORDERS)}, not {order!r}.")

        def rank(stage: Stage) -> float:
            return ORDERS[order].get(type(stage).__name__, stage.rank)

        merged = list(self.stages)
        for stage in StageList(*stages):
            merged.insert(next((i for i, old in enumerate(merged) if rank(old) > rank(stage)), len(merged)), stage)
        return type(self)(*merged)

    def options(self) -> dict[str, Any]:
        """The keywords of the stages that have any. Their order is not among them."""
        return {option: getattr(stage, name) for stage in self for option, name in keywords_of(stage).items()}


def _with(stage: Any, options: Mapping[str, Any]) -> Any:
    changes = {name: options[option] for option, name in keywords_of(stage).items() if option in options}
    return replace(stage, **changes) if changes else stage


def _switched_on(kind: type[Stage], options: Mapping[str, Any]) -> bool:
    """Whether `options` give one of the stage's switches (or, if it has none, any keyword) a value that counts."""
    declared = {field.option: field for field in params_of(kind).values() if field.option}
    switches = {option: field for option, field in declared.items() if field.is_switch} or declared
    given = any(option in options and options[option] != field.off for option, field in switches.items())
    return given and not _with(kind(), options).is_off
