"""The job that evaluates a prompt ahead of need, while nothing else runs."""

import threading

from unspool.backends.base import Logits
from unspool.engine.kv_cache.manager import CacheScope
from unspool.engine.sequence import Job, Sequence
from unspool.engine.window import Window


class PrefillJob(Job):
    idle = True
    retain = True

    def __init__(self, tokens: list[int], window: Window, owner: CacheScope) -> None:
        self.done = threading.Event()
        self.sequences = [Sequence(tokens.copy(), window, owner)]
        self.sequences[0].job = self

    def advance(self, sequence: Sequence, logits: Logits) -> None:
        self.sequences = []

    def finish(self, error: BaseException | None) -> None:
        self.done.set()  # a failure will come again for the real request, which has a reader
