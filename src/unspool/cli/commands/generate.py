"""`unspool generate`."""

import argparse
import dataclasses
import json
import math
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from typing import Any

from unspool._utils import files, tables
from unspool._utils.strings import inert
from unspool.api.model import Model
from unspool.chat.chat import Chat
from unspool.cli import flags, replies, stdin, terminal
from unspool.cli.batch import run as batch
from unspool.cli.batch.output import open_output
from unspool.cli.batch.rows import OWN_KEYS, Rows, open_rows
from unspool.cli.batch.template import Filled, Template
from unspool.errors import OptionError
from unspool.frontend.reply.reply import Reply
from unspool.retrieval.readers import read_documents
from unspool.tuning import identity


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [PROMPT] [options]"
    parser.add_argument(
        "prompt",
        nargs="?",
        metavar="PROMPT",
        help='The text to continue. Default: standard input. With --input, a template such as "Label: {text}".',
    )
    parser.add_argument(
        "--input",
        metavar="FILE",
        help="Many rows: CSV, TSV, JSON or lines of text. Each fills the template, or has its own prompt and options, "
        'as in {"prompt": "...", "max_tokens": 20}.',
    )
    parser.add_argument(
        "--output",
        metavar="FILE",
        help="A .csv, .tsv or .jsonl file for the rows with their replies. The same command resumes. "
        "Default: JSON Lines on standard output.",
    )
    parser.add_argument("--stdin", action="store_true", help="Add standard input to PROMPT, after an empty line.")
    parser.add_argument("--chat", action="store_true", help="Send the prompt as a message, through the chat template.")
    parser.add_argument("--system", metavar="TEXT", help="A system prompt. Implies --chat.")
    parser.add_argument("--image", action="append", metavar="FILE", help="A picture to go with it. Implies --chat.")
    flags.add_retrieval(parser)
    parser.add_argument("--json", action="store_true", help="Write the text, tokens, seed and usage as JSON.")
    parser.add_argument("--explain", action="store_true", help="Show what each stage left, for each token.")
    flags.add_model(parser)
    flags.add_request(parser)


def run(arguments: argparse.Namespace) -> int:
    options = flags.request(arguments)
    if arguments.explain:
        options.setdefault("logprobs", 0)
    arguments.document = read_documents(map(Path, arguments.document))  # before the model loads
    arguments.searched = flags.collections(arguments.collection, arguments.reranker)
    if arguments.input:
        return min(1, _run_batch(arguments, options))
    if arguments.output:
        raise OptionError("--output is for the rows of --input. For one reply, redirect it: > FILE.")
    given = [] if arguments.prompt in (None, "-") else [arguments.prompt]
    reads = arguments.stdin or not given
    prompt = "\n\n".join([*given, stdin.read()] if reads else given)
    with flags.load(arguments, **{"n": 1, **options}) as model:  # so that --best-of prints only the best
        reply = _starter(model, arguments)({"prompt": prompt})
        if arguments.json:
            print(json.dumps(_record(reply), ensure_ascii=sys.stdout.isatty()))
        else:
            _stream(reply)
        replies.report(reply, model.context, options)
        if not reads:
            stdin.warn_if_unread("To add it to the prompt, pass --stdin.")
        if arguments.explain and not arguments.json:
            _explain(reply)
        elif "logprobs" in options and not arguments.json:
            terminal.note("Warning: --logprobs is shown only with --json.")
    return 0


def _starter(model: Model, arguments: argparse.Namespace) -> Callable[[dict[str, Any]], Reply]:
    images = list(map(Path, arguments.image or ()))
    has_own_prompt = model.setup and (model.setup.system or model.setup.messages) and arguments.suffix is None
    for_a_chat = (images, arguments.document, arguments.collection, arguments.prefill, has_own_prompt)
    is_chat = arguments.chat or arguments.system is not None or any(for_a_chat)

    def chat_of(**history: Any) -> Chat:
        chat = model.chat(arguments.system, embedder=arguments.embedder or "default", **arguments.searched, **history)
        for document in arguments.document:
            chat.attach_document(document)
        return chat

    opening = cache(chat_of)  # forked for each prompt, so that documents are indexed once

    def start(request: dict[str, Any]) -> Reply:
        options = {name: value for name, value in request.items() if name not in OWN_KEYS}
        if "messages" in request:
            if images:
                raise OptionError('--image goes with a "prompt". Beside "messages", put the picture in its message.')
            return chat_of(messages=request["messages"]).respond(**options)
        prompt = request["prompt"]
        if isinstance(prompt, Filled):
            prompt = str(prompt) if is_chat else prompt.raw_prompt(model.client.tokenizer)
        return opening().fork().send(prompt, images=images, **options) if is_chat else model.generate(prompt, **options)

    return start


def _stream(reply: Reply) -> None:
    shown = inert if sys.stdout.isatty() else str
    for piece in reply:
        print(shown(piece), end="", flush=True)
    print(flush=True)
    for choice in reply.choices[1:]:
        print(f"---\n{shown(choice.text)}")


def _explain(reply: Reply) -> None:
    reports = reply.logprobs or []
    rules = list(dict.fromkeys(name for report in reports for name, _ in report.stages))
    rows: list[list[object]] = [["token", "model's p", *rules, "final p"]]
    for report in reports:
        left = dict(report.stages)
        before = f"{math.exp(report.logprob):.1%}"
        rows.append([repr(report.text), before, *(left.get(rule, "") for rule in rules), f"{report.probability:.1%}"])
    print()
    terminal.table(rows)


def _record(reply: Reply) -> dict[str, Any]:
    choices = [
        {key: value for key, value in dataclasses.asdict(choice).items() if value is not None}
        for choice in reply.choices
    ]
    record = {**choices[0], "seed": reply.seed, "usage": dataclasses.asdict(reply.usage)}
    record |= {"sources": list(map(dataclasses.asdict, reply.sources))} if reply.sources else {}
    return record | {"choices": choices} if len(choices) > 1 else record


def _run_batch(arguments: argparse.Namespace, options: dict[str, Any]) -> int:
    """Returns how many rows failed. The files are checked before the model loads."""
    if arguments.stdin:
        raise OptionError("Give --stdin or --input, not both. `--input -` reads the rows from standard input.")
    template = None if arguments.prompt is None else Template(arguments.prompt)
    with ExitStack() as stack:
        output = stack.enter_context(open_output(arguments.output)) if arguments.output else None
        rows = stack.enter_context(open_rows(arguments.input, template))
        if rows.foreign and not output:
            terminal.note(
                f"Warning: These are not options, and are ignored in {rows.name}: {', '.join(sorted(rows.foreign))}."
            )
        only_the_best: dict[str, Any] = {"n": 1} if template or output else {}
        model = stack.enter_context(flags.load(arguments, **only_the_best | options))
        results = partial(batch.finished, model, rows, _starter(model, arguments))
        if not (template or output):
            return batch.print_all(results(), len(rows), _with_prompt)
        chosen = model.client.options()
        schema = json.loads(chosen.json_schema) if chosen.json_schema and chosen.n == 1 else None
        columns = batch.Columns(rows.columns, schema, _record if arguments.json or "logprobs" in options else None)
        if output is None:
            return batch.print_all(results(), len(rows), lambda done: done.row | columns.of(done), columns.names[-1])
        return batch.write_all(results, rows, columns, output, _digests(arguments, rows, options))


def _with_prompt(done: batch.Finished) -> dict[str, Any]:
    own = {key: value for key, value in tables.plain(done.row).items() if key in ("id", "prompt")}
    return own | (_record(done.reply) if done.reply else {"error": done.error})


def _digests(arguments: argparse.Namespace, rows: Rows, options: dict[str, Any]) -> dict[str, str]:
    """Of all that a batch's rows depend on, by what a message calls it. A flag that is not given adds nothing."""
    given = {
        name: getattr(arguments, name) for name in ("chat", "system", "json", "embedder", "collection", "reranker")
    }
    given["documents"] = [(document.name, document.text) for document in arguments.document]
    given["files"] = [files.read_bytes(path) for path in (*(arguments.image or ()), *(arguments.plugin or ()))]
    return {
        "input": rows.digest + rows.has_bom * " bom",
        "template": identity.digest(arguments.prompt),
        "model": identity.of_source(arguments.model, flags.settings(arguments)),
        "settings": identity.digest([options, {name: value for name, value in given.items() if value or value == ""}]),
    }
