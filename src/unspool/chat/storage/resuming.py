"""What a snapshot holds: each speaker's window, the sampled ids of the replies in it, and its KV cache."""

from array import array
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from unspool.chat.prompt.preface import Preface
from unspool.chat.prompt.window import ChatWindow
from unspool.chat.storage import saved, snapshots
from unspool.chat.transcript import Transcript
from unspool.engine.kv_cache import disk_file
from unspool.engine.kv_cache.slot import CacheScope
from unspool.frontend.client import EngineClient

_VERSION = 3  # part of every key, so that a snapshot of another version is a miss


def take(
    path: Path,
    client: EngineClient,
    transcript: Transcript,
    windows: Mapping[str, ChatWindow],
    settings: Mapping[str, Any],
    salt: str,
) -> None:
    """Write what each window last computed. Those that have nothing cached are left out."""
    if not client.info.identity:
        return
    slots = {name: slot for name, window in windows.items() if (slot := client.engine.export_slot(window.scope))}
    if slots and sum(buffer.size for slot in slots.values() for buffer in slot.buffers) <= snapshots.MOST_BYTES:
        notes = {name: _note(windows[name], transcript) for name in slots}
        disk_file.write(path, _key(client, transcript, settings, salt), notes, list(slots.values()))


def restore(
    path: Path, client: EngineClient, transcript: Transcript, settings: Mapping[str, Any], salt: str
) -> tuple[Transcript, dict[str, ChatWindow]]:
    """Hand the engine a snapshot's KV cache, if it is this transcript's.

    Returns the transcript with the ids that were sampled, and the speakers' windows, each under a new scope.
    """
    sampled, windows = dict[int, Sequence[int]](), dict[str, ChatWindow]()
    if client.info.identity and path.is_file():
        notes, slots = disk_file.read(path, _key(client, transcript, settings, salt)) or ({}, [])
        for (name, note), slot in zip(notes.items(), slots, strict=True):
            client.engine.import_slot(slot, scope := CacheScope(), salt)
            prefaces = {at: Preface.from_json(fields) for at, fields in note["prefaces"]}
            windows[name] = replace(ChatWindow(scope, *note["place"]), prefaces=prefaces, removed=note["removed"])
            sampled |= {at: array("i", tokens) for at, tokens in note["drawn"]}
    return transcript.with_tokens(sampled), windows


def _note(window: ChatWindow, transcript: Transcript) -> dict[str, Any]:
    branch = transcript.branch
    counts = window.num_seen, window.dropped_tokens, window.used_tokens, window.placeholder_length
    return {
        "place": [list(window.indices), *counts],
        "removed": window.removed,
        "prefaces": [(at, asdict(preface)) for at, preface in window.prefaces.items()],
        "drawn": [(at, list(branch[at].tokens)) for at in window.visible(len(branch)) if branch[at].tokens],
    }


def _key(client: EngineClient, transcript: Transcript, settings: Mapping[str, Any], salt: str) -> str:
    """A digest of all that the KV cache depends on."""
    shaping = {name: value for name, value in settings.items() if name in ("template_options", "room", "tools")}
    if texts := [(document.name, document.text) for document in transcript.documents()]:
        shaping["documents"] = disk_file.digest(texts)
    if salt:
        shaping["cache_salt"] = salt
    said = [saved.message_form(message) for message in transcript.branch]
    return disk_file.digest(
        [_VERSION, client.info.identity, client.info.context, client.template.source, shaping, said]
    )
