"""`unspool tune`."""

import argparse
import shlex
from collections.abc import Callable
from typing import Any

from unspool import tuning
from unspool._utils import plugins
from unspool.cli import flags, terminal
from unspool.config.aliases import ALIASES
from unspool.config.params import params_of
from unspool.errors import OptionError
from unspool.tuning.cases import SHIPPED
from unspool.tuning.metrics.scorer import NAMES
from unspool.tuning.plan import Plan


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s CASES --out DIR [options]"
    parser.add_argument(
        "cases", metavar="CASES", help=f"A JSON Lines, JSON, CSV or TSV file; or one of {', '.join(SHIPPED)}."
    )
    parser.add_argument(
        "--out", required=True, metavar="DIR", help="For the study and its results. The same command resumes."
    )
    parser.add_argument(
        "--metric", action="append", metavar="NAME",
        help=f"One of {', '.join(NAMES)}; or FILE.py:FUNCTION. Several give a Pareto front.",
    )  # fmt: skip
    parser.add_argument(
        "--range",
        action="append",
        default=[],
        metavar="NAME[=LOW:HIGH]",
        help="Search this setting too, or in this range.",
    )
    parser.add_argument("--only", metavar="A,B,C", help="Search only these. To fix a setting, pass its own flag.")
    flags.add_group(parser, "the run", params_of(Plan))
    flags.add_model(parser)
    flags.add_request(parser)


def _metric(text: str) -> str | Callable[..., float]:
    path, _, name = text.rpartition(":")
    if not path.endswith(".py"):
        return text
    function: Callable[..., float] | None = getattr(plugins.run(path), name, None)
    if not callable(function):
        raise OptionError(f"{path} defines no function {name}. It should take an output and its case.")
    return function


def _option(text: str) -> str:
    name = text.strip().replace("-", "_")
    return ALIASES.get(name, name)


def _range(text: str) -> tuple[str, Any]:
    name, _, span = text.partition("=")
    try:
        return _option(name), tuple(float(end.replace(",", ".")) for end in span.split(":")) if span else None
    except ValueError:
        raise OptionError(f"--range takes NAME=LOW:HIGH, like top_k=1:100, not {text!r}.") from None


def run(arguments: argparse.Namespace) -> None:
    result = tuning.tune(
        arguments.cases,
        arguments.out,
        model=arguments.model,
        metric=[_metric(name) for names in arguments.metric or () for name in names.split(",")],
        ranges=dict(map(_range, arguments.range)),
        only=list(map(_option, arguments.only.split(","))) if arguments.only else None,
        **flags.given(arguments, params_of(Plan)),
        **flags.settings(arguments),
        **flags.request(arguments),
    )
    terminal.show("\n".join(result.summary()))
    plugins_needed = "".join(f" --plugin {shlex.quote(path)}" for path in arguments.plugin or ())
    use = f"--preset {shlex.quote(str(result.folder / 'best.toml'))}{plugins_needed}"
    terminal.note(f"{'Use it with' if result.verdict == 'gain' else 'To try it anyway, pass'} {use}")
    terminal.note(f"The report is {result.folder / 'report.html'}")
