"""Replies in OpenAI's shapes, whole or streamed."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from unspool.api.model import Model
from unspool.engine.jobs.branch import Choice, FinishReason
from unspool.frontend.events import Event, Finish, ReasoningDelta, TextDelta, ToolCallArguments, ToolCallStart, Usage
from unspool.frontend.reply import Reply
from unspool.sampling.logprobs import TokenLogprob, TokenReport
from unspool.server.echo import PromptToken
from unspool.server.protocols.openai.bodies import Completion, Generating
from unspool.server.response import Chunk, ResponseEncoder

_IMPOSSIBLE = -9999.0  # JSON has no minus infinity


def _finish_reason(reason: FinishReason, *, called: bool) -> str:
    return "length" if reason in ("length", "cancelled") else "tool_calls" if called else "stop"


class _Encoder(ResponseEncoder, ABC):
    """What chat and text completions share: the envelope around each choice, and the usage."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, body: Generating, model: Model, choices_each: int) -> None:
        self._model, self._choices_each = model, choices_each
        self._with_usage = bool(body.stream_options and body.stream_options.include_usage)
        self._head = {
            "id": self.id_prefix + secrets.token_hex(12),
            "created": int(time.time()),
            "model": body.model or model.name,
        }
        self._called: set[int] = set()

    @abstractmethod
    def _choice(self, index: int, choice: Choice) -> dict[str, Any]: ...

    @abstractmethod
    def _opening(self, index: int) -> dict[str, Any] | None: ...

    @abstractmethod
    def _delta(self, index: int, event: Event) -> dict[str, Any]: ...

    def whole(self, replies: Sequence[Reply]) -> dict[str, Any]:
        choices = [
            {
                "index": at,
                **self._choice(at, one),
                "finish_reason": _finish_reason(one.finish_reason, called=bool(one.tool_calls)),
            }
            for number, reply in enumerate(replies)
            for at, one in enumerate(reply.choices, number * self._choices_each)
        ]
        return {**self._head, "object": self.whole_object, "choices": choices, "usage": self._usage(replies)}

    def first_chunks(self, replies: Sequence[Reply]) -> Iterator[Chunk]:
        for index in range(len(replies) * self._choices_each):
            if opening := self._opening(index):
                yield self._chunk({"index": index, **opening, "finish_reason": None})

    def chunks(self, reply: int, choice: int, event: Event) -> Iterator[Chunk]:
        index = reply * self._choices_each + choice
        if isinstance(event, ToolCallStart):
            self._called.add(index)
        if not isinstance(event, Usage):
            reason = _finish_reason(event.reason, called=index in self._called) if isinstance(event, Finish) else None
            yield self._chunk({"index": index, **self._delta(index, event), "finish_reason": reason})

    async def last_chunks(self, replies: Sequence[Reply]) -> Iterable[Chunk]:
        return [self._chunk() | {"usage": self._usage(replies)}, "[DONE]"] if self._with_usage else ["[DONE]"]

    def _chunk(self, *choices: dict[str, Any]) -> dict[str, Any]:
        usage = {"usage": None} if self._with_usage else {}
        return {**self._head, "object": self.chunk_object, **usage, "choices": choices}

    def _usage(self, replies: Sequence[Reply]) -> dict[str, Any]:
        usages = [reply.usage for reply in replies]
        prompt, completion = sum(u.prompt_tokens for u in usages), sum(u.completion_tokens for u in usages)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(usage.cached_tokens for usage in usages)},
            "dropped_tokens": sum(usage.dropped_tokens for usage in usages),
            **({"recalled_messages": replies[0].recalled} if replies[0].recalled else {}),
        }


class ChatEncoder(_Encoder):
    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def _choice(self, index: int, choice: Choice) -> dict[str, Any]:
        message = {"role": "assistant", "content": choice.text or (None if choice.tool_calls else ""), "refusal": None}
        optional = {"reasoning_content": choice.reasoning, "tool_calls": choice.tool_calls}
        logprobs = None if choice.logprobs is None else self._logprobs(choice.logprobs)
        return {"message": message | {key: value for key, value in optional.items() if value}, "logprobs": logprobs}

    def _opening(self, index: int) -> dict[str, Any]:
        return {"delta": {"role": "assistant", "content": ""}, "logprobs": None}

    def _delta(self, index: int, event: Event) -> dict[str, Any]:
        delta: dict[str, Any] = {}
        logprobs = None
        match event:
            case TextDelta(text, reports):
                delta, logprobs = {"content": text} if text else {}, self._logprobs(reports) if reports else None
            case ReasoningDelta(text):
                delta = {"reasoning_content": text}
            case ToolCallStart(call, id, name):
                function = {"name": name, "arguments": ""}
                delta = {"tool_calls": [{"index": call, "id": id, "type": "function", "function": function}]}
            case ToolCallArguments(call, text):
                delta = {"tool_calls": [{"index": call, "function": {"arguments": text}}]}
        return {"delta": delta, "logprobs": logprobs}

    def _logprobs(self, reports: Sequence[TokenReport]) -> dict[str, Any]:
        piece = self._model.client.tokenizer.piece

        def entry(one: TokenLogprob) -> dict[str, Any]:
            return {"token": one.text, "logprob": max(one.logprob, _IMPOSSIBLE), "bytes": list(piece(one.token))}

        content = [{**entry(one), "top_logprobs": list(map(entry, one.top))} for one in reports]
        return {"content": content, "refusal": None}


class TextEncoder(_Encoder):
    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"

    def __init__(
        self,
        body: Completion,
        model: Model,
        prompts: list[str],
        scores: Sequence[Sequence[PromptToken]] | None,
        choices_each: int,
    ) -> None:
        super().__init__(body, model, choices_each)
        self._scores = scores
        by_choice = [prompt for prompt in prompts for _ in range(choices_each)]
        self._echoes = by_choice if body.echo else [""] * len(by_choice)
        self._offsets = list(map(len, by_choice))

    def _choice(self, index: int, choice: Choice) -> dict[str, Any]:
        logprobs = None if choice.logprobs is None else self._logprobs(index, choice.logprobs)
        if logprobs and (echoed := self._prompt_logprobs(index)):
            logprobs = {key: echoed[key] + values for key, values in logprobs.items()}
        return {"text": self._echoes[index] + choice.text, "logprobs": logprobs}

    def _opening(self, index: int) -> dict[str, Any] | None:
        logprobs = self._prompt_logprobs(index)
        return {"text": self._echoes[index], "logprobs": logprobs} if self._echoes[index] or logprobs else None

    def _prompt_logprobs(self, index: int) -> dict[str, Any] | None:
        if self._scores is None:
            return None
        tokens = self._scores[index // self._choices_each]
        logprobs = [None if one.logprob is None else max(one.logprob, _IMPOSSIBLE) for one in tokens]
        return {
            "tokens": [one.text for one in tokens],
            "token_logprobs": logprobs,
            "top_logprobs": [
                None if logprob is None else one.top | {one.text: logprob}
                for one, logprob in zip(tokens, logprobs, strict=True)
            ],
            "text_offset": [one.offset for one in tokens],
        }

    def _delta(self, index: int, event: Event) -> dict[str, Any]:
        text, reports = (event.text, event.logprobs) if isinstance(event, TextDelta) else ("", ())
        return {"text": text, "logprobs": self._logprobs(index, reports) if reports else None}

    def _logprobs(self, index: int, reports: Sequence[TokenReport]) -> dict[str, Any]:
        offsets = []
        for report in reports:
            offsets.append(self._offsets[index])
            self._offsets[index] += len(report.text)
        return {
            "tokens": [report.text for report in reports],
            "token_logprobs": [max(report.logprob, _IMPOSSIBLE) for report in reports],
            "top_logprobs": [
                {o.text: max(o.logprob, _IMPOSSIBLE) for o in (*report.top, report)} for report in reports
            ],
            "text_offset": offsets,
        }
