"""What is derived from the code and kept in files. `python -m tests.reference` rewrites them."""

import inspect
from pathlib import Path

import unspool
import unspool.tuning
from tests.support.fake import fake_model
from unspool import cli, sampling
from unspool.config.aliases import ALIASES
from unspool.config.params import params_of
from unspool.config.settings import Settings
from unspool.frontend import options
from unspool.sampling.stage import STAGES
from unspool.server.app import create_app
from unspool.tuning.plan import Plan

ROOT = Path(__file__).parents[1]
OPTIONS, PUBLIC = ROOT / "docs/options.md", ROOT / "tests/samples/public.txt"


def _table(declared):
    lines = ["| option | default | |", "| --- | --- | --- |"]
    for name, one in declared.items():
        default = options.DEFAULTS.get(name, one.unset)
        others = ", ".join(f"`{alias}`" for alias, target in ALIASES.items() if target == name)
        notes = [
            one.help,
            f"One of {', '.join(one.choices)}." if one.choices else "",
            f"Also {others}." if others else "",
        ]
        lines.append(
            f"| `{name}` | {'' if default in (None, ()) else f'`{default!r}`'} | {' '.join(filter(None, notes))} |"
        )
    return "\n".join(lines)


def shipped_stages():
    return sorted(
        (kind for kind in STAGES.values() if kind.__module__.startswith("unspool.")), key=lambda kind: kind.rank
    )


def options_page():
    by_stages = sampling.stage.stage_options()
    parts = [
        "# Options\n\nEach is a keyword, a flag with dashes, and, unless it is for loading or tuning, a request field.\n"
        "This page is written by `python -m tests.reference`.",
        "## Loading\n\n" + _table(params_of(Settings)),
        "## A reply\n\n"
        + _table({name: one for name, one in options.request_options().items() if name not in by_stages}),
        "## Stages\n\nIn the default order. A class takes its keywords' values in the order listed.",
    ]
    for kind in shipped_stages():
        keywords = {name: by_stages[name] for name in sampling.stage.keywords_of(kind)}
        parts.append(
            f"### `{kind.__name__}({', '.join(params_of(kind))})`\n\n{inspect.getdoc(kind)}\n\n{_table(keywords)}"
        )
    return "\n\n".join([*parts, "## Tuning\n\n" + _table(params_of(Plan))]) + "\n"


def _signature(name, thing):
    yield name
    if inspect.isfunction(thing):
        yield from (f"{name}({argument})" for argument in inspect.signature(thing).parameters if argument != "self")


def public_names():
    names = {
        f"option {name}" for name in [*options.request_options(), *ALIASES, *params_of(Settings), *params_of(Plan)]
    }
    for module in (unspool, sampling, unspool.tuning):
        for name in module.__all__:
            thing, full = getattr(module, name), f"{module.__name__}.{name}"
            names.update(_signature(full, thing))
            if inspect.isclass(thing) and not issubclass(thing, BaseException):
                inherited = (
                    dir(sampling.Stage) if issubclass(thing, sampling.Stage) and thing is not sampling.Stage else ()
                )
                for member in {*dir(thing), *getattr(thing, "__dataclass_fields__", ())} - {*inherited}:
                    names.update(
                        () if member.startswith("_") else _signature(f"{full}.{member}", getattr(thing, member, None))
                    )
    for command in cli.COMMANDS:
        for action in cli.command_parser(command)._actions:
            derived = f"option {action.dest}" in names
            words = action.choices if isinstance(action.choices, dict) else () if derived else action.option_strings
            names.update(f"unspool {command} {word}" for word in words)
    with fake_model() as model:
        names.update(
            f"{method.upper()} {path}"
            for path, methods in create_app(model).openapi()["paths"].items()
            for method in methods
        )
    return names


if __name__ == "__main__":
    OPTIONS.write_text(options_page())
    PUBLIC.write_text("\n".join(sorted(public_names() | set(PUBLIC.read_text().splitlines()))) + "\n")
