"""Named set-ups: making one, reading and writing its Modelfile, and what it means for a load."""

import json
import os
import re
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from unspool._utils import files
from unspool._utils.concurrency import caller
from unspool.chat.storage import saved
from unspool.config import modelfile
from unspool.config.aliases import keyword
from unspool.config.modelfile import Instruction
from unspool.config.params import params_of
from unspool.config.settings import Settings
from unspool.errors import InputError, OptionError, TemplateError, UnspoolWarning
from unspool.frontend.request import options as request_options
from unspool.hub import go_template, names, ollama, setups
from unspool.hub.setups import Setup
from unspool.sampling import Sampler
from unspool.sampling.presets import toml
from unspool.text import jinja

_SAMPLERS = ("sampler", "preset", "stages")
_INSTRUCTIONS = {"ADAPTER": "lora", "TEMPLATE": "template", "DRAFT": "draft_model"}
_WITHOUT_EFFECT = ("LICENSE", "REQUIRES", "RENDERER", "PARSER")  # the last two are derived from the chat template


@dataclass(frozen=True)
class Profile:
    """A name and a caller's options, as what the engine is opened with and what only its requests see."""

    name: str
    setup: Setup | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    """For `load`. Those that agree in these and in their weights can share an engine."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    template: str | None = None
    """The set-up's, in Jinja."""
    left_out: Sequence[str] = ()

    @classmethod
    def of(cls, name: str, setup: Setup | None, options: Mapping[str, Any]) -> Self:
        """`options` beat the set-up's."""
        settings, defaults = split(options)
        if setup is None:
            return cls(name, None, settings, defaults)
        try:
            own_settings, own_defaults = options_of(setup)
            given, template, left_out = own_settings.pop("template", None), None, [*setup.left_out]
            try:
                template = None if "template" in settings else read_template(given)
            except TemplateError as error:
                if not go_template.is_go(given):
                    raise
                left_out.append(f"its TEMPLATE, in place of which the model's own is used ({error})")
            Settings(**own_settings | settings)
            request_options.resolve({}, defaults := request_options.over(own_defaults, defaults))
        except InputError as error:
            place = f" ({setups.path_of(name)})" if setups.known_as(name) else ""
            raise type(error)(f"In the set-up {name}{place}: {error}") from None
        return cls(name, setup, own_settings | settings, defaults, template, left_out)

    @classmethod
    def named(cls, name: names.ModelName, options: Mapping[str, Any]) -> Self:
        """With the set-up that goes with the name, if one does."""
        return cls.of(str(name), names.expand(name)[1], options)

    def warn(self) -> None:
        if self.left_out:
            warnings.warn(f"{self.name} runs without: {'; '.join(self.left_out)}.", UnspoolWarning, stacklevel=5)


def split(options: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The settings among the options of `load`, and the checked defaults for requests."""
    given = request_options.canonical(options)
    if given.get("context") == 0:  # llama.cpp's way to ask for the model's own
        del given["context"]
    settings = {name: given.pop(name) for name in params_of(Settings) if name in given}
    return settings, request_options.checked(given)


def options_of(setup: Setup) -> tuple[dict[str, Any], dict[str, Any]]:
    """As `split` gives them, with those that it inherits."""
    stages = {name: value for name in _SAMPLERS if isinstance(value := setup.options.get(name), list)}
    settings, defaults = split({**setup.options, **{name: Sampler(*toml.rebuild(one)) for name, one in stages.items()}})
    if settings.pop("trust_remote_code", False):
        raise OptionError("trust_remote_code cannot be kept in a file. Pass it when you load the model.")
    inherited = options_of(setup.parent) if setup.parent else ({}, {})
    return inherited[0] | settings, request_options.over(inherited[1], defaults)


def read_template(given: str | None) -> str | None:
    """Jinja, from a template in Jinja or Go, or from a file with one."""
    if given is None:
        return None
    if not setups.is_template_text(given := os.fspath(given)):
        if not os.path.exists(caller.absolute(os.path.expanduser(given))):
            raise OptionError(f"template is neither Jinja nor a file: {given!r:.80}. Check the path.")
        given = files.read_text(given)
    source = go_template.to_jinja(given) if go_template.is_go(given) else given
    jinja.compile_template(source)
    return source


def create(name: str, setup: Setup, *, is_known: bool = False) -> Path:
    """Keep it under a name, in place of any set-up with that name. Returns its file.

    What it inherits from another of ours is copied, so that it outlives that one. With `is_known`, the model's name
    is kept as it is, and not looked for among files.
    """
    name, setup, seen = setups.checked_name(name), setup.checked(), set[str]()
    while (key := setups.key_of(setup.model)) not in seen and (parent := setups.find(key)):
        seen.add(key)
        setup = _flattened(replace(setup.over(parent), model=parent.model))
    model = setup.model if seen or is_known else str(names.parse(setup.model))
    Profile.of(name, setup := _flattened(replace(setup, model=model)), {}).warn()
    return setups.save(name, setup)


def _flattened(setup: Setup) -> Setup:
    """Without a parent, and with options that a file can hold."""
    settings, defaults = options_of(setup)
    if functions := [name for name in saved.left_out(defaults) if name != "json_schema"]:
        raise OptionError(f"{functions[0]} holds a Python function, which a set-up cannot. Pass it to each request.")
    checked = Settings(**settings)
    values = {name: getattr(checked, name) for name in settings}
    if "template" in values and not setups.is_template_text(values["template"]):
        values["template"] = files.located(values["template"])
    values |= {name: str(names.parse(values[name])) for name in ("draft_model", "contrast_model") if name in values}
    plain = {name: os.fspath(value) if isinstance(value, Path) else value for name, value in values.items()}
    options = {name: value for name, value in (plain | saved.plain_options(defaults)).items() if value is not None}
    return replace(setup, options=options, parent=None)


def read(path: files.StrPath) -> Setup:
    """A Modelfile, or a set-up's own file. Paths in it are relative to its folder."""
    text = files.read_text(path)
    try:
        is_toml = str(path).lower().endswith(".toml") and not modelfile.is_modelfile(text)
        setup = (setups.loads(text) if is_toml else _from_modelfile(text)).located(files.located(path).parent)
        options_of(setup)
    except InputError as error:
        raise type(error)(f"{path}: {error}") from None
    return setup


def _from_modelfile(text: str) -> Setup:
    given: dict[str, Any] = {}
    parameters: dict[str, Any] = {}
    models, messages = [], []
    for one in modelfile.instructions(text):
        if one.name == "PARAMETER" and one.key and one.value:
            _add_parameter(parameters, one.key, one.value)
        elif one.name == "MESSAGE" and one.key:
            messages.append({"role": one.key, "content": one.value})
        elif one.name == "FROM":
            models.append(one.value)
        elif one.name == "ADAPTER" and one.name in given:
            raise InputError(f"line {one.line} names a second ADAPTER, and a model takes one. Merge them, or keep one.")
        elif one.name in ("SYSTEM", *_INSTRUCTIONS):
            given[one.name] = one.value
        elif one.name not in _WITHOUT_EFFECT:
            raise InputError(
                f"line {one.line} is no instruction. Each starts with FROM, SYSTEM, MESSAGE ROLE, PARAMETER NAME, "
                'ADAPTER or TEMPLATE, and then its value. Put text of several lines between """ and """.'
            )
    if len(models) > 2:
        raise InputError("it has more than two FROM lines. Give one for the model, and at most one for its projector.")
    if given.get("TEMPLATE", "").strip() in ("", ollama.NO_TEMPLATE):
        given.pop("TEMPLATE", None)
    options, others = ollama.options_of(parameters)
    options |= {keyword(name): parameters[name] for name in others if name not in ollama.UNSUPPORTED}
    options |= {option: given[name] for name, option in _INSTRUCTIONS.items() if name in given}
    options |= {"mmproj": models[1]} if models[1:] else {}
    left_out = [name for name in others if name in ollama.UNSUPPORTED]
    return Setup(models[0] if models else "", given.get("SYSTEM"), messages, options, left_out).checked()


def _add_parameter(parameters: dict[str, Any], name: str, text: str) -> None:
    """Any of our options is a parameter too. One that takes several values may be repeated."""
    declared = {**request_options.request_options(), **params_of(Settings)}.get(keyword(name))
    if declared and declared.kind is tuple:
        parameters.setdefault(name, []).append(text)
        return
    parameters[name] = text
    if not (declared and declared.kind is str) or re.match(r'\[\{"stage"', text):
        number = re.sub(r"^(-?(?:0|\d+(?=,\d\d?$))),", r"\1.", re.sub(r"\s+#.*", "", text))
        for parse in (float, json.loads, lambda word: {"true": True, "false": False}[word.lower()]):
            with suppress(ValueError, KeyError, RecursionError):
                parameters[name] = parse(number)


def to_instructions(setup: Setup) -> list[Instruction]:
    """Its Modelfile, with Ollama's names for the options that it has."""
    options, theirs = dict(_flattened(setup).options), {ours: name for name, ours in ollama.PARAMETERS.items()}
    found = [Instruction("FROM", setup.model)]
    found += [Instruction(name, options.pop(option)) for name, option in _INSTRUCTIONS.items() if option in options]
    found += [] if setup.system is None else [Instruction("SYSTEM", setup.system)]
    for name, value in options.items():
        is_repeated = isinstance(value, list) and all(isinstance(one, str) for one in value)
        texts = (one if isinstance(one, str) else json.dumps(one) for one in (value if is_repeated else [value]))
        found += [Instruction("PARAMETER", text, theirs.get(name, name)) for text in texts]
    return found + [Instruction("MESSAGE", one["content"], one["role"]) for one in setup.messages]


def to_modelfile(setup: Setup) -> str:
    return "".join(f"{one}\n" for one in to_instructions(setup))
