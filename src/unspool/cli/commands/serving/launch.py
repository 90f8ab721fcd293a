"""`unspool launch`: a coding agent, pointed at this user's server, or at one that lasts as long as the agent."""

import argparse
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from unspool import cli
from unspool._utils import files
from unspool.api.setups import Profile
from unspool.backends.llamacpp.header import read_header
from unspool.cli import flags, replies, terminal
from unspool.cli.commands.serving import serve
from unspool.cli.commands.serving.agents import AGENTS, Endpoint
from unspool.cli.relay import client
from unspool.config.settings import Settings
from unspool.errors import InputError, ModelError, OptionError
from unspool.hub import names, resolve

if TYPE_CHECKING:
    from unspool.cli.relay.host import Visit

_CONTEXT = 65536
_DISK_CACHE = 8  # GiB
_POLL_INTERVAL = 1.0  # seconds
_LAST_WAIT = 10.0  # seconds that an agent gets to end


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s AGENT [-m MODEL] [options] [-- THE AGENT'S OWN ARGUMENTS]"
    parser.add_argument("agent", type=str.lower, choices=AGENTS, metavar="AGENT", help=f"One of {', '.join(AGENTS)}.")
    parser.add_argument("--anyway", action="store_true", help="Start even with a model that does not suit the agent.")
    parser.add_argument(
        "--log", choices=("text", "json"), help="Start a server that logs each request to standard error."
    )
    parser.set_defaults(own=[])
    flags.add_model(parser)
    flags.add_request(parser)


def run(arguments: argparse.Namespace) -> int:
    name, agent = arguments.agent, AGENTS[arguments.agent]
    if (program := shutil.which(name)) is None:
        raise InputError(f"{name} is not installed, or not on the PATH. To install it: {agent.install}")
    with ExitStack() as stack:
        server, (endpoint, calls_tools) = _running_server(arguments, stack) or _new_server(arguments, stack)
        if (problem := _problem(name, endpoint, calls_tools)) and not arguments.anyway:
            raise ModelError(f"{problem} To try it as it is, add --anyway.")
        terminal.note(f"Starting {name} with {endpoint.model}, and a context of {endpoint.context:,} tokens.")
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        words, environment = agent.invocation(endpoint, arguments.own, scratch)
        with _agent([program, *words], os.environ | environment | _past_proxies(endpoint.address)) as child:
            status = _wait(child, server)
    return status if status >= 0 else 128 - status


def _problem(name: str, endpoint: Endpoint, calls_tools: bool) -> str | None:
    agent = AGENTS[name]
    if agent.calls_tools and not calls_tools:
        return (
            f"{name} works by calling tools, and the chat template of {endpoint.model} has none. Choose a model that "
            "was trained to call them, with -m; `unspool models` suggests some."
        )
    if endpoint.context < agent.least_context:
        return (
            f"{name} needs a context of {agent.least_context:,} tokens, and {endpoint.model} has {endpoint.context:,}. "
            f"Add --context {agent.least_context} if the model was trained for that much, or choose another with -m."
        )
    return None


_Found = tuple[client.Server, tuple[Endpoint, bool]]


def _running_server(arguments: argparse.Namespace, stack: ExitStack) -> _Found | None:
    """One that has the model, with the settings that were typed. Any other flag needs a server of its own."""
    if flags.request(arguments) or arguments.plugin or arguments.log:
        return None
    source = arguments.model or os.environ.get("UNSPOOL_MODEL")
    return _first_with(source and str(names.parse(source)), flags.settings(arguments), None, stack)


def _first_with(name: str | None, settings: Mapping[str, Any], address: str | None, stack: ExitStack) -> _Found | None:
    for server in stack.enter_context(closing(client.servers())):
        with suppress(client.ServerGone):
            if found := server.ask(_offer, name, settings, address):
                return server, found
    return None


def _offer(
    visit: "Visit", name: str | None, settings: Mapping[str, Any], address: str | None
) -> tuple[Endpoint, bool] | None:
    host = visit.host
    if address not in (None, host.address) or not (found := visit.lender.described(name, settings)):
        return None
    name, info, sees_images = found
    endpoint = Endpoint(host.address, host.key or "none", name, info.context, sees_images)
    return endpoint, "fallback" not in info.tool_format


def _new_server(arguments: argparse.Namespace, stack: ExitStack) -> _Found:
    words = ["serve", "--port", "0", "--no-save", "--api-key", _key(), "--log", arguments.log or "none"]
    own = cli.parse(words)
    vars(own).update({name: value for name, value in vars(arguments).items() if value is not None})
    own.model = [arguments.model or os.environ.get("UNSPOOL_MODEL") or names.DEFAULT_MODEL]
    own.embedder, own.disk_cache = ["none"], own.disk_cache or [str(_DISK_CACHE)]
    running = None
    if (trained := _trained_context(own.model[0], flags.settings(own))) and trained > _CONTEXT // 2:
        larger = argparse.Namespace(**vars(own) | {"context": [str(min(trained, _CONTEXT))]})
        with suppress(OptionError):  # it does not fit in memory, as the default does
            running = stack.enter_context(serve.started(larger))
    running = running or stack.enter_context(serve.started(own))
    if (found := _first_with(None, {}, running.address, stack)) is None:
        raise InputError("The server cannot be reached. Check that UNSPOOL_HOME can be written.")
    stack.push(lambda kind, *_: None if kind else _wait_for_others(found[0]))
    return found


def _trained_context(source: str, options: Mapping[str, Any]) -> int | None:
    """None if the context is not ours to choose. The model is fetched if need be."""
    name = names.parse(source)
    settings = Settings(**Profile.named(name, options).settings)
    if settings.context or settings.cache_tokens or settings.backend != "llama.cpp":
        return None
    return read_header(resolve.gguf_for(name).path).number("context_length")


def _key() -> str:
    """The same each time, since what is cached on disk serves only the key that it came from."""
    path = files.home() / "launch.key"
    if not path.is_file() or not path.stat().st_size:
        with files.atomic(path) as scratch:
            scratch.touch(0o600)
            scratch.write_text(secrets.token_hex())
    return path.read_text().strip()


def _past_proxies(address: str) -> dict[str, str]:
    host = address.removeprefix("http://").rpartition(":")[0].strip("[]")
    listed = ",".join(filter(None, [os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), host]))
    return dict.fromkeys(("no_proxy", "NO_PROXY"), "*" if listed.startswith("*,") else listed)


@contextmanager
def _agent(command: list[str], environment: Mapping[str, str]) -> Iterator["subprocess.Popen[bytes]"]:
    """Ctrl-C is the agent's. If the server ends first, so does the agent, since anyone may then take that port."""
    usual = signal.signal(signal.SIGINT, lambda *_: None)  # the agent would inherit SIG_IGN
    try:
        with subprocess.Popen(command, env=environment) as child:
            try:
                yield child
            finally:
                child.terminate()
                with suppress(subprocess.TimeoutExpired):
                    child.wait(_LAST_WAIT)
                child.kill()
    finally:
        signal.signal(signal.SIGINT, usual)


def _wait(child: "subprocess.Popen[bytes]", server: client.Server) -> int:
    """Meanwhile a prefill that lasts from one look to the next is shown."""
    last = shown = None
    try:
        while True:
            with suppress(subprocess.TimeoutExpired):
                return child.wait(_POLL_INTERVAL)
            progress = server.ask(_progress)
            if (wanted := last and progress) != shown:
                _show(wanted, shown)
            last, shown = progress, wanted
    finally:
        if shown:
            _show(None, shown)


def _progress(visit: "Visit") -> tuple[int, int] | None:
    running = [reply for admission in visit.host.service.admissions.copy() for reply in admission.replies]
    return max(filter(None, (reply.progress for reply in running)), key=lambda one: one[1] - one[0], default=None)


def _show(progress: tuple[int, int] | None, before: tuple[int, int] | None) -> None:
    """The agent draws on the screen, so a terminal gets it as its title, which is put back afterwards."""
    line = progress and replies.prefill_line(*progress)
    if terminal.is_screen(sys.stderr):
        codes = "\x1b[22;2t" * (not before) + (f"\x1b]2;{line}\a" if line else "\x1b]2;\a\x1b[23;2t")
        print(codes, end="", file=sys.stderr, flush=True)
    elif line:
        terminal.note(line)


def _wait_for_others(server: client.Server) -> None:
    if server.ask(_has_others):
        terminal.note("Another agent or chat of yours uses this server, so it stays until that ends. Ctrl-C stops it.")
        while server.ask(_has_others):
            time.sleep(_POLL_INTERVAL)


def _has_others(visit: "Visit") -> bool:
    return any(other.lender.has_lent for other in visit.host.visits - {visit})
