"""Reading weights into huge pages, as Linux reports it."""

import mmap
import os
import re
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import unspool
from unspool.backends.llamacpp.header import read_header
from unspool.backends.llamacpp.loading.huge_pages import read_into_huge_pages

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has them for files.")


def evict(path):
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def has_huge_pages(path, advice=mmap.MADV_RANDOM):
    """With the default advice, a page that is not cached comes alone."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        data.madvise(advice)
        data[:: 2**21]
        own = Path("/proc/self/smaps").read_text().partition(str(path))[2]
        return int(re.search(r"FilePmdMapped: +(\d+)", own)[1]) > 0


@pytest.fixture
def cold(tiny_gguf, tmp_path):
    (path := tmp_path / "model.gguf").write_bytes(tiny_gguf.read_bytes())
    os.truncate(path, 2**29)  # or the samples that watch it for changes would have cached it all
    evict(path)
    try:
        is_supported = has_huge_pages(path, mmap.MADV_HUGEPAGE)
    except (OSError, TypeError):
        is_supported = False
    if not is_supported:
        pytest.skip("This kernel or file system has no huge pages for files.")
    evict(path)
    return path


def test_a_model_that_is_read_from_disk_gets_them(cold):
    unspool.load(cold).close()  # whose check, in a child process, is remembered
    evict(cold)
    with unspool.load(cold) as model:
        if not model.info.kernels.startswith("unspool avx"):
            pytest.skip("llama.cpp copies the weights here.")
        assert has_huge_pages(cold)


def test_only_files_that_will_stay_in_memory_whole_are_read(cold):
    header = read_header(cold)
    table = header.places["token_embd.weight"]._replace(shape=(2**16, 2**15 + 1))
    for given, free, is_read in [
        (header, header.size - 1, False),
        (replace(header, places={"per_layer_token_embd.weight": table}), header.size, False),
        (replace(header, places={"blk.0.ffn_up_exps.weight": table}), header.size, True),
    ]:
        evict(cold)
        read_into_huge_pages(given, free)
        assert has_huge_pages(cold) == is_read
