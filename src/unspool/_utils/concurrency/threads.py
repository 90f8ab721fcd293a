"""Threads with a deep stack, and short-lived daemon threads that their owner and the program's exit wait for."""

import atexit
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from unspool._utils.concurrency import caller

T = TypeVar("T")

DEEP_STACK = 2**27
"""Bytes, for native code that recurses. Only what is used takes memory."""

_running: dict[threading.Thread, object] = {}
_sizing = threading.Lock()  # the stack size is one setting for the whole process


def start_with_deep_stack(thread: threading.Thread) -> None:
    with _sizing:
        usual = threading.stack_size(DEEP_STACK)
        try:
            thread.start()
        finally:
            threading.stack_size(usual)


def fulfil(future: Future[T], function: Callable[[], T]) -> None:
    """Give `future` what the function returns or raises."""
    try:
        future.set_result(function())
    except BaseException as error:
        future.set_exception(error)


def call_with_deep_stack(function: Callable[[], T]) -> T:
    result: Future[T] = Future()
    start_with_deep_stack(threading.Thread(target=fulfil, args=(result, function), name="unspool-deep"))
    return result.result()


def start(owner: object, name: str, function: Callable[[], None]) -> None:
    starter = caller.current.get()

    def run() -> None:
        caller.current.set(starter)  # so that its warnings reach the same terminal
        try:
            function()
        finally:
            del _running[thread]

    thread = threading.Thread(target=run, name=name, daemon=True)
    _running[thread] = owner
    thread.start()


@atexit.register
def join(owner: object = None, timeout: float | None = None) -> None:
    """Wait for one owner's threads, or for all."""
    for thread, its_owner in _running.copy().items():
        if owner in (None, its_owner) and thread.is_alive() and thread is not threading.current_thread():
            thread.join(timeout)
