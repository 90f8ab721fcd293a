"""Hub names, against a stand-in hub on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import constants

import unspool
from unspool.cli import main
from unspool.hub import gguf_names, names

REFUSALS = {"missing": (404, "RepoNotFound"), "busy": (429, "")}
# As on the hub, these list their files and refuse only the download.
LATE_REFUSALS = {"gated": (401, "GatedRepo"), "scoped": (403, ""), "spent": (402, "")}


@pytest.fixture
def hub(tiny_folder, tiny_gguf, home, monkeypatch, capfd):
    repos = {
        "plain": {path.name: path.read_bytes() for path in tiny_folder.iterdir()},
        "ready": {"m-Q8_0.gguf": b"never fetched", "m-Q4_K_M.gguf": tiny_gguf.read_bytes(), "README.md": b"x"},
    }

    repos |= dict.fromkeys(LATE_REFUSALS, repos["plain"])

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.requests.append(self.path)
            parts = self.path.split("?")[0].removeprefix("/api/models").split("/")
            repo = parts[2] if len(parts) > 2 else "missing"
            status, code = REFUSALS.get(repo, (200, "") if repo in repos else REFUSALS["missing"])
            if "resolve" in parts:
                status, code = LATE_REFUSALS.get(repo, (status, code))
            listing = {"id": f"o/{repo}", "sha": "1" * 40, "siblings": [{"rfilename": n} for n in repos.get(repo, ())]}
            body = repos[repo][parts[-1]] if "resolve" in parts else json.dumps(listing).encode()
            self.send_response(status)
            headers = {"X-Error-Code": code, "X-Repo-Commit": "1" * 40, "ETag": hashlib.sha1(body).hexdigest()}
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    def command(*words, HF_HUB_OFFLINE=""):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", bool(HF_HUB_OFFLINE))
        status, (out, err) = main(words), capfd.readouterr()
        return SimpleNamespace(returncode=status, stdout=out, stderr=err)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        address = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        for name, value in {"ENDPOINT": address, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_CACHE": home}.items():
            monkeypatch.setattr(constants, name, str(value))
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", address)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("OLLAMA_MODELS", str(home))
        huggingface_hub.close_session()  # the next one reads the proxy settings again
        server.requests, server.command = [], command
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
        huggingface_hub.close_session()


def test_fetch_list_use_offline_and_remove(hub, home):
    assert hub.command("models", "fetch", "o/ready").stdout.strip().endswith("m-Q4_K_M.gguf")
    assert hub.command("models", "fetch", "o/plain").stdout.strip().endswith("Q8_0.gguf")
    assert not any("Q8_0" in path or "README" in path for path in hub.requests)
    hub.requests.clear()
    for name in ("o/ready", "o/ready:m-Q4_K_M", "o/plain", "o/plain:F16"):
        assert hub.command("generate", "a", "--model", name, "--max-tokens", "2").returncode == 0
    assert hub.requests == []
    assert (
        hub.command("models", "remove", "o/plain:F16").returncode
        == hub.command("models", "rm", "o/ready").returncode
        == 0
    )
    assert [line.split()[0] for line in hub.command("models").stdout.splitlines()[1:]] == ["o/plain:Q8_0"]


@pytest.mark.parametrize(
    ("name", "environment", "said"),
    [
        ("o/gated", {}, "is gated. Accept its terms"),
        ("o/scoped", {}, "does not let you have it (HTTP 403)"),
        ("o/spent", {}, "allowance is used up"),
        ("o/missing", {}, "no such model"),
        ("o/busy", {}, "limiting your requests"),
        ("o/ready:Q2_K", {}, "It has: m-Q4_K_M.gguf, m-Q8_0.gguf"),
        ("o/plain:Q9", {}, "Choose one of: Q8_0"),
        ("o/plain", {"HF_HUB_OFFLINE": "1"}, "HF_HUB_OFFLINE is set"),
    ],
)
def test_a_refusal_is_one_line(hub, name, environment, said):
    result = hub.command("models", "fetch", name, **environment)
    assert result.returncode == 1 and said in result.stderr.splitlines()[-1] and "Traceback" not in result.stderr
    assert not any("safetensors" in path for path in hub.requests)


def test_no_network(hub):
    hub.shutdown()
    hub.server_close()
    assert "cannot be reached" in hub.command("models", "fetch", "o/plain").stderr


@pytest.mark.parametrize("source", ["model.gguf", "models/a.gguf", "/no/such/folder", "./a", "../no/such", "", 7])
def test_a_missing_path_is_not_taken_for_a_hub_name(source):
    with pytest.raises(unspool.ModelError, match=r"no file or folder|not a model"):
        names.parse(source)


def test_choosing_among_files():
    files = [
        "a-BF16.gguf",
        "a-F16.gguf",
        "mmproj-a-F16.gguf",
        "Q6_K/a-00002-of-00002.gguf",
        "Q6_K/a-00001-of-00002.gguf",
    ]
    assert [gguf_names.choose_gguf(files, tag) for tag in ("F16", None, "Q6")] == ["a-F16.gguf", files[-1], None]
    assert gguf_names.choose_projector(files) == "mmproj-a-F16.gguf"
    assert names.parse("hf.co/o/n:q4_k_m") == ("o/n", "Q4_K_M")
