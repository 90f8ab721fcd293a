"""Generate the cases' outputs on an OpenAI-compatible server."""

import ipaddress
import json
import os
import time
import warnings
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from statistics import median
from typing import Any
from urllib.parse import urlsplit

import requests
from requests.adapters import HTTPAdapter
from urllib3 import Retry

from unspool._utils.strings import without_passwords
from unspool.chat.storage import saved
from unspool.errors import BackendError, OptionError, UnspoolWarning
from unspool.frontend.request.options import resolve
from unspool.sampling import Sampler
from unspool.sampling.stage import keywords_of
from unspool.tuning.cases import Case, Output
from unspool.tuning.evaluation.generators import (
    TIMED_REPLY,
    TIMED_ROUNDS,
    CaseRequest,
    EvalConfig,
    Footprint,
    output_of,
)
from unspool.tuning.examples import as_messages
from unspool.tuning.prompts import framed

_SAMPLERS = {"sampler", "preset", "stages"}
_DROPPED = "x-unspool-dropped-tokens"


def endpoint_key(url: str) -> str | None:
    """UNSPOOL_API_KEY opens this machine's own server, so it is never sent to another machine."""
    is_here = False
    with suppress(ValueError):
        host = urlsplit(url).hostname or ""
        is_here = "\\" not in url and (host == "localhost" or ipaddress.ip_address(host).is_loopback)
    key = os.environ.get("UNSPOOL_ENDPOINT_KEY") or (os.environ.get("UNSPOOL_API_KEY", "") if is_here else "")
    if not ((key := key.strip()).isascii() and key.isprintable()):
        raise OptionError("The endpoint's key has a character that a header cannot hold. Check UNSPOOL_ENDPOINT_KEY.")
    return key or None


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
        for seed in range(TIMED_ROUNDS):
            started = time.perf_counter()
            answer = self._ask(self._cases[0], {"seed": seed, "max_tokens": TIMED_REPLY, "ignore_eos": True})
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
            message = {"content": choice["text"]} if case.prompt else choice["message"]
            text, has_dropped = str(message.get("content") or ""), answer.headers.get(_DROPPED, "0") != "0"
            return output_of(text, message.get("tool_calls"), choice.get("finish_reason"), has_dropped)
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
