import json

import pytest

import unspool
from unspool.hub import gguf_names, names

SITE = "https://huggingface.co/o/m"


@pytest.mark.parametrize(
    ("given", "place", "tag"),
    [
        *((given, "o/m", None) for given in (f"{SITE}/tree/main", "hf://o/m", "o/m:latest", f"{SITE}?library=x", f"{SITE}/blob/main/README.md", " o/m\n")),
        *((given, "o/m", "M.gguf") for given in (f"{SITE}/blob/main/M.gguf", f"{SITE}/resolve/main/M.gguf?download=true", "o/m/M.gguf", "o/m:M.gguf", "hf://o/m/M.gguf")),
        (f"{SITE}/blob/v2/a%20b/M.gguf", "o/m@v2", "a b/M.gguf"),
        ("o/m@v2:a b/M.gguf", "o/m@v2", "a b/M.gguf"),
        (f"{SITE}/tree/main/q8_0", "o/m", "Q8_0"),
        ("hf.co/o/m:q4_k_m", "o/m", "Q4_K_M"),
    ],
)  # fmt: skip
def test_what_people_paste(given, place, tag):
    assert names.parse(given) == (place, tag)


@pytest.mark.parametrize(
    "companion",
    [
        "mtp-m-Q4_K_M.gguf",
        "MTP/m-Q4_K_M.gguf",
        "imatrix.gguf",
        "m.imatrix.gguf",
        "mmproj/F16.gguf",
        "m-eagle3-Q8_0.gguf",
    ],
)
def test_no_companion_passes_for_the_model(companion):
    assert gguf_names.choose_gguf([companion, "my-model-IQ3_XS.gguf"], None) == "my-model-IQ3_XS.gguf"
    assert (
        gguf_names.choose_gguf(["m-MTP-IQ3_XS-imatrix-v2.gguf", "imatrix.gguf"], None) == "m-MTP-IQ3_XS-imatrix-v2.gguf"
    )


@pytest.mark.parametrize(
    ("manifest", "given"),
    [("registry.ollama.ai/library/tiny/135m", "tiny:135m"), ("registry.ollama.ai/library/tiny/latest", "https://ollama.com/library/tiny"), ("hf.co/o/m/Q8_0", "hf.co/o/m:Q8_0")],
)  # fmt: skip
def test_a_model_that_ollama_keeps(tmp_path, tiny_gguf, monkeypatch, manifest, given):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    (tmp_path / "manifests" / manifest).parent.mkdir(parents=True)
    (tmp_path / "manifests" / manifest).write_text(
        json.dumps({"layers": [{"mediaType": "application/vnd.ollama.image.model", "digest": "sha256:ab"}]})
    )
    (tmp_path / "blobs").mkdir()
    (tmp_path / "blobs/sha256-ab").write_bytes(tiny_gguf.read_bytes())
    with unspool.load(given) as model, unspool.load(model.name) as again:
        assert model.path == again.path == tmp_path / "blobs/sha256-ab"
    with pytest.raises(unspool.ModelError, match="ollama pull tiny:7b"):
        unspool.load("tiny:7b")
