"""Over HTTP, beside llama-cpp-python's server and any other that is given."""

from contextlib import ExitStack
from functools import partial
from statistics import mean

from benchmarks import peers
from benchmarks.common import first_piece, sooner, words
from benchmarks.turns import Trimming, full_history

_PYTHON = "llama-cpp-python's server"


def whole_history(url, history):
    def send(text, max_tokens):
        history.append({"role": "user", "content": text})
        pieces = []
        for piece in peers.stream(url, "chat/completions", messages=history, max_tokens=max_tokens):
            pieces.append(piece)
            yield piece
        history.append({"role": "assistant", "content": "".join(pieces)})

    return send


def over_http(setup):
    count, asked = setup.size((64, 40), (2, 8))
    with ExitStack() as stack:
        model, ours = (
            stack.enter_context(setup.load()),
            stack.enter_context(peers.unspool_server(setup)),
        )
        urls = {_PYTHON: stack.enter_context(peers.python_server(setup)), **{url: url for url in setup.peers}}

        def firsts(clients, rounds):
            """The time to the first token of each turn."""
            turns = [
                (send, words(model, asked, 140 + 4 * n + at)) for n in range(rounds) for at, send in enumerate(clients)
            ]
            return [first_piece(partial(send, text, count // 2))[0] for send, text in turns]

        offsets = range(0, 120, setup.size(30, 60))
        first = mean(firsts([whole_history(ours, full_history(model, setup, at)) for at in offsets], 4)[len(offsets) :])
        for name, url in urls.items():
            clients = [
                Trimming(
                    model,
                    setup,
                    partial(peers.stream, url, "chat/completions", logit_bias={"2": -100}),
                    full_history(model, setup, at),
                ).send
                for at in offsets
            ]
            # With one cache for all chats, its first round is like every other.
            theirs = firsts(clients, 1) if name == _PYTHON else firsts(clients, 3)[len(offsets) :]
            yield sooner(
                "first token, four interleaved chats past the window",
                first,
                name,
                mean(theirs),
                10 if name == _PYTHON else None,
            )


ALL = [over_http]
