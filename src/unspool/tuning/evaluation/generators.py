"""Generate the cases' outputs, with the engine or on an OpenAI-compatible server."""

import json
import time
import warnings
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from statistics import fmean, median
from typing import Any, NamedTuple

import requests
from requests.adapters import HTTPAdapter
from urllib3 import Retry

from unspool._utils.strings import without_passwords
from unspool.api.model import Model
from unspool.backends.llamacpp.header import read_header
from unspool.chat.message import parse_messages
from unspool.chat.storage import saved
from unspool.engine.jobs.branch import Choice
from unspool.errors import BackendError, OptionError, UnspoolWarning
from unspool.frontend.request.options import CONSTRAINTS, Options, resolve
from unspool.frontend.request.request import Prompt, Request
from unspool.sampling import Sampler, Temperature
from unspool.sampling.stage import keywords_of
from unspool.tuning.cases import Case, Output
from unspool.tuning.examples import as_messages
from unspool.tuning.metrics.scorer import ScoringConfig
from unspool.tuning.prompts import framed, prompt_of

_TIMED_PROMPT, _TIMED_REPLY, _TIMED_ROUNDS = 256, 32, 3
_SAMPLERS = {"sampler", "preset", "stages"}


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
        length, count = min(_TIMED_PROMPT, model.context // 2), min(_TIMED_REPLY, model.context // 4)
        tokens = (model.tokenize(self._cases[0].text + " a") * length)[:length]
        for _ in range(_TIMED_ROUNDS):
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
    return Output(choice.text, logprob, _calls(choice.tool_calls), _cuts(choice.finish_reason, dropped))


def _cuts(finish_reason: object, dropped: int) -> tuple[str, ...]:
    return ("reply",) * (finish_reason == "length") + ("context",) * bool(dropped)


def _calls(calls: Any) -> tuple[tuple[str, str], ...]:
    functions = [call["function"] for call in calls or ()]
    return tuple(
        (str(one["name"]), given if isinstance(given := one["arguments"], str) else json.dumps(given))
        for one in functions
    )


class EndpointGenerator:
    """Settings go by llama.cpp's names. A server that does not know one ignores it, and it then shows no effect."""

    RETRIES = 4
    FIRST_PAUSE = 0.5  # seconds; it doubles
    _AT_ONCE = 4

    def __init__(self, url: str, config: EvalConfig) -> None:
        self._key, options = config.endpoint_key, config.options
        if not url.startswith(("http://", "https://")):
            raise OptionError(
                self._redacted(f"endpoint must be an address like http://127.0.0.1:8080/v1, not {url!r}.")
            )
        self._url = url.rstrip("/").removesuffix("/v1") + "/v1"
        self._cases, self._timeout = config.asked, config.timeout
        own = {name: value for name, value in options.items() if name not in _SAMPLERS}
        self._fields = {"model": str(config.model or "default"), **saved.plain_options(own)}
        for name in own.keys() - self._fields.keys():
            raise OptionError(f"{name} is a function, which cannot be sent to an endpoint. Leave it out.")
        if "json_schema" in own:
            self._fields["json_schema"] = json.loads(own["json_schema"])
        retry = Retry(
            self.RETRIES,
            allowed_methods=None,
            status_forcelist=[408, 429, *range(500, 600)],
            backoff_factor=self.FIRST_PAUSE,
            retry_after_max=60,
            raise_on_status=False,
        )
        self._session = requests.Session()
        self._session.mount(self._url, HTTPAdapter(max_retries=retry))
        self._session.headers.update({"Authorization": f"Bearer {self._key}"} if self._key else {})
        self.context: int = config.settings.get("context", 2048)
        self.default: Sampler | None = resolve({}, options).sampler if options.keys() & _SAMPLERS else None

    def generate(self, cases: Sequence[CaseRequest]) -> list[list[Output]]:
        pool = ThreadPoolExecutor(self._AT_ONCE)
        try:
            futures = []
            for number, system, examples, variants in cases:
                case = framed(self._cases[number], system, as_messages(self._cases, examples))
                futures.append([pool.submit(self._one, case, *variant) for variant in variants])
            return [[future.result() for future in row] for row in futures]
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def footprint(self) -> Footprint:
        """The rate of whole requests, as a client sees it."""
        rates = []
        for seed in range(_TIMED_ROUNDS):
            started = time.perf_counter()
            answer = self._ask(self._cases[0], {"seed": seed, "max_tokens": _TIMED_REPLY, "ignore_eos": True})
            with suppress(ValueError, LookupError, TypeError):
                rates.append(json.loads(answer.content)["usage"]["completion_tokens"] / (time.perf_counter() - started))
        return Footprint(median(rates) if rates else None)

    def _ask(self, case: Case, settings: Mapping[str, Any]) -> requests.Response:
        body = {**self._fields, **settings} | ({"tools": case.tools} if case.tools else {})
        if case.schema is not None:
            body["response_format"] = {"type": "json_schema", "json_schema": {"name": "reply", "schema": case.schema}}
        if case.prompt:
            return self._post("completions", body | {"prompt": case.prompt})
        return self._post("chat/completions", body | {"messages": case.messages})

    def _settings(self, sampler: Sampler) -> dict[str, Any]:
        for stage in (stage for stage in sampler if not keywords_of(stage)):
            raise OptionError(f"The stage {stage.name} has no keyword, so it cannot be sent to an endpoint.")
        sent = Sampler.from_options(self._fields.get("sampler_order", "llama.cpp"), **sampler.options())
        if [stage.name for stage in sent if not stage.is_off] != [stage.name for stage in sampler if not stage.is_off]:
            warnings.warn("An endpoint runs a preset's stages in its own order.", UnspoolWarning, stacklevel=1)
        # What a sampler lacks has to be turned off, or the server's default would apply.
        neutral = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "repeat_penalty": 1}
        settings = neutral | saved.plain_options(sampler.options())
        return settings | {"repetition_penalty": settings["repeat_penalty"]}  # vLLM's name

    def _one(self, case: Case, sampler: Sampler | None, seed: int) -> Output:
        sampler = sampler or self.default
        answer = self._ask(case, {**(self._settings(sampler) if sampler else {}), "seed": seed})
        try:
            choice = json.loads(answer.content)["choices"][0]
            cuts = _cuts(choice.get("finish_reason"), answer.headers.get("x-unspool-dropped-tokens", "0") != "0")
            if case.prompt:
                return Output(str(choice["text"] or ""), cuts=cuts)
            message = choice["message"]
            return Output(str(message.get("content") or ""), None, _calls(message.get("tool_calls")), cuts)
        except (ValueError, LookupError, TypeError, AttributeError):
            url, said = self._redacted(self._url), self._redacted(answer.text)[:100]
            raise BackendError(f"{url} does not answer as OpenAI's API does: {said!r}. Check the address.") from None

    def _post(self, route: str, body: dict[str, Any]) -> requests.Response:
        remedy = "What is finished is kept: run the same command to go on."
        try:
            response = self._session.post(f"{self._url}/{route}", json=body, timeout=self._timeout)
            if response.ok:
                return response
            trouble = f"HTTP {response.status_code}: {self._redacted(response.text)[:300]}"
            remedy = f"Set UNSPOOL_ENDPOINT_KEY to its key. {remedy}" if response.status_code == 401 else remedy
        except requests.RequestException as error:
            trouble = str(error)
        raise BackendError(self._redacted(f"{self._url} failed: {trouble}. {remedy}"))

    def _redacted(self, text: str) -> str:
        """Errors end up in logs, and a server may repeat the key that it refuses."""
        return without_passwords(text.replace(self._key, "***") if self._key else text)
