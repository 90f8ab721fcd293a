import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pexpect
import pytest
from PIL import Image

import unspool
from tests.support.fake import fake_model
from unspool import Store
from unspool._utils.system import machine
from unspool.cli import main
from unspool.hub import setups

SMALL = ["--context", "256", "--temperature", "0"]
PLUGIN = """
from dataclasses import dataclass
from unspool.sampling import Stage, param

@dataclass(frozen=True)
class Only(Stage):
    token: int = param(-1, "Always draw this token.", option="only_token", off=-1)

    def apply(self, candidates, step):
        return candidates.keep(candidates.ids == self.token)
"""


def test_generate_writes_only_the_text(run):
    plain = run("generate", "The capital of France is", *SMALL, "--max-new-tokens", 2)
    assert (plain.stdout, plain.stderr) == (" Paris.\n", "")
    record = json.loads(run("generate", "--json", *SMALL, "--stop", ".", input="The capital of France is").stdout)
    assert (record["text"], record["finish_reason"], record["usage"]["prompt_tokens"]) == (" Paris", "stop", 5)


def test_generate_says_what_was_dropped_and_explains(run):
    result = run("generate", "word " * 300, "--context", 64, "--max-tokens", 2, "--explain")
    assert "tokens are outside the context of 64" in result.stderr
    assert result.stdout.splitlines()[2].split()[3:7] == ["TopK", "TopP", "MinP", "Temperature"]


def test_many_prompts_keep_their_order_and_one_failure_stops_no_other(run, tmp_path):
    lines = ['{"id": 1, "prompt": "1, 2,", "max_tokens": 9}', "", '{"prompt": [99999999]}', '"a b c"']
    (tmp_path / "in.jsonl").write_text("\r\n".join(lines), "utf-8-sig")
    result = run("generate", "--input", tmp_path / "in.jsonl", *SMALL, "--max-tokens", 1)
    first, second, third = map(json.loads, result.stdout.splitlines())
    assert (first["id"], first["text"], third["text"]) == (1, " 3, 4, 5,", " d")
    assert "vocabulary" in second["error"] and "line 3" in result.stderr and result.returncode == 1


def test_a_plugins_stage_gets_a_flag(run, tmp_path):
    (tmp_path / "mine.py").write_text(PLUGIN)
    words = ["--plugin", tmp_path / "mine.py", "--only-token", 260, "--max-tokens", 2]
    assert run("generate", "a", *SMALL, *words).stdout == " the the\n"


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("generate a --temprature 1", "Did you mean '--temperature'"),
        ("generate a --top-p nan", "top_p must be"),
        ("generate a --model missing.gguf", "no file or folder"),
        ("generate --input missing", "Cannot read"),
        ("chat --continue", "no stored chat"),
        ("chats show 7", "no stored chat 7"),
        ("room", "needs a cast"),
        ("models remove a/b", "keeps no model"),
    ],
)
def test_a_mistake_is_one_line(words, said, home, capsys):
    try:
        status = main(words.split())
    except SystemExit as exit:
        status = exit.code
    written = capsys.readouterr()
    assert status in (1, 2) and said in written.err and written.err.count("\n") == 1 and not written.out


def test_a_piped_chat_is_stored_resumed_searched_and_exported(run, tmp_path):
    lines = "My name is Kim.\x1b[2J\n/set max-tokens 3\nSecond\n/undo\n/nonsense\n"
    first = run("chat", *SMALL, "--max-tokens", 12, "--system", "Be brief.", input=lines)
    assert "no command /nonsense" in first.stderr and first.returncode == 1
    assert "Kim" in run("chat", "--continue", *SMALL, "--max-tokens", 12, input="What is my name?\n").stdout
    run("chat", "--no-save", *SMALL, "--max-tokens", 1, input="Secret\n")
    assert len(run("chats").stdout.splitlines()) == 2 and "Kim" in run("chats", "search", '"names"*').stdout
    shown = run("chats", "show", 1).stdout
    assert "Kim.\\x1b[2J" in shown and "\x1b" not in shown and "Second" not in shown
    assert len(json.loads(run("chats", "export", 1).stdout)["messages"]) == 5
    assert run("chats", "remove", 1).returncode == 0 and run("chats").stdout == ""


def test_a_room(run):
    cast = Path(__file__).parents[2] / "examples/cast.toml"
    result = run(
        "room", cast, "--context", 512, "--max-tokens", 4, "--order", "round-robin", input="Hello\n\n/next ada\n"
    )
    assert [line[:3] for line in result.stdout.splitlines() if line[:1].strip()] == ["Bo:", "Cy:", "Ada"]
    assert run("room", "--continue", "--context", 512, "--turns", 1).stdout.startswith("Bo:")


def test_a_kill_mid_reply_loses_no_finished_message(run):
    command = [sys.executable, "-m", "unspool", "chat", "--context", "256"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as child:
        child.stdin.write("/set choices Hello\nOne\n/set choices\n/set ignore_eos true\n/set max_tokens -1\nTwo\n")
        child.stdin.flush()
        assert child.stdout.readline() == "Hello\n" and child.stdout.read(1)
        child.kill()
    with Store() as store:
        assert [message.content for message in store.read(1)[1].messages] == ["One", "Hello", "Two"]
    assert run("chat", "-c", "--context", 256, "--max-tokens", 3, input="/regenerate\n").stdout.strip()


@pytest.mark.parametrize(("ending", "status"), [("pipe", 141), ("interrupt", 130)])
def test_a_closed_pipe_or_ctrl_c_ends_quietly(run, ending, status):
    command = [
        sys.executable,
        "-m",
        "unspool",
        "generate",
        "a",
        "--context",
        "64",
        "--max-tokens",
        "-1",
        "--ignore-eos",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as child:
        child.stdout.read(1)
        child.stdout.close() if ending == "pipe" else child.send_signal(signal.SIGINT)
        assert child.wait(60) == status and not child.stderr.read().strip()


def test_the_interpreter_exits_with_a_reply_still_running(run):
    code = "import unspool; m = unspool.load(context=64); r = m.generate('a', max_tokens=-1, ignore_eos=True)"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, timeout=60)
    assert (result.returncode, result.stderr) == (0, b"")


def test_ctrl_c_in_a_terminal_stops_the_reply_and_keeps_the_chat(run):

    words = ["-m", "unspool", "chat", "--context", "128", "--ignore-eos", "--max-tokens", "-1"]
    child = pexpect.spawn(sys.executable, words, encoding="utf-8", timeout=60, env={**os.environ, "TERM": "xterm"})
    child.expect_exact("\x1b[6n")  # the line editor asks where the cursor is
    child.send("\x1b[1;1R")
    child.expect("0 of 128 tokens")
    child.send("Count sheep\r")
    child.expect(r"(\w+\W+){150}")
    child.sendintr()
    child.expect("stopped")
    child.expect_exact("\x1b[6n")
    child.send("/context\r")
    child.expect("2 of 2 messages")
    child.expect_exact("\x1b[6n")
    child.sendeof()
    child.expect("unspool chat --resume 1")
    assert child.wait() == 0


def test_bench_remembers_what_it_measured(run, tiny_gguf):
    def threads():
        with unspool.load(tiny_gguf) as model:
            return model.info.threads

    assert "Best: threads 3" in run("bench", "--model", tiny_gguf, "--threads", 3).stdout and threads() == 3
    assert run("bench", "--model", tiny_gguf, "--forget").returncode == 0 and threads() == machine.cores()


def test_preset_converts(run, tmp_path):
    (tmp_path / "flags").write_text("--temp 0.5 --top-k 7")
    assert "PARAMETER top_k 7" in run("preset", tmp_path / "flags", "--to", "ollama").stdout


def test_a_chat_changes_its_model_and_its_set_up(run, tiny_gguf):
    lines = [
        "Hi",
        "/regenerate",
        "/version 1",
        "/system Be brief.",
        "/title Named",
        "/summary on",
        "/model nowhere.gguf",
    ]
    lines += [f"/model {tiny_gguf}", "/speed", "More"]
    result = run("chat", "--context", 256, "--max-tokens", 4, input="\n".join(lines))
    assert result.stderr.count("Error") == result.stderr.count("a second; the first after") == 1
    with Store() as store:
        summary, chat = store.read(1)
    assert (summary.title, summary.model, chat.settings["summarize"]) == ("Named", str(tiny_gguf), True)
    assert [one.content for one in chat.messages[::3]] == ["Be brief.", "More"]
    assert chat.transcript.versions(2)[0].id == chat.messages[2].id and len(chat.transcript.versions(2)) == 2


def test_the_first_run_alone_names_a_better_model(fetched, model_home, monkeypatch, capsys):
    fetched()
    (model_home / ".advised").unlink(missing_ok=True)
    monkeypatch.setattr("unspool.cli.repl.lines.piped", list)
    for expected in (1, 0):
        assert main(["chat", "--no-save", "--context", "64"]) == 0
        assert capsys.readouterr().err.count("The default model is tiny") == expected


def test_a_setup_may_turn_its_projector_off(tiny_gguf, home, tmp_path):
    (tmp_path / "Modelfile").write_text(f"FROM {tiny_gguf}\nPARAMETER mmproj false\n")
    assert main(["create", "blind", "-f", str(tmp_path / "Modelfile")]) == 0
    assert setups.find("blind").options == {"mmproj": False}


def test_a_flag_for_the_other_kind_of_conversation_is_refused(home, tmp_path, monkeypatch, capsys):
    with fake_model(context=256) as model, Store() as store:
        chat, room = model.chat(store=store, max_tokens=1), model.room({"Bo": "A cook.", "Cy": "A poet."}, store=store)
        chat.send("Hi").wait()
        room.say("Bo", "Hi")
        chat.checkpoint()
        room.checkpoint()
    monkeypatch.setattr("unspool.cli.flags.open_model", lambda *_: fake_model(context=256))
    monkeypatch.setattr("sys.stdin", None)
    Image.new("RGB", (8, 8)).save(picture := tmp_path / "a.png")
    assert main(["room", "--resume", str(chat.id), "--turns", "1"]) == 1
    assert "--turns is for rooms" in capsys.readouterr().err
    assert main(["chat", "--resume", str(room.id), "--image", str(picture)]) == 1
    assert "Leave out --system and --image" in capsys.readouterr().err
    with Store() as store:
        assert store.summary(chat.id).messages == 2
