"""A chat's turns once its window is full: 40 tokens in, 120 out."""

import re
from contextlib import ExitStack
from statistics import mean

from benchmarks import peers
from benchmarks.common import SAMPLING, first_piece, sooner, words

_SECONDS_A_CHARACTER = 60 / 300


def full_history(model, setup, offset=0):
    """More than a window's worth of turns."""
    asked, answered = setup.size((40, 120), (8, 12))
    return [
        {"role": role, "content": words(model, length, offset + 5 * turn + place)}
        for turn in range(setup.context // (asked + answered) + 1)
        for place, (role, length) in enumerate((("user", asked), ("assistant", answered)))
    ]


class Trimming:
    """A client of a peer, which has to drop its oldest turns itself."""

    def __init__(self, model, setup, ask, offset=0):
        self._model, self._ask, self._history = model, ask, full_history(model, setup, offset)
        self._room = setup.context - setup.size(180, 70)

    def send(self, text, max_tokens):
        history = self._history
        history.append({"role": "user", "content": text})
        while sum(len(self._model.tokenize(message["content"])) + 5 for message in history) > self._room:
            del history[:2]
        pieces = []
        for piece in self._ask(messages=history, max_tokens=max_tokens):
            pieces.append(piece)
            yield piece
        history.append({"role": "assistant", "content": "".join(pieces)})


def _from_llama(llama):
    def ask(**request):
        for chunk in llama.create_chat_completion(stream=True, logit_bias={2: -100}, **SAMPLING, **request):
            if piece := chunk["choices"][0]["delta"].get("content"):
                yield piece

    return ask


def _type(chat, text, setup):
    """As the terminal does, at 300 characters a minute. Time in which the engine would only sleep is skipped."""
    prepared = None
    for end in range(len(text) + 1):
        whole_words = re.sub(r"\s*[A-Za-z]*$", "", text[:end])
        if whole_words != prepared:
            prepared, work = whole_words, chat.prepare(whole_words)
        work.wait(setup.size(_SECONDS_A_CHARACTER, 0))


def full_window(setup):
    asked, answered, rounds = setup.size((40, 120, 4), (8, 4, 1))
    with ExitStack() as stack:
        model = stack.enter_context(setup.load(ignore_eos=True))
        terminal = stack.enter_context(setup.load(ignore_eos=True, workload="chat"))
        chats = {
            name: (model if name == "ours" else terminal).chat(
                messages=full_history(model, setup), recall=name == "recall"
            )
            for name in ("ours", "typed", "recall")
        }
        sides = {
            **chats,
            "`Llama`": Trimming(model, setup, _from_llama(stack.enter_context(peers.llama(setup, flash_attn=True)))),
        }
        urls = {url: url for url in setup.peers}
        if setup.llama_server:
            urls["llama-server"] = stack.enter_context(peers.llama_server(setup, "--cache-reuse", 64))
            urls["the same, `-fa off`"] = stack.enter_context(
                peers.llama_server(setup, "--cache-reuse", 64, "-fa", "off")
            )
        for name, url in urls.items():
            sides[name] = Trimming(
                model, setup, lambda url=url, **request: peers.stream(url, "chat/completions", **request)
            )
        times = {name: [] for name in sides}
        for round in range(rounds + 1):  # the first fills the window
            text = words(model, asked, 150 + 3 * round)
            for name, side in sides.items():
                if name == "`Llama`" and round in (1, 2) and not setup.quick:  # its every turn costs the same
                    continue
                if name in ("typed", "recall") and round:
                    _type(side, text, setup)
                times[name].append(first_piece(lambda: side.send(text, max_tokens=answered)))
    # Means, so that the turns in which the window moves count too.
    first, whole = (
        {name: mean(pair[which] for pair in pairs[1:]) for name, pairs in times.items()} for which in (0, 1)
    )
    yield sooner(
        "first token of a turn at a full window", first["ours"], "`Llama`, oldest turn trimmed", first["`Llama`"], 15
    )
    for name in urls:
        label = "llama-server, `--cache-reuse 64`" if name == "llama-server" else name
        yield sooner(
            "a whole turn at a full window", whole["ours"], label, whole[name], 1.3 if name == "llama-server" else 1
        )
        yield sooner(
            "the same in the terminal, typed", whole["typed"], label, whole[name], 1.3 if name == "llama-server" else 1
        )
    for chat, workload in (
        ("typed", "first token after Enter, recall off"),
        ("recall", "first token after Enter, recall on"),
    ):
        yield sooner(workload, first[chat], "`Llama`", first["`Llama`"], 50)
        yield from (sooner("the same", first[chat], name, first[name], 3) for name in urls if "-fa" not in name)


def raw_prompts(setup):
    """The same turns from a client that builds the prompt itself, and either trims it or sends it whole."""
    asked, answered, rounds = setup.size((40, 120, 3), (8, 12, 1))
    with setup.load(ignore_eos=True) as model, peers.llama(setup, flash_attn=True) as llama:

        def ours(prompt):
            return model.generate(prompt, max_tokens=answered, **SAMPLING)

        def theirs(prompt):
            chunks = llama(prompt, max_tokens=answered, stream=True, logit_bias={0: -100, 2: -100}, **SAMPLING)
            return (chunk["choices"][0]["text"] for chunk in chunks)

        def first_token(complete, *, trimmed):
            lines, times = [f"{m['role']}: {m['content']}\n" for m in full_history(model, setup, trimmed)], []

            def turn():
                for piece in complete("A talk about Python, between two people.\n" + "".join(lines)):
                    lines[-1] += piece
                    yield piece
                lines[-1] += "\n"

            for round in range(rounds + 1):  # the first fills the window
                lines += [f"user: {words(model, asked, 150 + 3 * round)}\n", "assistant:"]
                while trimmed and len(model.tokenize("".join(lines))) > setup.context - answered - 20:
                    del lines[:2]
                times.append(first_piece(turn)[0])
            return mean(times[1:])

        peer = first_token(theirs, trimmed=True)
        for form, trimmed in (("trimmed by the client", True), ("sent whole", False)):
            workload = f"first token of a raw prompt at a full window, {form}"
            yield sooner(workload, first_token(ours, trimmed=trimmed), "`Llama`, trimmed", peer)


ALL = [full_window, raw_prompts]
