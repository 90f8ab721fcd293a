"""What the model sees of documents, and of a message that is longer than the window."""

import heapq
import re
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import starmap

from unspool._utils.tokens import common_prefix
from unspool.backends.tokenizer import Tokenizer
from unspool.chat.memory import followups
from unspool.chat.memory.memory import Memory
from unspool.chat.prompt.preface import PassageKey, Preface
from unspool.chat.prompt.shortening import ELISION
from unspool.embedding.models import Reranker
from unspool.frontend.reply.reply import Source
from unspool.retrieval.collection import Collection
from unspool.retrieval.corpus import SENTENCES
from unspool.retrieval.document import Document
from unspool.retrieval.passages import PASSAGE_BYTES, Passage, PassageList
from unspool.retrieval.selection import RERANKED, Hit, bearing, reranked, runs, select

MOST_SOURCES = 5

_FEW_DOCUMENTS = 8  # of more than these, all stand whole or none does: the first that fit are no likelier to matter
_LOGITS_BEHIND = 6  # how far a reranker may score a passage below its best
_ENDS = 2  # passages at each end of a long message, where its question stands
_QUESTION = re.compile(r"[^.!?\n。！？]+[?？]")


@dataclass(frozen=True)
class Attachments:
    """What a branch draws on. Short documents stand in the system prompt; long ones and collections are searched."""

    documents: tuple[Document, ...] = ()
    whole_sizes: tuple[int, ...] = ()
    """For each, its tokens if it stands whole in the system prompt, or 0 if it is searched."""
    collections: tuple[Collection, ...] = ()
    reranker: Reranker | None = None

    @property
    def is_searched(self) -> bool:
        return bool(self.collections or self.searched)

    def changed_to(self, given: Sequence[Document], room: int, tokenizer: Tokenizer) -> "Attachments":
        """`room` is the tokens that all whole documents may take together."""
        documents = tuple(given)
        sizes = list(self.whole_sizes[: common_prefix(self.documents, documents)])
        for document in documents[len(sizes) :]:
            left = room - sum(sizes)
            size = len(tokenizer.encode_text(_whole(document))) if len(document.text) <= 16 * left else left + 1
            sizes.append(size if size <= left else 0)
        is_crowded = len(sizes) > _FEW_DOCUMENTS and not all(sizes)
        return replace(self, documents=documents, whole_sizes=(0,) * len(sizes) if is_crowded else tuple(sizes))

    def differs_within(self, other: "Attachments") -> bool:
        """Whether they differ by more than documents at the end of one. Quotations are then out of date."""
        return any(ours is not theirs for ours, theirs in zip(self.documents, other.documents, strict=False))

    @property
    def whole(self) -> list[Document]:
        return [document for document, size in zip(self.documents, self.whole_sizes, strict=True) if size]

    @property
    def searched(self) -> list[Document]:
        return [document for document, size in zip(self.documents, self.whole_sizes, strict=True) if not size]

    @property
    def whole_text(self) -> str:
        return "".join(map(_whole, self.whole)).rstrip()


def for_question(
    memory: Memory,
    attachments: Attachments,
    question: str,
    *,
    earlier: Iterable[str],
    shown: Sequence[Preface],
    brings_documents: bool,
    budget: int,
    tokenizer: Tokenizer,
) -> Preface:
    """The few passages that bear on it, numbered. If none does though the documents are new, their beginnings.

    `earlier` are the user's messages before it, newest first. What is `shown` already is only referred to.
    """
    quoted = {key for preface in shown for key in preface.passages if key[0] < 0}
    memory.corpus.hold(attachments.searched)
    for collection in attachments.collections:
        collection.follow_changes()
    hits = followups.find(partial(_search, memory, attachments), question, earlier)
    choices = [[hit.core, hit.source] for hit in hits[:MOST_SOURCES]]
    if not hits and attachments.searched and (brings_documents or not quoted):
        choices = memory.corpus.beginnings(budget // 16)[:MOST_SOURCES]

    def quotation(number: int, source: Source) -> str:
        place = source.place if source.heading in source.place else f"{source.place}, {source.heading}"
        text = "(quoted above)" if _key(source) in quoted else source.text
        return f"[{number}] {source.file[-120:]}, {place}\n{text}\n\n"

    sources = _fitted(choices, budget - 1, lambda source: len(tokenizer.encode_text(quotation(99, source))))
    return Preface(
        quotes="".join(starmap(quotation, enumerate(sources, len(attachments.whole) + 1))),
        passages=tuple((key[0], -1) if key in quoted else key for key in map(_key, sources)),
        sources=tuple(sources),
    )


def _search(memory: Memory, attachments: Attachments, query: str) -> list[Hit]:
    """Best first. Each place's own order stands, and they take turns by the strength of their evidence."""
    limit, places = RERANKED if attachments.reranker else MOST_SOURCES, attachments.collections
    found = [memory.corpus.hits(memory.retriever, query, limit)]
    for collection in places:
        label = collection.name if sum(one.name == collection.name for one in places) == 1 else collection.path
        prefix = f"{label}/" if len(places) > 1 or attachments.documents else ""
        found.append([hit.under(prefix) for hit in collection.hits(query, limit)])
    hits = list(heapq.merge(*map(bearing, found), key=lambda hit: -hit.evidence))
    if hits and attachments.reranker:
        hits = reranked([hit for some in found for hit in some], query, attachments.reranker)
        hits = [hit for hit in hits if hit.score >= hits[0].score - _LOGITS_BEHIND]
    elif len(found) > 1:
        hits = [hit for hit in hits if hit.evidence >= max(one.evidence for one in hits) / 3]
    distinct = {hit.source.text: hit for hit in reversed(hits)}
    return [hit for hit in hits if distinct[hit.source.text] is hit]


def _fitted(choices: Sequence[Sequence[Source]], budget: int, cost: Callable[[Source], int]) -> list[Source]:
    """Each lists longer and longer forms of one source. All that fit get their shortest, and then they grow in turn."""
    chosen: dict[int, tuple[Source, int]] = {}
    for step in range(max(map(len, choices), default=0)):
        for at, forms in enumerate(choices):
            if step < len(forms) and (at in chosen or not step):
                size, before = cost(forms[step]), chosen[at][1] if at in chosen else 0
                source = forms[step]
                while not chosen and size > budget and len(source.body) > 16:  # the best is cut rather than lost
                    size = cost(
                        source := replace(source, text=source.header + source.body[: len(source.body) * 3 // 4])
                    )
                if size - before <= budget:
                    chosen[at], budget = (source, size), budget - size + before
    return [source for source, _ in chosen.values()]


def _key(source: Source) -> PassageKey:
    return -1 - zlib.crc32(f"{source.file}\n{source.text}".encode(errors="replace")), source.start


def from_message(memory: Memory, index: int, text: str, *, budget: int, tokenizer: Tokenizer) -> Preface:
    """A long message's two ends, and between them the passages that bear on what the ends ask."""
    passages, document = PassageList(memory.retriever.index, PASSAGE_BYTES), Document(f"message {index}", text)
    passages.add(text)
    count = len(passages)
    ends = list(dict.fromkeys(at for step in range(min(_ENDS, count)) for at in (count - 1 - step, step)))
    asked = [text[passages[at].start : passages[at].end] for at in sorted(ends)]
    question = " ".join(_QUESTION.findall("\n".join(asked))) or " ".join(asked[:1] + asked[-1:])
    order = memory.retriever.search(passages, question, SENTENCES, count).places.tolist()
    beside = [place + step for place in order[:2] for step in (1, -1) if 0 <= place + step < count]

    def cost(passage: Passage, chosen: Sequence[Passage]) -> int:
        return len(tokenizer.encode_text(ELISION + text[passage.start : passage.end]))

    places = select(passages, [*ends, *order[:6], *beside, *order[6:], *range(count)], budget, cost)
    kept = [
        Source(document.name, document.place_of(run.start), text[run.start : run.end], run.start)
        for run in runs(passages, places)
    ]
    return Preface(
        excerpt=ELISION.join(source.text for source in kept),
        passages=tuple((index, passages[place].start) for place in places),
        sources=tuple(kept),
    )


def _whole(document: Document) -> str:
    return f"[{document.name[:80]}]\n{document.text.strip()}\n\n"
