"""Short-lived daemon threads that are still waited for, by their owner and when the program exits."""

import atexit
import threading
from collections.abc import Callable

_running: dict[threading.Thread, object] = {}


def start(owner: object, name: str, function: Callable[[], None]) -> None:
    def run() -> None:
        try:
            function()
        finally:
            del _running[thread]

    thread = threading.Thread(target=run, name=name, daemon=True)
    _running[thread] = owner
    thread.start()


@atexit.register
def join(owner: object = None) -> None:
    """Wait for one owner's threads, or for all."""
    for thread, its_owner in _running.copy().items():
        if owner in (None, its_owner) and thread.is_alive() and thread is not threading.current_thread():
            thread.join()
