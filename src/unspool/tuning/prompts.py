"""A case, or a question to a judge, as one model's prompt."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from unspool.chat.memory.excerpts import Attachments
from unspool.chat.message import Message, parse_messages
from unspool.chat.planning import Knowledge, Perspective, TurnRequest, plan_negative, plan_turn
from unspool.chat.prompt.renderer import PromptRenderer
from unspool.chat.prompt.window import ChatWindow
from unspool.engine.kv_cache.slot import CacheScope
from unspool.frontend.client import EngineClient
from unspool.frontend.request.options import Options
from unspool.frontend.request.request import Prompt
from unspool.tools.toolset import ToolSet
from unspool.tuning.cases import Case


def framed(case: Case, system: str | None, examples: Sequence[dict[str, Any]]) -> Case:
    """Unless it is None, `system` takes the place of the messages' own, or goes before a raw prompt.

    The `examples` go between a chat's system prompt and the rest.
    """
    if not case.messages:
        return replace(case, prompt=f"{system}\n\n{case.prompt}") if system else case
    start = int(case.messages[0]["role"] == "system")
    lead = case.messages[:start] if system is None else [{"role": "system", "content": system}] * bool(system)
    return replace(case, messages=[*lead, *examples, *case.messages[start:]])


def prompt_of(case: Case, client: EngineClient, options: Options, **template_options: Any) -> Prompt:
    if case.prompt is not None:
        return replace(client.raw_prompt(case.prompt, options), scope=CacheScope())
    history: list[Message] = parse_messages(case.messages)
    tools = ToolSet(case.tools, client.template) if case.tools else None
    view, turn = Perspective(PromptRenderer(client, template_options, tools=tools)), TurnRequest(len(history))
    plan = plan_turn(history, ChatWindow(), turn, options, view, Knowledge(Attachments()))
    prompt = plan.prompt
    if options.negative_prompt is not None:
        prompt = replace(prompt, negative=plan_negative(history, ChatWindow(), turn, options, view, plan).prompt)
    return replace(
        prompt, tools=tools.choose(options.tool_choice, several=options.parallel_tool_calls) if tools else None
    )
