"""OpenAI's routes."""

from fastapi import APIRouter, Request, Response
from starlette.concurrency import run_in_threadpool

from unspool.errors import InputError
from unspool.server.accounts import account_of
from unspool.server.body import read_body
from unspool.server.errors import Json, api_error
from unspool.server.fields import documented
from unspool.server.protocols.openai.bodies import ChatCompletion, Completion, chat_request, text_request
from unspool.server.protocols.openai.encoders import ChatEncoder, TextEncoder
from unspool.server.response import GenerationResponse
from unspool.server.service import Service


def router(service: Service) -> APIRouter:
    routes, model = APIRouter(), service.model
    listing = {"id": model.name, "object": "model", "created": service.created, "owned_by": "unspool"}

    @routes.post("/v1/chat/completions", openapi_extra=documented(ChatCompletion, options=True))
    async def chat_completions(http: Request) -> Response:
        """Reply to a history of any length."""
        body = await read_body(http, ChatCompletion)
        request, ignored = await run_in_threadpool(chat_request, body, service, account_of(http))
        encoder = ChatEncoder(body, model, service.num_choices(request.options))
        return GenerationResponse(service, request, encoder, stream=bool(body.stream), ignored=ignored)

    @routes.post("/v1/completions", openapi_extra=documented(Completion, options=True))
    async def completions(http: Request) -> Response:
        """Continue text or token ids."""
        body = await read_body(http, Completion)
        request, ignored = await run_in_threadpool(text_request, body, service, account_of(http))
        try:
            texts = [p if isinstance(p, str) else await run_in_threadpool(model.detokenize, p) for p in request.prompts]
        except InputError as error:
            raise api_error(error, "prompt") from None
        encoder = TextEncoder(body, model, texts, request.scores, service.num_choices(request.options))
        return GenerationResponse(service, request, encoder, stream=bool(body.stream), ignored=ignored)

    @routes.get("/v1/models")
    async def models() -> Response:
        return Json({"object": "list", "data": [listing | {"context_length": model.context}]})

    @routes.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Response:
        """Any name stands for the loaded model."""
        return Json(listing | {"id": name})

    return routes
