"""What a turn does to a conversation: begin, commit, and then index and summarise in idle time."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from unspool.chat.conversation.state import ConversationState
from unspool.chat.planning import TurnPlan, TurnRequest
from unspool.chat.turn import replies
from unspool.chat.turn.queue import PlannedTurn
from unspool.engine.jobs.generation import GenerationResult
from unspool.frontend.reply.reply import Reply
from unspool.frontend.request.options import Options
from unspool.frontend.request.request import Prompt


def begin(
    state: ConversationState,
    turn: TurnRequest,
    options: Options,
    reply: Reply,
    refine: Callable[[Prompt, TurnRequest, Options], Prompt],
    after_reply: Callable[[TurnPlan], None],
) -> PlannedTurn:
    """Plan a turn for the queue. The transcript changes only when the queue commits it."""
    state.context.cancel_prefills()
    state.context.advance_summary(state.transcript, state.salt)
    turn = replace(turn, added=[replace(message, created=time.time()) for message in turn.added])
    planned = state.context.begin(state.transcript, turn, options)
    model = state.journal.model if state.journal else ""

    def store_reply() -> None:
        if answer := replies.message_so_far(planned, reply, state.client.tokenizer, model):
            state.store(planned.answered(answer))

    def commit(result: GenerationResult | None) -> None:
        if result is not None:
            _add_reply(state, planned, result, model)
        state.store()
        if result is not None:
            after_reply(planned)

    return PlannedTurn(
        replies.request_for(planned, refine(planned.prompt.prompt, turn, options), reply, state.queue),
        partial(state.store, planned.transcript) if turn.added and state.journal else None,
        store_reply if state.journal else None,
        commit,
    )


def _add_reply(state: ConversationState, planned: TurnPlan, result: GenerationResult, model: str) -> None:
    """One that was cancelled before its first token does not take an old reply's place."""
    if result.choices[0].finish_reason == "cancelled" and not result.num_generated and planned.old_reply:
        return
    renderer = state.context.perspectives[planned.turn.speaker].renderer
    state.transcript = planned.answered(replies.message_of(planned, result, renderer, model))
    state.context.commit(state.transcript, planned, result)
    if _indexes_messages(state) or state.context.attachments.searched:
        _when_idle(state, "index", _index)
    if state.context.summarizer:
        _when_idle(state, "summary", _summarize)


def _when_idle(state: ConversationState, name: str, step: Callable[[ConversationState], bool]) -> None:
    """A step is short, and returns whether it has more to do.

    It gives up if a turn is running, since that turn's end starts all steps again.
    """
    state.client.idle.add((state.queue, name), partial(step, state), state.client)


def _indexes_messages(state: ConversationState) -> bool:
    return bool(state.context.recall_budget and state.context.memory.retriever.embedder.if_loaded())


def _index(state: ConversationState) -> bool:
    with state.queue.if_settled() as settled:
        if settled:
            if _indexes_messages(state):
                state.context.memory.catch_up(state.transcript.branch, len(state.transcript.branch))
            _when_idle(state, "embed", partial(_embed, state.context.memory.idle_work()))
    return False


def _embed(embed_some: Callable[[], bool], state: ConversationState) -> bool:
    if embed_some():
        return True
    with state.queue.if_settled() as settled:
        if not (settled and state.journal and state.journal.id):
            return False
        vectors = state.context.memory.export(only_new=True)
    state.journal.write_vectors(*vectors)
    return False


def _summarize(state: ConversationState) -> bool:
    with state.queue.if_settled() as settled:
        return settled and state.context.advance_summary(state.transcript, state.salt)
