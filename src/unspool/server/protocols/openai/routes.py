"""OpenAI's routes, and the few that front ends expect beside them."""

import json
from collections.abc import Awaitable, Iterator
from typing import Any

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.concurrency import run_in_threadpool

from unspool.chat.message import parse_messages
from unspool.errors import InputError
from unspool.frontend.reply import Reply
from unspool.sampling.draw import hash64
from unspool.server import fields, limits
from unspool.server.fields import ChatCompletion, Completion, Detokenize, Generating, Tokenize
from unspool.server.limits import APIError, Json
from unspool.server.protocols.openai.encoders import ChatShape, Shape, TextShape
from unspool.server.service import Events, Exchange, Service, api_error


def _takes(kind: type[fields.Body]) -> dict[str, Any]:
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": fields.schema_of(kind)}}}}


def _per_choice(options: dict[str, Any], stream: bool | None) -> Iterator[dict[str, Any]]:
    """Samples are separate replies, so that each can stream; the prefix cache evaluates their prompt once."""
    count = options.get("n", 1)
    if options.get("beams", 1) > 1:
        if stream and count > 1:
            raise APIError("Only the best beam can be streamed. Leave out stream or n.", "n")
        yield options
        return
    for index in range(count):
        seeded = index and options.get("seed", -1) >= 0
        yield {**options, "n": 1, **({"seed": hash64(options["seed"], index)} if seeded else {})}


def _answer(body: Generating, shape: Shape) -> Events | Awaitable[dict[str, Any]]:
    return (
        shape.stream(bool(body.stream_options and body.stream_options.include_usage)) if body.stream else shape.whole()
    )


def _name_of(tool: Any) -> Any:
    function = tool.get("function") if isinstance(tool, dict) else None
    return function.get("name") if isinstance(function, dict) else None


def _tools(body: ChatCompletion) -> list[dict[str, Any]] | None:
    """Those that `tool_choice` allows."""
    allowed = body.tool_choice.get("allowed_tools") if isinstance(body.tool_choice, dict) else None
    if not isinstance(allowed, dict):
        return body.tools
    names = list(map(_name_of, allowed["tools"])) if isinstance(allowed.get("tools"), list) else []
    tools = [tool for tool in body.tools or () if _name_of(tool) in names]
    if not tools:
        raise APIError("tool_choice allows none of the tools. List some in allowed_tools.tools.", "tool_choice")
    return tools


def _template_options(body: ChatCompletion) -> dict[str, Any]:
    """Templates know OpenAI's reasoning_effort by that name, or only as a switch."""
    effort = body.reasoning_effort
    implied = {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}
    return implied | (body.template_options or body.chat_template_kwargs or {})


def _chat_options(body: ChatCompletion) -> dict[str, Any]:
    """OpenAI's own fields, as further options to check."""
    given = dict(body.model_extra or {})
    form, choice = body.response_format, body.tool_choice
    if form and form.type != "text":
        schema = (form.json_schema or {}).get("schema") or (form.model_extra or {}).get("schema")
        if form.type == "json_schema" and form.json_schema is None:
            raise APIError("response_format of type json_schema needs json_schema.schema.", "response_format")
        given["json_schema"] = schema or {"type": "object"}
    if isinstance(choice, dict) and isinstance(allowed := choice.get("allowed_tools"), dict):
        choice = allowed.get("mode", "auto")
    elif isinstance(choice, dict):
        choice = _name_of(choice)
        if not choice:
            raise APIError('tool_choice must be auto, none, required, or {"function": {"name": ...}}.', "tool_choice")
    limits.at_most(len(json.dumps(body.tools)), limits.SCHEMA_CHARACTERS, "tools", "characters")
    return given | {"tool_choice": choice}


def _check_size(messages: list[dict[str, Any]]) -> None:
    parts = [
        part for m in messages for part in (m["content"] if isinstance(m.get("content"), list) else [m.get("content")])
    ]
    texts = [part.get("text", part.get("refusal")) if isinstance(part, dict) else part for part in parts]
    limits.at_most(
        sum(len(text) for text in texts if isinstance(text, str)), limits.TEXT_CHARACTERS, "messages", "characters"
    )
    images = sum(isinstance(part, dict) and "image_url" in part for part in parts)
    limits.at_most(
        images + sum(len(m["images"]) for m in messages if isinstance(m.get("images"), list)),
        limits.IMAGES,
        "messages",
        "images",
    )


def router(service: Service) -> APIRouter:
    routes, model = APIRouter(), service.model
    listing = {"id": model.name, "object": "model", "created": service.created, "owned_by": "unspool"}

    @routes.post("/v1/chat/completions", openapi_extra=_takes(ChatCompletion))
    async def chat_completions(request: Request) -> Response:
        """Reply to a history of any length."""
        body = fields.validated(ChatCompletion, await service.read(request))
        options, ignored = fields.options_of(_chat_options(body), service.presets, body.preset)
        options["logprobs"] = (body.top_logprobs or 0) if body.logprobs else None
        choices = list(_per_choice(options, body.stream))
        _check_size(body.messages)

        def start(replies: list[Reply]) -> None:
            messages: Any = parse_messages(body.messages, from_files=False)
            chat = model.chat(
                messages=messages,
                tools=_tools(body),
                template_options=_template_options(body),
                reproducible=options.get("reproducible"),
            )
            for clone, chosen in zip([chat, *(chat.fork() for _ in choices[1:])], choices, strict=True):
                replies.append(clone.respond(**chosen))

        async def begin(replies: list[Reply]) -> Events | Awaitable[dict[str, Any]]:
            await run_in_threadpool(start, replies)
            return _answer(body, ChatShape(service, body.model, replies, len(choices)))

        return Exchange(service, len(choices) * options.get("beams", 1), begin, subject="messages", ignored=ignored)

    @routes.post("/v1/completions", openapi_extra=_takes(Completion))
    async def completions(request: Request) -> Response:
        """Continue text or token ids."""
        body = fields.validated(Completion, await service.read(request))
        options, ignored = fields.options_of(body.model_extra or {}, service.presets, body.preset)
        if body.prompt is None:
            raise APIError("prompt is missing. Give text, token ids, or a list of either.", "prompt")
        several = isinstance(body.prompt, list) and any(not isinstance(prompt, int) for prompt in body.prompt[:1])
        prompts: list[Any] = list(body.prompt) if several else [body.prompt]
        limits.at_most(len(prompts) * options.get("n", 1), limits.CHOICES, "prompt", "choices in all")
        limits.at_most(sum(map(len, prompts)), limits.TEXT_CHARACTERS, "prompt", "characters or tokens")
        limits.at_most(body.logprobs or 0, limits.ALTERNATIVES, "logprobs", "alternatives")
        if body.echo and body.logprobs not in (None, False):
            raise APIError("The prompt's own logprobs are not supported. Leave out echo or logprobs.", "echo")
        # OpenAI's default for this route.
        usual = {} if "max_tokens" in model.client.defaults else {"max_tokens": 16}
        choices = list(_per_choice({**usual, **options, "logprobs": body.logprobs}, body.stream))

        def start(replies: list[Reply]) -> list[str]:
            for prompt in prompts:
                tokens = model.tokenize(prompt) if isinstance(prompt, str) else prompt
                replies.extend(model.generate(tokens, **chosen) for chosen in choices)
            return [
                p if isinstance(p, str) else model.detokenize(p) for p in prompts for _ in range(options.get("n", 1))
            ]

        async def begin(replies: list[Reply]) -> Events | Awaitable[dict[str, Any]]:
            texts = await run_in_threadpool(start, replies)
            return _answer(
                body, TextShape(service, body.model, replies, len(choices), prompts=texts, echo=bool(body.echo))
            )

        count = len(prompts) * len(choices) * options.get("beams", 1)
        return Exchange(service, count, begin, subject="prompt", ignored=ignored)

    @routes.get("/v1/models")
    async def models() -> Response:
        return Json({"object": "list", "data": [listing | {"context_length": model.context}]})

    @routes.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Response:
        """Any name stands for the loaded model."""
        return Json(listing | {"id": name})

    @routes.post("/tokenize", openapi_extra=_takes(Tokenize))
    async def tokenize(request: Request) -> Response:
        body = fields.validated(Tokenize, await service.read(request))
        text = next((given for given in (body.content, body.prompt, body.text) if given is not None), None)
        if text is None:
            raise APIError("content is missing. Give the text to tokenize.", "content")
        limits.at_most(len(text), limits.TEXT_CHARACTERS, "content", "characters")
        tokens = await run_in_threadpool(model.tokenize, text, add_start=body.add_special, special=body.parse_special)
        return Json({"tokens": tokens, "count": len(tokens)})

    @routes.post("/detokenize", openapi_extra=_takes(Detokenize))
    async def detokenize(request: Request) -> Response:
        body = fields.validated(Detokenize, await service.read(request))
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
