"""The Hugging Face cache, with no hub to ask."""

import os
import shutil

import pytest
from huggingface_hub import constants

import unspool
from unspool.hub import gguf_names, names, resolve
from unspool.hub.store import ModelFolder


@pytest.fixture
def cached(home, tmp_path, monkeypatch):
    """Puts files into a snapshot of o/M, as links to blobs. The last commit that is given is main."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    repo = tmp_path / "models--o--M"

    def add(commit, *files):
        for folder in ("refs", "blobs", f"snapshots/{commit}"):
            (repo / folder).mkdir(parents=True, exist_ok=True)
        (repo / "refs/main").write_text(commit)
        for file in files:
            (blob := repo / "blobs" / str(len(os.listdir(repo / "blobs")))).touch()
            (link := repo / "snapshots" / commit / file).parent.mkdir(exist_ok=True)
            link.symlink_to(blob)
        return repo / "snapshots" / commit

    return add


def found(name):
    return resolve.gguf_for(names.parse(name))


def test_gguf_files_with_a_tag_or_without(cached):
    old = cached("a1", "m-Q8_0.gguf", "m-Q4_K_M.gguf", "mmproj-F16.gguf")
    new = cached(
        "b2", "m-Q4_K_M.gguf", "Q6_K/m-00001-of-00002.gguf", "Q6_K/m-00002-of-00002.gguf", "m-Q2_K-00001-of-00002.gguf"
    )
    assert (found("o/M").path, found("o/M").projector) == (new / "m-Q4_K_M.gguf", old / "mmproj-F16.gguf")
    assert found("hf.co/o/m:q8_0").path == found("o/M/m-Q8_0.gguf").path == old / "m-Q8_0.gguf"
    assert found("o/M:Q6_K").path == new / "Q6_K/m-00001-of-00002.gguf" and found("o/M@a1").path.parent == old
    with pytest.raises(unspool.ModelError, match=r"HF_HUB_OFFLINE.*only these are here: .*m-Q8_0"):
        found("o/M:Q2_K")  # of which a part is missing
    kept = resolve.kept_models()
    assert len(kept) == 3 and all(found(one.name).path == one.path for one in kept)


def test_our_own_download_under_another_spelling(cached):
    (downloads := ModelFolder("o/n").downloads).mkdir(parents=True)
    (downloads / "n-Q8_0.gguf").touch()
    assert found("o/n").path == found("o/n:Q8_0").path == downloads / "n-Q8_0.gguf"


def test_a_checkpoint_without_the_usual_tokenizer_files(cached, tiny_folder):
    shutil.copytree(tiny_folder, snapshot := cached("a1"), dirs_exist_ok=True)
    (snapshot / "tokenizer_config.json").unlink()
    assert resolve.folder_for(names.parse("o/M")) == snapshot
    (snapshot / "model.safetensors").unlink()
    with pytest.raises(unspool.ModelError, match="not on this machine"):
        found("o/M")


@pytest.mark.parametrize(
    "better", ["UD-Q4_K_XL", "IQ4_XS", "iq4_nl", "Q4_K_S", "Q5_0", "UD-Q8_K_XL", "MXFP4_MOE", "NVFP4", "q6_k_l_imat"]
)
def test_four_to_eight_bits_come_first(better):
    others = [f"Qwen3-8B-{one}.gguf" for one in ("BF16", "F16", "fp16", "F32", "IQ1_S", "Q2_K", "UD-Q3_K_XL")]
    assert gguf_names.choose_gguf([*others, f"Qwen3-8B-{better}.gguf"], None) == f"Qwen3-8B-{better}.gguf"
    assert gguf_names.choose_gguf(others[3:], None) == others[-1]
