"""Unspool's own preset format."""

import dataclasses
from typing import Any

from unspool._utils import files
from unspool.errors import InputError, OptionError, suggest
from unspool.sampling.stage import STAGES, Stage, is_built_in
from unspool.sampling.stage_list import StageList

FORMAT, VERSION = "unspool-sampler", 1


def describe(sampler: StageList) -> list[dict[str, Any]]:
    """The stages in order, as plain values."""
    for stage in sampler:
        registered = STAGES.get(type(stage).__name__)
        if registered and is_built_in(registered) and registered is not type(stage):
            raise OptionError(
                f"Your stage {stage.name} has a built-in one's name, so a file cannot hold it. Rename it."
            )
        if registered is None or not dataclasses.is_dataclass(stage):
            raise OptionError(f"The stage {stage.name} is a function, which a file cannot hold. Make it a Stage class.")
    return [{"stage": type(stage).__name__, **_fields(stage)} for stage in sampler]


def _fields(stage: Any) -> dict[str, Any]:
    values = {field.name: getattr(stage, field.name) for field in dataclasses.fields(stage)}
    return {name: value for name, value in values.items() if value is not None}


def rebuild(described: Any) -> StageList:
    """The inverse of `describe`. It only looks up classes that are already defined, and never imports."""
    if not isinstance(described, list) or not all(isinstance(entry, dict) for entry in described):
        raise OptionError("stages must be a list of tables, each headed [[stages]].")
    return StageList(*map(_stage, described))


def _stage(entry: dict[str, Any]) -> Stage:
    name = str(entry.get("stage"))
    if name not in STAGES:
        raise OptionError(
            f"there is no stage {name!r}.{suggest(name, STAGES)} If it is your own, import its file first (--plugin)."
        )
    kind: Any = STAGES[name]
    try:
        stage: Stage = kind(**{key: value for key, value in entry.items() if key != "stage"})
    except TypeError:
        raise OptionError(f"{name} takes {', '.join(field.name for field in dataclasses.fields(kind))}.") from None
    return stage


def dumps(sampler: StageList) -> str:
    import tomli_w

    try:
        tables = [f"\n[[stages]]\n{tomli_w.dumps(stage)}" for stage in describe(sampler)]
    except TypeError as error:
        raise OptionError(f"A stage holds a value that TOML cannot: {error}.") from None
    return tomli_w.dumps({"format": FORMAT, "version": VERSION}) + "".join(tables)


def from_document(document: dict[str, Any]) -> StageList:
    if not document or document.pop("format", FORMAT) != FORMAT:
        raise InputError("this is not a sampling preset. Save one with Sampler.save.")
    files.require_version(document.pop("version", VERSION), VERSION, "it")
    return rebuild(document.pop("stages", [])).with_options(**document)
