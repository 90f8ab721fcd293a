import errno
import json
import subprocess
import sys

import numpy as np
import pytest
import tokenizers
import torch
import transformers

import unspool
from tests.support import tiny

pytestmark = pytest.mark.weights

TOKENS = np.random.default_rng(0).integers(3, 500, 100).tolist()
ORIGINAL = {"original_max_position_embeddings": 64, "factor": 4.0, "rope_theta": 10000.0}
GRANITE = {"attention_multiplier": 0.1, "embedding_multiplier": 3.0, "residual_multiplier": 0.5, "logits_scaling": 2.0}
HYBRID = GRANITE | {
    "layer_types": ["mamba", "attention"], "num_local_experts": 0, "num_experts_per_tok": 0, "shared_intermediate_size": 48,
    "mamba_n_heads": 8, "mamba_d_state": 16, "mamba_d_head": 16, "mamba_chunk_size": 16,
}  # fmt: skip


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {"tie_word_embeddings": True, "dtype": torch.bfloat16, "shard": "100KB"}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 32, "dtype": torch.float16}),
        ("llama", {"rope_parameters": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL}}),
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0}}),
        ("mistral", {"sliding_window": 128}),
        ("qwen2", {"rope_parameters": {"rope_type": "yarn", **ORIGINAL}}),
        ("qwen3", {"head_dim": 32}),
        ("gpt2", {}),
        ("gpt_bigcode", {}),
        ("gpt_bigcode", {"multi_query": False}),
        ("starcoder2", {}),
        ("smollm3", {"num_hidden_layers": 4, "pad_token_id": 0}),
        ("gemma3_text", {"num_hidden_layers": 3, "head_dim": 32, "sliding_window": 16, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"], "query_pre_attn_scalar": 20}),
        ("gemma3_text", {"num_hidden_layers": 6, "head_dim": 16, "sliding_window": 16, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
        ("phi", {}),
        ("phi3", {"pad_token_id": 0, "partial_rotary_factor": 0.75}),
        ("phi3", {"pad_token_id": 0, "original_max_position_embeddings": 64, "rope_scaling": {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [1.0 + at for at in range(8)]}}),
        ("granite", GRANITE),
        ("granitemoe", GRANITE | {"num_local_experts": 4, "num_experts_per_tok": 2}),
        ("granitemoehybrid", HYBRID | {"layer_types": ["attention"] * 2, "position_embedding_type": "rope"}),
        ("granitemoehybrid", HYBRID),
        ("granitemoehybrid", HYBRID | {"num_local_experts": 4, "num_experts_per_tok": 2}),
        ("lfm2", {"full_attn_idxs": [1], "block_multiple_of": 16}),
    ],
)  # fmt: skip
def test_a_converted_model_gives_transformers_logits(tmp_path, home, kind, settings):
    expected = tiny.logprobs(tiny.build(tmp_path, kind, **settings), TOKENS)[range(99), TOKENS[1:]]
    with unspool.load(f"{tmp_path}:F32") as model:
        np.testing.assert_allclose(model.score(TOKENS[1:], after=TOKENS[:1]), expected, atol=0.02)
        assert model.context == (128 if kind == "mistral" else 256) and expected.std() > 0.3


@pytest.mark.parametrize("backend", ["llama.cpp", "transformers"])
@pytest.mark.parametrize("vocabulary", [tiny.sentencepiece_only, tiny.sentencepiece_ported])
def test_sentencepiece(tmp_path, home, vocabulary, backend):
    tiny.build(tmp_path, vocabulary=vocabulary)
    reference, text = transformers.AutoTokenizer.from_pretrained(tmp_path), "the sequence  returns\n🦙 é"
    with unspool.load(tmp_path, backend=backend) as model:
        assert model.tokenize(text) == reference.encode(text) and model.detokenize(model.tokenize(text)) == text
        script = iter(model.tokenize("the slot", add_start=False))
        reply = model.generate("a", transform=lambda *_: next(script, unspool.sampling.END))
        assert "".join(reply) == " the slot"
        tokenizer = model.client.tokenizer
        assert tokenizer.decode(tokenizer.encode_text("a</s>b", after="x")) == "a</s>b"


@pytest.mark.parametrize("tag", ["Q8_0", "BF16", "q4_k_m"])
def test_formats(tmp_path, home, tag):
    expected = tiny.logprobs(tiny.build(tmp_path), TOKENS)[range(99), TOKENS[1:]]
    with unspool.load(f"{tmp_path}:{tag}") as model:
        assert np.corrcoef(model.score(TOKENS[1:], after=TOKENS[:1]), expected)[0, 1] > 0.9
        assert sorted(path.name for path in model.path.parent.iterdir()) == [
            f"{tag.upper()}.gguf",
            f"{tag.upper()}.json",
        ]


def test_a_models_own_settings_are_its_defaults(tmp_path, home):
    tiny.build(tmp_path)
    (tmp_path / "generation_config.json").write_text('{"do_sample": true, "temperature": 0.6, "top_k": 1}')
    for backend in ("llama.cpp", "transformers"):
        with unspool.load(tmp_path, backend=backend) as model:
            assert model.info.recommended == {"temperature": 0.6, "top_k": 1}
            assert model.generate("a", max_tokens=9).text == model.generate("a", max_tokens=9, temperature=0).text


def configured(**changes):
    def damage(folder):
        (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))

    return damage


def lowercasing(folder):
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.normalizer = tokenizers.normalizers.Lowercase()
    tokenizer.save(str(folder / "tokenizer.json"))


def pickled(folder):
    for path in folder.glob("*.safetensors"):
        path.rename(path.with_suffix(".bin"))


@pytest.mark.parametrize(
    ("damage", "said", "both"),
    [
        (configured(model_type="bloom"), 'GGUF repository.*backend="transformers"', False),
        (configured(hidden_act="relu"), "hidden_act", False),
        (configured(rope_parameters={"rope_type": "longrope"}), "rope scaling", False),
        (configured(hidden_size=None), "unusable", False),
        (lowercasing, "tokenizes .* differently", False),
        (configured(model_type="t5", is_encoder_decoder=True), "encoder-decoder", True),
        (configured(model_type="bert", architectures=["BertForMaskedLM"]), "an encoder", True),
        (pickled, "pickled", True),
        (lambda folder: min(folder.glob("*.safetensors")).unlink(), "model-00001", True),
        (lambda folder: min(folder.glob("*.safetensors")).write_bytes(b"\x08" + bytes(20)), "damaged|cannot load", True),
        (lambda folder: (folder / "config.json").write_text("{"), "not valid JSON", True),
    ],
)  # fmt: skip
def test_what_cannot_be_used_is_refused_and_leaves_nothing(tmp_path, home, damage, said, both):
    tiny.build(tmp_path / "m", shard="200KB")
    damage(tmp_path / "m")
    for backend in ["llama.cpp", "transformers"][: 1 + both]:
        with pytest.raises(unspool.ModelError, match=said):
            unspool.load(tmp_path / "m", backend=backend)
    assert not list(home.rglob("*gguf*"))


def test_a_full_disk_leaves_nothing_and_the_next_try_works(tiny_folder, home, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("gguf.quants.quantize", full)
        with pytest.raises(unspool.StorageError, match=r"No space left.*UNSPOOL_HOME"):
            unspool.load(tiny_folder)
    assert not list(home.rglob("*gguf*"))
    unspool.load(tiny_folder).close()


def test_two_processes_convert_once_and_without_torch(tiny_folder, home):
    code = f"import sys, unspool; unspool.load({str(tiny_folder)!r}); assert 'torch' not in sys.modules"
    children = [subprocess.Popen([sys.executable, "-c", code], stderr=subprocess.PIPE, text=True) for _ in range(2)]
    said = "".join(child.communicate()[1] for child in children)
    assert [child.returncode for child in children] == [0, 0] and said.count("Converting") == 1
