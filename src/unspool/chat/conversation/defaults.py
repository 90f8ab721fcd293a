"""The options that a conversation was given, and how they are saved."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from unspool.chat.storage import saved
from unspool.errors import UnspoolWarning
from unspool.frontend.request import options as request_options


@dataclass(frozen=True)
class Defaults:
    """A conversation's default options, and the names of those that it lost when it was saved."""

    options: Mapping[str, Any]
    lost: Sequence[str] = ()

    def changed(self, given: Mapping[str, Any]) -> "Defaults":
        """None takes an option back."""
        if not given:
            return self
        names = list(request_options.canonical(dict.fromkeys(given, True)))
        kept = {name: self.options[name] for name in _other_than(list(self.options), names)}
        return Defaults(request_options.over(kept, request_options.checked(given)), _other_than(self.lost, names))

    def opened(self, unsaved: Sequence[str]) -> "Defaults":
        """Warn of the lost options that have not been given again. `unsaved` is as for `to_save`."""
        if lost := _other_than(self.lost, [*saved.left_out(self.options), *unsaved]):
            message = (
                f"This conversation had Python functions or classes in {', '.join(lost):.200}, which cannot be saved. "
                "It goes on without them: pass them again when you open it, or with set."
            )
            warnings.warn(message, UnspoolWarning, stacklevel=6)
        return Defaults(self.options, lost)

    def to_save(self, unsaved: Sequence[str]) -> dict[str, Any]:
        """`unsaved` names options of other owners, such as characters, that a file cannot hold either."""
        plain = saved.plain_options(self.options)
        left_out = list(dict.fromkeys([*self.lost, *saved.left_out(self.options, plain), *unsaved]))
        return {"options": plain} | ({"left_out": left_out} if left_out else {})


def _other_than(names: Sequence[str], others: Sequence[str]) -> list[str]:
    """A sampler is kept as the preset that keywords override, so those two names are one."""
    same = {"sampler", "preset"} if {"sampler", "preset"} & set(others) else set()
    return [name for name in names if name not in others and name not in same]
