"""Where evaluators run: in this process, or on the workers of a Ray cluster."""

import logging
import os
import re
import socket
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from unspool._utils import extras
from unspool.errors import BackendError, UnspoolError
from unspool.tuning.evaluation.evaluator import EvalConfig, Evaluator

_EVALUATORS: dict[str, Evaluator] = {}  # on a worker: the evaluator that it has set up, kept between tasks
_RETRIES = 5
_TIMEOUT = 10  # seconds, for a connection


class LocalExecutor:
    """`start` returns a handle, and `finish` waits for any of some handles and gives its place and result."""

    capacity = 1

    def __init__(self, config: EvalConfig) -> None:
        self._evaluator = Evaluator(config)

    def start(self, method: str, *arguments: Any) -> Any:
        return lambda: getattr(self._evaluator, method)(*arguments)

    def finish(self, handles: list[Callable[[], Any]]) -> tuple[int, Any]:
        return 0, handles[0]()

    def call(self, method: str, *arguments: Any) -> Any:
        return self.finish([self.start(method, *arguments)])[1]

    def close(self) -> None:
        self._evaluator.close()


def _on_worker(study: str, config: EvalConfig, method: str, *arguments: Any) -> Any:
    try:
        if study not in _EVALUATORS:
            while _EVALUATORS:
                _EVALUATORS.popitem()[1].close()
            _EVALUATORS[study] = Evaluator(config)
        return getattr(_EVALUATORS[study], method)(*arguments)
    except UnspoolError as error:  # returned, so that Ray does not wrap it in a traceback
        return error


def _check_reachable(address: str, own_address: str) -> None:
    """Ray itself retries a wrong address for many minutes. It reads localhost as this machine's own address."""
    place = re.fullmatch(r"(?:ray://)?\[?(.+?)\]?:(\d{1,5})", address)
    if place is None:
        return
    host = own_address if place[1] in ("localhost", "127.0.0.1", "::1") and "://" not in address else place[1]
    try:
        socket.create_connection((host, int(place[2])), _TIMEOUT).close()
    except (OSError, OverflowError):
        raise ConnectionError(f"nothing listens at {host}, port {place[2]}.") from None


class RayExecutor(LocalExecutor):
    """Each batch of trials is a task. Ray runs it again elsewhere if its worker is lost."""

    def __init__(self, config: EvalConfig, address: str) -> None:
        extras.require("ray", "--ray")
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        import ray

        self._ray: Any = ray
        self._connected_here = not ray.is_initialized()
        try:
            if self._connected_here:
                _check_reachable(address, self._ray.util.get_node_ip_address())
                ray.init(address=address, logging_level=logging.ERROR, log_to_driver=False)
        except (ConnectionError, ValueError) as error:
            raise BackendError(
                f"No Ray cluster answers at {address}: {error} Start one with `ray start --head`."
            ) from None
        for name, module in list(sys.modules.items()):
            if name.startswith("unspool_plugin_"):  # workers do not have these files
                self._ray.cloudpickle.register_pickle_by_value(module)
        sizes = [node["Resources"].get("CPU", 0) for node in self._ray.nodes() if node["Alive"]]
        self._cores = config.settings.get("threads") or int(min(filter(None, sizes), default=1))
        if self._cores > max(sizes):
            self.close()
            raise BackendError(f"No node of the cluster has {self._cores} CPUs. Add a worker, or lower --threads.")
        gpus = int(all(node["Resources"].get("GPU") for node in self._ray.nodes() if node["Resources"].get("CPU")))
        remote = self._ray.remote(num_cpus=self._cores, num_gpus=gpus, max_retries=_RETRIES, max_calls=0)
        self._task = remote(_on_worker)
        self._study = os.urandom(8).hex()
        self._config = replace(config, settings={**config.settings, "threads": self._cores})
        self.capacity = max(1, sum(int(size) // self._cores for size in sizes))

    def start(self, method: str, *arguments: Any) -> Any:
        return self._task.remote(self._study, self._config, method, *arguments)

    def finish(self, handles: list[Any]) -> tuple[int, Any]:
        (ready,), _ = self._ray.wait(handles)
        try:
            result = self._ray.get(ready)
        except self._ray.exceptions.RayError as error:
            last = str(error).strip().splitlines()[-1]
            raise BackendError(
                f"The cluster failed: {last} Finished trials are kept: run the same command to go on."
            ) from error
        if isinstance(result, UnspoolError):
            raise result
        return handles.index(ready), result

    def close(self) -> None:
        if self._connected_here:
            self._ray.shutdown()
