"""Showing a reply in the terminal: its text as it streams, and the notes that follow it."""

import shutil
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain
from typing import Any

from unspool._utils.concurrency import caller
from unspool._utils.strings import inert
from unspool.cli import terminal
from unspool.frontend.reply.reply import Reply

_LONG_PREFILL = 1.0  # seconds, after which its progress is shown


def stream(pieces: Iterable[str], speaker: str | None = None, *, as_markdown: bool) -> None:
    """Write a reply as it comes. A speaker's later lines are indented, so that no text can pass for a label."""
    label, indent = (f"{inert(speaker)}: ", "    ") if speaker else ("", "")
    is_screen = terminal.is_screen(sys.stdout)
    width, height = caller.call(shutil.get_terminal_size)
    if is_screen and as_markdown:
        from unspool.cli.markdown import MarkdownStream

        drawn = MarkdownStream(max(20, width), height, label, indent, colour=not caller.environment().get("NO_COLOR"))
        return _write(map(drawn.push, map(inert, pieces)), drawn.finish)
    from unspool.cli.wrapping import Wrapper

    wrap = Wrapper(max(20, width), indent).push if is_screen else lambda piece: piece.replace("\n", "\n" + indent)
    return _write(map(wrap, chain([label], map(inert, pieces))), lambda: "\n")


def prefill_line(done: int, total: int) -> str:
    return f"Reading the prompt: {done:,} of {total:,} tokens"


def after_prefill(reply: Reply) -> Iterator[str] | None:
    """Wait for a reply's text, and show a long prefill's progress meanwhile. None if it has only tool calls."""
    started, shown, is_screen = time.monotonic(), None, terminal.is_screen(sys.stderr)
    try:
        while is_screen and not reply.done and not reply.output.times.first_logits:
            waited = time.monotonic() - started
            if waited > _LONG_PREFILL and (progress := reply.progress) and progress != shown:
                shown, line = progress, terminal.styled(prefill_line(*progress), "2")
                print(f"\r{line}\x1b[K", end="", file=sys.stderr, flush=True)
            time.sleep(min(0.1, 0.002 + waited / 20))  # each waking takes a core from the model
    finally:
        if shown:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
    first = next(pieces := iter(reply), "")
    return chain([first], pieces) if first or not reply.tool_calls else None


def _write(texts: Iterable[str], ending: Callable[[], str]) -> None:
    try:
        for text in texts:
            print(text, end="", flush=True)
    finally:
        print(ending(), end="", flush=True)


def note_sources(reply: Reply) -> None:
    """One to a line, numbered as the model saw them."""
    for number, one in enumerate(reply.sources, 1):
        terminal.note(f"[{number}] {one.file}, {one.place}")


def report(reply: Reply, context: int, options: Mapping[str, Any]) -> None:
    """After a command's only reply: its sources, and what was left out."""
    note_sources(reply)
    for line in left_out(reply, context, options):
        terminal.note(f"[{line}]")


def left_out(reply: Reply, context: int, options: Mapping[str, Any]) -> list[str]:
    """What the model did not read or did not finish. A plain reply that ends at the user's own bound is no news."""
    notes = (
        [f"{dropped} tokens are outside the context of {context}"] if (dropped := reply.usage.dropped_tokens) else []
    )
    is_shaped = any(options.get(name) for name in ("json_schema", "regex", "grammar", "choices"))
    if reply.finish_reason == "length" and (is_shaped or "max_tokens" not in options):
        notes.append("the reply was cut short; --max-tokens allows a longer one")
    return notes


def speed(reply: Reply) -> str:
    usage, timings = reply.usage, reply.timings
    return (
        f"{usage.completion_tokens} tokens at {timings.decode_rate:.1f} a second; the first after "
        f"{timings.first_token:.2f} s, with {usage.cached_tokens} of the prompt's {usage.prompt_tokens} cached"
    )
