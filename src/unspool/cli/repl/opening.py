"""The flags that `chat`, `run` and `room` share, and opening the conversation that they ask for."""

import argparse
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from unspool._utils import files
from unspool.api.model import Model
from unspool.chat.chat import Chat
from unspool.chat.room.room import Room
from unspool.chat.storage import saved
from unspool.chat.storage.store import Store, Summary
from unspool.cli import flags, terminal, tools
from unspool.cli.repl.loop import Repl
from unspool.errors import InputError
from unspool.retrieval.readers import read_documents


def configure(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group()
    source.add_argument(
        "-c", "--continue", dest="latest", action="store_true", help="Go on with the newest stored one."
    )
    source.add_argument("--resume", type=int, metavar="ID", help="Go on with a stored one; `unspool chats` lists them.")
    source.add_argument("--load", metavar="FILE", help="Go on from a saved or exported file.")
    parser.add_argument("--no-save", action="store_true", help="Store nothing.")
    parser.add_argument(
        "--recall", action=argparse.BooleanOptionalAction, help="Bring back turns that left the window. Default: on."
    )
    parser.add_argument(
        "--summarize", action=argparse.BooleanOptionalAction, help="Keep a summary of what has left the window."
    )
    parser.add_argument("--speed", action="store_true", help="Show tokens and speed after each reply.")
    parser.add_argument("--no-markdown", action="store_true", help="Show replies as the model writes them.")
    flags.add_retrieval(parser)
    parser.add_argument("--template-options", metavar="JSON", help='For the template, like {"enable_thinking": false}.')


def resumes(arguments: argparse.Namespace) -> bool:
    """Whether the flags name a stored conversation."""
    return arguments.latest or arguments.resume is not None


def _stored(arguments: argparse.Namespace, store: Store, kind: str) -> Summary | None:
    if arguments.resume is not None:
        return store.summary(arguments.resume)
    if not arguments.latest:
        return None
    newest = store.summaries(kind, 1)
    if not newest:
        raise InputError(f"There is no stored {kind} to continue. Start one without --continue.")
    return newest[0]


@contextmanager
def opened(
    arguments: argparse.Namespace, kind: str, start: Callable[[Model, dict[str, Any]], Chat | Room], **options: Any
) -> Iterator[Repl]:
    options |= flags.request(arguments) | flags.collections(arguments.collection, arguments.reranker)
    if arguments.template_options:
        options["template_options"] = files.parse_json(arguments.template_options, "--template-options")
    resuming = resumes(arguments)
    has_recall = resuming or (arguments.load and saved.read(arguments.load).settings.get("recall"))
    if arguments.recall is not None or not has_recall:
        options["recall"] = arguments.recall is not False
    options |= {key: value for key in ("summarize", "embedder") if (value := getattr(arguments, key)) is not None}
    documents: list[Any] = read_documents(map(Path, arguments.document))  # before the model loads
    with ExitStack() as stack:
        store = stack.enter_context(Store()) if resuming or not arguments.no_save else None
        summary = _stored(arguments, store, kind) if store else None
        given = stack.enter_context(tools.opened(arguments))
        if given.sources and summary and summary.kind == "room":
            raise InputError("That is a room, which has no tools. Leave out --mcp and --tools.")
        options |= {"tools": given.sources} if given.sources else {}
        model = stack.enter_context(flags.load(arguments, summary.model if summary else None))
        if store and summary:
            conversation = model.resume(store, summary.id, keep_storing=not arguments.no_save, **options)
        elif arguments.load:
            reopen = model.load_room if kind == "room" else model.load_chat
            conversation = reopen(arguments.load, store=store, **options)
        else:
            conversation = start(model, {**options, "store": store})
        for document in documents:
            conversation.attach_document(document)
        repl = Repl(model, conversation, None if arguments.no_save else store, flags.settings(arguments))
        repl.shows_speed, repl.shows_markdown, repl.tools = arguments.speed, not arguments.no_markdown, given
        if isinstance(conversation, Chat) and conversation.tools and not given.sources:
            terminal.note("Warning: this chat's tools cannot run. Give --mcp or --tools again.")
        stack.callback(lambda: repl.model.close())
        stack.callback(lambda: repl.conversation.checkpoint())
        yield repl
