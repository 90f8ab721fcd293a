"""BERT-family checkpoints: sentence embedders with their pooling and prefixes, and cross-encoders that rerank."""

import re
from functools import partial
from pathlib import PurePosixPath
from typing import Any

import gguf
import numpy as np
import tokenizers
from numpy.typing import NDArray

from unspool._utils import files
from unspool.backends.llamacpp import encoder_keys as keys
from unspool.hub.convert.architectures.base import Architecture
from unspool.hub.convert.writer import Tensor

MODEL_TYPES = ("bert", "distilbert", "roberta", "xlm-roberta", "camembert")

_POOLING = {"mean_tokens": "MEAN", "mean": "MEAN", "cls_token": "CLS", "cls": "CLS", "lasttoken": "LAST"}
_HEADS = {
    "pooler.dense": "cls", "classifier.dense": "cls", "pre_classifier": "cls",
    "classifier": "cls.output", "classifier.out_proj": "cls.output",
}  # fmt: skip
_UNUSED = re.compile(r"(cls\.|lm_head\.|vocab_)|embeddings\.(position_ids|token_type_)")
# These families give their prefixes only in their model cards: for a query, and for a document.
_PREFIXES = {
    r"(multilingual-)?e5-(small|base|large)(-v2|-unsupervised)?": ("query: ", "passage: "),
    r"bge-(small|base|large)-en(-v1\.5)?": ("Represent this sentence for searching relevant passages: ", ""),
}


class Bert(Architecture):
    """The GGUF file holds the checkpoint's own tokenizer.json in place of a llama.cpp vocabulary."""

    arch = gguf.MODEL_ARCH.BERT

    @property
    def layers(self) -> int:
        return int(self._setting("num_hidden_layers", "n_layers"))

    @property
    def is_reranker(self) -> bool:
        return any(str(head).endswith("SequenceClassification") for head in self.config.get("architectures") or ())

    def describe(self, writer: gguf.GGUFWriter) -> None:
        self.require("hidden_act", "gelu", "gelu_new", "gelu_pytorch_tanh")
        self.require("activation", "gelu")
        self.require("position_embedding_type", "absolute")
        if self.is_reranker and len(self.config.get("id2label") or "ab") != 1:
            raise self.checkpoint.refuse("it is a classifier with several labels, and a reranker has one score")
        writer.add_context_length(self.config["max_position_embeddings"] - self._first_position)
        writer.add_block_count(self.layers)
        writer.add_embedding_length(self._setting("hidden_size", "dim"))
        writer.add_feed_forward_length(self._setting("intermediate_size", "hidden_dim"))
        writer.add_head_count(self._setting("num_attention_heads", "n_heads"))
        writer.add_layer_norm_eps(self.config.get("layer_norm_eps", 1e-12))
        writer.add_causal_attention(False)
        if self.is_reranker and self.config["model_type"] == "distilbert":
            writer.add_string("bert.classifier.activation", "relu")

    def describe_text(self, writer: gguf.GGUFWriter) -> None:
        """The tokenizer, the pooling and the prefixes, from the files beside config.json."""
        checkpoint, size = self.checkpoint, self._vocabulary_size
        tokenizer = self._tokenizer()
        if tokenizer.get_vocab_size() > size:
            raise checkpoint.refuse(f"its tokenizer has {tokenizer.get_vocab_size()} tokens, and its weights {size}")
        writer.add_tokenizer_model("none")
        writer.add_token_type_count(1)
        writer.add_vocab_size(size * (2 if self._has_second_segment else 1))
        writer.add_string(keys.TOKENIZER, tokenizer.to_str())
        writer.add_uint32(keys.SECOND_SEGMENT, size * self._has_second_segment)
        writer.add_pooling_type(gguf.PoolingType["RANK" if self.is_reranker else self._pooling()])
        own = checkpoint.settings("sentence_bert_config.json")
        writer.add_uint32(keys.MAX_TOKENS, min(int(own.get("max_seq_length") or 2**20), 2**20))
        writer.add_bool(keys.LOWER_CASE, bool(own.get("do_lower_case")))
        for kind, prefix in self._prefixes().items():
            writer.add_string(keys.PREFIX.format(kind), prefix)

    def tensors(self) -> list[Tensor]:
        if not 0 < self.layers <= len(self.checkpoint.tensors):
            raise self.checkpoint.refuse(f"its config.json gives {self.layers} layers, which its weights do not have")
        names, found = gguf.get_tensor_name_map(self.arch, self.layers), []
        for name, place in self.checkpoint.tensors.items():
            stem, _, kind = _plain(name).rpartition(".")
            if _UNUSED.match(_plain(name)) or (stem in _HEADS and not self.is_reranker):
                continue
            if (target := _HEADS.get(stem) or names.get_name(stem)) is None:
                raise self.checkpoint.refuse(f"llama.cpp has no place for its tensor {name}")
            rows, read = place.shape[0], partial(self.checkpoint.read, name)
            if target == "position_embd":
                rows, read = rows - self._first_position, partial(self._positions, name)
            elif target == "token_embd" and self._has_second_segment:
                rows, read = 2 * rows, partial(self._both_segments, name)
            found.append(Tensor(f"{target}.{kind}", (rows, *place.shape[1:]), read))
        return found

    def _setting(self, name: str, distilled: str) -> Any:
        return self.config[name if name in self.config else distilled]

    def _named(self, plain: str) -> str | None:
        return next((name for name in self.checkpoint.tensors if _plain(name) == plain), None)

    @property
    def _vocabulary_size(self) -> int:
        return self.checkpoint.tensors[self._named("embeddings.word_embeddings.weight") or "word_embeddings"].shape[0]

    @property
    def _first_position(self) -> int:
        """RoBERTa counts positions from after its padding token's id."""
        return 0 if self.config["model_type"] in ("bert", "distilbert") else int(self.config.get("pad_token_id", 1)) + 1

    @property
    def _has_second_segment(self) -> bool:
        return self.is_reranker and self.config.get("type_vocab_size", 1) > 1

    def _segments(self) -> NDArray[np.float32]:
        name = self._named("embeddings.token_type_embeddings.weight")
        return self.checkpoint.read(name).astype(np.float32) if name else np.zeros((1, 1), np.float32)

    def _positions(self, name: str) -> NDArray[Any]:
        """With the first segment's embedding, which every token has."""
        positions: NDArray[Any] = self.checkpoint.read(name)[self._first_position :] + self._segments()[0]
        return positions

    def _both_segments(self, name: str) -> NDArray[Any]:
        """llama.cpp takes no segment ids, so each token gets a second row for where it stands in the second text."""
        words, segments = self.checkpoint.read(name).astype(np.float32), self._segments()
        return np.concatenate([words, words + (segments[1] - segments[0])])

    def _tokenizer(self) -> Any:
        folder, settings = self.checkpoint.folder, self.checkpoint.settings("tokenizer_config.json")
        try:
            if (folder / "tokenizer.json").exists():
                return tokenizers.Tokenizer.from_str(files.read_text(folder / "tokenizer.json"))
            lower = bool(settings.get("do_lower_case", True))
            return tokenizers.BertWordPieceTokenizer(str(folder / "vocab.txt"), lowercase=lower)._tokenizer
        except Exception as error:  # the tokenizers package raises plain exceptions
            raise self.checkpoint.refuse(f"it has no usable tokenizer.json or vocab.txt ({error})") from None

    def _pooling(self) -> str:
        """As sentence-transformers does: the mean, unless modules.json says otherwise."""
        listed = self.checkpoint.folder / "modules.json"
        modes = ["mean"]
        for module in files.read_json(listed) if listed.exists() else ():
            kind = module["type"].rpartition(".")[2]
            if kind not in ("Transformer", "Pooling", "Normalize"):
                raise self.checkpoint.refuse(f"it has a {kind} module after its encoder")
            if kind == "Pooling":
                given = self.checkpoint.settings(f"{PurePosixPath(module['path']).name}/config.json")
                flagged = [key.removeprefix("pooling_mode_") for key, on in given.items() if "_mode_" in key and on]
                modes = [given["pooling_mode"]] if isinstance(given.get("pooling_mode"), str) else flagged
        if len(modes) != 1 or modes[0] not in _POOLING:
            raise self.checkpoint.refuse(f"its pooling is {' and '.join(modes) or 'in a file that is missing'}")
        return _POOLING[modes[0]]

    def _prefixes(self) -> dict[str, str]:
        settings = self.checkpoint.settings("config_sentence_transformers.json")
        prompts, names = settings.get("prompts") or {}, [self.checkpoint.name, self.config.get("_name_or_path", "")]
        stems = [PurePosixPath(str(name)).name.lower() for name in names]
        usual = next((pair for sign, pair in _PREFIXES.items() if any(re.fullmatch(sign, s) for s in stems)), ("", ""))
        found = {
            "query": prompts.get("query") or usual[0],
            "document": prompts.get("document") or prompts.get("passage") or prompts.get("corpus") or usual[1],
            "default": prompts.get(settings.get("default_prompt_name")),
        }
        return {kind: prefix for kind, prefix in found.items() if prefix}


def _plain(name: str) -> str:
    """Without the prefix of a model that has a head, and with today's names for a norm's weights."""
    name = re.sub(r"^(bert|roberta|distilbert)\.", "", name)
    return re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", name))
