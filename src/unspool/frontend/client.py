"""What a model and its conversations share: the engine, the defaults, and the way from a prompt to a job."""

import operator
import secrets
import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from unspool.backends.base import Backend, Media
from unspool.engine import window
from unspool.engine.jobs.beams import BeamSearchJob
from unspool.engine.jobs.branch import Branch, BranchLimits
from unspool.engine.jobs.generation import GenerationJob, SamplingJob
from unspool.engine.jobs.prefill import PrefillJob
from unspool.engine.jobs.scoring import ScoringJob
from unspool.engine.kv_cache.manager import CacheScope
from unspool.engine.sequence import Sequence
from unspool.engine.speculative.speculator import Speculator
from unspool.engine.thread import Engine
from unspool.engine.window import Segment, Window
from unspool.errors import InputError
from unspool.frontend import options as request_options
from unspool.frontend.options import CONSTRAINTS, Options
from unspool.frontend.reply import Reply
from unspool.sampling import MinTokens, Sampler
from unspool.sampling.chain import SamplerChain
from unspool.sampling.constraints.matcher import Constraint
from unspool.sampling.draw import hash64
from unspool.text.detokenizer import Detokenizer
from unspool.text.template import ChatTemplate
from unspool.text.tool_calls import ToolFormat


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    window: Window
    total: int
    """Its length with all that has left the window."""
    owner: CacheScope | None = None
    """The conversation that it belongs to."""
    eog_ids: frozenset[int] = frozenset()
    stop: tuple[str, ...] = ()
    banned_first: tuple[str, ...] = ()
    opening: str | None = None
    """Set for a chat, whose replies may hold a reasoning block: that block's opening, if the prompt has it."""
    tools: ToolFormat | None = None
    """Set if the reply may hold tool calls."""
    media: list[Media] = field(default_factory=list)
    """Kept alive while the job runs."""


class EngineClient:
    def __init__(
        self, backend: Backend, defaults: Mapping[str, Any], template: str | None, draft_model: Backend | None
    ) -> None:
        self.info = backend.info
        self.tokenizer = backend.tokenizer
        self.prepare_image = backend.prepare_image
        self.defaults = defaults
        self._template = template
        self.engine = Engine(backend, draft_model)
        weakref.finalize(self, self.engine.close_when_idle)

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self._template or self.info.template, self.tokenizer)

    def options(self, *layers: Mapping[str, Any]) -> Options:
        """Merge checked options over the model's defaults."""
        self.engine.check_open()
        return request_options.resolve(self.info.recommended, self.defaults, *layers)

    def token_ids(self, tokens: Any) -> list[int]:
        try:
            if isinstance(tokens, str | bytes | Mapping | set):
                raise TypeError
            if len(getattr(tokens, "shape", ())) == 2 and len(tokens) == 1:  # a tokenizer's batch of one
                tokens = tokens[0]
            ids = [operator.index(token) for token in (tokens.tolist() if hasattr(tokens, "tolist") else tokens)]
        except TypeError:
            raise InputError(
                f"Expected text or a flat list of token ids, not {tokens!r:.60}. For messages use model.chat, "
                "and for several prompts model.generate_many."
            ) from None
        size = self.tokenizer.size
        for token in (min(ids, default=0), max(ids, default=0)):
            if not 0 <= token < size:
                raise InputError(
                    f"Token {token} is outside the vocabulary, whose ids are 0 to {size - 1}. "
                    "Take ids from this model's tokenize."
                )
        return ids

    def with_bos(self, tokens: list[int]) -> list[int]:
        """Add the start token if the model wants one and it is not there yet."""
        start = self.tokenizer.bos_id
        return [start, *tokens] if self.tokenizer.adds_bos and start is not None and tokens[:1] != [start] else tokens

    def plain_prompt(self, prompt: str | Iterable[int], options: Options) -> Prompt:
        tokens = self.with_bos(self.tokenizer.encode(prompt)) if isinstance(prompt, str) else self.token_ids(prompt)
        if not tokens:
            if self.tokenizer.bos_id is None:
                raise InputError("The prompt is empty, and this model has no start token. Give it some text.")
            tokens = [self.tokenizer.bos_id]
        pinned = max(window.SINKS, len(tokens) if options.keep < 0 else min(options.keep, len(tokens)))
        if options.overflow == "slide":
            window.require_room(f"The pinned start of the prompt (keep={options.keep})", pinned, self.info.context, 2)
        return Prompt(tokens, Window((Segment(pinned, pinned=True),)), len(tokens))

    def score(self, prompt: Prompt, tokens: list[int], *, exact: bool = False) -> tuple[list[float], Window]:
        """The log-probability of each of `tokens` after the prompt, and the window after them. Waits."""
        self.engine.check_may_wait()
        job = ScoringJob(prompt.tokens, prompt.window, prompt.owner or CacheScope(), tokens, self.info.context)
        job.exact, job.retain = exact, prompt.owner is not None
        self.engine.submit([job])
        try:
            return job.result.result(), job.sequence.window
        finally:
            self.engine.cancel(job)

    def new_reply(self, options: Options) -> Reply:
        return Reply(self.engine, secrets.randbits(31) if options.seed < 0 else options.seed)

    def prefill(self, prompt: Prompt, options: Options) -> PrefillJob:
        """Evaluate a conversation's prompt while the engine has nothing else to do."""
        job = PrefillJob(prompt.tokens, prompt.window, prompt.owner or CacheScope())
        job.exact, job.media = options.exact, prompt.media
        self.engine.submit([job])
        return job

    def job(
        self, prompt: Prompt, options: Options, reply: Reply, variants: Iterable[tuple[Sampler, int]] = ()
    ) -> GenerationJob:
        """Make the last checks, and tie a job to its reply. It still has to be submitted.

        With `variants`, the reply has one choice for each sampler and seed.
        """
        tokenizer = self.tokenizer
        kind = next((name for name in CONSTRAINTS if getattr(options, name) is not None), None)
        chain = SamplerChain(
            options.sampler,
            tokenizer,
            prompt.tokens,
            seed=reply.seed,
            eog_ids=tokenizer.eog_ids | prompt.eog_ids,
            ignore_eos=options.ignore_eos,
            transforms=[*options.transform, *([MinTokens(options.min_tokens)] if options.min_tokens else [])],
            constraint=Constraint.compile(kind, getattr(options, kind), tokenizer) if kind else None,
        )
        owner = CacheScope() if prompt.owner is None or options.reproducible else prompt.owner
        root = Branch(
            Sequence(prompt.tokens.copy(), prompt.window, owner),
            chain,
            Detokenizer([*options.stop, *(() if kind else prompt.stop)], options.banned, prompt.banned_first),
            tokenizer,
            BranchLimits(self._max_tokens(prompt, options), options.logprobs, frugal=prompt.owner is None),
        )
        job = self._generation(root, options, reply, list(variants))
        job.exact, job.media = options.exact, prompt.media
        job.alone = owner.family if options.reproducible else None
        job.retain = prompt.owner is not None
        reply.feed.attach(job, prompt.total, prompt.opening, prompt.tools)
        return job

    def _generation(
        self, root: Branch, options: Options, reply: Reply, variants: list[tuple[Sampler, int]]
    ) -> GenerationJob:
        if options.beams > 1:
            return BeamSearchJob(root, options.beams, options.n, options.length_penalty, reply.feed)
        if variants:
            root.chain, *others = (root.chain.with_sampler(sampler, seed) for sampler, seed in variants)
        else:
            others = [root.chain.fork(hash64(reply.seed, index)) for index in range(1, options.n)]
        drafter = None
        if options.draft and not options.reproducible and not others:
            temperature = options.sampler.options().get("temperature", 1.0)
            drafter = Speculator(self.engine.drafts, root.sequence.tokens.copy(), temperature)
        return SamplingJob([root, *map(root.fork, others)], reply.feed, drafter)

    def _max_tokens(self, prompt: Prompt, options: Options) -> int | None:
        context = self.info.context
        asked = None if options.max_tokens == -1 else options.max_tokens
        window.check_overflow(options.overflow, prompt.total, asked, context)
        if options.overflow != "slide":
            return min(context - prompt.total, context if asked is None else asked)
        return max(context, options.min_tokens) if options.max_tokens is None else asked
