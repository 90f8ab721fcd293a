"""`unspool launch`, with a program that stands in for each agent. tests/clients runs the real ones."""

import json
import os
import signal
import socket
import sys
import threading
import tomllib
from contextlib import ExitStack
from dataclasses import replace
from types import SimpleNamespace

import pytest

from tests.server.support import until
from tests.support.fake import CHATML
from tests.support.families import FAMILIES
from unspool.api import loading
from unspool.cli import command_parser, main, parse
from unspool.cli.commands.serving import launch
from unspool.cli.commands.serving.agents import AGENTS
from unspool.cli.relay import client
from unspool.config.params import params_of
from unspool.config.settings import Settings
from unspool.errors import InputError, OptionError
from unspool.frontend.request.options import request_options

pytestmark = pytest.mark.skipif(os.name == "nt", reason="the stand-in is a script")

STAND_IN = """
import http.client, json, os, signal, sys
told = {"arguments": sys.argv[1:], "environment": dict(os.environ), "pid": os.getpid()}
if "--model-metadata-file" in sys.argv:
    told["facts"] = json.load(open(sys.argv[sys.argv.index("--model-metadata-file") + 1]))
if "ask" in sys.argv:
    told["statuses"] = []
    for key in ("wrong", os.environ["ANTHROPIC_AUTH_TOKEN"]):
        connection = http.client.HTTPConnection(os.environ["ANTHROPIC_BASE_URL"].removeprefix("http://"))
        body = {"model": os.environ["ANTHROPIC_MODEL"], "max_tokens": 1, "messages": [{"role": "user", "content": "a" * 600}]}
        connection.request("POST", "/v1/messages", json.dumps(body), {"authorization": f"Bearer {key}", "content-type": "application/json"})
        told["statuses"].append(connection.getresponse().status)
json.dump(told, open("told.part", "w"))
os.rename("told.part", "told.json")
if "stay" in sys.argv:
    signal.pause()
sys.exit(7)
"""


@pytest.fixture
def agents(tmp_path, weights, monkeypatch):
    """Returns a function that reads what the last one was told."""
    (folder := tmp_path / "bin").mkdir()
    for name in AGENTS:
        (folder / name).write_text(f"#!{sys.executable} -IS\n{STAND_IN}")
        (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(folder))
    monkeypatch.setenv("HOME", str(tmp_path / "user"))
    monkeypatch.setattr(launch, "_POLL_INTERVAL", 0.02)
    monkeypatch.chdir(tmp_path)
    weights.backend = {"template": FAMILIES["hermes"]}
    return lambda: (tmp_path / "told.json").exists() and json.loads((tmp_path / "told.json").read_text())


def understood(name, told):
    """The address, key, model, context and time-out in seconds, from where each agent's manual says they go."""
    words, environment = told["arguments"], told["environment"]
    if name == "codex":
        settings = tomllib.loads("\n".join(words[at + 1] for at, word in enumerate(words) if word == "-c"))
        own = settings["model_providers"][settings["model_provider"]]
        sizes = settings["model_context_window"], own["stream_idle_timeout_ms"] / 1000
        return own["base_url"], environment[own["env_key"]], settings["model"], *sizes
    if name == "claude":
        sizes = int(environment["CLAUDE_CODE_MAX_CONTEXT_TOKENS"]), int(environment["API_TIMEOUT_MS"]) / 1000
        address = environment["ANTHROPIC_BASE_URL"] + "/v1"
        return address, environment["ANTHROPIC_AUTH_TOKEN"], environment["ANTHROPIC_MODEL"], *sizes
    if name == "opencode":
        settings = json.loads(environment["OPENCODE_CONFIG_CONTENT"])
        provider, _, model = settings["model"].partition("/")
        own = settings["provider"][provider]
        sizes = own["models"][model]["limit"]["context"], own["options"]["timeout"] / 1000
        return own["options"]["baseURL"], own["options"]["apiKey"], model, *sizes
    flags = dict(zip(words[::2], words[1::2], strict=False))
    sizes = told["facts"][flags["--model"]]["max_input_tokens"], int(flags["--timeout"])
    return flags["--openai-api-base"], environment["OPENAI_API_KEY"], flags["--model"].removeprefix("openai/"), *sizes


@pytest.mark.parametrize("name", AGENTS)
def test_an_agent_is_told_of_the_running_server(weights, serve, agents, name, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "box")
    host, own = serve(context=40000, key="secret"), ["--help", "-m", "--", "two words"]
    assert main(["launch", name, "--", *own]) == 7 and weights.loads == 0
    told = agents()
    assert understood(name, told) == (f"{host.address}/v1", "secret", str(weights.path), 40000, 3600)
    assert told["arguments"][-4:] == own and "secret" not in str(told["arguments"])
    assert told["environment"]["NO_PROXY"] == "box,127.0.0.1" and not (tmp_path / "user").exists()


def test_what_does_not_suit_is_said_first(weights, serve, agents, capsys, tmp_path):
    def refusal(*words):
        assert main(["launch", *words]) == 1 and not agents()
        return capsys.readouterr().err

    least = AGENTS["codex"].least_context
    host = serve(context=least - 1)
    assert f"--context {least}" in refusal("codex", "-m", "fake.gguf")
    host.close()
    weights.backend = {"template": CHATML}
    serve(context=least)
    assert "calling tools" in refusal("codex")
    (tmp_path / "bin/claude").unlink()
    assert "npm install -g @anthropic-ai/claude-code" in refusal("claude", "-m", "missing.gguf")
    assert main(["launch", "aider"]) == main(["launch", "codex", "--anyway"]) == 7


@pytest.mark.parametrize(("most", "context"), [(65536, 65536), (65535, 32768)])
def test_it_starts_a_server_and_stops_it(weights, agents, monkeypatch, capsys, home, most, context):
    """The first prefill waits until its progress has been shown."""
    opened, seen, is_shown, show = loading._open_stored, [], threading.Event(), launch._show

    def within_memory(stored, settings):
        if (settings.context or 0) > most:
            raise OptionError("A cache of so many tokens does not fit.")
        seen.append(settings)
        backend = opened(stored, replace(settings, context=settings.context or 32768))
        backend.forward = lambda chunks, real=backend.forward: is_shown.wait(60) and real(chunks)
        return backend

    monkeypatch.setattr(loading, "_open_stored", within_memory)
    monkeypatch.setattr(launch, "_show", lambda *given: [show(*given), is_shown.set()])
    monkeypatch.setattr(launch, "read_header", lambda _: SimpleNamespace(number=lambda _: 2**17))
    assert main(["launch", "claude", "-m", "fake.gguf", "--", "ask"]) == 7
    address, key, _, told_context, _ = understood("claude", told := agents())
    assert told["statuses"] == [401, 200] and told_context == context and seen[0].disk_cache > 0
    assert "Reading the prompt: 0 of 6" in capsys.readouterr().err
    assert (home / "launch.key").read_text() == key and (home / "launch.key").stat().st_mode & 0o777 == 0o600
    assert not list(client.servers())
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", int(address.removesuffix("/v1").rpartition(":")[2])))


def test_ctrl_c_is_the_agents_and_it_ends_with_the_server(serve, agents):
    host = serve(context=40000)

    def later():
        until(agents)
        os.kill(os.getpid(), signal.SIGINT)
        host.close()

    (thread := threading.Thread(target=later)).start()
    assert main(["launch", "codex", "--", "stay"]) == 1
    thread.join()
    with pytest.raises(ProcessLookupError):
        os.kill(agents()["pid"], 0)


def test_its_server_stays_for_a_second_agent(agents, monkeypatch):
    is_waiting, still_there = threading.Event(), []

    def second_agent():
        until(agents)
        for server in client.servers():
            assert server.ask(launch._offer, None, {}, None)
            os.kill(agents()["pid"], signal.SIGTERM)
            still_there.append(is_waiting.wait(60) and server.ask(launch._progress) is None)

    monkeypatch.setattr(launch.terminal, "note", lambda text: "Another agent" in text and is_waiting.set())
    (thread := threading.Thread(target=second_agent)).start()
    assert main(["launch", "codex", "-m", "fake.gguf", "--context", "20000", "--", "stay"]) == 143
    thread.join()
    assert still_there == [True] and not list(client.servers())


def test_every_flag_reaches_the_server_that_it_starts(agents, monkeypatch):
    def started(arguments):
        given.append(arguments)
        raise InputError("Enough.")

    def in_effect(arguments):
        named = {**params_of(Settings), **request_options()}
        return {name: getattr(arguments, name, None) for name in (*named, "plugin", "log", "model")}

    words, given = [], []
    for action in command_parser("launch")._actions:
        if action.dest not in ("help", "agent", "anyway"):
            words += [action.option_strings[0], *[action.choices[0] if action.choices else "1"] * (action.nargs != 0)]
    monkeypatch.setattr(launch.serve, "started", started)
    monkeypatch.setattr(launch, "_trained_context", lambda *_: None)
    monkeypatch.setattr("unspool.cli.flags.settings", lambda _: {})
    with pytest.raises(InputError, match="Enough"):
        launch._new_server(parse(["launch", "codex", *words]), ExitStack())
    assert len(words) > 100 and in_effect(given[0]) == in_effect(parse(["serve", *words]))
