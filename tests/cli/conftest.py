import subprocess
import sys

import pytest


@pytest.fixture
def run(fetched, home, monkeypatch):
    """Run the command on the real model, in an empty home."""
    monkeypatch.setenv("UNSPOOL_MODEL", str(fetched()))

    def run(*words, input=""):
        command = [sys.executable, "-m", "unspool", *map(str, words)]
        result = subprocess.run(command, input=input, capture_output=True, text=True, timeout=200)
        assert "Traceback" not in result.stderr
        return result

    return run
