"""What a snapshot holds: each view's place in the history, the drawn ids in view, and the cells."""

from array import array
from collections.abc import Mapping
from dataclasses import replace

from unspool.chat.memory.recall import Recalled
from unspool.chat.message import Message
from unspool.chat.prompt.planner import View
from unspool.chat.storage import saved, snapshots
from unspool.engine.core import EngineCore
from unspool.frontend.client import EngineClient


def _key(client: EngineClient, history: list[Message], settings: Mapping[str, object]) -> str:
    shaping = {name: value for name, value in settings.items() if name in ("template_options", "room", "tools")}
    said = [saved.message_form(message) for message in history]
    return snapshots.digest([client.info.identity, client.info.context, client.template.source, shaping, said])


def take(
    label: str, client: EngineClient, history: list[Message], views: Mapping[str, View], settings: Mapping[str, object]
) -> None:
    if not client.info.identity:
        return
    exported = client.engine.call(lambda core: {name: core.cache.export(view.owner) for name, view in views.items()})
    slots = {name: slot for name, slot in exported.items() if slot}
    header = {
        name: {
            "place": [view.indices, view.seen, view.dropped, view.used, view.stand_in],
            "recalled": list(view.recalled.items()),
            "drawn": [(at, list(history[at].tokens)) for at in view.visible(len(history)) if history[at].tokens],
            "slot": [slots[name].tokens, slots[name].exact],
        }
        for name, view in views.items()
        if name in slots
    }
    if header:
        snapshots.write(label, _key(client, history, settings), header, [slots[name].state for name in header])


def restore(
    client: EngineClient, history: list[Message], views: Mapping[str, View], settings: Mapping[str, object]
) -> None:
    found = snapshots.read(_key(client, history, settings)) if client.info.identity else None
    if found is None:
        return
    header, states = found
    for name, entry in header.items():
        view = views[name]
        view.reset()
        view.indices, view.seen, view.dropped, view.used, view.stand_in = entry["place"]
        view.recalled = {at: Recalled(text, tuple(indices)) for at, (text, indices) in entry["recalled"]}
        for at, tokens in entry["drawn"]:
            history[at] = replace(history[at], tokens=array("i", tokens))

    def park(core: EngineCore) -> None:
        for (name, entry), state in zip(header.items(), states, strict=True):
            core.cache.adopt(views[name].owner, *entry["slot"], state=state)

    client.engine.call(park)
