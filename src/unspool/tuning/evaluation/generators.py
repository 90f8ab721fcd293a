"""What a generator is given and returns, and the one that generates the cases' outputs with the engine."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean, median
from typing import Any, NamedTuple

from unspool.api.model import Model
from unspool.backends.llamacpp.header import read_header
from unspool.chat.message import parse_messages
from unspool.engine.jobs.branch import Choice
from unspool.errors import OptionError
from unspool.frontend.request.options import CONSTRAINTS, Options
from unspool.frontend.request.request import Prompt, Request
from unspool.sampling import Sampler, Temperature
from unspool.tuning.cases import Case, Output
from unspool.tuning.examples import as_messages
from unspool.tuning.metrics.scorer import ScoringConfig
from unspool.tuning.prompts import framed, prompt_of

TIMED_PROMPT, TIMED_REPLY, TIMED_ROUNDS = 256, 32, 3


@dataclass(frozen=True)
class EvalConfig:
    """All that is needed to set up an evaluator, here or on a worker."""

    cases: list[Case]
    scoring: ScoringConfig
    model: Any
    settings: Mapping[str, Any]
    options: Mapping[str, Any]
    endpoint: str | None = None
    endpoint_key: str | None = field(default=None, repr=False)
    timeout: float = 120
    enforce_schema: bool = True

    @property
    def asked(self) -> list[Case]:
        """The cases as the model gets them: a schema that is not enforced only scores."""
        return self.cases if self.enforce_schema else [replace(case, schema=None) for case in self.cases]


class CaseRequest(NamedTuple):
    """One case, to be generated once for each sampler and seed. A sampler of None is the model's default."""

    number: int
    system: str | None
    examples: tuple[int, ...]
    variants: list[tuple[Sampler | None, int]]


class Footprint(NamedTuple):
    """A model's speed in one stream, in tokens a second, and its memory in bytes. None is unknown."""

    decode_rate: float | None
    prompt_rate: float | None = None
    weight_bytes: int | None = None
    cache_bytes: int | None = None
    checkpoint: str | None = None
    """The same for all quantisations of one model."""


class LocalGenerator:
    """A case's variants are one job, so those that draw the same tokens share their evaluation."""

    def __init__(self, model: Model, config: EvalConfig) -> None:
        self.model, self._cases = model, config.asked
        logprobs = config.scoring.needs_logprobs and not config.scoring.judge
        own: dict[str, Any] = {"n": 1, "best_of": 1, "beams": 1, "logprobs": 0 if logprobs else None}
        self._options = replace(model.client.options(config.options), **own)
        self._prompts: dict[tuple[int, str | None, tuple[int, ...]], Prompt] = {}
        self.context = model.context
        self.default: Sampler | None = self._options.sampler

    def prompt(self, number: int, system: str | None, examples: tuple[int, ...] = ()) -> Prompt:
        if (key := (number, system, examples)) not in self._prompts:
            case = self._cases[number]
            if case.messages and self.model.setup:  # chosen examples take the place of its own
                history = self.model.with_setup(parse_messages(case.messages), examples=not examples)
                case = replace(case, messages=[message.as_dict() for message in history])
            case = framed(case, system, as_messages(self._cases, examples))
            if case.prompt is None and self._options.suffix is not None:
                raise OptionError(f"suffix is for a raw prompt, and case {number + 1} is a chat. Leave it out.")
            self._prompts[key] = prompt_of(case, self.model.client, self._options)
        return self._prompts[key]

    def generate(self, cases: Sequence[CaseRequest]) -> list[list[Output]]:
        client = self.model.client
        replies = [client.new_reply(self._options) for _ in cases]
        submitted = []
        for (number, system, examples, variants), reply in zip(cases, replies, strict=True):
            options = self._options_for(self._cases[number])
            chosen = [(sampler or options.sampler, seed) for sampler, seed in variants]
            prompt = self.prompt(number, system, examples)
            submitted.append((Request(prompt, options, reply.seed, chosen), reply.output))
        client.submit(submitted)
        try:
            return [[_output(one, reply.usage.dropped_tokens) for one in reply.choices] for reply in replies]
        finally:
            for reply in replies:
                reply.cancel()

    def footprint(self) -> Footprint:
        model, rates = self.model, []
        length, count = min(TIMED_PROMPT, model.context // 2), min(TIMED_REPLY, model.context // 4)
        tokens = (model.tokenize(self._cases[0].text + " a") * length)[:length]
        for _ in range(TIMED_ROUNDS):
            options = Options(max_tokens=count, ignore_eos=True, reproducible=True, sampler=Sampler(Temperature(0)))
            reply = model.client.new_reply(options)
            model.client.submit([(Request(model.client.raw_prompt(tokens, options), options, 0), reply.output)])
            rates.append((reply.timings.decode_rate, reply.timings.prompt_rate))
        header = read_header(model.path) if model.path.is_file() else None
        weights = header.size if header else sum(path.stat().st_size for path in model.path.glob("*.safetensors"))
        decode, prefill = map(median, zip(*rates, strict=True))
        checkpoint = header.checkpoint_digest() if header else None
        return Footprint(decode, prefill, weights or None, model.info.cache_bytes or None, checkpoint)

    def _options_for(self, case: Case) -> Options:
        own: dict[str, Any] = dict.fromkeys(CONSTRAINTS) | {"json_schema": case.schema}
        return self._options if case.schema is None else replace(self._options, **own)


def _output(choice: Choice, dropped: int) -> Output:
    logprob = fmean(report.logprob for report in choice.logprobs) if choice.logprobs else None
    return output_of(choice.text, choice.tool_calls, choice.finish_reason, dropped > 0)._replace(logprob=logprob)


def output_of(text: str, tool_calls: Any, finish_reason: object, has_dropped: bool) -> Output:
    """The calls and the reason are in OpenAI's form."""
    calls = tuple(
        (str(one["name"]), given if isinstance(given := one["arguments"], str) else json.dumps(given))
        for one in (call["function"] for call in tool_calls or ())
    )
    return Output(text, None, calls, ("reply",) * (finish_reason == "length") + ("context",) * has_dropped)
