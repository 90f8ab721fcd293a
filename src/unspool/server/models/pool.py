"""The served models. They load on demand, and the least recently used idle ones unload to stay within a budget."""

import itertools
import math
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal

from unspool._utils.concurrency import threads
from unspool._utils.concurrency.futures import result_of
from unspool.api.model import Model
from unspool.api.setups import Profile
from unspool.backends.llamacpp.trials import fingerprint
from unspool.backends.sizing import Footprint, Needs
from unspool.backends.watched import WatchedFiles
from unspool.embedding.models import Embedder, Reranker
from unspool.errors import UnspoolError
from unspool.hub.gguf_names import parts_of
from unspool.hub.setups import Setup
from unspool.server.http import limits
from unspool.server.http.errors import APIError
from unspool.server.http.request_log import LOG

Kind = Literal["model", "embedder", "reranker"]
Loaded = Model | Embedder | Reranker


@dataclass(eq=False)
class ServedModel:
    """A model that the server offers, loaded or not."""

    name: str
    kind: Kind
    path: Path | None
    """None if it could not be found."""
    open: Callable[[], Loaded] | None
    """None for one that is always loaded."""
    is_named: bool = True
    """Whether the server was started with it, and has not merely found it on this machine."""
    is_listed: bool = True
    """False for one that only holds the engine of set-ups."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Those of `load` that it is opened with."""
    base: "ServedModel | None" = None
    """For a set-up, the model that is loaded in its place. All the fields from `measure` on are then that one's."""
    profile: Profile | None = None
    aliases: frozenset[str] = frozenset()
    has_projector: bool = False
    measure: Callable[[], Needs] | None = None
    """Tells what loading it will take. Without it, that is the size of its weights."""
    is_pinned: bool = False
    """Whether it stays loaded, whatever else needs room."""
    loaded: Loaded | None = None
    size: int = 0
    """Bytes of its files and its KV cache, once it has been loaded."""
    footprint: Footprint = field(default_factory=Footprint)
    files: WatchedFiles = field(default_factory=WatchedFiles, repr=False)
    """Those that it was loaded from."""
    is_stale: bool = False
    """Whether one of those has been written to."""
    failed_on: str | None = None
    """The state of its weights' files at its last load, if that failed."""
    is_loading: bool = False
    has_room: bool = False
    """Whether its footprint counts against the budget: from just before it loads, until it is unloaded."""
    leases: set[int] = field(default_factory=set)
    """The numbers of the requests that are using it."""
    num_users: int = 0
    """Those, and the requests that wait for it."""
    num_in_flight: int = 0
    """Sequences."""
    last_used: float = 0
    keep_alive: float = math.inf
    """Seconds that it stays loaded while it is idle."""
    timer: threading.Timer | None = field(default=None, repr=False)
    _view: tuple[Model, Model] | None = field(default=None, repr=False)

    @property
    def shared(self) -> "ServedModel":
        """The one that holds its engine."""
        return self.base or self

    @property
    def setup(self) -> Setup | None:
        return self.profile.setup if self.profile else None

    def viewed(self, loaded: Loaded) -> Loaded:
        """A set-up as a model of its own, which is the same object while its base stays loaded."""
        if self.profile is None or not isinstance(loaded, Model):
            return loaded
        if self._view is None or self._view[0] is not loaded:
            self._view = loaded, loaded.view(self.profile)
        return self._view[1]

    @property
    def has_failed(self) -> bool:
        """Whether its last load did. That holds until its files change, as when a copy over them ends."""
        return self.shared.failed_on is not None and self.shared.failed_on == _state_of(self.path)

    @property
    def may_unload(self) -> bool:
        return self.open is not None and not self.is_pinned


def weight_files(path: Path | None) -> list[Path]:
    if path is None:
        return []
    files = path.glob("*.safetensors") if path.is_dir() else map(path.with_name, parts_of(path.name))
    return [file for file in files if file.exists()]


def weight_bytes(path: Path | None) -> int:
    return sum(file.stat().st_size for file in weight_files(path))


def _state_of(path: Path | None) -> str:
    try:
        return fingerprint(*weight_files(path))
    except OSError:
        return ""


class ModelPool:
    """Safe from any thread. A model that has a user is never unloaded.

    Requests are numbered as they come. While a model waits for room, later requests go ahead of it for as long as
    earlier ones keep it waiting anyway. After that, those that would be in its way wait until it has loaded.
    """

    def __init__(
        self,
        models: Iterable[ServedModel] = (),
        budget: float = math.inf,
        ram: float = math.inf,
        free_gpu_memory: Callable[[], float] = lambda: math.inf,
    ) -> None:
        """`budget` bounds the models' memory of every kind together, and `ram` their weights and caches in RAM."""
        self.models = list(models)
        self._budget = Footprint(budget, ram, math.inf)
        self._free_gpu_memory = free_gpu_memory
        self._most_gpu_memory = 0.0
        self._numbers = itertools.count()
        self._waiting: dict[int, tuple[ServedModel, Future[Loaded]]] = {}
        self._needing_room: dict[ServedModel, int] = {}  # with the number of the first request for each
        self._closing: list[threading.Event] = []
        self._changed = threading.Condition()
        self._one_load = threading.Lock()
        self._is_closed = False

    @asynccontextmanager
    async def leased(self, wanted: ServedModel, keep_alive: float | None = None) -> AsyncIterator[Any]:
        """The loaded model, which stays so until the block ends."""
        served, granted = wanted.shared, Future[Loaded]()
        with self._changed:
            number = next(self._numbers)
            self._waiting[number], served.num_users = (served, granted), served.num_users + 1
            self._unload_if_stale(served)
            self._go_on()
        try:
            yield wanted.viewed(granted.result() if granted.done() else await result_of(granted))
        finally:
            with self._changed:
                self._waiting.pop(number, None)
                served.leases.discard(number)
                served.num_users, served.last_used = served.num_users - 1, time.time()
                served.keep_alive = served.keep_alive if keep_alive is None else keep_alive
                self._unload_if_stale(served)
                self._unload_if_expired(served)
                self._go_on()

    def loaded_models(self) -> list[Model]:
        """Those that write text. Without a lease, any may be closed meanwhile."""
        return [model for served in self.models if isinstance(model := served.loaded, Model)]

    def current(self, pinned: ServedModel) -> Loaded | None:
        """For use without a lease. None while it is being loaded again, since its file has changed."""
        with self._changed:
            self._unload_if_stale(pinned)
            if pinned.loaded is None and not pinned.has_failed:
                self._start_loading(pinned)
            return None if pinned.is_stale else pinned.loaded

    def preload(self, served: ServedModel) -> None:
        """On the caller's thread, before any request is served. Raises what keeps it from loading."""
        if served.shared.loaded is None:
            self._load(served.shared)

    def expire(self, served: ServedModel) -> None:
        """Unload it as soon as it is idle."""
        served = served.shared
        with self._changed:
            served.keep_alive = 0 if served.loaded else math.inf
            self._unload_if_expired(served)

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
        threads.join(self)
        with self._changed:
            for served in self.models:
                if served.loaded is not None and served.open is not None:
                    self._unload(served)
        threads.join(self)

    def _go_on(self) -> None:
        """After any change: grant the leases that can be, and start the loads that are wanted."""
        for number, (served, _) in list(self._waiting.items()):
            if served.loaded is None or served.is_stale:
                self._start_loading(served)
            elif not self._must_give_way(served, number):
                self._grant(number)
        self._changed.notify_all()

    def _grant(self, number: int) -> None:
        served, granted = self._waiting.pop(number)
        assert served.loaded is not None
        served.leases.add(number)
        granted.set_result(served.loaded)

    def _requests_for(self, served: ServedModel) -> list[int]:
        return [number for number, (wanted, _) in self._waiting.items() if wanted is served]

    def _start_loading(self, served: ServedModel) -> None:
        if not served.is_loading:
            served.is_loading = True
            threads.start(self, "unspool-load", partial(self._load_for_requests, served))

    def _load_for_requests(self, served: ServedModel) -> None:
        failure: Exception | None = None
        try:
            self._load(served)
        except UnspoolError as error:
            failure = APIError(f"{served.name} did not load. {error}", "model", 503, "model_not_loaded")
        except _NotWanted:
            pass
        except Exception as error:
            failure = error
        with self._changed:
            served.is_loading = False
            if failure is not None:
                for number in self._requests_for(served):
                    self._waiting.pop(number)[1].set_exception(failure)
            self._go_on()

    def _load(self, served: ServedModel) -> None:
        assert served.open is not None
        deadline = time.monotonic() + limits.ROOM_SECONDS
        with self._changed:
            while served.loaded is not None:  # it is stale, and its last users are ending
                self._wait(served, deadline)
        state = _state_of(served.path)
        try:
            needs = served.measure() if served.measure else _needs_of_weights(served.path)
            self._make_room(served, needs.footprint, deadline)
            with self._one_load:
                files = WatchedFiles(needs.files)
                size, loaded = sum(path.stat().st_size for path in needs.files), served.open()
        except BaseException as error:
            with self._changed:
                served.has_room = False
                served.failed_on = served.failed_on if isinstance(error, APIError | _NotWanted) else state
            raise
        with self._changed:
            served.loaded, served.files, served.size = loaded, files, size
            served.failed_on, served.last_used = None, time.time()
            for number in self._requests_for(served):
                self._grant(number)
            if isinstance(loaded, Model):
                served.size += loaded.info.cache_bytes
                served.footprint = loaded.info.footprint if loaded.info.footprint.total else served.footprint
                for idle in self._to_unload_for(served) or ():  # if it is larger than was foreseen
                    self._unload(idle)

    def _make_room(self, wanted: ServedModel, footprint: Footprint, deadline: float) -> None:
        free_gpu_memory = self._free_gpu_memory()
        with self._changed:
            # Other programs may have taken some of the GPU since the first load.
            ours = sum(one.footprint.gpu for one in self.models if one.loaded)
            self._most_gpu_memory = max(self._most_gpu_memory, free_gpu_memory)
            self._budget = self._budget._replace(gpu=min(self._most_gpu_memory, free_gpu_memory + ours))
            wanted.footprint = footprint
            number = self._needing_room[wanted] = min(self._requests_for(wanted), default=next(self._numbers))
            try:
                while (idle := self._to_unload_for(wanted)) is None or self._must_give_way(wanted, number):
                    self._wait(wanted, deadline)
                for one in idle:
                    self._unload(one)
                wanted.has_room = True
            finally:
                del self._needing_room[wanted]
            self._go_on()
            closing = self._closing.copy()
        for closed in closing:
            closed.wait()

    def _wait(self, wanted: ServedModel, deadline: float) -> None:
        if not wanted.is_pinned and not self._requests_for(wanted):
            raise _NotWanted
        if self._is_closed or not self._changed.wait(deadline - time.monotonic()):
            message = f"{wanted.name} does not fit in memory beside the models in use. Try again shortly."
            raise APIError(message, "model", 429, "server_busy")

    def _lacking(self, wanted: ServedModel, beside: Sequence[ServedModel]) -> list[int]:
        """The kinds of memory, as places in a footprint, that are short. One too large for a kind gets all of it."""
        others = [one for one in self.models if one is not wanted and (one in beside or _is_fixed(one))]
        return [
            kind
            for kind, (size, most) in enumerate(zip(wanted.footprint, self._budget, strict=True))
            if size
            and size + sum(one.footprint[kind] for one in others) > most
            and any(one.footprint[kind] and one.may_unload for one in others)
        ]

    def _to_unload_for(self, wanted: ServedModel) -> list[ServedModel] | None:
        """The idle models that must go, least recently used first. None if those in use leave too little room."""
        staying, going = [one for one in self.models if one.has_room and one is not wanted], []
        idle = sorted((one for one in staying if one.may_unload and not _is_busy(one)), key=lambda one: one.last_used)
        while kinds := self._lacking(wanted, staying):
            next_idle = next((one for one in idle if one in staying and any(one.footprint[k] for k in kinds)), None)
            if next_idle is None:
                return None
            staying.remove(next_idle)
            going.append(next_idle)
        return going

    def _must_give_way(self, served: ServedModel, number: int) -> bool:
        """Whether a request must wait for a model that was asked for earlier. The smallest that fit beside it go on."""
        for wanted, first in self._needing_room.items() if served.may_unload else ():
            if first < number and wanted is not served:
                busy = [one for one in self.models if _is_busy(one)]
                earlier = [one for one in busy if min(one.leases, default=number) < first]
                smaller = [one for one in busy if one.footprint.total <= served.footprint.total]
                if not self._lacking(wanted, earlier) and self._lacking(wanted, [*earlier, *smaller, served]):
                    return True
        return False

    def _unload(self, served: ServedModel) -> None:
        """Closing waits for the engine, so it has a thread of its own."""
        loaded, closed = served.loaded, threading.Event()
        served.files.close()
        served.loaded, served.files, served.keep_alive = None, WatchedFiles(), math.inf
        served.has_room = served.is_stale = False
        self._closing = [*(one for one in self._closing if not one.is_set()), closed]
        self._changed.notify_all()

        def close() -> None:
            try:
                if loaded is not None:
                    loaded.close()
            finally:
                closed.set()

        threads.start(self, "unspool-unload", close)

    def _unload_if_stale(self, served: ServedModel) -> None:
        if not served.is_stale and (path := served.files.changed()):
            served.is_stale = True
            message = f"{path} was changed on disk, so the model will be loaded again."
            LOG.warning({"model": served.name, "outcome": "file_changed", "message": message})
        if served.is_stale and not served.leases:
            self._unload(served)

    def _unload_if_expired(self, served: ServedModel) -> None:
        with self._changed:
            if served.timer is not None:
                served.timer.cancel()
            left = served.last_used + served.keep_alive - time.time()
            if served.num_users or not (served.loaded and served.may_unload) or left > threading.TIMEOUT_MAX:
                return
            if left <= 0:
                self._unload(served)
                return
            served.timer = threading.Timer(left, self._unload_if_expired, [served])
            served.timer.daemon = True
            served.timer.start()


class _NotWanted(Exception):
    """Every request that waited for a model has left."""


def _is_busy(served: ServedModel) -> bool:
    return bool(served.leases) or (served.has_room and served.loaded is None)


def _is_fixed(served: ServedModel) -> bool:
    return served.has_room and not served.may_unload


def _needs_of_weights(path: Path | None) -> Needs:
    return Needs(weight_files(path), Footprint(weight_bytes(path), weight_bytes(path)))
