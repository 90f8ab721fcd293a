"""A conversation's search of its own messages and documents."""

import copy
from collections.abc import Callable, Sequence
from typing import NamedTuple

from unspool.backends.tokenizer import Tokenizer
from unspool.chat.memory.dates import day_of
from unspool.chat.message import Message
from unspool.errors import OptionError
from unspool.retrieval.corpus import Corpus
from unspool.retrieval.document import Document
from unspool.retrieval.embedders import EmbedderChoice
from unspool.retrieval.passages import PASSAGE_BYTES, PassageList
from unspool.retrieval.retriever import Retriever

_DEFAULT_TOKENS, _DEFAULT_PASSAGES = 192, 5


class RecallBudget(NamedTuple):
    """How much of earlier messages one turn may quote. False if recall is off."""

    tokens: int = 0
    passages: int | None = None

    def __bool__(self) -> bool:
        return self.tokens > 0


def recall_budget(setting: object, context: int) -> RecallBudget:
    """A caller's budget is filled. The default is not, since many short quotations confuse a small model."""
    if not isinstance(setting, int) or setting < 0:
        raise OptionError(f"recall must be True, False or a budget in tokens, not {setting!r:.40}.")
    if setting is True:
        return RecallBudget(min(_DEFAULT_TOKENS, context // 4), _DEFAULT_PASSAGES)
    return RecallBudget(min(setting, context // 2))


def passage_size(budget: int, tokenizer: Tokenizer) -> int:
    """In bytes. With a small budget, two passages must still fit beside their heading."""
    sample = "Earlier: I said a few plain words."
    tokens = len(tokenizer.encode_text(sample))
    return max(24, min(PASSAGE_BYTES, (budget - tokens) * len(sample) // tokens // 2))


class Memory:
    """The passages of a conversation's messages and of its documents, on one index."""

    def __init__(self, embedder: EmbedderChoice, passage_bytes: int) -> None:
        self.retriever = Retriever(embedder)
        self.messages = PassageList(self.retriever.index, passage_bytes)
        """Each message's group is its speaker and its day."""
        self.corpus = Corpus(self.retriever.index)

    def fork(self) -> "Memory":
        clone = copy.copy(self)
        clone.retriever, clone.messages, clone.corpus = self.retriever.fork(), self.messages.fork(), self.corpus.fork()
        return clone

    def catch_up(self, history: Sequence[Message], length: int) -> PassageList:
        """The passages of the first `length` messages."""
        self.messages.truncate(length)
        for message in history[self.messages.num_sources : length]:
            text = "" if message.role == "system" else message.content
            self.messages.add(text, message.speaker, (message.speaker or message.role, day_of(message)))
        return self.messages

    def index_documents(self, documents: Sequence[Document]) -> None:
        """Split and embed them now, so that the next turn need not."""
        self.corpus.hold(documents)
        self.retriever.embed(self.corpus.passages)

    def idle_work(self) -> Callable[[], bool]:
        return self.retriever.idle_work(self.corpus.passages, self.messages)

    def export(self, *, only_new: bool) -> tuple[str, dict[bytes, bytes]]:
        return self.retriever.export(self.corpus.passages, self.messages, only_new=only_new)
