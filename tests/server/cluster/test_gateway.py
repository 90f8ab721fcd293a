"""The gateway in front of a replica that runs in this process."""

from types import SimpleNamespace

import pytest
from fastapi.testclient import TestClient

from unspool.server.cluster.gateway import create_gateway
from unspool.server.cluster.replica import Replica
from unspool.server.models.catalog import Sources


class Call:
    """A streaming call, as a Ray Serve handle returns it."""

    def __init__(self, messages):
        self._messages = messages

    def __aiter__(self):
        return self

    def __anext__(self):
        return anext(self._messages)

    def cancel(self):
        pass


@pytest.fixture
def gateway(tiny_gguf):
    replica = Replica(Sources([str(tiny_gguf)], settings={"context": 64}), [], {})
    handle = SimpleNamespace(answer=SimpleNamespace(remote=lambda *given: Call(replica.answer(*given))))
    yield create_gateway([SimpleNamespace(options=lambda stream: handle)], {}, [], ["https://app.example"])
    replica._catalog.close()


@pytest.mark.parametrize(
    ("peer", "headers", "status"),
    [("127.0.0.1", {}, 200), ("192.0.2.7", {}, 403), ("127.0.0.1", {"origin": "https://app.example"}, 403)],
)
def test_only_the_gateways_own_machine_changes_set_ups(gateway, tiny_gguf, home, peer, headers, status):
    with TestClient(gateway, base_url="http://localhost", client=(peer, 50000), headers=headers) as http:
        assert http.get("/api/tags").status_code == 200
        assert http.post("/api/copy", json={"source": str(tiny_gguf), "destination": "twin"}).status_code == status
