"""Tools on the command line: their flags, showing calls and results, and asking before a call runs."""

import argparse
import json
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING

from unspool._utils.strings import inert
from unspool.cli import terminal
from unspool.errors import OptionError, suggest
from unspool.tools.events import ToolCall, ToolResult

if TYPE_CHECKING:
    from unspool.tools.source import ToolSource

_SHOWN = 300  # characters of a result
_ANSWERS = ("y", "yes", "a", "always", "n", "no", "")


def configure(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("tools (each flag may be repeated)")
    group.add_argument("--mcp", action="append", metavar="FILE", help='Use the MCP servers of an "mcpServers" file.')
    group.add_argument("--tools", action="append", metavar="FILE.py", help="Use the functions of a Python file.")
    group.add_argument(
        "--allow-tool",
        action="append",
        metavar="NAME",
        help="Run this tool without asking; 'read_*' and '*' allow several. Without a terminal, no other runs.",
    )


def wanted(arguments: argparse.Namespace) -> bool:
    return any(getattr(arguments, name, None) for name in ("mcp", "tools", "allow_tool"))


@dataclass
class Tools:
    """The tools that the flags named, and the user's say over their calls."""

    sources: list["ToolSource"] = field(default_factory=list)
    allowed: frozenset[str] = frozenset()
    """The names of those that run without a question."""

    def show(self, event: ToolCall | ToolResult) -> None:
        """On one line, so that no text can pass for a question. Arguments are whole, since they are to be judged."""
        if isinstance(event, ToolResult):
            length = f" ({len(event.text):,} characters)" * (len(event.text) > _SHOWN)
            return terminal.note(f"[result of {event.name}: {terminal.shorten(event.text, _SHOWN)}{length}]")
        if self.sources and event.name not in self.allowed and _can_ask():
            _drop_typed_ahead()
        arguments = json.dumps(event.arguments, ensure_ascii=False)
        visible = "".join(one if one.isprintable() else ascii(one)[1:-1] for one in arguments)
        return terminal.note(f"[call: {event.name} {visible}]")

    def approve(self, call: ToolCall) -> bool:
        if call.name in self.allowed:
            return True
        if not _can_ask():
            terminal.note(f"[not run, since there is no terminal to ask in; --allow-tool {call.name} allows it]")
            return False
        answer = "?"
        while answer not in _ANSWERS:
            question = f"Allow {call.name}? [y]es, [a]lways in this chat, [N]o: "
            print(inert(question), end="", file=sys.stderr, flush=True)
            answer = (line := sys.stdin.readline()).strip().lower()
        if not line:  # Ctrl-D
            print(file=sys.stderr)
        if answer.startswith("a"):
            self.allowed |= {call.name}
        return answer.startswith(("y", "a"))


@contextmanager
def opened(arguments: argparse.Namespace) -> Iterator[Tools]:
    """MCP servers run for as long as the block does."""
    if not wanted(arguments):
        yield Tools()
        return
    from unspool.tools import functions
    from unspool.tools.mcp.servers import McpServers
    from unspool.tools.toolbox import Toolbox

    if not arguments.mcp and not arguments.tools:
        raise OptionError("--allow-tool needs tools. Add --mcp FILE or --tools FILE.py.")
    with ExitStack() as stack:
        sources: list[ToolSource] = [tool for path in arguments.tools or () for tool in functions.from_file(path)]
        if arguments.mcp:
            sources.append(stack.enter_context(closing(McpServers(*arguments.mcp))))
        names, allowed = Toolbox(sources).sources, set[str]()
        for pattern in " ".join(arguments.allow_tool or ()).replace(",", " ").split():
            if not (matches := {name for name in names if fnmatchcase(name, pattern)}):
                remedy = suggest(pattern, names) or f" There are: {', '.join(names)}."
                raise OptionError(f"--allow-tool {pattern} names no tool.{remedy}")
            allowed |= matches
        yield Tools(sources, frozenset(allowed))


def _can_ask() -> bool:
    return sys.stdin is not None and sys.stdin.isatty() and sys.stderr.isatty()


def _drop_typed_ahead() -> None:
    """What was typed before a call was shown is no answer to it."""
    if sys.platform == "win32":
        import msvcrt

        while msvcrt.kbhit():
            msvcrt.getwch()
    else:
        import termios

        termios.tcflush(sys.stdin, termios.TCIFLUSH)
