"""From messages to tokens, with the place of each message among them.

Text is tokenized in pieces that end where a message starts. So a message has the same ids whatever came
before it, and turns can leave the window without changing those that stay.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import accumulate
from typing import Any

from unspool._utils.images import Image
from unspool._utils.tokens import common_prefix
from unspool.backends.base import Media
from unspool.chat.message import Message, awaits_answer, place_images
from unspool.chat.prompt.pieces import PieceCache
from unspool.chat.prompt.rounds import head_end, round_starts
from unspool.errors import InputError
from unspool.frontend.client import EngineClient
from unspool.frontend.request.request import ReplyLayout
from unspool.text import marks
from unspool.text.parsers import reasoning
from unspool.text.reshaping import Entry
from unspool.text.template import ChatTemplate, Rendered
from unspool.text.tool_history import arguments_object
from unspool.tools.toolset import ToolSet

_LEAD = 48  # characters before a piece that can affect its first token


@dataclass(frozen=True)
class RenderedPrompt:
    """A conversation as tokens, with the place of each message among them."""

    tokens: list[int]
    starts: dict[int, int]
    """By message, the token where its content starts. A template may leave a message out."""
    ends: dict[int, int]
    """By message, a token no later than where its content ends."""
    layout: ReplyLayout
    media: list[Media]
    rounds: dict[int, int]
    """By an assistant's message in a tool loop, the token where its round starts."""
    tails: dict[int, range]
    """By a tool's long result, its tokens after the first lines."""
    has_tools: bool

    def without(self, messages: range) -> "RenderedPrompt":
        """Take out some messages, as far as the start of whatever follows them."""
        if not messages:
            return self
        start = self.starts.get(messages.start, len(self.tokens))
        end = min((at for index, at in self.starts.items() if at > start and index not in messages), default=start)
        shorter = self.without_tokens([range(start, end)])

        def renumbered(places: dict[int, Any]) -> dict[int, Any]:
            return {i - len(messages) * (i >= messages.stop): at for i, at in places.items() if i not in messages}

        starts, ends, rounds = map(renumbered, (shorter.starts, shorter.ends, shorter.rounds))
        return replace(shorter, starts=starts, ends=ends, rounds=rounds, tails=renumbered(shorter.tails))

    def without_tokens(self, stretches: Iterable[range]) -> "RenderedPrompt":
        cuts = sorted(stretches, key=lambda cut: cut.start)
        stops, counts, tokens = [cut.stop for cut in cuts], [0, *accumulate(map(len, cuts))], []
        for start, end in zip([0, *stops], [*(cut.start for cut in cuts), len(self.tokens)], strict=True):
            tokens += self.tokens[start:end]
        return self._moved(tokens, lambda at: at - counts[bisect_right(stops, at)])

    def after_bos(self, tokens: list[int]) -> "RenderedPrompt":
        """The same prompt as `tokens`, which have a BOS token in front."""
        return self._moved(tokens, lambda at: at + 1)

    def _moved(self, tokens: list[int], move: Callable[[int], int]) -> "RenderedPrompt":
        starts, ends, rounds = ({i: move(at) for i, at in own.items()} for own in (self.starts, self.ends, self.rounds))
        tails = {index: range(move(tail.start), move(tail.stop)) for index, tail in self.tails.items()}
        return replace(self, tokens=tokens, starts=starts, ends=ends, rounds=rounds, tails=tails)


class PromptRenderer:
    """Renders and tokenizes one conversation."""

    def __init__(
        self,
        client: EngineClient,
        options: Mapping[str, Any],
        template: ChatTemplate | None = None,
        *,
        merge: bool = False,
        tools: ToolSet | None = None,
    ) -> None:
        self.template = template or client.template
        self.options = self.template.guard(self.template.with_accepted_effort(options))
        self.options |= tools.variables if tools else {}
        self.tools = tools
        self._prepare_image = client.prepare_image
        self.info = client.info
        self.tokenizer = client.tokenizer
        self._media: dict[Image, Media] = {}
        self._merge = merge
        self._pieces = PieceCache.of(client.tokenizer)

    def check_images(self, messages: Sequence[Message]) -> None:
        """Refuse an image that the model cannot read, if the user has just sent it. Any other is shown as a note."""
        if (at := awaits_answer([message.role for message in messages])) is not None:
            self._media |= {one: self._media.get(one) or self._prepare_image(one) for one in messages[at].images}

    def render(self, messages: Sequence[Message], *, continuing: bool = False, salt: str = "") -> RenderedPrompt:
        """End with the template's prompt for a reply; or, if `continuing`, within the last message."""
        known, self._media = self._media, {}
        for image in {image for message in messages for image in message.images}:
            with suppress(InputError):
                self._media[image] = known.get(image) or self._prepare_image(image)
        messages = [message.with_images(self._media) for message in messages]
        images = [self._media[image] for message in messages for image in message.images]
        entries = self._entries(messages)
        text, spans = rendered = self._text(entries, prompt=not continuing)
        following = self._rounds(messages, rendered)
        if continuing and len(messages) - 1 in spans:
            content = messages[-1].content
            text = text[: spans[len(messages) - 1][1]] + (content[len(content.rstrip()) :] if content.strip() else "")

        def encode(start: int, end: int) -> list[int]:
            return self._encode(text[start:end], text[max(0, start - _LEAD) : start], images, salt)

        order = sorted(spans, key=spans.__getitem__)
        edges, floor = [], 0
        for index in order:
            edges.append(_widen(text, spans[index][0], entries[index]["content"], floor))
            floor = spans[index][1]
        tokens = list(encode(0, edges[0] if edges else len(text)))
        starts, ends, rounds, tails = {}, {}, {}, {}
        for index, start, end in zip(order, edges, [*edges[1:], len(text)], strict=False):
            message, stop = messages[index], spans[index][1]
            reach = end if "tool_calls" in entries[index] else min(end, stop + _LEAD)
            sampled, length = self._as_sampled(message.tokens, text[start:reach])
            own, starts[index] = sampled + encode(start + length, end), len(tokens)
            tokens += own
            ends[index] = len(tokens) - len(encode(stop, end)) - 1
            if index in following:
                first, at = following[index]
                rounds[first] = len(tokens) - _common_end(own, encode(min(at, end), end))
            if message.role == "tool" and not message.images and (head := head_end(text, *spans[index])):
                # One line break stands between the first lines and what closes the result.
                closing = encode(stop + (text[head - 1] == "\n" == text[stop : stop + 1]), end)
                last = len(tokens) - len(closing) if _common_end(own, closing) == len(closing) else ends[index]
                tails[index] = range(min(last, starts[index] + common_prefix(own, encode(start, head))), last)
        form = self.template.reply_format
        opened = reasoning.left_open(text[floor:], form)
        layout = ReplyLayout(form, opened or reasoning.may_open(text[floor:], form), opened is not None)
        return RenderedPrompt(tokens, starts, ends, layout, images, rounds, tails, bool(self.tools or rounds))

    def _rounds(self, messages: Sequence[Message], rendered: Rendered) -> dict[int, tuple[int, int]]:
        """As `round_starts` gives them. A call without text gets an empty span, where its sampled tokens start."""
        if not any(message.role == "tool" or message.calls for message in messages):
            return {}
        (text, spans), sign = rendered, self.template.loop_format.sign
        found = round_starts(messages, rendered, sign)
        start = text.find(sign, max((end for _, end in spans.values()), default=0))
        opening = text[start:] if start >= 0 else ""
        for index, at in found.values():
            if index not in spans and text.startswith(opening, at):
                spans[index] = (at + len(opening), at + len(opening))
        return found

    def _text(self, entries: Sequence[Entry], *, prompt: bool) -> Rendered:
        # At midnight the date changes, and the window is evaluated once more; the time of day would do so always.
        today = datetime.now().replace(hour=0, minute=0, second=0, microsecond=0)
        preface = self.tools.preface if self.tools else ""
        return self.template.render(entries, self.options, today, prompt=prompt, merge=self._merge, preface=preface)

    def _entries(self, messages: Sequence[Message]) -> list[Entry]:
        guard, entries, count = self.template.guard, [], 0
        for message in messages:
            places = [marks.image(count + number) for number in range(len(message.images))]
            count += len(places)
            entry: Entry = {"role": message.role, "content": place_images(guard(message.content), places)}
            if message.reasoning:
                entry["reasoning_content"] = entry["thinking"] = guard(message.reasoning)
            if message.extra:
                calls = [{**call, "function": _with_object(call["function"])} for call in message.calls]
                entry |= guard({**message.extra, "tool_calls": calls} if calls else message.extra)
            entries.append(entry)
        return entries

    def _encode(self, text: str, after: str, images: Sequence[Media], salt: str) -> list[int]:
        tokens: list[int] = []
        pieces = marks.SPLITS.split(text)
        for piece, image in zip(pieces[::2], [*pieces[1::2], None], strict=True):
            tokens += self._pieces.encode(piece, after, salt)
            tokens += images[int(image)].tokens if image is not None else []
            after = piece or after
        return tokens

    def _as_sampled(self, sampled: Sequence[int], text: str) -> tuple[list[int], int]:
        """As many of the sampled ids as spell the start of `text`, and how many characters they cover."""
        if not sampled:
            return [], 0
        # A reply is stored without its leading whitespace, but the KV cache has it.
        opening = self.tokenizer.decode(sampled[:4])
        lead = opening[: len(opening) - len(opening.lstrip())]
        added = 0 if text.startswith(lead) else len(lead) + len(text.lstrip()) - len(text)
        data, at, count, covered = (text if text.startswith(lead) else lead + text.lstrip()).encode(), 0, 0, 0
        for index, token in enumerate(sampled, 1):
            piece = self.tokenizer.piece(token)
            if token in self.tokenizer.control_ids or not data.startswith(piece, at):
                break
            at += len(piece)
            if at == len(data) or data[at] & 0xC0 != 0x80:  # not within a character
                count, covered = index, at
        length = len(data[:covered].decode())
        return (list(sampled[:count]), length - added) if length > len(lead) else ([], 0)


def _with_object(function: Mapping[str, Any]) -> dict[str, Any]:
    return {"name": function["name"], "arguments": arguments_object(function["arguments"])}


def _common_end(tokens: list[int], others: list[int]) -> int:
    return common_prefix(tokens[: -len(others) - 1 : -1], others[::-1])


def _widen(text: str, start: int, content: str, floor: int) -> int:
    """Take in the content's own leading whitespace, and a space before it, which tokenizers join to the next word."""
    lead = content[: len(content) - len(content.lstrip())]
    if lead and text.endswith(lead, floor, start):
        start -= len(lead)
    return start - 1 if text.endswith(" ", floor, start) else start
