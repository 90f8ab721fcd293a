"""A running summary of the messages that have left the window, written by the conversation's own model."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, NamedTuple

from unspool._utils.strings import checked_text
from unspool.chat.message import Message
from unspool.chat.prompt.planner import plan_prompt
from unspool.chat.prompt.renderer import PromptRenderer
from unspool.chat.prompt.window import ChatWindow
from unspool.engine.sequence import Job
from unspool.errors import InputError, OptionError
from unspool.frontend.client import EngineClient
from unspool.frontend.reply.reply import Reply
from unspool.frontend.request import options as request_options
from unspool.frontend.request.request import Request

_LONGEST = 256  # tokens
_LARGEST_FOLD = 2048  # tokens of messages that are read at once
_LEAST_CONTEXT = 128
_KEPT_CHECKPOINTS = 16
_FIRST = "{transcript}\n\nList the facts stated above, in short sentences. Keep names, numbers and decisions."
_LATER = (
    "Facts so far: {summary}\n\n{transcript}\n\n"
    "List all the facts above, old and new, in short sentences. Keep names, numbers and decisions."
)
_SAMPLING = {"temperature": 0, "min_tokens": 1, "seed": 0}


@dataclass(frozen=True)
class Checkpoint:
    """A summary of the messages before `end`, except those `skipped`, which were still in the window."""

    text: str = ""
    end: int = 0
    skipped: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        if self.end < 0:
            raise ValueError("it ends before the first message")

    def covers(self, index: int) -> bool:
        return index < self.end and index not in self.skipped


class _Fold(NamedTuple):
    """The request that is writing the next summary."""

    reply: Reply
    job: Job
    coverage: Checkpoint


class Summarizer:
    """Keeps the summary of one conversation, with older ones to go back to after an edit.

    Its methods run with the history at rest. Only `finish` waits for the model.
    """

    def __init__(self, client: EngineClient, saved: Any = ()) -> None:
        if client.info.context < _LEAST_CONTEXT:
            raise OptionError(f"summarize needs a context of at least {_LEAST_CONTEXT} tokens. Raise context.")
        self.budget = min(_LONGEST, client.info.context // 8)
        self.is_altered = False
        """Whether an edit or an undo has made it other than the summary of a history that only grew."""
        self._client = client
        self._fold: _Fold | None = None
        try:
            self.checkpoints = [
                Checkpoint(checked_text(one["text"], "A summary"), int(one["end"]), tuple(map(int, one["skipped"])))
                for one in saved
            ]
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            raise InputError(f"The saved summary is damaged ({error!r:.100}).") from None

    @property
    def text(self) -> str:
        return self._newest.text

    def fork(self) -> "Summarizer":
        return copy.copy(self)

    def set_text(self, text: str) -> None:
        if (size := len(self._client.tokenizer.encode_text(text))) > 2 * self.budget:
            raise InputError(
                f"The summary is {size} tokens, and the limit in this context is {2 * self.budget}. Shorten it."
            )
        self.checkpoints = [*self.checkpoints[:-1], replace(self._newest, text=text.strip())]
        self._fold, self.is_altered = None, True

    def truncate(self, length: int) -> None:
        """Go back to a summary of none but the first `length` messages."""
        self._keep(lambda checkpoint: checkpoint.end <= length)

    def revise(self, index: int) -> None:
        """Go back to a summary that has not read this message."""
        self._keep(lambda checkpoint: not checkpoint.covers(index))
        self.is_altered = True

    def renumber(self, by: int) -> None:
        """A system prompt has been put before the messages, or taken away."""
        self.checkpoints = [
            Checkpoint(one.text, max(0, one.end + by), (*range(by), *(at + by for at in one.skipped if at + by >= 0)))
            for one in self.checkpoints
        ]
        self._fold, self.is_altered = None, True

    def advance(self, history: Sequence[Message], window: ChatWindow, salt: str, *, urgent: bool = False) -> bool:
        """Take a summary that is ready, and start the next if enough has left. Returns whether one is being written.

        That happens in idle time. Once as much has left as one request reads, it runs beside other replies.
        """
        if (fold := self._fold) and fold.reply.done:
            self._fold = None
            if fold.reply.output.error or fold.reply.finish_reason == "cancelled":  # the next turn tries again
                return False
            self._take(fold)
        context = self._client.info.context
        room = min(_LARGEST_FOLD, context - 4 * self.budget)
        lines, size = dict[int, str](), 0
        for index in self._backlog(window, len(history)):
            line = _line(history[index])
            if (size := size + len(self._client.tokenizer.encode_text(line[: 8 * room]))) > room and lines:
                break
            lines[index] = line
        urgent = urgent or size > room
        if self._fold is None and lines and (urgent or not self.text or size >= min(room, context // 4)):
            self._fold = self._start(lines, salt, background=not urgent)
        elif self._fold is not None and urgent:
            self._client.engine.promote(self._fold.job)
        return self._fold is not None

    def finish(self, history: Sequence[Message], window: ChatWindow, salt: str) -> None:
        while self.advance(history, window, salt, urgent=True) and self._fold:
            self._fold.reply.wait()

    @property
    def _newest(self) -> Checkpoint:
        return self.checkpoints[-1] if self.checkpoints else Checkpoint()

    def _keep(self, holds: Callable[[Checkpoint], bool]) -> None:
        kept = list(filter(holds, self.checkpoints))
        if len(kept) < len(self.checkpoints) or (self._fold and not holds(self._fold.coverage)):
            self.checkpoints, self._fold, self.is_altered = kept, None, True

    def _backlog(self, window: ChatWindow, length: int) -> Iterator[int]:
        newest, visible, end = self._newest, set(window.indices), min(length, window.num_seen)
        return (at for at in chain(newest.skipped, range(newest.end, end)) if at not in visible and 0 <= at < end)

    def _start(self, lines: Mapping[int, str], salt: str, *, background: bool) -> _Fold:
        client, newest = self._client, self._newest
        asked = (_LATER if newest.text else _FIRST).format(summary=newest.text, transcript="\n".join(lines.values()))
        options = request_options.resolve({}, {**_SAMPLING, "max_tokens": self.budget, "cache_salt": salt})
        renderer = PromptRenderer(client, {"enable_thinking": False})
        plan = plan_prompt(lambda *_: [(0, Message("user", asked))], 1, ChatWindow(), options, renderer)
        reply = client.new_reply(options)
        (job,) = client.submit(
            [(Request(replace(plan.prompt, scope=None), options, 0, background=background), reply.output)]
        )
        end = max(newest.end, max(lines) + 1)
        skipped = tuple(at for at in chain(newest.skipped, range(newest.end, end)) if at not in lines)
        return _Fold(reply, job, Checkpoint("", end, skipped))

    def _take(self, fold: _Fold) -> None:
        text = fold.reply.text.strip()
        if fold.reply.finish_reason == "length":  # a sentence that was cut off could mislead
            text = text[: max(map(text.rfind, ".\n。")) + 1].strip() or text
        kept = self.checkpoints
        if len(kept) >= _KEPT_CHECKPOINTS:  # the older half thins out, so that an old edit still finds one before it
            kept = kept[: _KEPT_CHECKPOINTS // 2 : 2] + kept[_KEPT_CHECKPOINTS // 2 :]
        self.checkpoints = [*kept, replace(fold.coverage, text=text or self.text)]


def _line(message: Message) -> str:
    calls = (f" {call['function']['name']}({call['function']['arguments']})" for call in message.calls)
    speaker = message.speaker or message.role.capitalize()
    return f"{speaker}: {' '.join((message.content + ''.join(calls)).split())}"
