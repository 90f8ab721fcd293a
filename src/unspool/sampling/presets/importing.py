"""Other tools' sampling settings, in and out. What cannot cross is named in a warning."""

import json
import math
import re
import shlex
import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from unspool._utils import files
from unspool.errors import InputError, OptionError, UnspoolWarning
from unspool.sampling.sampler import Sampler
from unspool.sampling.stage import keywords_of, stage_options


def _same(*names: str) -> dict[str, str]:
    return {name: name for name in names}


_COMMON = _same("temperature", "top_k", "top_p", "min_p", "typical_p")
_PENALTIES = _same("repeat_penalty", "repeat_last_n", "frequency_penalty", "presence_penalty")
_NEWER = _same(
    "xtc_probability", "xtc_threshold", "dry_multiplier", "dry_base", "dry_allowed_length", "dry_penalty_last_n",
    "dry_sequence_breakers", "adaptive_target", "adaptive_decay", "dynatemp_range",
)  # fmt: skip
_CUTOFFS = _same("epsilon_cutoff", "eta_cutoff", "no_repeat_ngram_size")


@dataclass(frozen=True)
class _Tool:
    names: Mapping[str, str]
    """Its name for each of our keywords that it has."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """What it does unasked, in our keywords."""
    unknown_rules: Mapping[str, Any] = field(default_factory=dict)
    """Its settings that no stage has, each with the value that turns it off."""


TOOLS = {
    "transformers": _Tool(
        _COMMON | _CUTOFFS | {"repeat_penalty": "repetition_penalty", "logit_bias": "sequence_bias"},
        {"top_k": 50, "repeat_last_n": -1},
        {"num_beams": 1, "penalty_alpha": 0, "guidance_scale": 1, "top_h": 0, "bad_words_ids": []},
    ),
    "llama.cpp": _Tool(
        _COMMON | _PENALTIES | _NEWER | _same("top_n_sigma", "mirostat", "logit_bias")
        | {"temperature": "temp", "dynatemp_exponent": "dynatemp_exp", "mirostat_tau": "mirostat_ent"}
        | {"mirostat_eta": "mirostat_lr", "dry_sequence_breakers": "dry_sequence_breaker"},
        {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05, "dry_penalty_last_n": 64},
    ),
    "ollama": _Tool(
        _COMMON | _PENALTIES,
        {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "repeat_penalty": 1.1},
        {"stop": [], "num_predict": -1},
    ),
    "sillytavern": _Tool(
        _COMMON | _NEWER | _CUTOFFS | _same("top_a", "mirostat_tau", "mirostat_eta", "dynatemp_exponent")
        | {"temperature": "temp", "tfs_z": "tfs", "top_n_sigma": "nsigma", "mirostat": "mirostat_mode"}
        | {"repeat_penalty": "rep_pen", "repeat_last_n": "rep_pen_range"}
        | {"frequency_penalty": "freq_pen", "presence_penalty": "presence_pen"},
        unknown_rules={
            "smoothing_factor": 0, "skew": 0, "rep_pen_decay": 0, "encoder_rep_pen": 1, "guidance_scale": 1,
            "penalty_alpha": 0, "banned_tokens": "", "logit_bias": [], "grammar_string": "",
        },
    ),
}  # fmt: skip

# The names in llama.cpp's --samplers, which SillyTavern stores too.
_STEPS = {
    "RepetitionPenalty": "penalties", "FrequencyPenalty": "penalties", "PresencePenalty": "penalties", "DRY": "dry",
    "TopNSigma": "top_n_sigma", "TopK": "top_k", "Typical": "typ_p", "TopP": "top_p", "MinP": "min_p", "XTC": "xtc",
    "Temperature": "temperature", "DynamicTemperature": "temperature", "AdaptiveP": "adaptive_p",
}  # fmt: skip
_FLAG_SYNONYMS = {"temperature": "temp", "typical": "typical_p", "top_nsigma": "top_n_sigma", "l": "logit_bias"}
_WINDOWS = ("repeat_last_n", "dry_penalty_last_n")
_IN_TEN_THOUSANDTHS = ("epsilon_cutoff", "eta_cutoff")  # in SillyTavern
_LONG_WINDOW = 8192


def _warn(message: str, lost: Iterable[str]) -> None:
    if lost := list(dict.fromkeys(lost)):
        warnings.warn(f"{message}: {'; '.join(lost)}.", UnspoolWarning, stacklevel=4)


def recognise(text: str) -> Sampler | None:
    """The sampler that another tool would use with these settings. None if the text is no known tool's."""
    if text.lstrip().startswith("{"):
        given = {key: value for key, value in files.parse_json(text, "it").items() if value is not None}
        if given.keys() & {"temp", "rep_pen", "openai_max_context"}:
            return _from_sillytavern(given)
        if given.keys() & {"do_sample", "transformers_version", "eos_token_id", *TOOLS["transformers"].names.values()}:
            return _from_transformers(given)
    elif re.search(r"(?im)^\s*(PARAMETER|FROM)\s", text):
        lines = re.findall(r'(?im)^\s*PARAMETER\s+(\w+)\s+"?(.*?)"?\s*$', re.sub(r'(?s)""".*?"""', "", text))
        given = {name.lower(): _number(value) for name, value in lines}
        return Sampler.from_options(
            **_ours("ollama", given, _same("mirostat", "mirostat_tau", "mirostat_eta", "tfs_z"))
        )
    elif re.search(r"(?:^|\s)--[a-z]", text):
        return _from_flags(text)
    return None


def _number(text: str) -> Any:
    with suppress(ValueError):
        return float(text)
    return text


def _ours(tool: str, given: Mapping[str, Any], also: Mapping[str, str] | None = None) -> dict[str, Any]:
    known = TOOLS[tool]
    lost = [f"{name} = {given[name]!r:.40}" for name, off in known.unknown_rules.items() if given.get(name, off) != off]
    _warn(f"These {tool} settings are not part of a sampler, and were left out", lost)
    names = [*known.names.items(), *(also or {}).items()]
    return {**known.defaults, **{ours: given[theirs] for ours, theirs in names if theirs in given}}


def _from_transformers(given: dict[str, Any]) -> Sampler:
    options = _ours("transformers", given)
    try:
        biases = options.pop("logit_bias", [])
        options["logit_bias"] = [(tokens[0], bias) for tokens, bias in biases if len(tokens) == 1]
    except (TypeError, ValueError, KeyError):
        raise InputError("sequence_bias must be a list of [[token ids], bias].") from None
    _warn("Left out", ["sequence_bias over several tokens"] * (len(biases) > len(options["logit_bias"])))
    if not given.get("do_sample", "temperature" in given or "top_p" in given):
        options["temperature"] = 0
    return Sampler.from_options("transformers", **options)


def _from_sillytavern(given: dict[str, Any]) -> Sampler:
    chat_names = _same("temperature", "frequency_penalty", "presence_penalty") | {
        "repeat_penalty": "repetition_penalty"
    }
    options = _ours("sillytavern", given, chat_names)
    try:
        options |= {name: options[name] / 1e4 for name in _IN_TEN_THOUSANDTHS if name in options}
        options |= {name: options[name] or -1 for name in _WINDOWS if name in options}  # its 0 is "all"
        if isinstance(options.get("dry_sequence_breakers"), str):
            options["dry_sequence_breakers"] = json.loads(options["dry_sequence_breakers"] or "[]")
        if given.get("dynatemp"):
            low, high = given["min_temp"], given["max_temp"]
            options |= {"temperature": round((low + high) / 2, 9), "dynatemp_range": round((high - low) / 2, 9)}
        steps = list(given.get("samplers", ()))
    except (TypeError, ValueError, KeyError, OverflowError) as error:
        raise InputError(f"this SillyTavern preset has a missing or unusable value ({error!r}).") from None
    if steps:
        return _ordered(Sampler.from_options(**options), steps, only=False)
    return Sampler.from_options("llama.cpp" if given.get("temperature_last", True) else "transformers", **options)


def _from_flags(text: str) -> Sampler:
    try:
        words = shlex.split(text.replace("\\\n", " "), comments=True)
    except ValueError as error:
        raise InputError(f"these flags cannot be read: {error}.") from None
    given: dict[str, Any] = {}
    for word, following in zip(words, [*words[1:], ""], strict=True):
        if flag := re.fullmatch(r"--?([a-z][\w-]*)(?:=(.*))?", word, re.DOTALL):
            name, value = flag[1].replace("-", "_"), flag[2] or following
            name = _FLAG_SYNONYMS.get(name, name)
            if name == "logit_bias":
                pair = re.fullmatch(r"(\d+)([+-].+)", value)
                given.setdefault(name, []).append((pair[1], _number(pair[2])) if pair else value)
            elif name == "dry_sequence_breaker":
                given.setdefault(name, []).extend([] if value == "none" else [value])
            else:
                given[name] = _number(value)
    options = _ours("llama.cpp", given, {"tfs_z": "tfs"})
    if options.get("mirostat"):  # there, it replaces all else
        options = {name: value for name, value in options.items() if name.startswith(("mirostat", "temp", "logit"))}
    sampler = Sampler.from_options(**options)
    return _ordered(sampler, str(given["samplers"]).split(";"), only=True) if "samplers" in given else sampler


def _ordered(sampler: Sampler, steps: list[str], *, only: bool) -> Sampler:
    """Follow llama.cpp's list of steps. Stages that it cannot name keep their rank."""
    steps = [
        {"temp": "temperature", "typical_p": "typ_p"}.get(str(step), str(step).replace("-", "_")) for step in steps
    ]
    listed = sorted((s for s in sampler if _STEPS.get(s.name) in steps), key=lambda s: steps.index(_STEPS[s.name]))
    return Sampler(*listed).adding(*(s for s in sampler if s not in listed and not (only and s.name in _STEPS)))


def export(sampler: Sampler, target: str) -> str:
    if target not in TOOLS:
        raise OptionError(f"Settings can be exported for {', '.join(TOOLS)}, not {target!r}.")
    tool, known = TOOLS[target], stage_options()
    sampler = Sampler(*(stage for stage in sampler if not stage.is_off))
    # What the tool does unasked has to be turned off in so many words.
    options = {name: known[name].unset for name in tool.defaults if known[name].is_switch} | sampler.options()
    options.setdefault("temperature", 1.0)
    lost = [stage.name for stage in sampler if not keywords_of(stage).keys() & tool.names.keys()]
    lost += [f"{name} = {value!r}" for name, value in sampler.options().items() if _is_lost(name, value, tool, sampler)]
    lost += ["sparing newlines and speaker labels from penalties"] * (options.get("penalize_all") is False)
    names = [stage.name for stage in sampler]
    lost += [f"a second {name}" for name in names if names.count(name) > 1]
    if target == "llama.cpp" and "Mirostat" in names:
        lost += [f"{name} beside Mirostat" for name in names if name in _STEPS and name != "Temperature"]
    elif target in ("transformers", "ollama"):
        order = "transformers" if target == "transformers" else "llama.cpp"
        lost += ["this order of stages"] * (Sampler().adding(*sampler, order=order) != sampler)
    if target == "llama.cpp" and (endless := [name for name in _WINDOWS if options.get(name) == -1]):
        lost += [f"{name} = -1, written as {_LONG_WINDOW}" for name in endless]
        options |= dict.fromkeys(endless, _LONG_WINDOW)
    _warn(f"{target} cannot express", lost)
    theirs = {tool.names[name]: value for name, value in options.items() if name in tool.names}
    steps = list(dict.fromkeys(_STEPS[name] for name in names if name in _STEPS))
    if target == "ollama":
        return "".join(f"PARAMETER {name} {value}\n" for name, value in theirs.items())
    if target == "llama.cpp":
        return _to_flags(theirs, steps)
    return (
        json.dumps(_to_transformers(theirs) if target == "transformers" else _to_sillytavern(theirs, steps), indent=2)
        + "\n"
    )


def _is_lost(name: str, value: Any, tool: _Tool, sampler: Sampler) -> bool:
    """Whether a stage that the tool has is set in a way that the tool cannot be."""
    shared = any(name in keywords_of(stage) and keywords_of(stage).keys() & tool.names.keys() for stage in sampler)
    usual = tool.defaults.get(name, stage_options()[name].default)
    return shared and name not in tool.names and name != "penalize_all" and value != usual


def _to_flags(theirs: dict[str, Any], steps: list[str]) -> str:
    words = ["--samplers", ";".join(steps or ["temperature"])]
    for name, value in theirs.items():
        values = (list(value) or ["none"]) if isinstance(value, tuple) else [value]
        for one in values:
            words += ["--" + name.replace("_", "-"), f"{one[0]}{one[1]:+}" if name == "logit_bias" else str(one)]
    return shlex.join(words) + "\n"


def _to_transformers(theirs: dict[str, Any]) -> dict[str, Any]:
    if "sequence_bias" in theirs:
        theirs["sequence_bias"] = [[[t], bias if math.isfinite(bias) else -1e9] for t, bias in theirs["sequence_bias"]]
    if theirs["temperature"] == 0:  # it objects to sampling settings beside greedy decoding
        kept = ("repetition_penalty", "no_repeat_ngram_size", "sequence_bias")
        return {"do_sample": False, **{name: value for name, value in theirs.items() if name in kept}}
    return {"do_sample": True, **theirs}


def _to_sillytavern(theirs: dict[str, Any], steps: list[str]) -> dict[str, Any]:
    # A preset is laid over the user's current settings, so every switch is written.
    names, known = TOOLS["sillytavern"].names, stage_options()
    theirs = {names[name]: known[name].unset for name in names if known[name].is_switch} | theirs
    theirs |= {name: round(theirs[name] * 1e4, 9) for name in _IN_TEN_THOUSANDTHS}
    theirs |= {
        name: max(0, theirs[name]) for name in ("rep_pen_range", "dry_penalty_last_n", "nsigma") if name in theirs
    }
    if "dry_sequence_breakers" in theirs:
        theirs["dry_sequence_breakers"] = json.dumps(theirs["dry_sequence_breakers"])
    spread, middle = theirs.pop("dynatemp_range"), theirs["temp"]
    theirs |= {"dynatemp": spread > 0, "min_temp": round(middle - spread, 9), "max_temp": round(middle + spread, 9)}
    last = steps[-1:] == ["temperature"] or "temperature" not in steps
    return theirs | {"samplers": list(dict.fromkeys([*steps, *_STEPS.values()])), "temperature_last": last}
