"""`unspool room`."""

import argparse
from typing import Any

from unspool.api.model import Model
from unspool.chat.room.cast import read_cast
from unspool.chat.room.order import ORDERS
from unspool.chat.room.room import Room
from unspool.cli import flags
from unspool.cli.repl import opening
from unspool.errors import InputError, OptionError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [CAST ...] [options]"
    parser.add_argument("cast", nargs="*", metavar="CAST", help="A TOML cast, or Character Cards as JSON or PNG.")
    parser.add_argument("--order", choices=list(ORDERS), help="Who speaks next. Default: the cast's rule, or random.")
    parser.add_argument("--user", metavar="NAME", help="Your name in the room.")
    parser.add_argument(
        "--turns", type=int, metavar="N", help="Let the characters speak N lines by themselves, and end."
    )
    opening.configure(parser)
    flags.add_model(parser)
    flags.add_request(parser)


def run(arguments: argparse.Namespace) -> int:
    casts = [read_cast(path) for path in arguments.cast]  # before the model loads
    if not casts and not (opening.resumes(arguments) or arguments.load):
        raise OptionError("A room needs a cast, such as examples/cast.toml, or --continue.")

    def start(model: Model, options: dict[str, Any]) -> Room:
        several = [character for cast, _ in casts for character in cast]
        return model.room(arguments.cast[0] if len(casts) == 1 else several, **options)

    own = {key: getattr(arguments, key) for key in ("order", "user") if getattr(arguments, key)}
    with opening.opened(arguments, "room", start, **own) as repl:
        if arguments.turns is not None and not isinstance(repl.conversation, Room):
            raise InputError(f"--turns is for rooms. Go on with that chat by: unspool chat --resume {arguments.resume}")
        return repl.run(arguments.turns)
