"""All that was said in a conversation, as a tree of messages that never changes."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count

from unspool.chat import documents
from unspool.chat.branch import Branch
from unspool.chat.documents import Kept, KeptDocument
from unspool.chat.message import ROOT, Message
from unspool.retrieval.document import Document

MAX_VERSIONS = 100


@dataclass(frozen=True, eq=False)
class Transcript:
    """A tree of messages, the branch of it that the conversation is on, and its documents.

    Messages with one parent are versions of each other. An index is a place on the current branch, from 0. Each change
    returns a new transcript, which shares with this one all that is the same.
    """

    branch: Branch = field(default_factory=Branch)
    """From the first message to the current leaf."""
    others: tuple[Message, ...] = ()
    """The messages of all other branches."""
    kept_documents: Kept = ()
    next_id: int = ROOT + 1
    """For a message or a document. No id is given twice."""

    @classmethod
    def of(cls, messages: Sequence[Message]) -> "Transcript":
        """With one branch. Messages keep the ids that they have."""
        ids, parent = count(1 + max((message.id for message in messages), default=ROOT)), ROOT
        linked: dict[int, Message] = {}
        for message in messages:
            id = next(ids) if message.id == ROOT or message.id in linked else message.id
            linked[id] = (
                message if (message.id, message.parent) == (id, parent) else replace(message, id=id, parent=parent)
            )
            parent = id
        return cls(Branch(linked.values()), next_id=next(ids))

    @property
    def system(self) -> Message | None:
        """The system prompt, which all branches share."""
        return next((first for first in self.branch[:1] if first.role == "system"), None)

    def index_of(self, id: int) -> int | None:
        """None unless that message is on the current branch."""
        return next((at for at in reversed(range(len(self.branch))) if self.branch[at].id == id), None)

    def versions(self, index: int) -> list[Message]:
        """A message among its siblings, oldest first."""
        message = self.branch[index]
        return sorted([message, *(one for one in self.others if one.parent == message.parent)], key=lambda one: one.id)

    def documents(self, length: int | None = None) -> list[Document]:
        """Those that are attached: now, or for a reply to the first `length` messages."""
        return [one.document for one in self._attached(length)]

    def appended(self, messages: Iterable[Message], read: Sequence[Document] = ()) -> "Transcript":
        """The documents that were `read` come with the last of the messages."""
        parent, added = self.branch[-1].id if self.branch else ROOT, list[Message]()
        for id, message in enumerate(messages, self.next_id):
            added.append(replace(message, id=id, parent=added[-1].id if added else parent))
        branch = self.branch.spliced(len(self.branch), added)
        result = replace(self, branch=branch, next_id=self.next_id + len(added))
        for document in read:
            leaf = result.branch[-1]
            result = result.amended(len(branch) - 1, replace(leaf, documents=(*leaf.documents, result.next_id)))
            result = result.with_document(document, len(branch) - 1)
        return result

    def branched(self, index: int, message: Message) -> "Transcript":
        """On a new branch that ends with `message` at `index`, as the newest version of any that stood there."""
        if index == len(self.branch):
            return self.appended([message])
        result = self._set_aside(index).appended([message])
        return result._without(result.versions(index)[:-MAX_VERSIONS])

    def amended(self, index: int, message: Message) -> "Transcript":
        """With a new state of the same message, as when it is pinned or continued."""
        return replace(self, branch=self.branch.spliced(index, [message, *self.branch[index + 1 :]]))

    def edited(self, index: int, text: str) -> "Transcript":
        """On a new branch, where copies of the later messages follow the new text. The system prompt is replaced."""
        old, later = self.branch[index], self.branch[index + 1 :]
        if old is self.system:
            return self.amended(index, replace(old, content=text)).without_quotations()
        result = self.branched(index, replace(old, content=text, tokens=(), notes=None))
        forks, followed = {one.parent for one in later}, {one.parent for one in self.others}
        spare = [one for one in self.others if one.parent in forks and one.role == "assistant"]
        spare = [one for one in spare if one.id not in followed]  # the later replies' versions that lead nowhere
        ids = dict(zip(sorted(one.id for one in (*later, *spare)), count(result.next_id)))
        parents = {old.id: result.branch[-1].id, **ids}

        def copied(message: Message) -> Message:
            return replace(message.without_quotations(), id=ids[message.id], parent=parents[message.parent])

        return Transcript(
            result.branch.spliced(index + 1, map(copied, later)),
            (*result.others, *map(copied, spare)),
            result.kept_documents,
            result.next_id + len(ids),
        )

    def switched(self, index: int, version: Message) -> "Transcript":
        """On the branch of another of `versions(index)`, as it was left.

        A reply that nothing has followed takes the later messages over.
        """
        old, children = self.branch[index], self._children()
        if version is old:
            return self
        line, result = [replace(version, is_chosen=True, pinned=old.pinned)], self
        if version.role == "assistant" and not children[version.id] and index + 1 < len(self.branch):
            line += [replace(self.branch[index + 1], parent=version.id), *self.branch[index + 2 :]]
            others = tuple(replace(one, parent=version.id) if one.parent == old.id else one for one in self.others)
            result = replace(self, branch=self.branch.spliced(index + 1, ()), others=others)
        else:
            while below := children[line[-1].id]:
                line.append(max(below, key=lambda one: one.is_chosen))
        result, ids = result._set_aside(index), {one.id for one in line}
        others = tuple(one for one in result.others if one.id not in ids)
        return replace(result, branch=result.branch.spliced(index, line), others=others)

    def truncated(self, length: int) -> "Transcript":
        """Without all that has followed the first `length` messages, on any branch, and its documents."""
        return self._set_aside(length)._without(self.versions(length)) if length < len(self.branch) else self

    def with_system(self, text: str) -> "Transcript":
        """With a system prompt where there was none; or, if the text is empty, without the one that there was."""
        new = [Message("system", text, id=self.next_id)] if text else []
        by, old_root, root = (1, ROOT, self.next_id) if text else (-1, self.branch[0].id, ROOT)

        def moved(message: Message) -> Message:
            parent = root if message.parent == old_root else message.parent
            return replace(message, parent=parent, notes=message.notes and message.notes.renumbered(by))

        return Transcript(
            Branch([*new, *map(moved, self.branch[not text :])]),
            tuple(map(moved, self.others)),
            tuple(one.moved(by) for one in self.kept_documents),
            self.next_id + len(new),
        )

    def with_document(self, document: Document, message: int | None = None) -> "Transcript":
        """It replaces its older version. Without the index of a `message` that brings it, it is on every branch."""
        new = KeptDocument(self.next_id, document, message)
        kept = documents.with_version(self.kept_documents, self._attached(), new)
        return replace(self, kept_documents=kept, next_id=self.next_id + 1)

    def without_document(self, name: str) -> "Transcript":
        named = [one for one in self._attached() if one.document.name == name]
        return replace(self, kept_documents=documents.without(self.kept_documents, named))

    def without_quotations(self) -> "Transcript":
        """Without what replies have kept of their prompts' text, for when its source has been taken away."""
        return self.mapped(Message.without_quotations)

    def mapped(self, change: Callable[[Message], Message]) -> "Transcript":
        """With each message of every branch in a new state."""
        return replace(self, branch=Branch(map(change, self.branch)), others=tuple(map(change, self.others)))

    def with_tokens(self, sampled: Mapping[int, Sequence[int]]) -> "Transcript":
        """With the sampled ids that the KV cache holds, by their messages' places on the current branch."""
        start = min(sampled, default=len(self.branch))
        rest = enumerate(self.branch[start:], start)
        changed = [replace(message, tokens=sampled[at]) if at in sampled else message for at, message in rest]
        return replace(self, branch=self.branch.spliced(start, changed))

    def _attached(self, length: int | None = None) -> list[KeptDocument]:
        places = range(len(self.branch))[:length]
        return documents.attached(self.kept_documents, lambda at, id: at in places and id in self.branch[at].documents)

    def _children(self) -> defaultdict[int, list[Message]]:
        """By their parent's id, the messages of other branches."""
        children = defaultdict(list)
        for message in self.others:
            children[message.parent].append(message)
        return children

    def _set_aside(self, index: int) -> "Transcript":
        first, *later = self.branch[index:]
        others = (*self.others, replace(first, is_chosen=False), *later)
        return replace(self, branch=self.branch.spliced(index, ()), others=others)

    def _without(self, messages: Sequence[Message]) -> "Transcript":
        """Without these messages of other branches, all that follows them, and the documents that only they brought."""
        if not messages:
            return self
        gone, children = list(messages), self._children()
        for message in gone:  # which grows
            gone += children[message.id]
        ids = {message.id for message in gone}
        others = tuple(one for one in self.others if one.id not in ids)
        if lost := {id for message in gone for id in message.documents}:
            lost -= {id for message in (*self.branch, *others) for id in message.documents}
        kept = tuple(one for one in self.kept_documents if one.id not in lost)
        return replace(self, others=others, kept_documents=kept)
