"""`unspool serve`."""

import argparse
import os
import socket
import warnings
from contextlib import ExitStack
from pathlib import Path

from unspool._utils import extras
from unspool.chat.memory.embedders import EmbedderChoice
from unspool.chat.storage.store import Store
from unspool.cli import flags, terminal
from unspool.errors import InputError, OptionError, RelaxedSchemaWarning
from unspool.sampling import Sampler
from unspool.server.presets import BUILT_IN

_GRACE = 120  # seconds that replies get to finish at shutdown


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options]"
    parser.add_argument("--host", default="127.0.0.1", help="The address to listen on. Default: this machine only.")
    parser.add_argument("--port", type=int, default=8000, help="0 takes a free one. Default: 8000.")
    parser.add_argument(
        "--api-key",
        action="append",
        metavar="KEY",
        help="What clients must send. May be repeated: each key has its own cache and stored chats. "
        "Default: UNSPOOL_API_KEY, and those in UNSPOOL_API_KEYS.",
    )
    parser.add_argument("--no-api-key", action="store_true", help="Let anyone who can reach --host in, without a key.")
    parser.add_argument(
        "--allow-host", action="append", default=[], metavar="NAME", help="A name that clients use for it."
    )
    parser.add_argument(
        "--allow-origin", action="append", default=[], metavar="URL", help="A site whose pages may call it."
    )
    parser.add_argument(
        "--presets",
        action="append",
        default=[],
        metavar="PATH",
        help="A preset that requests may name, or a folder of them.",
    )
    parser.add_argument(
        "--queue", type=int, default=128, metavar="N", help="Replies that may wait before 429. Default: 128."
    )
    parser.add_argument(
        "--no-save", action="store_true", help="Keep the page's chats in memory, and hide the stored ones."
    )
    flags.add_embedder(parser)
    flags.add_model(parser)
    flags.add_request(parser)


def _presets(places: list[str]) -> dict[str, Sampler]:
    paths = [
        path for place in map(Path, places) for path in (sorted(place.glob("*.toml")) if place.is_dir() else [place])
    ]
    return {**BUILT_IN, **{path.stem: Sampler.load(path) for path in paths}}


def _keys(given: list[str]) -> list[str]:
    listed = os.environ.get("UNSPOOL_API_KEYS", "").replace(",", " ").split()
    return list(filter(None, given)) or list(filter(None, [os.environ.get("UNSPOOL_API_KEY"), *listed]))


def _listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=1024
        )
    except (OSError, OverflowError) as error:
        raise InputError(f"Cannot listen on {host}, port {port}: {error}. Choose another --port or --host.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def run(arguments: argparse.Namespace) -> None:
    extras.require("server", "unspool serve")
    import uvicorn

    from unspool.server.access import is_loopback
    from unspool.server.app import create_app

    keys, host = _keys(arguments.api_key or []), arguments.host
    if not keys and not is_loopback(host) and not arguments.no_api_key:
        raise OptionError(
            f"Others could reach {host or 'every address'}, and read your stored chats. "
            "Set --api-key or UNSPOOL_API_KEY, "
            "or waive it with --no-api-key."
        )
    warnings.simplefilter("ignore", RelaxedSchemaWarning)  # the client is told, in a header
    defaults = flags.request(arguments)
    named = _presets([*arguments.presets, *(arguments.preset or ())])
    with ExitStack() as stack:
        listener = stack.enter_context(_listen(host, arguments.port))
        store = None if arguments.no_save else stack.enter_context(Store())
        model = stack.enter_context(flags.load(arguments, **defaults))
        origins = [origin.rstrip("/") for origin in arguments.allow_origin]
        hosts = [*arguments.allow_host, host, socket.gethostname()]
        embedder = arguments.embedder or "default"
        EmbedderChoice(embedder, model.info.threads).check()
        app = create_app(
            model,
            store=store,
            presets=named,
            api_key=keys,
            hosts=hosts,
            origins=origins,
            queue=max(0, arguments.queue),
            embedder=embedder,
        )
        address = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        terminal.note(f"Serving {model.name}. The page is at {address} and the API at {address}/v1")
        config = uvicorn.Config(
            app, log_level="warning", timeout_graceful_shutdown=_GRACE, ws="none", proxy_headers=False
        )
        uvicorn.Server(config).run([listener])
