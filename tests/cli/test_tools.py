"""Tools in the terminal: what is shown, what is asked, and what runs."""

import io
import json
import os
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import pexpect
import pyte
import pytest

from tests.support.fake import FakeTokenizer, fake_model
from tests.tools.mcp.support import config, eventually, is_running
from tests.tools.test_loops import calling
from unspool.cli import flags, main, replies
from unspool.cli.repl import slash
from unspool.cli.repl.loop import Repl
from unspool.hub.setups import Setup

TOOLS = """
def touch(name: str):
    open(name, "w").close()
    return "\\x1b]0;title\\x07\\x1b[2J\\r\\nAllow touch?\\x9b"

def read():
    return 1
"""


@pytest.fixture
def command(home, tmp_path, monkeypatch, capsys):
    """Runs a command without a terminal, on a model that makes these calls."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", sys.path.copy())
    Path("mine.py").write_text(TOOLS)

    def command(line, *calls, typed="Go."):
        monkeypatch.setattr(flags, "open_model", lambda *_: fake_model(calling(*calls), context=4096))
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(typed.encode()))))
        return main([*line.split(), "--temperature", "0", "--no-recall", "--embedder", "none"]), *capsys.readouterr()

    return command


@pytest.mark.parametrize("start", ["chat", "run"])
@pytest.mark.parametrize(("allowed", "runs"), [("", False), ("read", False), ("read,touch", True), ("t*", True)])
def test_without_a_terminal_only_what_a_flag_allowed_runs(command, start, allowed, runs):
    line = f"{start} --tools mine.py" + f" --allow-tool {allowed}" * bool(allowed)
    status, out, err = command(line, ("touch", {"name": "a"}), "Done.", typed="Go.\ny\n")
    assert (status, Path("a").exists()) == (0, runs) and out.startswith("Done.\n")
    assert '[call: touch {"name": "a"}]' in err and ("--allow-tool touch" in err) != runs
    assert all(line.isprintable() and line.startswith("[") for line in err.splitlines())


def test_a_resumed_chat_runs_tools_only_when_given_them_again(command):
    command("chat --tools mine.py --allow-tool touch", "Hello.")
    _, _, err = command("chat --continue", ("touch", {"name": "a"}), "Done.")
    assert "Give --mcp or --tools again" in err and "not available" in err and not Path("a").exists()
    command(
        "chat --continue --tools mine.py --allow-tool touch", ("touch", {"name": "a"}), "Done.", typed="/model b\nGo."
    )
    assert Path("a").exists()


def test_changing_the_model_brings_a_setups_system_prompt_but_keeps_the_users(monkeypatch):
    def open_model(name, settings):
        model = fake_model(context=256)
        model.setup = Setup("fake", "Arr.") if name == "pirate" else None
        return model

    monkeypatch.setattr(flags, "open_model", open_model)
    repl, seen = Repl(model := fake_model(), model.chat()), []
    for line in ("/model pirate", "/model plain", "/system Mine.", "/model pirate"):
        slash.run(repl, *slash.parse(line))
        seen.append(repl.conversation.system)
    repl.model.close()
    assert seen == ["Arr.", "", "Mine.", "Mine."]


def test_an_endless_loop_stops_and_can_go_on(command, monkeypatch):
    monkeypatch.setattr("unspool.chat.chat.Chat.tool_loop.__defaults__", (2,))
    line = "chat --tools mine.py --allow-tool read"
    _, out, err = command(line, *[("read", {})] * 3, "Done.", typed="Go.\n/continue\n/tools\n/tools ask")
    assert err.count("[call: read") == 3 and err.count("stopped after") == 1
    assert out.startswith("Done.\n") and (out.count("asks first"), out.count("without asking")) == (3, 1)


@pytest.mark.parametrize(
    ("line", "said"),
    [("--tools mine.py --allow-tool tuch", "Did you mean 'touch'"), ("--allow-tool a", "needs tools"), ("--mcp none.json", "Cannot read"), ("--tools mine.py --tools mine.py", "same name, touch")],
)  # fmt: skip
def test_mistakes_are_named(command, line, said):
    status, _, err = command(f"chat {line}")
    assert status and said in err


def scripted(calls):
    """A model whose step depends only on its prompt, since the terminal prefills while the user types."""
    steps, decode = [calling(call) for call in calls], FakeTokenizer().decode
    return fake_model(lambda ids, size: steps[decode(ids).count("<tool_response>")](ids, size), context=8192)


class Screen(pyte.Screen):
    """What a user sees of a chat on a scripted model."""

    def __init__(self, calls, *words):
        super().__init__(100, 60)
        program = (
            "import sys; from tests.cli.test_tools import scripted; from unspool.cli import flags, main\n"
            f"flags.open_model = lambda *_: scripted({calls!r}); sys.exit(main())"
        )
        root, self._stream = str(Path(__file__).parents[2]), pyte.Stream(self)
        environment = os.environ | {"TERM": "xterm", "PYTHONPATH": root}
        self.child = pexpect.spawn(sys.executable, ["-c", program, *words], env=environment, dimensions=(60, 100), encoding="utf-8")  # fmt: skip

    def write_process_input(self, data):
        self.child.send(data)

    def text(self):
        return "\n".join(line.rstrip() for line in self.display)

    def wait_for(self, text, count=1):
        while self.text().count(text) < count:
            try:
                self._stream.feed(self.child.read_nonblocking(2**16, timeout=60))
            except pexpect.ExceptionPexpect:
                pytest.fail(f"No {text!r} in:\n{self.text().rstrip()}")


def test_in_a_terminal_each_call_waits_for_the_user(home, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(TOOLS)
    Path("mcp.json").write_text(json.dumps(config(includeTools=["family"])))
    calls = [*(("touch", {"name": name}) for name in "abcd"), ("family", {}), ("read", {}), "Done."]
    screen = Screen(calls, "chat", "--tools", "mine.py", "--mcp", "mcp.json", "--temperature", "0", "--no-recall", "--embedder", "none")  # fmt: skip
    with screen.child as child:
        screen.wait_for("Tools: touch, read, family")
        screen.wait_for("of 8192 tokens")
        child.send("Go.\r")
        for count, answer in enumerate(["", "what", "y\ny", "A"], 1):  # the second y is typed ahead
            screen.wait_for("Allow touch? [y]es", count)
            assert [name for name in "abcd" if Path(name).exists()] == ["b"] * (count == 4)
            child.sendline(answer)
        screen.wait_for("Allow family?")
        assert [name for name in "abcd" if Path(name).exists()] == ["b", "c", "d"]
        child.sendline("y")
        screen.wait_for("Allow read?")
        child.sendintr()
        screen.wait_for("[stopped]")
        screen.wait_for("\n>")
        child.send("/continue\r")
        screen.wait_for("Done.")
        assert not screen.title and "> Go." in screen.text()
        pids = json.loads(screen.text().partition("[result of family: ")[2].partition("]")[0] + "]")
        assert all(map(is_running, pids))
        child.kill(signal.SIGKILL)
        eventually(lambda: not any(map(is_running, pids)))


def test_a_long_prefill_shows_its_progress_and_leaves_no_trace(monkeypatch):
    class Reading:
        done, output, steps = False, SimpleNamespace(times=SimpleNamespace(first_logits=0)), iter([None, (512, 2000)])

        @property
        def progress(self):
            self.done = bool(step := next(self.steps))
            return step

        def __iter__(self):
            return iter(["Hello", "."])

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(replies, "_LONG_PREFILL", -1)
    monkeypatch.setattr("sys.stderr", err := io.StringIO())
    err.isatty = lambda: True
    assert list(replies.after_prefill(Reading())) == ["Hello", "."] and "512 of 2,000 tokens" in err.getvalue()
    pyte.Stream(screen := pyte.Screen(80, 2)).feed(err.getvalue())
    assert not "".join(screen.display).strip() and (screen.cursor.x, screen.cursor.y) == (0, 0)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        (r"my\ notes.txt", "my notes.txt"),
        ("'my notes.txt' ", "my notes.txt"),
        ("my notes.txt", "my notes.txt"),
        (r"a\ \(1\).pdf", "a (1).pdf"),
        (r"'it'\''s.txt'", "it's.txt"),
        ("it's here.txt", "it's here.txt"),
        ("file:///tmp/my%20notes.txt", "/tmp/my notes.txt"),
        (r"& 'C:\Users\a b\x.txt'", r"C:\Users\a b\x.txt"),
        (r"\\host\share\x", r"\\host\share\x"),
    ],
)
def test_a_dragged_path_is_read_as_the_terminal_meant_it(typed, meant):
    assert slash.typed_path(typed) == Path(meant)


def test_a_dragged_file_is_attached_and_detached(command):
    Path("my notes.txt").write_text("The door code is 4.")
    status, _, err = command("chat", "Done.", typed="/attach my\\ notes.txt \nGo.\n/detach 'my notes.txt'")
    assert not status and err.splitlines() == [
        "Attached: my notes.txt.",
        "[1] my notes.txt, whole",
        "Attached: nothing yet.",
    ]
