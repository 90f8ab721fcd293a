"""A chat or a room as a JSON document."""

import base64
import json
import math
from array import array
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from unspool._utils import files, tables
from unspool.chat.branch import Branch
from unspool.chat.documents import KeptDocument
from unspool.chat.history.reading import read_history
from unspool.chat.message import ROOT, Message, parse_messages
from unspool.chat.notes import ReplyNotes
from unspool.chat.storage import importing, snapshots, upgrading
from unspool.chat.transcript import Transcript
from unspool.errors import InputError
from unspool.frontend.request import options as request_options
from unspool.retrieval.document import Document
from unspool.sampling import Sampler
from unspool.sampling.presets import toml
from unspool.tools.definitions import understood

FORMAT, VERSION = "unspool-chat", 4
DETAILS = ("id", "parent", "is_chosen", "documents", "notes", "tokens")
"""What is kept of a message beside its form for OpenAI."""
_SAMPLERS = ("sampler", "preset", "stages")

Vectors = tuple[str, Mapping[bytes, bytes]]
"""An embedder's identity, and its vectors by a digest of their passages."""


@dataclass(frozen=True)
class SavedChat:
    """A chat or a room as a file or a store holds it."""

    transcript: Transcript
    settings: dict[str, Any]
    """`options`, `template_options` and `recall`; perhaps `tools`, `embedder`, `summarize`, `summary` and
    `left_out`; for a room also `room`, with its cast and order."""
    vectors: Vectors = field(default_factory=lambda: ("", {}))
    vector_reader: Callable[[str], Mapping[bytes, bytes]] | None = None
    """In place of `vectors`, for a store, which keeps those of any number of embedders."""
    title: str | None = None
    """If it has been given one."""
    snapshot: Path | None = None
    """Where its KV cache is, if that was kept."""

    @property
    def messages(self) -> list[Message]:
        """The current branch."""
        return list(self.transcript.branch)

    def read_vectors(self, identity: str) -> Mapping[bytes, bytes]:
        if self.vector_reader:
            return self.vector_reader(identity)
        return self.vectors[1] if identity == self.vectors[0] else {}


def kind_of(settings: Mapping[str, Any]) -> str:
    return "room" if "room" in settings else "chat"


def plain_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Checked options as JSON values. Functions are left out, also from a sampler."""
    plain = {}
    for name, value in options.items():
        with suppress(TypeError):
            plain[name] = _plain_stages(value) if name in _SAMPLERS else _plain(value)
    return plain


def left_out(options: Mapping[str, Any], plain: Mapping[str, Any] | None = None) -> list[str]:
    """The names of the options that their `plain` form does not hold whole."""
    plain = plain_options(options) if plain is None else plain
    return [
        name
        for name, value in options.items()
        if name not in plain or (name in _SAMPLERS and len(plain[name]) < len([*value])) or hasattr(value, "model")
    ]


def _plain(value: Any) -> Any:
    return json.loads(json.dumps(_finite(value)))


def _plain_stages(sampler: Sampler) -> list[Any]:
    stages = []
    for stage in sampler:
        with suppress(InputError, TypeError):
            stages += _plain(toml.describe(Sampler(stage)))
    return stages


def _finite(value: Any) -> Any:
    """JSON has no infinity, and a bias of false is a ban too."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return False if value == -math.inf else value


def checked_options(plain: Any) -> dict[str, Any]:
    """The inverse of `plain_options`."""
    if not isinstance(plain, dict):
        raise InputError("options must be an object.")
    return request_options.checked({k: Sampler(*toml.rebuild(v)) if k in _SAMPLERS else v for k, v in plain.items()})


def message_form(message: Message) -> dict[str, Any]:
    form = message.as_dict()
    return form | {"images": [image.data_url() for image in message.images]} if message.images else form


def details_form(message: Message) -> dict[str, Any]:
    """What `message_form` leaves out: its place in the tree, its notes, and the ids that were sampled."""
    form: dict[str, Any] = {"id": message.id, "parent": message.parent}
    if not message.is_chosen:
        form["is_chosen"] = False
    if message.documents:
        form["documents"] = message.documents
    if message.notes:
        form["notes"] = asdict(message.notes)
    if message.notes and message.tokens:
        form["tokens"] = base64.b64encode(np.array(message.tokens, "<i4").tobytes()).decode()
    return form


def document_form(kept: KeptDocument) -> dict[str, Any]:
    return asdict(kept.document) | {"id": kept.id, "message": kept.message, "replaces": kept.replaces}


def to_json(value: Any, indent: int | None = None) -> str:
    """Half a surrogate pair is written as its escape."""
    try:
        return json.dumps(value, ensure_ascii=False, indent=indent).encode(errors="backslashreplace").decode()
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"The chat cannot be saved: {error}. Use plain values in template_options.") from None


def dumps(chat: SavedChat) -> str:
    """It gets the lowest version whose readers would lose none of its text, so that older releases open it."""
    transcript, kept = chat.transcript, chat.transcript.kept_documents
    is_tree = transcript.others or "room" in chat.settings or any(one.replaces for one in kept)
    version = 4 if is_tree else 3 if chat.title else 2 if kept or chat.settings.get("summarize") else 1
    document: dict[str, Any] = {"format": FORMAT, "version": version}
    document |= ({"title": chat.title} if chat.title else {}) | chat.settings
    document["messages"] = list(map(message_form, transcript.branch))
    if any(message.created for message in transcript.branch):
        document["created"] = [message.created for message in transcript.branch]
    document |= {"details": list(map(details_form, transcript.branch)), "next_id": transcript.next_id}
    if transcript.others:
        document["branches"] = [
            message_form(one) | details_form(one) | {"created": one.created} for one in transcript.others
        ]
    if kept:
        document["documents"] = list(map(document_form, kept))
    if chat.vectors[1]:
        encoded = {key.hex(): base64.b64encode(vector).decode() for key, vector in chat.vectors[1].items()}
        document["vectors"] = {chat.vectors[0]: encoded}
    return to_json(document, indent=1) + "\n"


def read(path: files.StrPath) -> SavedChat:
    return replace(loads(files.read_text(path), str(path)), snapshot=snapshots.beside(path))


def loads(text: str, name: str) -> SavedChat:
    """Unspool's format, OpenAI messages, ShareGPT, or SillyTavern's JSON Lines."""
    values = [value for _, value in tables.json_values(text, name)]
    if not values:
        raise InputError(f"{name} is empty. Check that it is the right file.")
    records = values[0] if len(values) == 1 and isinstance(values[0], list) else values
    lone = len(values) == 1 and isinstance(values[0], dict) and not importing.is_sillytavern_header(values[0])
    document = values[0] if lone else importing.from_records(records, name)
    if isinstance(document, dict) and (messages := importing.messages_of(document)) is not None:
        document = messages
    return parse(document, name)


def parse(document: Any, name: str) -> SavedChat:
    """Read Unspool's format, a list of OpenAI messages, or an object with such a list as `messages`."""
    if not isinstance(document, dict):
        document = {"messages": document}
    files.require_version(document.get("version", VERSION), VERSION, name)
    kinds: dict[str, Any] = {"options": dict, "template_options": dict, "recall": int, "room": dict, "tools": list}
    kinds |= {"summarize": int, "summary": list, "embedder": (str, type(None)), "left_out": list}
    kinds |= {"collections": list, "uses_tools": int} | dict.fromkeys(
        ("reranker", "preset_name", "own_summary"), (str, type(None))
    )
    settings = {key: document[key] for key in kinds if key in document}
    with reading(name):
        for key, value in settings.items():
            if not isinstance(value, kinds[key]):
                raise InputError(f"{key} cannot be {value!r:.40}.")
        if "tools" in settings:
            settings["tools"] = list(map(understood, settings["tools"]))
        if "version" not in document and "details" not in document:  # another program's, so it may hold anything
            document = document | {"messages": [one.as_dict() for one in read_history(document.get("messages"))[0]]}
        title = document["title"] if isinstance(document.get("title"), str) else None
        return SavedChat(_transcript(document), settings, _vectors(document.get("vectors")), title=title)


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Say which saved chat a fault is in."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{name} is not a saved chat, or is damaged: {error}") from None


def parse_branch(document: Mapping[str, Any]) -> list[Message]:
    """From `messages`, with their `details` and their times."""
    messages, times = parse_messages(document["messages"]), document.get("created")
    if not isinstance(times, list) or len(times) != len(messages):  # as after editing the file
        times = [None] * len(messages)
    return list(map(_with_details, messages, document["details"], times))


def parse_document(form: Any) -> KeptDocument:
    document, index = Document.from_json(form), form.get("message")
    return KeptDocument(_id(form.get("id")), document, None if index is None else _id(index), _ids(form, "replaces"))


def _transcript(document: dict[str, Any]) -> Transcript:
    given, details = document.get("messages"), document.get("details")
    if not isinstance(given, list):
        return Transcript.of(parse_messages(given))  # which says what is wrong
    for key in ("documents", "branches"):
        if not isinstance(document.get(key, []), list):
            raise InputError(f"{key} must be a list.")
    if "next_id" not in document or not isinstance(details, list) or len(details) != len(given):
        if document.get("branches"):
            raise InputError("it has branches, so details must have an entry for each of its messages.")
        document = document | upgrading.as_tree(len(given), details, document.get("documents", []))
    branch, forms = parse_branch(document), document.get("branches", [])
    others = [
        _with_details(one, form, form.get("created")) for one, form in zip(parse_messages(forms), forms, strict=True)
    ]
    kept = tuple(map(parse_document, document.get("documents", [])))
    ids = {ROOT, *(one.id for one in (*branch, *others))}
    is_linked = [one.parent for one in branch] == [ROOT, *(one.id for one in branch)][:-1]
    if not is_linked or len(ids) <= len(branch) + len(others) or any(one.parent not in ids for one in others):
        raise InputError("its messages' ids and parents do not form a tree.")
    next_id = max(_id(document["next_id"]), 1 + max(ids | {one.id for one in kept}))
    return Transcript(Branch(branch), tuple(others), kept, next_id)


def _with_details(message: Message, details: Any, created: Any) -> Message:
    if not isinstance(details, dict):
        raise InputError(f"a message's details cannot be {details!r:.40}.")
    tokens = array("i")
    if "tokens" in details:
        with suppress(TypeError, ValueError):  # the reply is whole without them
            tokens.frombytes(np.frombuffer(base64.b64decode(details["tokens"]), "<i4").astype(np.intc).tobytes())
    return replace(
        message,
        id=_id(details.get("id")),
        parent=_id(details.get("parent")),
        is_chosen=details.get("is_chosen") is not False,
        documents=_ids(details, "documents"),
        notes=ReplyNotes.from_json(details["notes"]) if "notes" in details else None,
        tokens=tokens,
        created=created if isinstance(created, float) else None,
    )


def _id(given: Any) -> int:
    if type(given) is not int or not 0 <= given < 2**52:  # the page's JavaScript counts exactly to 2**53
        raise InputError(f"an id cannot be {given!r:.40}.")
    return given


def _ids(form: Mapping[str, Any], key: str) -> tuple[int, ...]:
    if not isinstance(given := form.get(key, []), list):
        raise InputError(f"{key} must be a list of ids.")
    return tuple(map(_id, given))


def _vectors(given: Any) -> Vectors:
    """They are only a cache, so damaged ones are made again."""
    with suppress(AttributeError, TypeError, ValueError):
        ((identity, encoded),) = given.items()
        return identity, {bytes.fromhex(key): base64.b64decode(vector) for key, vector in encoded.items()}
    return "", {}
