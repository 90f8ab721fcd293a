"""llama-server's own API."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any

from fastapi import Response
from pydantic import AliasChoices, Field, StrictBool, StrictInt
from starlette.concurrency import run_in_threadpool

import unspool
from unspool.api.model import Model
from unspool.errors import InputError, TemplateError
from unspool.frontend.reply.events import Event, Finish, TextDelta
from unspool.frontend.request.inputs import token_ids
from unspool.frontend.request.options import DEFAULTS
from unspool.sampling.logprobs import TokenReport
from unspool.server.generation import fields, vectors
from unspool.server.generation.encoder import Chunk, ResponseEncoder, ending, is_cut_short, left_out, timings
from unspool.server.generation.requests import Prompt, TextRequest, tokenized
from unspool.server.generation.routes import Exchange, Routes
from unspool.server.http import limits
from unspool.server.http.body import Body
from unspool.server.http.errors import APIError, api_error
from unspool.server.protocols.openai.bodies import ChatCompletion
from unspool.server.protocols.openai.requests import chat_request

PATHS = r"/(completions?|embeddings?|infill|props|apply-template|(v1/)?rerank(ing)?)"
"""Not /tokenize and /detokenize, whose errors have OpenAI's shape."""

_ERROR_KINDS = {404: "not_found_error", 429: "unavailable_error", 503: "unavailable_error"}

routes = Routes()


class Tokenize(fields.ForModel):
    """A text to turn into token ids."""

    content: str | list[str | StrictInt] | None = None
    prompt: str | None = Field(None, description="vLLM's name for content.")
    text: str | None = Field(None, description="Another name for content.")
    add_special: StrictBool | None = Field(
        None,
        validation_alias=AliasChoices("add_special", "add_special_tokens"),
        description="Whether BOS comes first. Default: false for content, as in llama-server; else true, as in vLLM.",
    )
    parse_special: StrictBool = True
    with_pieces: StrictBool | None = None

    def answer(self, given: str | list[str | int], model: Model) -> dict[str, Any]:
        adds_bos = self.content is None if self.add_special is None else self.add_special
        parts = [given] if isinstance(given, str) else given
        ids = tokenized(parts, model, add_start=adds_bos, special=self.parse_special)
        if not self.with_pieces:
            return {"tokens": ids, "count": len(ids)}
        tokenizer = model.client.tokenizer
        pieces = [{"id": id, "piece": _shown(tokenizer.piece(id))} for id in token_ids(ids, tokenizer)]
        return {"tokens": pieces, "count": len(ids)}


class Detokenize(fields.ForModel):
    """Token ids to turn into text."""

    tokens: list[StrictInt]


class Embedding(fields.ForModel):
    """Texts to turn into vectors."""

    content: str | list[str] = Field(
        validation_alias=AliasChoices("content", "input"), min_length=1, examples=["Hello"]
    )


class Generating(fields.Completing):
    """The fields that /completion and /infill share."""

    n_probs: fields.Alternatives | None = None
    n_cmpl: StrictInt | None = Field(None, description="Another name for n.")
    return_tokens: StrictBool | None = None


class Completion(Generating):
    """One or more prompts to continue."""

    prompt: str | list[StrictInt | str | list[StrictInt | str]] = Field(examples=["Once upon a time"])

    def prompts(self) -> list[Prompt]:
        """A list is one prompt if it has a token id, and several otherwise."""
        if isinstance(self.prompt, str):
            return [self.prompt]
        several: list[Prompt] = [one for one in self.prompt if not isinstance(one, int)]
        mixed = [one for one in self.prompt if not isinstance(one, list)]
        if len(several) < len(self.prompt) > len(mixed):
            raise APIError("prompt has both token ids and lists. Put each prompt in a list of its own.", "prompt")
        return several if several and len(several) == len(self.prompt) else [mixed]


class Extra(Body):
    """Another file, for the model to read before it fills a gap."""

    filename: str = ""
    text: str


class Infill(Generating):
    """The text around a gap to fill."""

    input_prefix: str = ""
    input_suffix: str = ""
    input_extra: list[Extra] = Field([], description="Other files, which go before the prefix.")
    prompt: str = Field("", description="What has been typed at the gap.")


class Document(Body):
    """A text to rank, as an object."""

    text: str


class Rerank(fields.ForModel):
    """Texts to rank by how well they answer a query."""

    query: str
    documents: list[str | Document] | None = None
    texts: list[str] | None = Field(None, description="In place of documents, for an answer shaped as TEI's.")
    top_n: StrictInt | None = Field(None, ge=0)
    return_documents: StrictBool | None = None
    return_text: StrictBool | None = None


def _shown(piece: bytes) -> str | list[int]:
    with suppress(UnicodeDecodeError):
        return piece.decode()
    return list(piece)


def _tokenizer_info(model: Model) -> dict[str, Any]:
    tokenizer = model.client.tokenizer
    ids = {"bos_token": tokenizer.bos_id, "eos_token": tokenizer.eos_id}
    texts = {name: None if id is None else tokenizer.decode([id]) for name, id in ids.items()}
    return texts | {"chat_template": model.client.template.source}


def _template_caps(model: Model) -> dict[str, bool]:
    """Of the server, not of the template alone: what a template lacks, tools included, is supplied for it."""
    template, thought, shown = model.client.template, "zqthought", ""
    said = {"role": "assistant", "content": "b", "reasoning_content": thought, "thinking": thought}
    with suppress(TemplateError):
        asked = {"role": "user", "content": "a"}
        shown = template.render([asked, said, asked], {}, datetime.now(), prompt=True).text
    always = ("string_content", "typed_content", "system_role", "tools", "tool_calls", "object_arguments")
    caps = dict.fromkeys(always, True) | {
        "parallel_tool_calls": bool(template.tool_support.format.following),
        "preserve_reasoning": thought in shown,
        "reasoning_effort": "reasoning_effort" in template.source,
    }
    return {f"supports_{name}": is_there for name, is_there in caps.items()}


def _generation_settings(model: Model, options: Mapping[str, Any]) -> dict[str, Any]:
    """The numbers and switches that a request would run with."""
    merged = {**DEFAULTS, **model.info.recommended, **model.client.defaults, **options}
    plain = {name: value for name, value in merged.items() if isinstance(value, int | float)}
    return plain | {"n_predict": merged.get("max_tokens", model.context), "stop": merged.get("stop", ())}


class CompletionEncoder(ResponseEncoder):
    """Writes each choice as one result, or as its pieces and then its figures."""

    def __init__(self, body: Generating, request: TextRequest) -> None:
        self._body, self._request = body, request

    def whole(self) -> Any:
        results = [
            self._final(number, at) | self._content(one.text, one.tokens, one.logprobs or ())
            for number, reply in enumerate(self.replies)
            for at, one in enumerate(reply.choices)
        ]
        return results if len(results) > 1 else results[0]

    def chunks(self, reply: int, choice: int, event: Event) -> Iterator[Chunk]:
        if isinstance(event, TextDelta):
            content = self._content(event.text, [one.token for one in event.logprobs], event.logprobs)
            yield {"index": reply * self.choices_each + choice, **content, "stop": False}
        elif isinstance(event, Finish):
            yield self._final(reply, choice) | {"content": "", "tokens": []}

    def empty_chunks(self, reply: int = 0) -> list[dict[str, Any]]:
        return [{"index": reply * self.choices_each, "content": "", "tokens": [], "stop": False}]

    def _content(self, text: str, tokens: Sequence[int], reports: Sequence[TokenReport]) -> dict[str, Any]:
        probabilities = (
            {"completion_probabilities": self.logprobs(reports, with_ids=True)} if self._body.n_probs else {}
        )
        return {"content": text, "tokens": tokens if self._body.return_tokens else [], **probabilities}

    def _final(self, number: int, at: int) -> dict[str, Any]:
        reply = self.replies[number]
        choice, usage = ending(reply, at), reply.usage
        is_cut = is_cut_short(choice.finish_reason)
        return {
            "index": number * self.choices_each + at,
            "stop": True,
            "model": self.name,
            "prompt": self._request.text(number),
            "generation_settings": _generation_settings(self.model, {**self._request.options, "seed": reply.seed}),
            "stop_type": "limit" if is_cut else "word" if choice.stop_string else "eos",
            "stopping_word": choice.stop_string or "",
            "has_new_line": "\n" in choice.text,
            "truncated": usage.dropped_tokens > 0,
            "tokens_evaluated": usage.prompt_tokens,
            "tokens_cached": usage.cached_tokens,
            "tokens_predicted": len(choice.tokens),
            "timings": timings(reply),
            **left_out([reply]),
        }


def error_body(error: APIError) -> dict[str, Any]:
    kind = "exceed_context_size_error" if error.code == "context_length_exceeded" else _ERROR_KINDS.get(error.status)
    return {"error": {"code": error.status, "message": str(error), "type": kind or error.kind}}


def _generate(exchange: Exchange, body: Generating, prompts: list[Prompt], **own: Any) -> Response:
    options = exchange.options(body, {"n": body.n_cmpl} | (body.model_extra or {}), several=True)
    needs_ids = body.return_tokens and body.stream
    options["logprobs"] = body.n_probs or (0 if needs_ids else None)
    request = TextRequest(prompts, options | own, lines=body.lines)
    return exchange.reply(body, request, CompletionEncoder(body, request))


@routes("POST", "/completion", "/completions", takes_options=True)
def completion(exchange: Exchange, body: Completion) -> Response:
    """Continue text, token ids, or a mixture."""
    return _generate(exchange, body, body.prompts())


@routes("POST", "/infill", takes_options=True)
def infill(exchange: Exchange, body: Infill) -> Response:
    """Fill in the middle."""
    others = "".join(f"{one.filename}\n{one.text}\n\n".lstrip("\n") for one in body.input_extra)
    return _generate(exchange, body, [others + body.input_prefix + body.prompt], suffix=body.input_suffix)


@routes("GET", "/props")
async def props(exchange: Exchange, model: str | None = None) -> Any:
    served = await exchange.catalog.find(model)
    async with exchange.using(model) as (loaded, _):
        return {
            "default_generation_settings": {"n_ctx": loaded.context, "params": _generation_settings(loaded, {})},
            "total_slots": loaded.info.max_sequences,
            "model_alias": served.name,
            "model_path": loaded.path.name,
            **await run_in_threadpool(_tokenizer_info, loaded),
            "chat_template_caps": await run_in_threadpool(_template_caps, loaded),
            "modalities": {"vision": served.has_projector, "audio": False, "video": False},
            "endpoint_slots": False,
            "endpoint_props": False,
            "endpoint_metrics": True,
            "is_sleeping": False,
            "build_info": f"unspool {unspool.__version__}",
        }


@routes("POST", "/apply-template")
async def apply_template(exchange: Exchange, body: ChatCompletion) -> Any:
    """The whole history as a prompt, whether it fits the window or not."""
    request = await run_in_threadpool(chat_request, exchange, body)
    return {"prompt": await exchange.ask(body.model, request.render_text)}


@routes("POST", "/tokenize")
async def tokenize(exchange: Exchange, body: Tokenize) -> Any:
    text = next((given for given in (body.content, body.prompt, body.text) if given is not None), None)
    if text is None:
        raise APIError("content is missing. Give the text to tokenize.", "content")
    limits.at_most(limits.text_size(text), limits.TEXT_CHARACTERS, "content", "characters")
    return await exchange.ask(body.model, lambda model: body.answer(text, model))


@routes("GET", "/tokenizer_info")
async def tokenizer_info(exchange: Exchange, model: str | None = None) -> Any:
    """vLLM's. With it, lm-eval needs no tokenizer of its own."""
    return await exchange.ask(model, _tokenizer_info)


@routes("POST", "/detokenize")
async def detokenize(exchange: Exchange, body: Detokenize) -> Any:
    limits.at_most(len(body.tokens), limits.TEXT_CHARACTERS, "tokens", "entries")
    try:
        text = await exchange.ask(body.model, lambda model: model.detokenize(body.tokens))
    except InputError as error:
        raise api_error(error, "tokens") from None
    return {"content": text, "text": text, "prompt": text}


@routes("POST", "/embedding", "/embeddings")
async def embedding(exchange: Exchange, body: Embedding) -> Response:
    """A vector of unit length for each text, of any length."""
    rows, _ = await vectors.embed(exchange, body, body.content)
    return await run_in_threadpool(
        lambda: exchange.json([{"index": at, "embedding": [row]} for at, row in enumerate(vectors.as_lists(rows))])
    )


@routes("POST", "/v1/rerank", "/v1/reranking", "/rerank", "/reranking")
async def rerank(exchange: Exchange, body: Rerank) -> Any:
    """The documents, best first, each with the probability that it answers the query."""
    texts = [one if isinstance(one, str) else one.text for one in body.documents or body.texts or ()]
    if not texts:
        raise APIError("documents is missing or empty. Give the texts to rank.", "documents")
    scores = (await vectors.rerank(exchange, body, body.query, texts)).tolist()
    order = sorted(range(len(texts)), key=lambda at: -scores[at])[: body.top_n]

    def text(at: int) -> dict[str, Any]:
        return {"text": texts[at]} if body.return_documents or body.return_text else {}

    if not body.documents:
        return [{"index": at, "score": scores[at], **text(at)} for at in order]
    results = [
        {"index": at, "relevance_score": scores[at], **({"document": text(at)} if text(at) else {})} for at in order
    ]
    return vectors.listing(exchange, results=results)
