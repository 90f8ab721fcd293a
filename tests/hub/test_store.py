"""A kept model of which a file has gone, or whose source has changed."""

import json

import pytest

from tests.embedding.test_models import build
from unspool.backends.llamacpp.header import read_header
from unspool.cli import main
from unspool.hub import names, resolve
from unspool.hub.store import UNTAGGED, ModelFolder, StoredModel


@pytest.mark.parametrize("gone", ["m-00001-of-00002.gguf", "m-00002-of-00002.gguf", "mmproj.gguf"])
def test_a_model_that_lacks_a_file_is_fetched_again(home, monkeypatch, gone):
    fetches = []

    def fetch(repo, tag, kept, purpose, watch):
        fetches.append(repo)
        kept.folder.mkdir(exist_ok=True)
        for name in ("m-00001-of-00002.gguf", "m-00002-of-00002.gguf", "mmproj.gguf"):
            (kept.folder / name).touch()
        stored = StoredModel(repo, "Q8_0", kept.folder / "m-00001-of-00002.gguf", kept.folder / "mmproj.gguf")
        return kept.record(UNTAGGED, stored)

    monkeypatch.setattr(resolve, "_fetch", fetch)
    first = resolve.gguf_for(names.parse("o/m"))
    assert resolve.gguf_for(names.parse("o/m")) == first and len(fetches) == 1
    first.path.with_name(gone).unlink()
    assert ModelFolder("o/m").models() == [first] * ("00001" not in gone)  # what is left can still be removed
    assert main(["models", "list"]) == 0
    assert resolve.gguf_for(names.parse("o/m")) == first and len(fetches) == 2


@pytest.mark.weights
def test_a_folder_is_converted_again_when_its_pooling_changes(tmp_path, home):
    (folder := tmp_path / "bert").mkdir()
    build(folder, "bert", **{"modules": [{"type": "a.Pooling", "path": "1_Pooling"}], "1_Pooling/config": {}})
    found = []
    for mode in ("mean", "cls"):
        (folder / "1_Pooling/config.json").write_text(json.dumps({"pooling_mode": mode}))
        found.append(read_header(resolve.gguf_for(names.parse(folder), "encode").path).number("pooling_type"))
    assert found == [1, 2]
