"""`unspool run`, with the habits of `ollama run`."""

import argparse
import sys

from unspool.chat.chat import Chat
from unspool.cli import flags, replies, stdin, terminal
from unspool.cli.commands import chat
from unspool.cli.repl import opening
from unspool.config.params import params_of
from unspool.errors import InputError, ModelError
from unspool.frontend.reply.reply import Reply
from unspool.frontend.request.options import Options
from unspool.hub import names


def configure(parser: argparse.ArgumentParser) -> None:
    chat.configure(parser)
    parser.usage = "%(prog)s [MODEL] [PROMPT ...] [options]"
    parser.add_argument(
        "words",
        nargs="*",
        metavar="MODEL PROMPT",
        help="Piped text goes before the prompt. A stored chat needs no MODEL.",
    )
    parser.add_argument("--format", choices=["json"], help="Reply with a JSON object.")
    parser.add_argument("--verbose", action="store_true", help="The same as --speed.")


def run(arguments: argparse.Namespace) -> int:
    words = list(arguments.words)
    if words and not arguments.model and (not opening.resumes(arguments) or _is_model(words[0])):
        arguments.model = words.pop(0)
    if arguments.format and not arguments.json_schema:
        arguments.json_schema = ['{"type": "object"}']
    is_piped = sys.stdin is not None and not sys.stdin.isatty()
    prompt = "\n\n".join(filter(None, [stdin.read().strip() if is_piped else "", " ".join(words)]))
    arguments.speed = arguments.speed or arguments.verbose
    arguments.no_markdown = arguments.no_markdown or bool(arguments.json_schema)
    if not prompt:
        return chat.run(arguments)
    arguments.prompt = prompt  # by which a server judges whether its context is enough
    with chat.opened(arguments) as repl:
        if not isinstance(repl.conversation, Chat):
            raise InputError(f"That is a room. Go on with it by: unspool room --resume {arguments.resume}")

        def show(reply: Reply) -> None:
            if sys.stdout.isatty():
                repl.show_reply(reply)
            elif pieces := replies.after_prefill(reply):
                for piece in pieces:
                    print(piece, end="", flush=True)
                print(flush=True)
            _report(reply, repl.model.context, arguments)

        reply = repl.conversation.send(prompt, images=repl.images)
        try:
            repl.with_tools(reply, show)
        finally:
            reply.cancel()  # or a closed pipe would wait for its end
    return 0


def _is_model(word: str) -> bool:
    try:
        return word.lower().endswith(".gguf") or bool(names.parse(word))
    except ModelError:
        return False


def _report(reply: Reply, context: int, arguments: argparse.Namespace) -> None:
    usage, timings = reply.usage, reply.timings
    replies.report(reply, context, flags.given(arguments, params_of(Options)))
    if arguments.speed:
        terminal.note(f"prompt: {usage.prompt_tokens} tokens, {timings.prompt_rate:.1f} a second")
        terminal.note(f"reply: {usage.completion_tokens} tokens, {timings.decode_rate:.1f} a second")
