"""A real server with several models, through the clients of the routes that need them."""

import base64
import json
import shutil
from contextlib import closing
from functools import partial

import httpx
import numpy as np
import ollama
import openai
import pytest

import unspool
from tests.server.support import hosted, served, until
from unspool.server.models.catalog import Catalog, Sources

pytestmark = pytest.mark.xdist_group("catalog")

NAME = "all-MiniLM-L6-v2"
TEXTS = ["Bread needs flour.", "Paris is the capital of France.", "Ночь, улица. " * 200]


@pytest.fixture(scope="module")
def server(fetched, tiny_gguf, embedder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    shutil.copy(tiny_gguf, folder / "tiny.gguf")
    (folder / "broken.gguf").write_bytes(tiny_gguf.read_bytes()[:4000])
    models = [word for path in (fetched(), folder / "tiny.gguf", folder / "broken.gguf") for word in ("-m", path)]
    more = ["--embedder", "default", "--reranker", "default", "--log", "json"]
    with served(*models, *more, "--context", 128, "--no-save") as child:
        yield child
    assert all(json.loads(line)["outcome"] for line in child.log)


@pytest.fixture
def client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)


def test_a_model_loads_on_demand_and_stays_as_long_as_asked(server, client):
    own = ollama.Client(server.url)

    def is_loaded():
        return any(one.model.endswith("tiny.gguf") for one in own.ps().models)

    assert not is_loaded() and own.generate("tiny").done_reason == "load" and is_loaded()
    assert own.generate("Tiny:latest", keep_alive=0).done_reason == "unload" and not is_loaded()
    assert own.generate("tiny", "a", options={"num_predict": 1}, keep_alive="50ms").done
    until(lambda: not is_loaded())
    assert client.completions.create(model="", prompt="1, 2, 3,", max_tokens=2, temperature=0).choices[0].text == " 4"


def test_a_broken_or_unknown_model_fails_only_its_own_requests(server, client, tiny_gguf):
    with pytest.raises(openai.InternalServerError, match="truncated"):
        client.completions.create(model="broken", prompt="a")
    for name in ("distilbert/other", __file__, "../tiny.gguf"):
        with pytest.raises(openai.NotFoundError, match="It has: "):
            client.completions.create(model=name, prompt="a")
    with pytest.raises(ollama.ResponseError, match="unspool models fetch"):
        ollama.Client(server.url).pull("distilbert/other")
    assert httpx.get(f"{server.url}/ready").status_code == 200


def test_listings(server, client):
    own = ollama.Client(server.url)
    listed = own.list().models
    assert [one.model for one in listed] == [one.id for one in client.models.list()]
    assert (listed[0].details.parameter_size, listed[0].details.quantization_level) == ("135M", "Q8_0")
    shown = own.show(listed[0].model)
    assert shown.capabilities == ["completion", "tools"] and shown.modelinfo["llama.context_length"] == 8192
    assert own.show("all-MiniLM-L6-v2").capabilities == ["embedding"] and own.pull("tiny").status == "success"


def test_every_embedding_route_gives_the_librarys_vectors(server, client, embedder):
    wanted, own = embedder.embed(TEXTS), ollama.Client(server.url)
    packed = client.embeddings.create(model=NAME, input=TEXTS, encoding_format="base64")
    for found in (
        [np.frombuffer(base64.b64decode(one.embedding), "<f4") for one in packed.data],
        [one.embedding for one in client.embeddings.create(model=NAME, input=TEXTS, encoding_format="float").data],
        own.embed(NAME, TEXTS).embeddings,
        [own.embeddings(NAME, text).embedding for text in TEXTS],
    ):
        np.testing.assert_allclose(found, wanted, atol=2e-3)
    assert packed.usage.prompt_tokens == embedder.count_tokens(TEXTS) and own.embed(NAME, []).embeddings == []
    (short,) = client.embeddings.create(model=NAME, input=TEXTS[0], dimensions=8).data
    np.testing.assert_allclose(short.embedding, wanted[0, :8] / np.linalg.norm(wanted[0, :8]), atol=2e-2)
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length"):
        client.embeddings.create(model=NAME, input=[[1, 2]])


def test_reranking_in_both_shapes(server):
    query = "What is the capital of France?"
    with unspool.load_reranker() as reranker:
        wanted = 1 / (1 + np.exp(-reranker.score(query, TEXTS)))
    body = {"query": query, "documents": [TEXTS[0], {"text": TEXTS[1]}], "top_n": 1, "return_documents": True}
    answer = httpx.post(f"{server.url}/v1/rerank", json=body).json()
    (best,) = answer["results"]
    assert answer["model"] == "cross-encoder/ms-marco-MiniLM-L6-v2"
    assert best == {"index": 1, "relevance_score": pytest.approx(wanted[1], abs=1e-3), "document": {"text": TEXTS[1]}}
    ranked = httpx.post(f"{server.url}/rerank", json={"query": query, "texts": TEXTS}).json()
    assert [one["index"] for one in ranked] == list(np.argsort(-wanted))


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("v1/embeddings", {"input": "a"}),
        ("api/embed", {"input": "a"}),
        ("api/embeddings", {"prompt": "a"}),
        ("v1/rerank", {"query": "a", "documents": ["b"]}),
    ],
)
def test_only_an_encoders_own_name_reaches_it(server, route, body):
    own = "cross-encoder/ms-marco-MiniLM-L6-v2" if "rerank" in route else f"sentence-transformers/{NAME}"
    for name in ("nomic-embed-text", "text-embedding-3-small", "tiny"):
        refused = httpx.post(f"{server.url}/{route}", json=body | {"model": name})
        assert refused.status_code == 404 and own in refused.text
    for named in ({}, {"model": "default"}, {"model": own.partition("/")[2].upper() + ":latest"}):
        answer = httpx.post(f"{server.url}/{route}", json=body | named, timeout=60).raise_for_status()
        assert route == "api/embeddings" or answer.json()["model"] == own


def test_a_model_is_pulled_or_shown_only_under_its_own_name(tiny_gguf, tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    manifest, blob = tmp_path / "manifests/registry.ollama.ai/library/llama3.2/1b", tmp_path / "blobs/sha256-1"
    for path in (manifest, blob):
        path.parent.mkdir(parents=True)
    manifest.write_text(
        json.dumps({"layers": [{"mediaType": "application/vnd.ollama.image.model", "digest": "sha256:1"}]})
    )
    shutil.copy(tiny_gguf, blob)
    with closing(Catalog(Sources(["llama3.2:1b"]))) as catalog, hosted(catalog) as url:
        catalog.start()
        own = ollama.Client(url)
        assert own.pull("llama3.2:1b").status == "success" and own.show("llama3.2:1b").details.family == "llama"
        for name in ("llama3.2", "llama3.2:3b", "gpt-4o"):
            with pytest.raises(ollama.ResponseError, match="--model NAME"):
                own.pull(name)
            for ask in (own.show, partial(own.generate, keep_alive=0)):
                with pytest.raises(ollama.ResponseError, match="404"):
                    ask(name)
            assert own.generate(name).done_reason == "load" and own.generate(name, "a", options={"num_predict": 1}).done


def test_a_named_model_that_was_not_found_is_not_pulled(tiny_gguf, tmp_path):
    with closing(Catalog(Sources([str(tiny_gguf), missing := str(tmp_path / "gone.gguf")]))) as catalog:
        with pytest.warns(unspool.UnspoolWarning, match="will fail"):
            catalog.start()
        with hosted(catalog) as url, pytest.raises(ollama.ResponseError, match="does not have"):
            ollama.Client(url).pull(missing)
