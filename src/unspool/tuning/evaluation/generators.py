"""Generate the cases' outputs, with the engine or on an OpenAI-compatible server."""

import json
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from statistics import fmean
from typing import Any, NamedTuple

import requests
from requests.adapters import HTTPAdapter
from urllib3 import Retry

from unspool.api.model import Model
from unspool.chat.message import parse_messages
from unspool.chat.prompt.planner import plan_prompt
from unspool.chat.prompt.renderer import PromptRenderer
from unspool.chat.prompt.window import ChatWindow
from unspool.chat.storage import saved
from unspool.engine.kv_cache.slot import CacheScope
from unspool.errors import BackendError, OptionError
from unspool.frontend.options import Options
from unspool.frontend.request import Prompt, Request
from unspool.sampling import Sampler
from unspool.tuning.cases import Case
from unspool.tuning.output import Output


class CaseRequest(NamedTuple):
    """One case, to be generated once for each sampler and seed. A sampler of None is the model's default."""

    number: int
    variants: list[tuple[Sampler | None, int]]


class LocalGenerator:
    """A case's variants are one job, so those that draw the same tokens share their evaluation."""

    def __init__(self, model: Model, cases: Sequence[Case], options: Mapping[str, Any], *, logprobs: bool) -> None:
        self._client, self._cases = model.client, cases
        self._options = replace(self._client.options(options), n=1, beams=1, logprobs=0 if logprobs else None)
        self._prompts: dict[int, Prompt] = {}
        self.context = model.context
        self.default: Sampler | None = self._options.sampler

    def _prompt(self, number: int, options: Options) -> Prompt:
        if number not in self._prompts:
            case, client = self._cases[number], self._client
            if case.prompt is not None:
                self._prompts[number] = replace(client.raw_prompt(case.prompt, options), scope=CacheScope())
            else:
                messages, renderer = list(enumerate(parse_messages(case.messages))), PromptRenderer(client, {})
                plan = plan_prompt(lambda *_: messages, len(messages), ChatWindow(), options, renderer)
                self._prompts[number] = plan.prompt
        return self._prompts[number]

    def generate(self, cases: Sequence[CaseRequest]) -> list[list[Output]]:
        client, options = self._client, self._options
        replies = [client.new_reply(options) for _ in cases]
        submitted = []
        for (number, variants), reply in zip(cases, replies, strict=True):
            chosen = [(sampler or options.sampler, seed) for sampler, seed in variants]
            submitted.append((Request(self._prompt(number, options), options, reply.seed, chosen), reply.output))
        client.submit(submitted)
        try:
            return [
                [Output(c.text, fmean(r.logprob for r in c.logprobs) if c.logprobs else None) for c in reply.choices]
                for reply in replies
            ]
        finally:
            for reply in replies:
                reply.cancel()


class EndpointGenerator:
    """Settings go by llama.cpp's names. A server that does not know one ignores it, and it then shows no effect."""

    RETRIES = 4
    FIRST_PAUSE = 0.5  # seconds; it doubles
    _AT_ONCE = 4

    def __init__(
        self,
        url: str,
        model: str,
        cases: Sequence[Case],
        options: Mapping[str, Any],
        *,
        key: str | None,
        timeout: float,
        context: int,
    ) -> None:
        if not url.startswith(("http://", "https://")):
            raise OptionError(f"endpoint must be an address such as http://127.0.0.1:8080/v1, not {url!r}.")
        self._url = url.rstrip("/").removesuffix("/v1") + "/v1"
        self._cases, self._timeout = cases, timeout
        self._fields = {"model": model, **saved.plain_options(options)}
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
        self._session.headers.update({"Authorization": f"Bearer {key}"} if key else {})
        self.context = context
        self.default: Sampler | None = None

    def generate(self, cases: Sequence[CaseRequest]) -> list[list[Output]]:
        pool = ThreadPoolExecutor(self._AT_ONCE)
        try:
            futures = [
                [pool.submit(self._one, self._cases[n], *variant) for variant in variants] for n, variants in cases
            ]
            return [[future.result() for future in row] for row in futures]
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _one(self, case: Case, sampler: Sampler | None, seed: int) -> Output:
        # What a sampler lacks has to be turned off, or the server's default would apply.
        neutral = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "repeat_penalty": 1}
        settings = {} if sampler is None else neutral | saved.plain_options(sampler.options())
        settings |= {"repetition_penalty": settings["repeat_penalty"]} if settings else {}  # vLLM's name
        route, asked = (
            ("completions", {"prompt": case.prompt})
            if case.prompt
            else ("chat/completions", {"messages": case.messages})
        )
        answer = self._post(route, {**self._fields, **settings, **asked, "seed": seed})
        try:
            choice = json.loads(answer)["choices"][0]
            return Output(str((choice["text"] if case.prompt else choice["message"]["content"]) or ""))
        except (ValueError, LookupError, TypeError):
            raise BackendError(
                f"{self._url} does not answer as OpenAI's API does: {answer[:100]!r}. Check the address."
            ) from None

    def _post(self, route: str, body: dict[str, Any]) -> bytes:
        try:
            response = self._session.post(f"{self._url}/{route}", json=body, timeout=self._timeout)
            if response.ok:
                return response.content
            trouble = f"HTTP {response.status_code}: {response.text[:300]}"
        except requests.RequestException as error:
            trouble = str(error)
        raise BackendError(f"{self._url} failed: {trouble}. Finished trials are kept: run the same command to go on.")
