"""`unspool chat`."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from unspool.chat.chat import Chat
from unspool.chat.message import parse_images
from unspool.cli import flags, tools
from unspool.cli.repl import opening
from unspool.cli.repl.loop import Repl
from unspool.errors import InputError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options]"
    parser.add_argument("-s", "--system", metavar="TEXT", help="The system prompt.")
    parser.add_argument("--image", action="append", metavar="FILE", help="A picture to go with the first message.")
    opening.configure(parser)
    tools.configure(parser)
    flags.add_model(parser)
    flags.add_request(parser)


@contextmanager
def opened(arguments: argparse.Namespace) -> Iterator[Repl]:
    """With the system prompt and the pictures of the flags. --resume may name a room."""
    images = parse_images(map(Path, arguments.image or ()))
    with opening.opened(arguments, "chat", lambda model, options: model.chat(arguments.system, **options)) as repl:
        if isinstance(repl.conversation, Chat):
            repl.images = list(images)
            if arguments.system is not None:  # a stored or loaded chat has its own
                repl.conversation.system = arguments.system
        elif arguments.system is not None or images:
            raise InputError("That is a room, which has no system prompt or pictures. Leave out --system and --image.")
        yield repl


def run(arguments: argparse.Namespace) -> int:
    with opened(arguments) as repl:
        return repl.run()
