"""What a type checker makes of a user's program."""

import re
import subprocess
import sys

import pytest

from tests.reference import ROOT

PROGRAM = """
import unspool
from unspool.sampling import TopK
from unspool.tuning import tune

model = unspool.load(n_ctx=512, cache_type="q8_0", temperature=0, mmproj=False)
model.generate("a", top_k=4, stop="x", stages=[TopK(1)], logit_bias={3: -1}, seed=None, json_schema={"type": "string"})
model.room({"A": "a"}, order="mention", max_tokens=3).next(min_p=0.1)
tune("cases", "out", trials=3, context=512, top_p=0.9)
model.generate("a", temprature=1)  # wrong
model.chat(overflow="wrap")  # wrong
model.chat().send("a", context=5)  # wrong
unspool.load(threads="2")  # wrong
tune("cases", "out", trails=3)  # wrong
unspool.lod()  # wrong
"""


@pytest.mark.slow
def test_typos_and_wrong_types_are_caught_before_running(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    # Other packages are left unread: they take a minute, and hold none of these keywords.
    settings = f"[mypy]\nmypy_path = {ROOT / 'src'}\nno_site_packages = True\nignore_missing_imports = True\n"
    (tmp_path / "mypy.ini").write_text(settings + "follow_imports = silent\n")
    command = [sys.executable, "-m", "mypy", "program.py"]
    said = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    flagged = {int(number) for number in re.findall(r"program.py:(\d+): error", said)}
    assert flagged == {number for number, line in enumerate(PROGRAM.split("\n"), 1) if "# wrong" in line}, said
