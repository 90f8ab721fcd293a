"""llama.cpp's command-line flags."""

import re
import shlex
from typing import Any

from unspool.errors import InputError
from unspool.sampling.presets.dialect import COMMON, NEWER, PENALTIES, WINDOWS, Dialect, number, reordered, same
from unspool.sampling.stage_list import StageList

_DIALECT = Dialect(
    "llama.cpp",
    COMMON | PENALTIES | NEWER | same("top_n_sigma", "mirostat", "logit_bias")
    | {"temperature": "temp", "dynatemp_exponent": "dynatemp_exp", "mirostat_tau": "mirostat_ent"}
    | {"mirostat_eta": "mirostat_lr", "dry_sequence_breakers": "dry_sequence_breaker"},
    {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05, "dry_penalty_last_n": 64},
)  # fmt: skip
STEPS = {
    "RepetitionPenalty": "penalties", "FrequencyPenalty": "penalties", "PresencePenalty": "penalties", "DRY": "dry",
    "TopNSigma": "top_n_sigma", "TopK": "top_k", "Typical": "typ_p", "TopP": "top_p", "MinP": "min_p", "XTC": "xtc",
    "Temperature": "temperature", "DynamicTemperature": "temperature", "AdaptiveP": "adaptive_p",
}  # fmt: skip
"""Each stage's name in --samplers."""
_SYNONYMS = {"temperature": "temp", "typical": "typical_p", "top_nsigma": "top_n_sigma", "l": "logit_bias"}
_LONG_WINDOW = 8192


def read(text: str) -> StageList | None:
    if not re.search(r"(?:^|\s)--[a-z]", text):
        return None
    given = _flags(text)
    options = _DIALECT.read(given, {"tfs_z": "tfs"})
    if options.get("mirostat"):  # there, it replaces all else
        options = {name: value for name, value in options.items() if name.startswith(("mirostat", "temp", "logit"))}
    stages = StageList.from_options(**options)
    return in_order(stages, str(given["samplers"]).split(";"), only=True) if "samplers" in given else stages


def _flags(text: str) -> dict[str, Any]:
    try:
        words = shlex.split(text.replace("\\\n", " "), comments=True)
    except ValueError as error:
        raise InputError(f"these flags cannot be read: {error}.") from None
    given: dict[str, Any] = {}
    for word, following in zip(words, [*words[1:], ""], strict=True):
        if flag := re.fullmatch(r"--?([a-z][\w-]*)(?:=(.*))?", word, re.DOTALL):
            name, value = flag[1].replace("-", "_"), flag[2] or following
            name = _SYNONYMS.get(name, name)
            if name == "logit_bias":
                pair = re.fullmatch(r"(\d+)([+-].+)", value)
                given.setdefault(name, []).append((pair[1], number(pair[2])) if pair else value)
            elif name == "dry_sequence_breaker":
                given.setdefault(name, []).extend([] if value == "none" else [value])
            else:
                given[name] = number(value)
    return given


def in_order(stages: StageList, steps: list[Any], *, only: bool) -> StageList:
    other_names = {"temp": "temperature", "typical_p": "typ_p"}
    return reordered(stages, [other_names.get(str(s), str(s).replace("-", "_")) for s in steps], STEPS, only=only)


def steps_of(stages: StageList) -> list[str]:
    return list(dict.fromkeys(STEPS[stage.name] for stage in stages if stage.name in STEPS))


def write(stages: StageList) -> str:
    names = [stage.name for stage in stages]
    lost = [f"{n} beside Mirostat" for n in names if "Mirostat" in names and n in STEPS and n != "Temperature"]
    endless = [name for name in WINDOWS if stages.options().get(name) == -1]
    lost += [f"{name} = -1, written as {_LONG_WINDOW}" for name in endless]
    words = ["--samplers", ";".join(steps_of(stages) or ["temperature"])]
    theirs: dict[str, Any] = _DIALECT.write(stages, lost) | dict.fromkeys(endless, _LONG_WINDOW)
    for name, value in theirs.items():
        for one in (list(value) or ["none"]) if isinstance(value, tuple) else [value]:
            words += ["--" + name.replace("_", "-"), f"{one[0]}{one[1]:+}" if name == "logit_bias" else str(one)]
    return shlex.join(words) + "\n"
