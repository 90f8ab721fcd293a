"""A Jinja sandbox for templates that come with models: the dialect of transformers, bounded in time and size."""

import json
import re
import time
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from functools import wraps
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.filters import do_format
from jinja2.parser import Parser
from jinja2.runtime import LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from unspool.errors import TemplateError

_LONGEST = 2**27  # characters or items in any one value
_WIDEST = 9999  # for a number that says how much to pad or make, since the value would be built before it is measured
_WIDE_FIELD = re.compile(r"(%(\(\w*\))?[-+ #.\d]*|\{[^{}:]*:[^{}]*)[1-9]\d{4}")  # a format width over _WIDEST
_SIZED_FILTERS = ("batch", "center", "indent", "round", "slice", "tojson")
_SIZED_CALLS = frozenset(("center", "expandtabs", "generate_lorem_ipsum", "ljust", "rjust", "to_bytes", "zfill"))
_PLAIN_TYPES = (str, LoopContext, Namespace)
_deadline: ContextVar[float] = ContextVar("deadline", default=0)
_RUNAWAY = "The chat template never ends or writes far too much. Pass another with template= (--template)."


class Refusal(TemplateError):
    """A template does not take these messages. Unlike one that has passed a limit, it may take others."""


def _tick() -> None:
    if time.monotonic() > _deadline.get():
        raise TemplateError(_RUNAWAY)


@jinja2.pass_context  # which also keeps Jinja from running it while compiling
def _timed(_: object, items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _tick()
        yield item


def _bounded(value: Any) -> Any:
    if isinstance(value, str | list) and len(value) > _LONGEST:
        raise TemplateError(_RUNAWAY)
    return value


def _check_sizes(*arguments: Any) -> None:
    if any(isinstance(one, int) and abs(one) > _WIDEST for one in arguments):
        raise TemplateError(_RUNAWAY)


def _check_format(text: Any) -> None:
    if isinstance(text, str) and _WIDE_FIELD.search(text.replace("%%", "").replace("{{", "")):
        raise TemplateError(_RUNAWAY)


def _sized(function: Callable[..., Any]) -> Callable[..., Any]:
    """A filter whose arguments are sizes. Jinja may run it while compiling, and leaves it for later if it raises."""
    first = 2 if hasattr(function, "jinja_pass_arg") else 1  # after the context, if it takes one, and the value

    @wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        _check_sizes(*args[first:], *kwargs.values())
        return function(*args, **kwargs)

    return checked


def _format(value: Any, *args: Any, **kwargs: Any) -> str:
    _check_format(value)
    return do_format(value, *args, **kwargs)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own escapes HTML."""
    return json.dumps(
        value, ensure_ascii=False, indent=indent, separators=separators, sort_keys=sort_keys, default=list
    )


class _Generation(Extension):
    """`{% generation %}` marks text for training, and means nothing here."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Guards(NodeTransformer):
    """Rewrites a template so that each loop checks the time, and each concatenation its size."""

    def visit_For(self, node: nodes.For) -> nodes.Node:
        self.generic_visit(node)
        node.iter = nodes.Filter(node.iter, "_timed", [], [], None, None, lineno=node.lineno)
        return node

    def visit_Concat(self, node: nodes.Concat) -> nodes.Node:
        return nodes.Filter(self.generic_visit(node), "_bounded", [], [], None, None, lineno=node.lineno)


class _Sandbox(ImmutableSandboxedEnvironment):
    """Jinja's sandbox, with bounds on what a call or an operator may build."""

    intercepted_binops = frozenset(("+", "*", "**", "%"))

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        """Kimi's templates keep a queue in a list."""
        if type(obj) in _PLAIN_TYPES:  # the same answer as Jinja's, which takes most of a long prompt's time to give it
            return not attr.startswith("_")
        return (type(obj) is list and attr in ("append", "pop")) or super().is_safe_attribute(obj, attr, value)

    def call(self, context: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        _tick()
        if getattr(function, "__name__", None) in _SIZED_CALLS:
            _check_sizes(*args, *kwargs.values())
        return super().call(context, function, *args, **kwargs)

    def wrap_str_format(self, value: Any) -> Callable[..., str] | None:
        if wrapped := super().wrap_str_format(value):
            _check_format(value.__self__)
        return wrapped

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        if operator == "%":
            _check_format(left)
        elif operator != "+":
            sizes = [len(side) if isinstance(side, str | list | tuple) else abs(side) for side in (left, right)]
            if (sizes[0] * sizes[1] > _LONGEST) if operator == "*" else (sizes[0] > 2**32 or sizes[1] > 64):
                raise TemplateError(_RUNAWAY)
        return _bounded(super().call_binop(context, operator, left, right))


_SANDBOX = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation])
_SANDBOX.filters.update(tojson=_to_json, format=_format, _timed=_timed, _bounded=_bounded)
_SANDBOX.filters.update({name: _sized(_SANDBOX.filters[name]) for name in _SIZED_FILTERS})
_SANDBOX.globals["raise_exception"] = _refuse


def compile_template(source: str) -> jinja2.Template:
    try:
        tree = _Guards().visit(_SANDBOX.parse(source))
        return _SANDBOX.from_string(tree.set_environment(_SANDBOX))
    except Exception as error:  # Python's own limits are met here too, and constants are evaluated
        raise TemplateError(
            f"The chat template is not valid Jinja (line {getattr(error, 'lineno', '?')}: {error}). "
            "Pass another with template= (--template)."
        ) from None


def render(template: jinja2.Template, variables: dict[str, Any], seconds: float) -> str:
    _deadline.set(time.monotonic() + seconds)
    pieces, length = [], 0
    try:
        for piece in template.generate(variables):
            pieces.append(piece)
            length += len(piece)
            if length > _LONGEST:
                raise TemplateError(_RUNAWAY)
    except TemplateError:
        raise
    except Exception as error:  # a template is a program, and can fail in any way
        raise Refusal(
            f"The chat template refused these messages: {error}. Change them, or pass another template with "
            "template= (--template)."
        ) from None
    return "".join(pieces)
