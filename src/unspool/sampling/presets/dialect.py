"""What the readers and writers of other tools' settings share. What cannot cross is named in a warning."""

import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from unspool.errors import UnspoolWarning
from unspool.sampling.stage import keywords_of, stage_options
from unspool.sampling.stage_list import StageList


def same(*names: str) -> dict[str, str]:
    return {name: name for name in names}


COMMON = same("temperature", "top_k", "top_p", "min_p", "typical_p")
PENALTIES = same("repeat_penalty", "repeat_last_n", "frequency_penalty", "presence_penalty")
CUTOFFS = same("epsilon_cutoff", "eta_cutoff", "no_repeat_ngram_size")
NEWER = same(
    "xtc_probability", "xtc_threshold", "dry_multiplier", "dry_base", "dry_allowed_length", "dry_penalty_last_n",
    "dry_sequence_breakers", "adaptive_target", "adaptive_decay", "dynatemp_range",
)  # fmt: skip
WINDOWS = ("repeat_last_n", "dry_penalty_last_n")


@dataclass(frozen=True)
class Dialect:
    """One tool's names for sampling settings."""

    tool: str
    names: Mapping[str, str]
    """Its name for each of our keywords that it has."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """What it does unasked, in our keywords."""
    unsupported: Mapping[str, Any] = field(default_factory=dict)
    """Its settings that no stage has, each with the value that turns it off, or a tuple of such values."""

    def read(self, given: Mapping[str, Any], also: Mapping[str, str] | None = None) -> dict[str, Any]:
        """Our keywords for the tool's settings. `also` holds further names, which are only ever read."""
        lost = [
            f"{name} = {given[name]!r:.40}"
            for name, off in self.unsupported.items()
            if name in given and given[name] not in (off if isinstance(off, tuple) else [off])
        ]
        warn(f"These {self.tool} settings are not part of a sampler, and were left out", lost)
        plain = stage_options().keys() - self.names.values() - self.unsupported.keys()  # people mix in ours
        names = [*same(*plain).items(), *self.names.items(), *(also or {}).items()]
        return {**self.defaults, **{ours: given[theirs] for ours, theirs in names if theirs in given}}

    def write(self, stages: StageList, also_lost: Iterable[str] = ()) -> dict[str, Any]:
        """The tool's settings for some stages. What it does unasked is turned off explicitly."""
        known, names = stage_options(), [stage.name for stage in stages]
        options = {name: known[name].unset for name in self.defaults if known[name].is_switch} | stages.options()
        options.setdefault("temperature", 1.0)
        lost = [stage.name for stage in stages if not keywords_of(stage).keys() & self.names.keys()]
        lost += [f"{name} = {value!r}" for name, value in stages.options().items() if self._lacks(name, value, stages)]
        lost += ["sparing newlines and speaker labels from penalties"] * (options.get("penalize_all") is False)
        lost += [f"a second {name}" for name in names if names.count(name) > 1]
        warn(f"{self.tool} cannot express", [*lost, *also_lost])
        return {self.names[name]: value for name, value in options.items() if name in self.names}

    def _lacks(self, name: str, value: Any, stages: StageList) -> bool:
        """Whether a stage that the tool has is set in a way that the tool cannot be."""
        shared = any(name in keywords_of(stage) and keywords_of(stage).keys() & self.names.keys() for stage in stages)
        usual = self.defaults.get(name, stage_options()[name].default)
        return shared and name not in self.names and name != "penalize_all" and value != usual


def warn(message: str, lost: Iterable[str]) -> None:
    if lost := list(dict.fromkeys(lost)):
        warnings.warn(f"{message}: {'; '.join(lost)}.", UnspoolWarning, stacklevel=4)


def number(text: str) -> Any:
    with suppress(ValueError):
        return float(text)
    return text


def lost_order(stages: StageList, order: str) -> list[str]:
    """For a tool whose order is fixed."""
    return ["this order of stages"] * (StageList().adding(*stages, order=order) != stages)


def reordered(stages: StageList, steps: list[Any], step_of: Mapping[str, Any], *, only: bool) -> StageList:
    """Follow a tool's list of steps. With `only`, a step that is not listed is off. Other stages keep their rank."""
    listed = sorted((s for s in stages if step_of.get(s.name) in steps), key=lambda s: steps.index(step_of[s.name]))
    return StageList(*listed).adding(*(s for s in stages if s not in listed and not (only and s.name in step_of)))
