"""`unspool serve`."""

import argparse
import logging
import os
import socket
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

from unspool._utils import extras
from unspool.chat.storage.store import Store
from unspool.cli import flags, terminal, tools
from unspool.errors import OptionError, RelaxedSchemaWarning
from unspool.sampling import Sampler
from unspool.sampling.presets import formats
from unspool.server.generation.presets import BUILT_IN

if TYPE_CHECKING:
    from unspool.server.models.catalog import Sources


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
    parser.add_argument(
        "--no-api-key",
        action="store_true",
        help="Let anyone who can reach --host in, without a key. Each browser then has its own chats in the page.",
    )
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
    parser.add_argument(
        "--embedder",
        action="append",
        metavar="NAME",
        help='A model for the embedding routes and recall: a name, "default", "multilingual" or "none". '
        "May be repeated. Default: UNSPOOL_EMBEDDER.",
    )
    parser.add_argument(
        "--reranker", action="append", default=[], metavar="NAME", help='A model for /v1/rerank, or "default".'
    )
    parser.add_argument(
        "--memory", type=float, metavar="GIB", help="For all loaded models together. Default: 80%% of what is free."
    )
    parser.add_argument(
        "--log", choices=("text", "json", "none"), default="text", help="The form of each request's log line."
    )
    parser.add_argument(
        "--ray", metavar="ADDRESS", help='Run the models on this Ray cluster; "auto" finds a local one.'
    )
    parser.add_argument("--replicas", type=int, metavar="N", help="With --ray, how many. Default: 1.")
    parser.add_argument(
        "--collection", action="append", metavar="NAME", help="A collection that the page may ask. May be repeated."
    )
    parser.add_argument("--allow-fetch", action="store_true", help="Let the page download models.")
    tools.configure(parser)
    flags.add_model(parser, several=True)
    flags.add_request(parser)


def _presets(places: list[str]) -> dict[str, Sampler]:
    return {**BUILT_IN, **{name: Sampler(*stages) for name, stages in formats.find(places).items()}}


def _keys(given: list[str]) -> list[str]:
    listed = os.environ.get("UNSPOOL_API_KEYS", "").replace(",", " ").split()
    return list(filter(None, given)) or list(filter(None, [os.environ.get("UNSPOOL_API_KEY"), *listed]))


def _sources(arguments: argparse.Namespace) -> "Sources":
    from unspool.server.models.catalog import Sources

    embedders = arguments.embedder or list(filter(None, [os.environ.get("UNSPOOL_EMBEDDER", "").strip()]))
    named = [one for one in embedders if one.lower() != "none"]
    if arguments.memory is not None and not arguments.memory > 0:
        raise OptionError(f"--memory is {arguments.memory:g}. Give a number of GiB above 0.")
    return Sources(
        arguments.model or list(filter(None, [os.environ.get("UNSPOOL_MODEL")])),
        named,
        arguments.reranker,
        flags.settings(arguments),
        flags.request(arguments),
        arguments.memory and arguments.memory * 2**30,
        may_use_kept_embedder=not embedders,
    )


class Running(NamedTuple):
    """A server that has loaded its first model."""

    address: str
    names: str
    ended: threading.Event


def run(arguments: argparse.Namespace) -> None:
    with started(arguments) as (address, names, ended):
        terminal.note(f"Serving {names}. The page is at {address} and the API at {address}/v1")
        while not ended.wait(0.5):  # Windows delivers no Ctrl-C during a wait
            pass


@contextmanager
def started(arguments: argparse.Namespace) -> Iterator[Running]:
    extras.require("server", "Serving a model")
    from unspool.server.http import listening
    from unspool.server.http.access import is_loopback
    from unspool.server.http.request_log import log_to_stderr

    keys, host = _keys(arguments.api_key or []), arguments.host
    if not keys and not is_loopback(host) and not arguments.no_api_key:
        raise OptionError(
            f"Others could reach {host or 'every address'}, and use your models. "
            "Set --api-key or UNSPOOL_API_KEY, or waive it with --no-api-key."
        )
    if arguments.replicas is not None and (arguments.replicas < 1 or not arguments.ray):
        raise OptionError("--replicas takes a number above 0, and needs --ray ADDRESS.")
    is_shared = bool(arguments.no_api_key or arguments.allow_host)
    if tools.wanted(arguments) or arguments.collection or arguments.allow_fetch:
        for_page = "--mcp, --tools, --collection and --allow-fetch are for the page"
        if arguments.ray:
            raise OptionError(f"{for_page}, which a server with --ray does not have. Leave them out.")
        if is_shared and not keys:
            raise OptionError(f"{for_page}, which others could reach. Set --api-key or UNSPOOL_API_KEY.")
    warnings.simplefilter("ignore", RelaxedSchemaWarning)  # the client is told, in a header
    log_to_stderr(arguments.log)
    if arguments.log == "text":  # such as where each model's layers are
        logger = logging.getLogger("unspool")
        logger.handlers = [logging.StreamHandler()]
        logger.setLevel(logging.INFO)
    sources, presets = _sources(arguments), _presets([*arguments.presets, *(arguments.preset or ())])
    common: dict[str, Any] = {"presets": presets, "api_key": keys, "queue": max(0, arguments.queue)}
    hosts = [*arguments.allow_host, host, socket.gethostname()]
    origins = [origin.rstrip("/") for origin in arguments.allow_origin]
    with ExitStack() as stack:
        listener = stack.enter_context(listening.listen(host, arguments.port))
        port = listener.getsockname()[1]
        if arguments.ray:
            extras.require("ray_serve", "serve --ray")
            from unspool.server.cluster.deployment import deployed
            from unspool.server.cluster.gateway import create_gateway
            from unspool.server.http.accounts import accounts_by_key

            name = f"unspool-{socket.gethostname()}-{port}"
            handles = stack.enter_context(deployed(arguments.ray, arguments.replicas or 1, name, sources, common))
            gateway = create_gateway(handles, accounts_by_key(keys), hosts, origins)
            ended, served = stack.enter_context(listening.serving(gateway, listener)), f"{len(handles)} replicas"
        else:
            from unspool.cli.relay.host import Host, hosting
            from unspool.server.app import create_app
            from unspool.server.models.catalog import Catalog

            # These are for the page. No route of the API sees them.
            common |= flags.collections(arguments.collection)
            given = stack.enter_context(tools.opened(arguments))
            common |= {"tools": given.sources, "allowed_tools": given.allowed, "may_fetch": arguments.allow_fetch}
            store = None if arguments.no_save else stack.enter_context(Store())
            catalog = stack.enter_context(closing(Catalog(sources)))
            app = create_app(catalog, store=store, hosts=hosts, origins=origins, is_shared=is_shared, **common)
            if store and is_shared and not keys and store.summaries(limit=1):
                terminal.note("Others may reach this server, so the page does not show the terminal's chats.")
            ended = stack.enter_context(listening.serving(app, listener))
            bound = listener.getsockname()[0]
            own = _address({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(bound, bound), port)
            stack.enter_context(hosting(Host(app.state.service, own, keys[0] if keys else None)))
            catalog.start()
            served = ", ".join(one.name for one in catalog.pool.models if one.is_named and not one.has_failed)
        yield Running(_address(host, port), served, ended)


def _address(host: str, port: int) -> str:
    return f"http://{f'[{host}]' if ':' in host else host}:{port}"
