"""The log-probabilities of a prompt's own tokens, with which evaluation harnesses score a text."""

import codecs
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from starlette.concurrency import run_in_threadpool

from unspool._utils.concurrency.futures import result_of
from unspool.backends.tokenizer import Tokenizer
from unspool.engine.jobs.scoring import ScoringJob
from unspool.engine.window import check_overflow
from unspool.frontend.client import EngineClient
from unspool.frontend.request import options as request_options


@dataclass(frozen=True)
class ScoredToken:
    """One token of a prompt or of its continuation, with its log-probability and the likeliest others."""

    text: str
    offset: int
    """Where it starts, in characters from the start of the prompt."""
    logprob: float | None
    """None for the first, which follows nothing."""
    top: dict[str, float]


async def score_prompt(client: EngineClient, given: str | list[int], chosen: Mapping[str, Any]) -> list[ScoredToken]:
    """The prompt stays in the KV cache for its reply. Cancelling this cancels the work."""

    def build() -> tuple[list[int], ScoringJob]:
        options = replace(client.options(request_options.checked(chosen)), suffix=None)
        prompt = client.raw_prompt(given, options)
        check_overflow(options.overflow, len(prompt.tokens), None, client.info.context)
        first = replace(prompt, tokens=prompt.tokens[:1], total_tokens=1)
        return prompt.tokens, client.scoring_job(first, prompt.tokens[1:], options, options.logprobs or 0)

    tokens, job = await run_in_threadpool(build)
    client.engine.submit([job])
    try:
        await result_of(job.result)  # only the engine may settle the job's future
    finally:
        client.engine.cancel(job)
    return await run_in_threadpool(_described, tokens, job, client.tokenizer)


def _described(tokens: list[int], job: ScoringJob, tokenizer: Tokenizer) -> list[ScoredToken]:
    pieces = [tokenizer.piece(token) for token in tokens]
    if tokenizer.adds_bos and tokens[0] == tokenizer.bos_id:  # the text has neither it nor the space that it brings
        pieces[:2] = [b"", *(piece.removeprefix(b" " * tokenizer.adds_space) for piece in pieces[1:2])]
    decoder, offset, described = codecs.getincrementaldecoder("utf-8")("replace"), 0, []
    for piece, logprob, top in zip(pieces, [None, *job.result.result()], [[], *job.alternatives], strict=True):
        others = {tokenizer.decode([other]): value for other, value in top}
        described.append(ScoredToken(piece.decode(errors="replace"), offset, logprob, others))
        offset += len(decoder.decode(piece))
    return described
