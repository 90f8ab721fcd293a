"""A turn taken from the page, and its events as the page reads them."""

from collections.abc import Iterable, Iterator
from typing import Any

from starlette.concurrency import run_in_threadpool

from unspool.api.model import Model
from unspool.chat.chat import Chat
from unspool.chat.room.room import Room
from unspool.errors import InputError
from unspool.frontend.events import Event, ReasoningDelta, TextDelta
from unspool.frontend.reply import Reply
from unspool.sampling.logprobs import TokenLogprob, TokenReport
from unspool.server.encoder import Chunk, ResponseEncoder
from unspool.server.web.conversations import OpenConversations, TurnBody, describe


class PageTurn(ResponseEncoder):
    """Both the request and its encoder, since the response describes the conversation that the request opens."""

    subject = "text"
    num_prompts = 1
    _conversation: Chat | Room
    _id: int | None

    def __init__(self, conversations: OpenConversations, body: TurnBody, options: dict[str, Any]) -> None:
        self._conversations, self._body, self.options = conversations, body, options

    async def prepare(self, model: Model) -> None:
        return

    def start(self, model: Model) -> Iterator[Reply]:
        self._conversation = self._conversations.for_turn(model, self._body)
        if reply := _start(self._conversation, self._body, self.options):
            yield reply
        self._id = self._conversations.keep(model, self._conversation).id

    def first_chunks(self) -> Iterable[Chunk]:
        return [{"id": self._id, "speaker": reply.speaker} for reply in self.replies]

    def chunks(self, reply: int, choice: int, event: Event) -> Iterator[Chunk]:
        match None if choice else event:
            case TextDelta(text, logprobs):
                yield {"text": text, "reasoning": "", "odds": list(map(_token, logprobs))}
            case ReasoningDelta(text):
                yield {"text": "", "reasoning": text, "odds": []}

    async def last_chunks(self) -> Iterable[Chunk]:
        kept = await run_in_threadpool(self._conversations.keep, self.model, self._conversation)
        return [{"chat": await run_in_threadpool(describe, kept)}]


def _start(conversation: Chat | Room, turn: TurnBody, options: dict[str, Any]) -> Reply | None:
    """Editing one of the user's own messages answers it again; editing any other only changes it."""
    if turn.action == "regenerate":
        return conversation.regenerate(**options)
    if turn.action == "edit":
        conversation.edit(turn.index, turn.text)
        if conversation.messages[turn.index]["role"] != "user" or turn.index < len(conversation.messages) - 2:
            return None
        if isinstance(conversation, Chat):
            return conversation.regenerate(**options)
        return (
            conversation.regenerate(**options)
            if conversation.messages[-1]["role"] == "assistant"
            else conversation.next(**options)
        )
    if isinstance(conversation, Chat):
        if not turn.text.strip():
            raise InputError("Type a message first.")
        return conversation.send(turn.text, **options)
    if turn.text.strip():
        conversation.say(conversation.user, turn.text)
    return conversation.next(**options)


def _token(report: TokenReport) -> dict[str, Any]:
    def plain(one: TokenLogprob) -> dict[str, Any]:
        return {
            "text": one.text,
            "logprob": max(one.logprob, -99),
            "final": one.probability,
            "removedBy": one.removed_by,
        }

    return {**plain(report), "top": list(map(plain, report.top)), "stages": report.stages}
