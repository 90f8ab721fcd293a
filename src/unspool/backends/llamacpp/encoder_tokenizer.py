"""An encoder's tokenizer: the checkpoint's own for a converted file, and llama.cpp's for any other."""

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from unspool.backends.llamacpp import encoder_keys as keys
from unspool.backends.llamacpp.header import Header
from unspool.backends.llamacpp.native import lib
from unspool.backends.llamacpp.tokenizer import LlamaTokenizer
from unspool.errors import ModelError

Frame = list[list[int]]
"""The special tokens before, between and after the texts of one input."""


class EncoderTokenizer(ABC):
    single: Frame
    pair: Frame
    second_segment = 0
    """What is added to the ids of a pair's second text."""

    @abstractmethod
    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Ids without special tokens, and of any length. What looks like a special token stays text."""


class _Converted(EncoderTokenizer):
    def __init__(self, header: Header, size: int) -> None:
        import tokenizers

        self._lower = bool(header.metadata.get(keys.LOWER_CASE))
        try:
            self.second_segment = int(header.metadata.get(keys.SECOND_SEGMENT, 0))
            self._tokenizer = tokenizer = tokenizers.Tokenizer.from_str(header.metadata[keys.TOKENIZER])
            tokenizer.no_truncation()
            tokenizer.no_padding()
            tokenizer.encode_special_tokens = True
            self.single, self.pair = self._frame(tokenizer.encode("a")), self._frame(tokenizer.encode("a", "b"))
            if max(tokenizer.get_vocab().values()) + self.second_segment >= size:
                raise ValueError("it has more tokens than the weights")
        except Exception as error:  # the tokenizers package raises plain exceptions
            raise ModelError(f"{header.paths[0]} has a damaged tokenizer ({error}). Convert it again.") from None

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        # One by one, since a batch would start a pool of threads that compete with the model's.
        prepared = (text.strip().lower() if self._lower else text.strip() for text in texts)
        return [self._tokenizer.encode(text, add_special_tokens=False).ids for text in prepared]

    def _frame(self, example: Any) -> Frame:
        frame: Frame = [[]]
        for token, segment, text in zip(example.ids, example.type_ids, example.sequence_ids, strict=True):
            if text is None:
                frame[-1].append(token + self.second_segment * (segment > 0))
            elif text == len(frame) - 1:
                frame.append([])
        return frame


class _Native(EncoderTokenizer):
    def __init__(self, model: Any) -> None:
        self._tokenizer, vocab = LlamaTokenizer(model), lib.llama_model_get_vocab(model)
        plain, tokens = self._tokenizer.encode("a"), (ctypes.c_int32 * 16)()
        framed = tokens[: lib.llama_tokenize(vocab, b"a", 1, tokens, len(tokens), True, False)]
        start = framed.index(plain[0])
        before, after = framed[:start], framed[start + len(plain) :]
        separator = [lib.llama_vocab_sep(vocab)] * (
            lib.llama_vocab_get_add_sep(vocab) and lib.llama_vocab_sep(vocab) >= 0
        )
        is_wordpiece = lib.llama_vocab_type(vocab) == lib.LLAMA_VOCAB_TYPE_WPM
        self.single, self.pair = [before, after], [before, after + ([] if is_wordpiece else separator), after]

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return [self._tokenizer.encode_text(text.strip()) for text in texts]


def open_tokenizer(header: Header, model: Any) -> EncoderTokenizer:
    if keys.TOKENIZER in header.metadata:
        return _Converted(header, lib.llama_vocab_n_tokens(lib.llama_model_get_vocab(model)))
    return _Native(model)
