"""What a protocol's file is written with: `Routes` to declare its addresses, and an `Exchange` to answer a request."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager
from typing import Any, TypeVar

from fastapi import APIRouter, Request, Response
from starlette.concurrency import run_in_threadpool

from unspool.api.model import Model
from unspool.server.generation import fields
from unspool.server.generation.encoder import ResponseEncoder
from unspool.server.generation.requests import ChatRequest, GenerationRequest
from unspool.server.generation.response import GenerationResponse, ignored_header
from unspool.server.generation.service import Admission, Service
from unspool.server.http.accounts import account_of
from unspool.server.http.body import read_body
from unspool.server.http.errors import Json
from unspool.server.http.request_log import record_of
from unspool.server.models.pool import Kind

T = TypeVar("T")
Handler = TypeVar("Handler", bound=Callable[..., Any])


class Exchange:
    """One HTTP request that is being answered: who asks, what was ignored of it, and its way to the models."""

    def __init__(self, http: Request, service: Service) -> None:
        self.http, self.service, self.catalog = http, service, service.catalog
        self.account, self.record = account_of(http), record_of(http.scope)
        self.ignored: list[str] = []
        """The fields that had no effect, which the response names in a header."""

    def options(self, body: fields.Generating, given: Mapping[str, Any], *, several: bool = False) -> dict[str, Any]:
        """The checked options among the `given` fields. Only some routes can answer with `several` choices."""
        options, ignored = fields.options_of(given, self.service.presets, body.preset, self.account)
        self.ignored += ignored
        if "best_of" in {*options, *self.catalog.defaults_for(body.model)}:  # the library would return them all
            options["n"] = self._num_choices(body, options)
        if not several and self._num_choices(body, options) > 1:
            self.ignored += ["n"] * ("n" in options)
            options["n"] = 1
        return options

    def _num_choices(self, body: fields.Generating, options: Mapping[str, Any]) -> int:
        return int(options.get("n", self.catalog.defaults_for(body.model).get("n", 1)))

    def chat(
        self,
        body: fields.Chatting,
        messages: list[Any],
        options: Mapping[str, Any],
        tools: list[dict[str, Any]] | None,
        effort: str | bool | None,
        *,
        continuing: bool | None,
    ) -> ChatRequest:
        """Call it on a worker thread: recall's embedder is known only once the server has started."""
        if body.recall:
            self.catalog.started.result()
        memory = {"recall": body.recall or False, "summarize": bool(body.summarize), "embedder": self.catalog.embedder}
        return ChatRequest(messages, options, tools or None, body.for_template(effort), memory, continuing)

    def reply(self, body: fields.Generating, request: GenerationRequest, encoder: ResponseEncoder) -> Response:
        """The response that runs `request`, streamed or whole as the body asks."""
        encoder.record, encoder.choices_each = self.record, self._num_choices(body, request.options)
        return GenerationResponse(self.service, body, request, encoder, ignored_header(self.ignored))

    def using(
        self, name: str | None, kind: Kind = "model", keep_alive: float | None = None
    ) -> AbstractAsyncContextManager[tuple[Any, Admission]]:
        """The loaded model, for anything but a reply. Work for an embedder or a reranker counts against its queue."""
        return self.service.using(self.http.scope, name, kind, count=int(kind != "model"), keep_alive=keep_alive)

    async def ask(self, name: str | None, work: Callable[[Model], T]) -> T:
        """Run `work` with the loaded model, on a worker thread."""
        async with self.using(name) as (model, _):
            return await run_in_threadpool(work, model)

    def json(self, content: Any) -> Response:
        return Json(content, headers=ignored_header(self.ignored))


class Routes:
    """A protocol's handlers, by their addresses.

    A handler takes an `Exchange`, then a `body` that is read into its annotated type, or values from the address. It
    returns a response, or what is to be sent as JSON. As in FastAPI, a plain function runs on a worker thread, and its
    docstring goes into /openapi.json.
    """

    def __init__(self) -> None:
        self._declared: list[tuple[str, tuple[str, ...], bool, Callable[..., Any]]] = []

    def __call__(self, method: str, *paths: str, takes_options: bool = False) -> Callable[[Handler], Handler]:
        """Only the first of `paths` is documented; with `takes_options`, each option as a field of its body."""

        def declare(handler: Handler) -> Handler:
            self._declared.append((method, paths, takes_options, handler))
            return handler

        return declare

    def router(self, service: Service) -> APIRouter:
        router = APIRouter()
        for method, paths, takes_options, handler in self._declared:
            kind = handler.__annotations__.get("body")
            for path in paths:
                router.add_api_route(
                    path,
                    _endpoint(handler, service),
                    methods=[method],
                    name=handler.__name__,
                    description=handler.__doc__,
                    include_in_schema=path == paths[0],
                    openapi_extra=kind and fields.documented(kind, options=takes_options),
                )
        return router


def _endpoint(handler: Callable[..., Any], service: Service) -> Callable[..., Any]:
    kind, is_async = handler.__annotations__.get("body"), inspect.iscoroutinefunction(handler)

    async def endpoint(http: Request, **given: Any) -> Response:
        exchange = Exchange(http, service)
        if kind:
            given["body"] = await read_body(http, kind)
        answer = await (handler(exchange, **given) if is_async else run_in_threadpool(handler, exchange, **given))
        return answer if isinstance(answer, Response) else exchange.json(answer)

    # FastAPI reads this, to check and document the values in the address.
    first, *rest = inspect.signature(handler).parameters.values()
    parameters = [first.replace(name="http", annotation=Request), *(one for one in rest if one.name != "body")]
    endpoint.__dict__["__signature__"] = inspect.Signature(parameters)
    return endpoint
