"""Serving an application on a socket, from a thread of its own, so that it answers while models load."""

import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from starlette.types import ASGIApp

from unspool.errors import InputError

_GRACE = 120  # seconds that replies get to finish at shutdown


def listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=1024
        )
    except (OSError, OverflowError) as error:
        raise InputError(f"Cannot listen on {host}, port {port}: {error}. Choose another --port or --host.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


@contextmanager
def serving(app: ASGIApp, listener: socket.socket) -> Iterator[threading.Event]:
    """Yields what is set if the server ends by itself. Leaving waits for replies, unless it is interrupted."""
    config = uvicorn.Config(
        app,
        log_level="warning",
        timeout_graceful_shutdown=_GRACE,
        proxy_headers=False,
        ws="none",
        http="h11",  # named, like the loop, so that what else is installed does not change the limits
        loop="asyncio",
    )
    server, ended = uvicorn.Server(config), threading.Event()

    def run() -> None:
        try:
            server.run([listener])
        finally:
            ended.set()

    threading.Thread(target=run, name="unspool-http", daemon=True).start()
    try:
        yield ended
    finally:
        server.should_exit = True
        try:
            ended.wait()
        finally:
            server.force_exit = True
