"""Our matrix products by themselves, in each format, beside what the hardware allows."""

import ctypes
import subprocess
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import gguf
import numpy as np

from benchmarks import shapes
from benchmarks.common import row, seconds
from unspool._utils.system import extension
from unspool.backends.llamacpp import kernels, native  # noqa: F401 (importing `native` starts llama.cpp)
from unspool.backends.llamacpp.kernels.ggml import TYPES, Graph


@cache
def _limits():
    """The compiled limits.cpp, and the folder that must be kept for it."""
    here, build = Path(__file__).parent, f"-DUNSPOOL_{extension.load().instruction_set.upper()}"
    options, folder = ["-std=c++17", "-O2", "-march=native", "-pthread", build], TemporaryDirectory()
    program = Path(folder.name, "limits")
    subprocess.run(["c++", *options, "-I", here.parent / "native", here / "limits.cpp", "-o", program], check=True)
    return program, folder


def hardware(threads):
    """The peak of the CPU's instruction for 8-bit products in GOP/s, and its memory bandwidth in GB/s.

    Measure them next to what they are compared with: on a shared machine, bandwidth changes by half within a minute.
    """
    return tuple(map(float, subprocess.check_output([_limits()[0], str(threads)]).split()))


def _time(session, kind, rows, depth, tokens, threads):
    """The best seconds for one product, and the bytes of its weights."""
    weights, width = gguf.GGML_QUANT_SIZES[TYPES[kind]]
    size = rows * depth // weights * width
    with Graph(size + 8 * tokens * (rows + depth) * 4 + 2**24) as graph:
        matrix = graph.op("new_tensor", TYPES[kind], 2, (ctypes.c_int64 * 2)(depth, rows))
        graph.memory(matrix)[:] = np.resize(shapes.blocks(kind.upper()).ravel(), size)
        graph.op("mul_mat", matrix, graph.input(np.random.default_rng(0).normal(size=(tokens, depth))))
        with session.entered():
            return min(seconds(lambda: graph.run(threads)) for _ in range(3)), size


def formats(setup):
    chosen = kernels.choose("auto", on_gpu=False)
    session = chosen.new_session()
    depth, rows, tokens = setup.size((4096, 2048 * setup.threads, 256), (256, 64, 8))
    for kind in (name for name, number in TYPES.items() if chosen.ours.library.unspool_covers_weights(number)):
        products = 2e-9 * rows * depth * tokens / _time(session, kind, rows, depth, tokens, setup.threads)[0]
        weights, width = gguf.GGML_QUANT_SIZES[TYPES[kind]]
        far_beyond_caches = setup.size(2**28 * weights // width // depth, rows)
        taken, size = _time(session, kind, far_beyond_caches, depth, 1, setup.threads)
        reading = size / taken / 1e9
        peak, bandwidth = hardware(setup.threads)
        limits = f"the hardware: {peak:.0f} GOP/s; {bandwidth:.1f} GB/s"
        result = f"{products / peak:.0%}; {reading / bandwidth:.0%}"
        yield row(f"{kind.upper()}: {tokens} tokens; one", f"{products:.0f} GOP/s; {reading:.1f} GB/s", limits, result)


ALL = [formats]
