"""The routes of llama.cpp's own server that front ends expect beside OpenAI's."""

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import Field, StrictBool, StrictInt
from starlette.concurrency import run_in_threadpool

from unspool.errors import InputError
from unspool.server import limits
from unspool.server.body import Body, read_body
from unspool.server.errors import APIError, Json, api_error
from unspool.server.fields import documented
from unspool.server.service import Service


class Tokenize(Body):
    content: str | None = None
    prompt: str | None = Field(None, description="Another name for content.")
    text: str | None = Field(None, description="Another name for content.")
    add_special: StrictBool = True
    parse_special: StrictBool = True


class Detokenize(Body):
    tokens: list[StrictInt]


def router(service: Service) -> APIRouter:
    routes, model = APIRouter(), service.model

    @routes.post("/tokenize", openapi_extra=documented(Tokenize))
    async def tokenize(request: Request) -> Response:
        body = await read_body(request, Tokenize)
        text = next((given for given in (body.content, body.prompt, body.text) if given is not None), None)
        if text is None:
            raise APIError("content is missing. Give the text to tokenize.", "content")
        limits.at_most(len(text), limits.TEXT_CHARACTERS, "content", "characters")
        tokens = await run_in_threadpool(model.tokenize, text, add_start=body.add_special, special=body.parse_special)
        return Json({"tokens": tokens, "count": len(tokens)})

    @routes.post("/detokenize", openapi_extra=documented(Detokenize))
    async def detokenize(request: Request) -> Response:
        body = await read_body(request, Detokenize)
        limits.at_most(len(body.tokens), limits.TEXT_CHARACTERS, "tokens", "entries")
        try:
            text = await run_in_threadpool(model.detokenize, body.tokens)
        except InputError as error:
            raise api_error(error, "tokens") from None
        return Json({"content": text, "text": text})

    @routes.get("/health")
    async def health() -> Response:
        model.client.engine.check_open()
        return Json({"status": "ok"})

    @routes.get("/metrics")
    def metrics() -> Response:
        """For Prometheus."""
        return Response(service.metrics(), media_type=CONTENT_TYPE_LATEST)

    return routes
