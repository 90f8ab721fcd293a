"""Recognise a raw prompt that goes on from a recent prompt and its reply, so that it takes over their cells.

That is how a story grows, and how front ends that apply the template themselves hold a chat.
"""

import threading
from collections import deque
from dataclasses import dataclass, replace
from functools import partial

from unspool._utils.tokens import as_string, common_prefix
from unspool.engine.jobs.generation import GenerationJob, GenerationResult
from unspool.engine.kv_cache.manager import CacheScope
from unspool.engine.window import Segment, Window
from unspool.frontend.client import EngineClient, Prompt
from unspool.frontend.options import Options
from unspool.frontend.reply import Reply

_MOST = 64
_LEAST_SHARED = 32  # tokens
_SEAM = 4  # tokens at a prompt's end that may be split differently once the reply follows them
_QUOTED = 24  # characters of the reply that a sequel must have; clients trim its end


@dataclass(frozen=True)
class _Ending:
    owner: CacheScope
    in_view: str
    """What was left of the prompt, without its seam."""
    pinned: int
    dropped: int
    reply: str


class Sequels:
    def __init__(self, client: EngineClient) -> None:
        self._client = client
        self._lock = threading.Lock()
        self._endings: deque[_Ending] = deque(maxlen=_MOST)

    def job(self, prompt: Prompt, options: Options, reply: Reply) -> GenerationJob:
        """As `EngineClient.job`, for a plain prompt."""
        single = options.n == options.beams == 1 and options.overflow == "slide"
        if not single or options.exact or options.reproducible or prompt.total < _LEAST_SHARED + _SEAM:
            return self._client.job(prompt, options, reply)
        new = as_string(prompt.tokens)
        with self._lock:
            endings = list(reversed(self._endings))
        prompt = next(filter(None, (self._following(ending, prompt, new) for ending in endings)), prompt)
        job = self._client.job(prompt, options, reply)
        if job.sequences:  # with max_tokens=0 there is none
            reply.feed.before_done = partial(self._remember, job.sequences[0].owner, new)
        return job

    def _remember(self, owner: CacheScope, new: str, outcome: GenerationResult | None) -> None:
        if outcome is not None and (said := outcome.choices[0].text.strip()[:_QUOTED]):
            pinned, dropped = outcome.window.pinned, outcome.window.dropped
            rest = new[pinned + dropped : -_SEAM]
            if len(rest) >= _LEAST_SHARED:
                with self._lock:
                    self._endings.append(_Ending(owner, new[:pinned] + rest, pinned, dropped, said))

    def _following(self, ending: _Ending, prompt: Prompt, new: str) -> Prompt | None:
        """The prompt as the ending's cells hold it, whether it has come whole or with its oldest lines trimmed."""
        old, tokens, pinned, dropped = ending.in_view, prompt.tokens, prompt.window.pinned, ending.dropped
        if not new.startswith(old[:pinned]):
            return None
        if (ending.pinned == pinned or not dropped) and new.startswith(old[pinned:], pinned + dropped):
            end, window = dropped + len(old), replace(prompt.window, dropped=dropped)
            tokens = tokens[:pinned] + tokens[pinned + dropped :]
        elif (gap := self._trimmed(old, new)) is not None:
            end, window = len(old) - len(gap), Window((Segment(gap.start, True), Segment(len(gap), False)), stale=1)
            tokens = [*map(ord, old[: gap.stop]), *tokens[gap.start :]]
        else:
            return None
        after = self._client.tokenizer.decode(prompt.tokens[end : end + _SEAM + 4 * _QUOTED])
        return replace(prompt, tokens=tokens, window=window, owner=ending.owner) if ending.reply in after else None

    def _trimmed(self, old: str, new: str) -> range | None:
        """The one stretch of `old` that `new` has left out."""
        info, start = self._client.info, common_prefix(old, new)
        if not info.can_shift or start > info.context // 2 or len(new) >= info.context:
            return None
        end = new.find(old[-_LEAST_SHARED:], start) + _LEAST_SHARED
        stop = len(old) - (end - start)
        return range(start, stop) if end >= _LEAST_SHARED and stop > start and old[stop:] == new[start:end] else None
