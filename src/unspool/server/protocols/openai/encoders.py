"""Replies as chat completions and as text completions, whole or in chunks."""

import json
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from unspool.engine.jobs.branch import Choice, FinishReason
from unspool.events import Event, Finish, ReasoningDelta, TextDelta, ToolCallArguments, ToolCallStart, Usage
from unspool.sampling.logprobs import TokenReport
from unspool.server.generation.echo import ScoredToken
from unspool.server.generation.encoder import IMPOSSIBLE, Chunk, ResponseEncoder, is_cut_short, left_out, timings
from unspool.server.generation.requests import TextRequest
from unspool.server.protocols.openai.bodies import ChatCompletion, Completion, Generating, name_of


def _finish_reason(reason: FinishReason, *, called: bool) -> str:
    return "length" if is_cut_short(reason) else "tool_calls" if called else "stop"


class _Encoder(ResponseEncoder, ABC):
    """What chat and text completions share: the envelope around each choice, and the usage."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, body: Generating) -> None:
        self._with_usage = bool(body.stream_options and body.stream_options.include_usage)
        self._called: set[int] = set()

    @cached_property
    def _head(self) -> dict[str, Any]:
        return {"id": self.id_prefix + self.record.id, "created": int(time.time())}

    @abstractmethod
    def _choice(self, index: int, choice: Choice) -> dict[str, Any]: ...

    @abstractmethod
    def _opening(self, index: int) -> dict[str, Any] | None: ...

    @abstractmethod
    def _delta(self, index: int, event: Event) -> dict[str, Any]: ...

    def whole(self) -> dict[str, Any]:
        choices = [
            {
                "index": at,
                **self._choice(at, one),
                "finish_reason": _finish_reason(one.finish_reason, called=bool(one.tool_calls)),
            }
            for number, reply in enumerate(self.replies)
            for at, one in enumerate(reply.choices, number * self.choices_each)
        ]
        figures = {"usage": self._usage(), "timings": timings(self.replies[0])}
        return {**self._head, "model": self.name, "object": self.whole_object, "choices": choices, **figures}

    def first_chunks(self) -> Iterator[Chunk]:
        for index in range(len(self.replies) * self.choices_each):
            if opening := self._opening(index):
                yield self._chunk({"index": index, **opening, "finish_reason": None})

    def chunks(self, reply: int, choice: int, event: Event) -> Iterator[Chunk]:
        index = reply * self.choices_each + choice
        if isinstance(event, ToolCallStart):
            self._called.add(index)
        if not isinstance(event, Usage):
            reason = _finish_reason(event.reason, called=index in self._called) if isinstance(event, Finish) else None
            chunk = self._chunk({"index": index, **self._delta(index, event), "finish_reason": reason})
            own = self.replies[reply]
            yield chunk | {"timings": timings(own), **left_out([own])} if reason else chunk

    def empty_chunks(self, reply: int = 0) -> list[dict[str, Any]]:
        index = reply * self.choices_each
        return [self._chunk({"index": index, **self._delta(index, TextDelta("")), "finish_reason": None})]

    async def last_chunks(self) -> Iterable[Chunk]:
        return [self._chunk() | {"usage": self._usage()}, "[DONE]"] if self._with_usage else ["[DONE]"]

    def _chunk(self, *choices: dict[str, Any]) -> dict[str, Any]:
        usage = {"usage": None} if self._with_usage else {}
        return {**self._head, "model": self.name, "object": self.chunk_object, **usage, "choices": choices}

    def _usage(self) -> dict[str, Any]:
        usages = [reply.usage for reply in self.replies]
        prompt, completion = sum(u.prompt_tokens for u in usages), sum(u.completion_tokens for u in usages)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(usage.cached_tokens for usage in usages)},
            **left_out(self.replies),
        }


class ChatEncoder(_Encoder):
    """Writes each choice as a message, or as its deltas."""

    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, body: ChatCompletion) -> None:
        super().__init__(body)
        self._custom = {str(name_of(tool)) for tool in body.tools or () if "custom" in tool}
        self._inputs: dict[tuple[int, int], str] = {}  # by choice and call, a custom tool's arguments so far

    def _call(self, call: dict[str, Any]) -> dict[str, Any]:
        if (name := call["function"]["name"]) not in self._custom:
            return call
        custom = {"name": name, "input": json.loads(call["function"]["arguments"]).get("input", "")}
        return {"id": call["id"], "type": "custom", "custom": custom}

    def _choice(self, index: int, choice: Choice) -> dict[str, Any]:
        message = {"role": "assistant", "content": choice.text or (None if choice.tool_calls else ""), "refusal": None}
        optional = {"reasoning_content": choice.reasoning, "tool_calls": list(map(self._call, choice.tool_calls or ()))}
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
            case ToolCallStart(call, id, name) if name in self._custom:
                self._inputs[index, call] = ""
                delta = {"tool_calls": [{"index": call, "id": id, "type": "custom", "custom": {"name": name}}]}
            case ToolCallArguments(call, text) if (index, call) in self._inputs:
                self._inputs[index, call] += text
                with suppress(ValueError):  # until they are whole
                    custom = {"input": json.loads(self._inputs[index, call]).get("input", "")}
                    delta = {"tool_calls": [{"index": call, "custom": custom}]}
            case ToolCallStart(call, id, name):
                function = {"name": name, "arguments": ""}
                delta = {"tool_calls": [{"index": call, "id": id, "type": "function", "function": function}]}
            case ToolCallArguments(call, text):
                delta = {"tool_calls": [{"index": call, "function": {"arguments": text}}]}
        return {"delta": delta, "logprobs": logprobs}

    def _logprobs(self, reports: Sequence[TokenReport]) -> dict[str, Any]:
        return {"content": self.logprobs(reports), "refusal": None}


class TextEncoder(_Encoder):
    """Writes each choice as plain text, perhaps after its prompt."""

    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"

    def __init__(self, body: Completion, request: TextRequest) -> None:
        super().__init__(body)
        self._request, self._is_echoed = request, bool(body.echo)

    @cached_property
    def _offsets(self) -> list[int]:
        return [len(self._request.text(at)) for at in range(len(self.replies)) for _ in range(self.choices_each)]

    def _echo(self, index: int) -> str:
        return self._request.text(index // self.choices_each) if self._is_echoed else ""

    def _choice(self, index: int, choice: Choice) -> dict[str, Any]:
        tokens = [*self._prompt_tokens(index), *self._scored(index, choice.logprobs or ())]
        logprobs = None if choice.logprobs is None else _columns(tokens)
        reply = self.replies[index // self.choices_each]
        return {"text": self._echo(index) + choice.text, "logprobs": logprobs, **left_out([reply])}

    def _opening(self, index: int) -> dict[str, Any] | None:
        logprobs = _columns(tokens) if (tokens := self._prompt_tokens(index)) else None
        return {"text": self._echo(index), "logprobs": logprobs} if self._echo(index) or logprobs else None

    def _delta(self, index: int, event: Event) -> dict[str, Any]:
        text, reports = (event.text, event.logprobs) if isinstance(event, TextDelta) else ("", ())
        return {"text": text, "logprobs": _columns(list(self._scored(index, reports))) if reports else None}

    def _prompt_tokens(self, index: int) -> list[ScoredToken]:
        return self._request.scores[index // self.choices_each] if self._request.scores else []

    def _scored(self, index: int, reports: Sequence[TokenReport]) -> Iterator[ScoredToken]:
        for one in reports:
            yield ScoredToken(one.text, self._offsets[index], one.logprob, {top.text: top.logprob for top in one.top})
            self._offsets[index] += len(one.text)


def _columns(tokens: Sequence[ScoredToken]) -> dict[str, Any]:
    """The `logprobs` of a text completion. Each token is among its own alternatives."""

    def top(token: ScoredToken, logprob: float) -> dict[str, float]:
        return {text: max(value, IMPOSSIBLE) for text, value in (token.top | {token.text: logprob}).items()}

    return {
        "tokens": [one.text for one in tokens],
        "token_logprobs": [None if one.logprob is None else max(one.logprob, IMPOSSIBLE) for one in tokens],
        "top_logprobs": [None if one.logprob is None else top(one, one.logprob) for one in tokens],
        "text_offset": [one.offset for one in tokens],
    }
