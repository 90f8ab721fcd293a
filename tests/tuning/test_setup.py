"""What `tune` and `compare` do with the user's folder, keys and cases."""

import json
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest

import unspool
from tests.server.support import hosted
from tests.support.fake import fake_model, saying
from unspool.sampling import Sampler, Temperature, TopK
from unspool.tuning import compare, tune
from unspool.tuning.evaluation.endpoint import endpoint_key

CASES = [{"prompt": "a"}, {"prompt": "b" * 100}]
QUICK = {"progress": False, "max_tokens": 2, "samples": 1, "metric": "non-repetition"}
SEARCH = {"only": ["top_k"], "min_diversity": 0, "check_seeds": 2, "trials": 1, "held_out": 0, **QUICK}


@pytest.fixture(autouse=True)
def _no_plots(monkeypatch):
    monkeypatch.setattr("unspool.tuning.report.plots.figures", lambda result: {})


@pytest.mark.parametrize("name", ["best.toml", "best-system.txt", "trials.csv", "outputs.csv", "report.html"])
def test_a_file_that_the_run_did_not_write_is_kept(tmp_path, name):
    (tmp_path / name).write_text("mine")
    for _ in range(2):
        with pytest.raises(unspool.InputError, match=f"holds {name}"):
            tune(CASES, tmp_path, model=fake_model(), **SEARCH)
    assert (tmp_path / name).read_text() == "mine"


def test_a_comparison_keeps_a_studys_report(tmp_path):
    tune(CASES, tmp_path, model=fake_model(), **SEARCH)
    for _ in range(2):
        with pytest.raises(unspool.InputError, match=r"holds report\.html"):
            compare(CASES, tmp_path, models=[fake_model()], systems=["a", "b"], **QUICK)
    assert "tuning report" in (tmp_path / "report.html").read_text("utf-8")


def test_what_was_cut_is_reported_also_after_resuming(tmp_path):
    with fake_model() as model, hosted(model) as url:
        for where in ({"models": [model]}, {"models": [model]}, {"endpoint": url}):
            said = " ".join(compare(CASES, tmp_path, systems=["", "s"], **where, **QUICK).summary())
            assert "as they stood: 2 of 2 (system 1), 2 of 2 (system 2)." in said
            assert "fit the context: 1 of 2 (system 1), 1 of 2 (system 2)." in said
            assert "fit the context" in (tmp_path / "report.html").read_text("utf-8")
    said = " ".join(tune(CASES, tmp_path / "a", model=fake_model(), **SEARCH).summary())
    assert "as they stood: 4 of 4 (best)" in said and "fit the context: 2 of 4 (best), 2 of 4 (defaults)" in said
    assert "Outputs" not in " ".join(tune(CASES[:1], tmp_path / "b", model=fake_model(saying("x")), **SEARCH).summary())


def test_the_key_of_this_machines_server_stays_on_it(monkeypatch):
    monkeypatch.setenv("UNSPOOL_API_KEY", "ours")
    monkeypatch.delenv("UNSPOOL_ENDPOINT_KEY", raising=False)
    here = ["http://127.0.0.1:8000/v1", "http://localhost", "http://[::1]:1"]
    elsewhere = ["https://example.com/v1", "http://localhost.example.com", "http://localhost@example.com"]
    assert list(map(endpoint_key, here + elsewhere)) == ["ours"] * 3 + [None] * 3
    monkeypatch.setenv("UNSPOOL_ENDPOINT_KEY", "theirs\n")
    assert set(map(endpoint_key, here + elsewhere)) == {"theirs"}


@contextmanager
def endpoint(status):
    """It repeats the key that it gets. Yields its address and the bodies."""
    bodies = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            bodies.append(json.loads(self.rfile.read(int(self.headers["content-length"]))))
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"text": "a"}], "key": self.headers["authorization"]}).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}", bodies
        finally:
            server.shutdown()


def test_no_error_or_file_holds_a_secret(tmp_path, monkeypatch):
    monkeypatch.setenv("UNSPOOL_ENDPOINT_KEY", "hunter2")
    with endpoint(401) as (address, _):
        for url in (f"http://{address}", f"http://kim:hunter3@{address}", f"htp://kim:hunter3@{address}"):
            with pytest.raises(unspool.UnspoolError, match=r"UNSPOOL_ENDPOINT_KEY|must be an address") as refusal:
                tune(CASES, tmp_path, endpoint=url, **SEARCH)
            assert "hunter" not in str(refusal.value)
    for storage in ("nodriver://kim:hunter3@localhost/db", "://kim:hunter3@localhost/db"):
        with pytest.raises(unspool.StorageError) as refusal:
            tune(CASES, tmp_path, model=fake_model(), storage=storage, **SEARCH)
        assert "hunter" not in str(refusal.value)
    with endpoint(200) as (address, _):
        tune(CASES, tmp_path / "a", endpoint=f"http://kim:hunter3@{address}", **SEARCH)
        compare(CASES, tmp_path / "b", endpoint=f"http://kim:hunter3@{address}", systems=["a", "b"], **QUICK)
    assert not [path for path in tmp_path.rglob("*.*") if b"hunter" in path.read_bytes()]


def test_an_endpoint_gets_a_preset_and_what_it_cannot_get_is_named(tmp_path):
    asked = {"systems": ["a", "b"], **QUICK}
    with endpoint(200) as (address, bodies):
        asked["endpoint"] = f"http://{address}"
        compare(CASES, tmp_path, preset=Sampler(TopK(7)), **asked)
        assert bodies[-1]["top_k"] == 7 and "preset" not in bodies[-1]
        with pytest.warns(unspool.UnspoolWarning, match="in its own order"):
            compare(CASES, tmp_path, preset=Sampler(Temperature(2), TopK(7)), **asked)
        with pytest.warns(unspool.UnspoolWarning, match="no effect: cache_type"):
            compare(CASES, tmp_path, cache_type="q8_0", **asked)
        for function in ({"stages": [lambda ids, logits: logits]}, {"transform": lambda step: None}):
            with pytest.raises(unspool.OptionError, match="cannot be sent"):
                compare(CASES, tmp_path, **function, **asked)
