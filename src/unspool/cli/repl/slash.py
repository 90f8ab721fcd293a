"""Slash commands. A function's name is the command, and its docstring is `arguments|help`."""

import os
import re
import shlex
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Protocol
from urllib.parse import urlsplit
from urllib.request import url2pathname

from unspool._utils import files
from unspool._utils.images import Image
from unspool.api.model import Model
from unspool.chat.chat import Chat
from unspool.chat.room.room import Room
from unspool.cli import flags, terminal
from unspool.cli.tools import Tools
from unspool.config.aliases import keyword
from unspool.errors import InputError, OptionError, suggest
from unspool.frontend.reply.reply import Reply
from unspool.frontend.request.options import request_options
from unspool.hub import resolve, setups


class ReplState(Protocol):
    """What commands may use of the REPL."""

    model: Model
    conversation: Chat | Room
    images: list[Image]
    shows_speed: bool
    tools: Tools

    def switch_model(self, name: str) -> None: ...

    def show(self, pieces: Iterable[str], speaker: str | None = None) -> None: ...

    def stream(self, reply: Reply) -> bool: ...


Command = Callable[[ReplState, str], None]
COMMANDS: dict[str, Command] = {}
_SYNONYMS = {
    "retry": "regenerate",
    "exit": "quit",
    "bye": "quit",
    "models": "model",
    "load": "model",
    "rename": "title",
    "documents": "attach",
    "versions": "version",
    "verbose": "speed",
}
_LISTED = 10  # messages or documents in a row, before some are skipped


def _command(function: Command) -> Command:
    COMMANDS[function.__name__.lstrip("_")] = function
    return function


def parse(line: str) -> tuple[str, str] | None:
    """A command's name and the rest. A line such as "/etc/hosts is what?" is a message."""
    found = re.fullmatch(r"/([a-z]+)(?:\s+(.*))?", line.strip(), re.DOTALL)
    return (found[1], found[2] or "") if found else None


def run(repl: ReplState, name: str, rest: str) -> bool:
    """Returns whether to go on."""
    name = _SYNONYMS.get(name, name)
    if name not in COMMANDS:
        raise InputError(f"There is no command /{name}.{suggest(name, COMMANDS)} To send it as text, start with //.")
    COMMANDS[name](repl, rest)
    return name != "quit"


def completions(repl: ReplState, line: str) -> list[str]:
    words = line.split(" ")
    if len(words) == 1 and line.startswith("/"):
        return [f"/{name}" for name in COMMANDS]
    if len(words) == 2 and words[0] == "/set":
        return [name for name, declared in request_options().items() if declared.kind is not object]
    if len(words) == 2 and words[0] == "/model":
        return _model_names()
    if len(words) == 2 and words[0] == "/next" and isinstance(repl.conversation, Room):
        return repl.conversation.names
    return []


def _model_names() -> list[str]:
    return [*setups.paths(), *(kept.name for kept in resolve.kept_models())]


def _number(text: str) -> int:
    if not re.fullmatch(r"-?\d{1,12}", text):
        raise InputError(f"Give a message's number, as /context shows it, not {text!r}.")
    return int(text)


def typed_path(text: str) -> Path:
    """A path as it is typed, or as a terminal quotes or escapes one that is dragged in."""
    text = text.strip().removeprefix("& ")  # PowerShell puts that before a dragged path
    if os.path.lexists(files.located(text)):
        return Path(text)
    if os.name != "nt" and not re.match(r"""["']?([A-Za-z]:|\\)\\""", text):
        with suppress(ValueError):
            if len(words := shlex.split(text)) == 1:
                text = words[0]
    text = text.strip("'\"")
    return Path(url2pathname(urlsplit(text).path) if text.startswith("file://") else text)


def _room(repl: ReplState) -> Room:
    if not isinstance(repl.conversation, Room):
        raise InputError("That command is for rooms. Start one with `unspool room`.")
    return repl.conversation


@_command
def _regenerate(repl: ReplState, rest: str) -> None:
    """|write the last reply again"""
    repl.stream(repl.conversation.regenerate())


@_command
def _version(repl: ReplState, rest: str) -> None:
    """[N] [of MESSAGE]|list the versions of a message, by default the last, or go to one"""
    rest, has_index, number = (part.strip() for part in rest.partition("of"))
    versions = repl.conversation.versions(index := _number(number) if has_index else -1)
    if not rest:
        return terminal.table((number, terminal.shorten(text)) for number, text in enumerate(versions, 1))
    if rest not in map(str, range(1, len(versions) + 1)):
        raise InputError(f"Give a version's number, from 1 to {len(versions)}, not {rest!r:.40}.")
    index %= repl.conversation.num_messages  # the other branch may be longer
    repl.conversation.choose_version(int(rest) - 1, index)
    return repl.show([versions[int(rest) - 1]], repl.conversation.message(index).get("name"))


@_command
def _continue(repl: ReplState, rest: str) -> None:
    """|let the last reply go on"""
    if isinstance(chat := repl.conversation, Chat) and chat.num_messages and chat.message()["role"] == "tool":
        repl.stream(chat.respond(tool_choice="auto"))
    else:
        repl.stream(chat.continue_reply())


@_command
def _undo(repl: ReplState, rest: str) -> None:
    """|remove the last turn"""
    terminal.note(f"Removed: {terminal.shorten(repl.conversation.undo()[0]['content'])}")


@_command
def _edit(repl: ReplState, rest: str) -> None:
    """N TEXT|change message N"""
    number, _, text = rest.partition(" ")
    if not text:
        raise InputError("Give a message's number and its new text, like: /edit 1 Hello")
    repl.conversation.edit(_number(number), text)
    terminal.note(f"Changed message {number}.")


@_command
def _pin(repl: ReplState, rest: str) -> None:
    """[N]|keep a turn in the window for good; by default the last"""
    repl.conversation.pin(_number(rest or "-1"))
    terminal.note("Pinned.")


@_command
def _unpin(repl: ReplState, rest: str) -> None:
    """[N]|let it go again"""
    repl.conversation.pin(_number(rest or "-1"), False)
    terminal.note("Unpinned.")


@_command
def _fork(repl: ReplState, rest: str) -> None:
    """|go on in a copy, and leave the stored original as it is"""
    original = repl.conversation
    original.checkpoint()
    repl.conversation = original.fork()
    terminal.note("This is a copy now." + (f" The original is stored as {original.id}." if original.id else ""))


@_command
def _set(repl: ReplState, rest: str) -> None:
    """[NAME [VALUE]]|set an option, take one back, or list those set"""
    try:
        name, *values = shlex.split(re.sub(r"^([\w-]+)\s*=", r"\1 ", rest.replace("\\", "\\\\"))) or [""]
    except ValueError as error:
        raise InputError(f"That cannot be read: {error}.") from None
    if name:
        name, known = keyword(name), request_options()
        if name not in known:
            raise OptionError(f"There is no option {name!r} to set here.{suggest(name, known)}")
        repl.conversation.set(**{name: flags.from_text(name, known[name], values) if values else None})
    terminal.note(
        ", ".join(f"{key} = {value!r}" for key, value in repl.conversation.options.items()) or "All defaults."
    )


@_command
def _context(repl: ReplState, rest: str) -> None:
    """|show what the model sees now, and what it does not"""
    conversation = repl.conversation
    visible, recalled = set(conversation.visible), set(conversation.recalled)
    messages = conversation.messages
    outside = [at for at in range(len(messages)) if at not in visible and at not in recalled]
    skipped = set(outside[_LISTED // 2 : -_LISTED // 2])
    rows: list[tuple[object, ...]] = []
    for at, message in enumerate(messages):
        state = "seen" if at in visible else "recalled" if at in recalled else "outside"
        state = "pinned" if message.get("pinned") else state
        if at not in skipped:
            rows.append((at, state, message.get("name", message["role"]), terminal.shorten(message["content"], 55)))
        elif at == outside[_LISTED // 2]:
            rows.append(("...", "outside", "", f"({len(skipped)} more)"))
    terminal.table(rows)
    terminal.note(
        f"{conversation.used} of {repl.model.context} tokens; {len(visible)} of {len(messages)} messages are seen."
    )


@_command
def _image(repl: ReplState, rest: str) -> None:
    """FILE|add a picture to the next message"""
    if isinstance(repl.conversation, Room):
        raise InputError("Rooms take only text. Use `unspool chat` for pictures.")
    if not rest:
        raise InputError("Give a file, like: /image photo.jpg")
    repl.images.append(Image.of(typed_path(rest)))
    terminal.note("It goes with your next message.")


@_command
def _attach(repl: ReplState, rest: str) -> None:
    """[PATH]|add a file or a folder to ask about, or list those added"""
    if rest:
        repl.conversation.attach_document(typed_path(rest))
    names = [*repl.conversation.collections, *repl.conversation.documents]
    more = f" and {len(names) - _LISTED} more" * (len(names) > _LISTED)
    terminal.note(f"Attached: {', '.join(names[:_LISTED]) or 'nothing yet'}{more}.")


@_command
def _detach(repl: ReplState, rest: str) -> None:
    """NAME|take a document or a collection away"""
    conversation = repl.conversation
    known = [*conversation.collections, *conversation.documents]
    name = rest if not rest or rest in known else typed_path(rest).as_posix()
    (conversation.detach_collection if name in conversation.collections else conversation.detach_document)(name)
    _attach(repl, "")


@_command
def _summary(repl: ReplState, rest: str) -> None:
    """[on, off or TEXT]|show the summary of what has left the window, keep one or none, or replace it"""
    if rest:
        repl.conversation.keep_summary(rest.lower() != "off")
    if rest.lower() == "off":
        return terminal.note("No summary is kept.")
    if rest.lower() not in ("", "on"):
        repl.conversation.summary = rest
    if (summary := repl.conversation.summary) is None:
        raise InputError("This conversation keeps no summary. Type /summary on, or start it with --summarize.")
    return terminal.show(summary or "Nothing has left the window yet.")


@_command
def _system(repl: ReplState, rest: str) -> None:
    """[off or TEXT]|show the system prompt, remove it, or replace it"""
    if not isinstance(chat := repl.conversation, Chat):
        raise InputError("A room has no system prompt. Its cast's file holds the scenario.")
    if rest:
        chat.system = "" if rest.lower() == "off" else rest
    terminal.note(chat.system or "There is no system prompt.")


@_command
def _model(repl: ReplState, rest: str) -> None:
    """[NAME]|list the models on this machine, or go on with another"""
    if rest:
        repl.switch_model(rest.strip("'\""))
    else:
        terminal.table([name] for name in _model_names())
    terminal.note(f"In use: {repl.model.name}, with a context of {repl.model.context}.")


@_command
def _tools(repl: ReplState, rest: str) -> None:
    """[ask]|list the tools, or be asked about each of them again"""
    if not isinstance(chat := repl.conversation, Chat) or not repl.tools.sources:
        raise InputError("There are no tools. Start a chat with --mcp FILE or --tools FILE.py.")
    if rest.lower() not in ("", "ask"):
        raise InputError("Type /tools, or /tools ask.")
    if rest:
        repl.tools.allowed = frozenset()
    terminal.table((name, "runs without asking" if name in repl.tools.allowed else "asks first") for name in chat.tools)


@_command
def _speed(repl: ReplState, rest: str) -> None:
    """[on or off]|show tokens and speed after each reply, or stop that"""
    repl.shows_speed = rest.lower() != "off" if rest else not repl.shows_speed
    terminal.note(f"Speed is {'shown after each reply' if repl.shows_speed else 'not shown'}.")


@_command
def _title(repl: ReplState, rest: str) -> None:
    """TEXT|name this conversation in the store"""
    repl.conversation.rename(rest)
    terminal.note("Renamed.")


@_command
def _next(repl: ReplState, rest: str) -> None:
    """[NAME]|in a room, let a character speak"""
    repl.stream(_room(repl).next(rest or None))


@_command
def _say(repl: ReplState, rest: str) -> None:
    """NAME: TEXT|in a room, add a line by anyone"""
    name, colon, text = rest.partition(":")
    if not colon:
        raise InputError("Give a name, a colon and the line, like: /say Kim: Hello")
    _room(repl).say(name, text.strip())


@_command
def _save(repl: ReplState, rest: str) -> None:
    """FILE|write the conversation as JSON"""
    if not rest:
        raise InputError("Give a file, like: /save chat.json")
    repl.conversation.save(typed_path(rest))
    terminal.note(f"Saved to {rest}.")


@_command
def _help(repl: ReplState, rest: str) -> None:
    """|show this list"""
    helps = {name: (command.__doc__ or "|").split("|") for name, command in COMMANDS.items()}
    terminal.table((f"/{name} {takes}", does) for name, (takes, does) in helps.items())
    terminal.note("Alt-Enter starts a new line. Start with // to send a line that begins with a slash.")


@_command
def _quit(repl: ReplState, rest: str) -> None:
    """|leave"""
