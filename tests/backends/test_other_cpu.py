"""A llama.cpp that was compiled for another CPU is refused, before it runs an illegal instruction."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from unspool._utils.system import extension
from unspool.backends.llamacpp import native

pytestmark = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64") or not shutil.which("qemu-x86_64"),
    reason="Emulating an older CPU needs qemu-user, on x86 Linux.",
)

PAST_AVX2 = ["avx_vnni", "avx512", "avx512_vbmi", "avx512_vnni", "avx512_bf16"]


def python_on(cpu, *arguments):
    """Without a setting that ties NumPy's OpenBLAS to the real CPU."""
    env = {name: value for name, value in os.environ.items() if name != "OPENBLAS_CORETYPE"}
    command = ["qemu-x86_64", "-cpu", cpu, sys.executable, *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=env)


@pytest.mark.parametrize(
    ("cpu", "missing"),
    [
        ("Nehalem", ["avx", "f16c", "fma", "bmi2", "avx2", *PAST_AVX2]),
        ("IvyBridge", ["fma", "bmi2", "avx2", *PAST_AVX2]),
        ("Haswell", PAST_AVX2),
    ],
)
def test_what_older_cpus_lack(cpu, missing):
    code = "from unspool._utils.system import extension; print(*extension.missing_cpu_extensions())"
    assert python_on(cpu, "-c", code).stdout.split() == missing


def test_nothing_that_linux_lists_is_called_missing():
    listed = set(Path("/proc/cpuinfo").read_text().split())
    linux_names = {"avx512": "avx512f", "avx512_vbmi": "avx512vbmi"}
    assert not listed & {linux_names.get(name, name) for name in extension.missing_cpu_extensions()}


@pytest.mark.skipif(not native.libggml.ggml_cpu_has_avx2(), reason="This llama.cpp was compiled without AVX2.")
def test_the_command_names_the_cause_and_the_remedy(tmp_path):
    (tmp_path / "model.gguf").write_bytes(b"GGUF")
    done = python_on("Nehalem", "-m", "unspool", "generate", "Hi", "--model", tmp_path / "model.gguf")
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert "compiled for another CPU" in done.stderr and "avx2" in done.stderr and "pip cache remove" in done.stderr
    assert "CMAKE_ARGS" in done.stderr
