"""Several characters and any number of people in one conversation."""

import random
import secrets
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any, Unpack

from unspool._utils.strings import checked_text
from unspool.chat.conversation import Conversation, Preparation
from unspool.chat.conversation.defaults import Defaults
from unspool.chat.message import Message
from unspool.chat.planning import Perspective, TurnRequest
from unspool.chat.prompt.renderer import PromptRenderer
from unspool.chat.room.cast import Character, checked_name, parse_cast
from unspool.chat.room.macros import Opening
from unspool.chat.room.order import ORDERS, SpeakerContext
from unspool.chat.room.repeats import against_repeats, room_defaults
from unspool.chat.room.script import LISTENER, Script
from unspool.chat.room.sheet import CharacterSheet
from unspool.chat.storage import saved
from unspool.chat.storage.journal import Journal
from unspool.chat.turn import replay
from unspool.errors import ContextOverflow, InputError, OptionError, UnspoolWarning, suggest
from unspool.frontend.client import EngineClient
from unspool.frontend.reply.reply import Reply
from unspool.frontend.request.keywords import GenerateOptions
from unspool.frontend.request.options import Options
from unspool.frontend.request.request import Prompt
from unspool.sampling.draw import hash64
from unspool.text.reshaping import PLACEHOLDER_TEXT
from unspool.text.template import ChatTemplate

Order = str | Callable[[list[dict[str, Any]], list[str]], str]
"""A rule's name, or a function from the recent messages and the characters' names to one of these names."""

_RECENT = 100  # messages that a user's order sees, and that a line should not repeat
_PREPARED = 4  # characters
_PLAIN = "{% for message in messages %}{{ message.content | trim }}\n{% endfor %}"
_FUNCTION = "function"  # the order of a saved room whose own was one
_NO_FUNCTION = (
    "This room's speakers were picked by a Python function, which cannot be saved. Give an order when you open it "
    "(order=, --order, or Cast in the page), or name each speaker."
)


class Room(Conversation):
    """A group chat. Made by `Model.room`. Its messages carry a `name`; a character's have the role "assistant"."""

    def __init__(
        self,
        client: EngineClient,
        cast: Sequence[Character],
        found: saved.SavedChat,
        defaults: Mapping[str, Any],
        journal: Journal | None = None,
        *,
        check_embedder: bool = True,
        greet: bool = False,
        order: Order = "random",
        user: str = "User",
        scenario: str = "",
        opening: Opening | None = None,
        retries: int = 0,
    ) -> None:
        super().__init__(client, found, defaults)
        self.user = checked_name(user)
        seed = client.options(defaults).seed
        self._opening = opening or Opening(secrets.randbits(63) if seed < 0 else seed, datetime.now())
        self._retries = retries
        self._seat(cast, order, scenario)
        if order is _lost_function:
            warnings.warn(_NO_FUNCTION, UnspoolWarning, stacklevel=4)
        self._state.open(found, journal, check_embedder=check_embedder)
        self._greet(cast if greet else ())

    def _greet(self, cast: Iterable[Character]) -> None:
        for character in cast:
            if greeting := self._script.sheets[character.name].greeting:
                self.say(character.name, greeting)

    @property
    def _seed(self) -> int:
        """For the order and the lines. The macros keep the seed that the room opened with."""
        seed = int({**self._client.defaults, **self._state.defaults.options}.get("seed", -1))
        return self._opening.seed if seed < 0 else seed

    def _seat(self, cast: Sequence[Character], order: Order, scenario: str) -> None:
        if not callable(order) and (not isinstance(order, str) or order not in ORDERS):
            raise OptionError(f"order must be a function or one of {', '.join(ORDERS)}, not {order!r:.40}.")
        client, transcript, scenario = self._client, self._transcript, checked_text(scenario, "The scenario")
        sheets = {c.name: CharacterSheet.of(c, scenario, self.user, self._opening, client) for c in cast}
        spoken = (checked_name(line.name) for line in (*transcript.branch, *transcript.others))
        script = Script(sheets, self.user, list(dict.fromkeys([*sheets, self.user, *spoken])))
        plain = PromptRenderer(client, {}, ChatTemplate(_PLAIN, client.tokenizer))
        perspectives = {LISTENER: Perspective(plain, script.present)}
        for name, sheet in sheets.items():
            as_transcript = {"assistant": name, "labelled": True} if client.template.labels else {}
            options = {**self._settings.get("template_options", {}), **as_transcript}
            lore = sheet.lore if sheet.has_lore else None
            perspectives[name] = Perspective(PromptRenderer(client, options, merge=True), script.present, lore)
        context = self._context.seated(perspectives, max(map(script.introduction, sheets), key=len))
        for name in sheets:
            try:
                context.plan(transcript, TurnRequest(0, speaker=name))
            except ContextOverflow as error:
                raise ContextOverflow(f"{name}'s description is too long. {error}") from None
        self._characters = {character.name: character for character in cast}
        self._order, self._scenario, self._script, self._state.context = order, scenario, script, context
        context.speaker = self._last_speaker() or cast[0].name
        self._update_saved_form()

    def _set_defaults(self, defaults: Defaults) -> None:
        seed, self._state.defaults = self._seed, defaults
        if self._seed != seed:
            self._retries = 0
            self._update_saved_form()

    @property
    def cast(self) -> list[Character]:
        """The characters."""
        return list(self._characters.values())

    def recast(
        self, characters: Any, *, order: Order | None = None, scenario: str | None = None, greet: bool = False
    ) -> None:
        """Change the characters, and perhaps the order and the scenario. The lines stay; a fault changes nothing.

        With `greet`, a character says its greeting if that is new to the room.
        """
        with self._state.queue.settled():
            known, introduced = {one.greeting for one in self.cast}, self._introductions()
            self._seat(parse_cast(characters), order or self._order, self._scenario if scenario is None else scenario)
            if self._introductions() != introduced:
                self._state.transcript = replay.without_bases(self._transcript)
            self._state.store()
            self._greet(one for one in self.cast if greet and one.greeting not in known)

    def _introductions(self) -> list[str]:
        return list(map(self._script.introduction, self.names))

    @property
    def names(self) -> list[str]:
        """The characters' names."""
        return list(self._characters)

    def say(self, name: str, text: str) -> None:
        """Add a person's line, or put one in a character's mouth. Waits for a running reply."""
        name = checked_name(name)
        line = Message(
            "assistant" if name in self._characters else "user", checked_text(text, "A line"), extra={"name": name}
        )
        with self._state.changing():
            if name not in self._script.labels:
                self._script, context = replace(self._script, labels=[*self._script.labels, name]), self._context
                context.perspectives = {
                    speaker: replace(one, present=self._script.present) for speaker, one in context.perspectives.items()
                }
            self._state.append([line])

    def next(self, speaker: str | None = None, **options: Unpack[GenerateOptions]) -> Reply:
        """Start the next line: by `speaker`, or by whom the room's order picks. Waits for a running reply."""
        with self._state.queue.settled():
            name = self._known(self._pick() if speaker is None else speaker)
            return self._take_turn(lambda: TurnRequest(len(self._transcript.branch), speaker=name), options)

    def prepare(self, text: str = "") -> Preparation:
        """Prefill the characters' prompts while the engine is idle, with the user's line as far as it is typed."""
        typed = [Message("user", checked_text(text, "A line"), extra={"name": self.user})] if text.strip() else []

        def turns() -> list[TurnRequest]:
            start = self.names.index(self._context.speaker) + 1
            likely_first = (self.names[start:] + self.names[:start])[:_PREPARED]
            return [TurnRequest(len(self._transcript.branch), typed, name) for name in likely_first]

        return self._prepare(turns)

    def regenerate(self, **options: Unpack[GenerateOptions]) -> Reply:
        """Let the character who spoke last say something else. If it has left or been renamed, another does."""
        with self._state.queue.settled():
            if not self._transcript.branch or self._transcript.branch[-1].role != "assistant":
                raise InputError("There is nothing to regenerate: the last line is not a character's.")
            self._retries += 1
            self._update_saved_form()
            branch = self._transcript.branch
            spoken = {line.name for line in branch}
            likely = [one for one in self.names if one == branch[-1].name] + [n for n in self.names if n not in spoken]
            turn = TurnRequest(len(branch) - 1, speaker=likely[0] if likely else self._known(self._pick()))
            return self._take_turn(lambda: turn, options)

    def continue_reply(self, **options: Unpack[GenerateOptions]) -> Reply:
        """Let the last line go on. Waits for a running reply, so that the speaker is known."""
        with self._state.queue.settled():
            return super().continue_reply(**options)

    def undo(self) -> list[dict[str, Any]]:
        """Delete the last line and its other versions, and return it in a list."""
        with self._state.queue.settled():
            if not self._transcript.branch:
                raise InputError("There is nothing to undo: no one has spoken yet.")
            return self.truncate(-1)

    def _known(self, name: object) -> str:
        for known in self._characters:
            if known.casefold() == str(name).casefold():
                return known
        raise InputError(
            f"{name!r:.80} is not one of {', '.join(self._characters)}.{suggest(str(name), self._characters)}"
        )

    def _speaker_of(self, message: Message) -> str:
        return self._known(message.name)

    def _last_speaker(self) -> str | None:
        return next((line.name for line in reversed(self._transcript.branch) if line.name in self._characters), None)

    def _pick(self) -> str:
        history = self._transcript.branch
        if callable(self._order):
            with self._state.queue.calling_back():
                return self._order([line.as_dict() for line in history[-_RECENT:]], self.names)
        rng = random.Random(hash64(self._seed, len(history)))
        return ORDERS[self._order](
            SpeakerContext(self.names, self._last_speaker(), history[-1] if history else None, rng, self._name_logprobs)
        )

    def _name_logprobs(self, names: Sequence[str]) -> list[float]:
        client, turn, totals = self._client, TurnRequest(len(self._transcript.branch), speaker=LISTENER), []
        options = client.options({"overflow": "slide", "prefill": "", "cache_salt": self._state.salt})
        for name in names:
            plan = self._context.plan(self._transcript, turn, options)
            logprobs, window = client.score(plan.prompt, client.tokenizer.encode_text(f"{name}:", after="\n"), options)
            self._context.windows[LISTENER] = plan.window_after(window, 0)
            totals.append(sum(logprobs))
        return totals

    def _refine(self, prompt: Prompt, turn: TurnRequest, options: Options) -> Prompt:
        """A reply cannot open with a label or echo the placeholder turn, and ends where one follows."""
        labels = [form for name in self._script.labels for form in (f"{name}:", f"**{name}:", f"**{name}**:")]
        stop = [gap + label for label in labels for gap in ("\n\n", "\n", " ")]
        return replace(
            prompt,
            stop=(*prompt.stop, *stop, f"\n{PLACEHOLDER_TEXT}"),
            banned_first=() if turn.continuing or options.prefill else (*labels, PLACEHOLDER_TEXT.rstrip(".)")),
        )

    def _options(self, turn: TurnRequest, given: Mapping[str, Any]) -> Options:
        own = self._characters[turn.speaker].options
        # With the same noise in every line, characters would echo each other.
        seed = hash64(own["seed"] if own.get("seed", -1) >= 0 else self._seed, turn.kept, self._retries) >> 33
        usual = room_defaults(self._client.defaults)
        options = self._client.options(
            {"min_tokens": 1, **usual}, self._state.defaults.options, own, {"seed": seed}, given
        )
        recent = () if turn.continuing else self._transcript.branch[max(0, turn.kept - _RECENT) : turn.kept]
        return replace(options, sampler=against_repeats(options.sampler, (line.content for line in recent)))

    def _check(self, options: Options) -> None:
        super()._check(options)
        if options.tool_choice not in ("auto", "none"):
            raise OptionError(f"tool_choice is {options.tool_choice!r}, but a room has no tools. Use a chat.")

    def _update_saved_form(self) -> None:
        """`saved_arguments` reads it back."""
        unsaved = [f"{one.name}'s {option}" for one in self.cast for option in saved.left_out(one.options)]
        cast = [
            {"name": name, "description": character.description, "options": saved.plain_options(character.options)}
            | ({"greeting": character.greeting} if character.greeting else {})
            | ({"lorebook": character.lorebook.as_dict()} if character.lorebook.entries else {})
            for name, character in self._characters.items()
        ]
        self._state.unsaved_options = unsaved
        self._state.room = {
            "characters": cast,
            "order": self._order if isinstance(self._order, str) else _FUNCTION,
            "user": self.user,
            "scenario": self._scenario,
            "opening": {"seed": str(self._opening.seed), "time": self._opening.time.isoformat()},
            "retries": self._retries,
        }


def _lost_function(messages: list[dict[str, Any]], names: list[str]) -> str:
    raise OptionError(_NO_FUNCTION)


def saved_arguments(room: Mapping[str, Any]) -> tuple[list[Character], dict[str, Any]]:
    """The cast and the other arguments, from what `Room` saved."""
    try:
        cast = [
            Character(
                c["name"],
                c["description"],
                c.get("greeting", ""),
                saved.checked_options(c["options"]),
                c.get("lorebook"),
            )
            for c in room["characters"]
        ]
        arguments = {key: room[key] for key in ("order", "user", "scenario")}
        arguments |= {"order": _lost_function} if room["order"] == _FUNCTION else {}
        arguments |= {"retries": int(room.get("retries", 0)) % 2**63}
        if opening := room.get("opening"):
            arguments["opening"] = Opening(int(opening["seed"]) % 2**64, datetime.fromisoformat(opening["time"]))
        return cast, arguments
    except InputError:
        raise
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise InputError(f"The saved room is damaged: its cast cannot be read ({error!r:.100}).") from None
