import json
import subprocess
import sys

import pytest


@pytest.fixture
def generate(tiny_gguf):
    def generate(*words, **how):
        command = [sys.executable, "-m", "unspool", "generate", "-m", tiny_gguf, "--json", "--max-tokens", "1", *words]
        result = subprocess.run(command, capture_output=True, text=True, timeout=100, check=True, **how)
        return json.loads(result.stdout)["usage"]["prompt_tokens"], "standard input was not read" in result.stderr

    return generate


def test_piped_text_joins_the_prompt_or_is_said_to_be_unread(generate, tmp_path):
    with subprocess.Popen(["sleep", "100"], stdout=subprocess.PIPE) as idle:
        (alone, warned), (joined, _) = (
            generate("the", stdin=idle.stdout),
            generate("the\n\nslot", stdin=subprocess.DEVNULL),
        )
        idle.kill()
    assert not warned and alone < joined
    assert generate("the", input="slot") == (alone, True) and generate("the", "--stdin", input="slot") == (
        joined,
        False,
    )
    (tmp_path / "lines").write_text("the next line of a shell loop")
    with (tmp_path / "lines").open() as lines:
        assert generate("the", stdin=lines) == (alone, True) and lines.read() == "the next line of a shell loop"
