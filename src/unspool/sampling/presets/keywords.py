"""A JSON object of our own keywords, under any of their names."""

from typing import Any

from unspool.config.aliases import ALIASES
from unspool.errors import InputError
from unspool.sampling.presets.dialect import warn
from unspool.sampling.stage import stage_options
from unspool.sampling.stage_list import StageList


def _keyword(key: str) -> str:
    plain = "_".join(key.lower().replace("-", " ").split())
    return ALIASES.get(plain, plain)


def read(given: dict[str, Any]) -> StageList | None:
    known, options, lost = stage_options(), dict[str, Any](), []
    for key, value in given.items():
        if (name := _keyword(key)) not in known:
            lost += [f"{key:.40}"] * (name != "sampler_order")
        elif options.setdefault(name, value) != value:
            raise InputError(f"{name} is given twice, under two of its names. Keep one.")
    if not options:
        return None
    warn("These settings are not part of a sampler, and were left out", lost)
    return StageList.from_options(str(given.get("sampler_order", "llama.cpp")), **options)
