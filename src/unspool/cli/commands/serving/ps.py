"""`unspool ps`."""

import argparse
import math
import time
from typing import TYPE_CHECKING

from unspool.cli import terminal
from unspool.cli.relay import client
from unspool.hub.choosing import in_words

if TYPE_CHECKING:
    from unspool.cli.relay.host import Visit

NO_SERVER = "No server of yours is running. Start one with: unspool serve"


def configure(parser: argparse.ArgumentParser) -> None:
    """It has no flags."""


def run(arguments: argparse.Namespace) -> None:
    found = [server.ask(_loaded) for server in client.servers()]
    if rows := [(*row, address) for address, rows in found for row in rows]:
        terminal.table([("NAME", "SIZE", "PROCESSOR", "CONTEXT", "IN USE", "UNTIL", "SERVER"), *rows])
    for address in (address for address, rows in found if not rows):
        terminal.note(f"The server at {address} has no model loaded.")
    if not found:
        terminal.note(NO_SERVER)


def _loaded(visit: "Visit") -> tuple[str, list[tuple[object, ...]]]:
    rows: list[tuple[object, ...]] = []
    for served in visit.host.service.catalog.pool.models:
        if (model := served.loaded) is not None:
            size = in_words(served.size)
            share = min(1, served.footprint.gpu / max(1, served.size))
            context = getattr(model, "context", None) or getattr(model, "max_tokens", "")
            left = served.keep_alive - (0 if served.num_users else time.time() - served.last_used)
            until = f"{math.ceil(left / 60)} min from now" if math.isfinite(left) else "forever"
            rows.append((served.name, size, f"{share:.0%} GPU" if share else "CPU", context, served.num_users, until))
    return visit.host.address, rows
