"""Loading and unloading, with fake models of ten bytes each."""

import asyncio

import httpx
import pytest

from tests.server.support import hosted
from tests.support.fake import fake_model
from unspool.server.catalog import Catalog, Sources
from unspool.server.errors import APIError
from unspool.server.pool import ModelPool, ServedModel


@pytest.fixture
def pool(tmp_path):
    (tmp_path / "weights").write_bytes(bytes(10))
    one = ModelPool([ServedModel(name, "model", tmp_path / "weights", fake_model) for name in "abc"], budget=25)
    yield one
    one.close()


def loaded(pool):
    return "".join(one.name for one in pool.models if one.loaded)


async def use(pool, served):
    async with pool.leased(served) as model:
        await model.generate("a", max_tokens=1)
        return model


def test_the_least_recently_used_goes_and_is_closed(pool):
    a, b, c = pool.models
    first, second, again, _ = (asyncio.run(use(pool, served)) for served in (a, b, a, c))
    assert loaded(pool) == "ac" and first is again and second.backend.closed and not first.backend.closed


def test_requests_that_come_together_share_one_load(pool):
    async def run():
        return await asyncio.gather(*(use(pool, pool.models[0]) for _ in range(8)))

    assert len(set(asyncio.run(run()))) == 1


def test_one_in_use_never_goes_and_another_waits_for_it(pool):
    async def run(a, b, c):
        async with pool.leased(a):
            async with pool.leased(b):
                pool.expire(a)
                third = asyncio.ensure_future(use(pool, c))
                await asyncio.sleep(0.1)
                assert loaded(pool) == "ab" and not third.done()
            await third
            assert loaded(pool) == "ac"
        assert loaded(pool) == "c"

    asyncio.run(run(*pool.models))


def test_the_wait_for_room_ends(pool, monkeypatch):
    monkeypatch.setattr("unspool.server.limits.ROOM_SECONDS", 0.05)

    async def run(a, b, c):
        async with pool.leased(a), pool.leased(b):
            with pytest.raises(APIError, match="does not fit"):
                await use(pool, c)
        await use(pool, c)

    asyncio.run(run(*pool.models))


def test_a_server_is_alive_before_it_is_ready(tiny_gguf):
    catalog = Catalog(Sources([str(tiny_gguf)], settings={"context": 64}))
    with hosted(catalog) as url:
        assert [httpx.get(f"{url}/{route}").status_code for route in ("health", "ready")] == [200, 503]
        catalog.start()
        assert httpx.get(f"{url}/ready").status_code == 200
    catalog.close()
