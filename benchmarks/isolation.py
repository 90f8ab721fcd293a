"""What one request costs the others."""

import json
import random
import sqlite3
import tempfile
import threading
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from statistics import median

import httpx
import numpy as np

import unspool
from benchmarks import peers
from benchmarks.common import SAMPLING, STORIES, alternately, duration, faster, first_piece, row, seconds, words
from unspool.sampling.chain import SamplerChain
from unspool.text.detokenizer import Detokenizer

LETTERS = "abcdefghijklmnopqrstuvwxyz,.\n "
BANNED = [f"{LETTERS[at % 30]}#{at}" for at in range(4096)]
ENDLESS = {"prompt": "Once upon a time", "max_tokens": -1, "ignore_eos": True, "stream": True}


def _kinds(setup):
    """Each kind's costliest request within the server's limits, and the ordinary one that it is held beside."""
    long = {"prompt": [260] * setup.size(1_000_000, 1000)}
    full = {"prompt": [260] * setup.context}
    unfused = {"top_k": 0, "min_p": 0, "top_p": 0.9999, "typical_p": 0.9999, "tfs_z": 0.9999, "temperature": 9}
    chain = {f"d{at}": {"$ref": f"#/$defs/d{at + 1}"} for at in range(3000)} | {"d3000": {"type": "integer"}}
    return {
        "4,096 banned phrases": ({"banned": [phrase.ljust(1000, "x") for phrase in BANNED]}, {}),
        "256 stop strings": ({"stop": [phrase.ljust(1024, "x") for phrase in BANNED[:256]]}, {}),
        "an ambiguous grammar, sent again whenever it fails": ({"grammar": "start: s\ns: s s s | s s | /./"}, {}),
        "a schema 3,000 deep": ({"json_schema": {"$ref": "#/$defs/d0", "$defs": chain}}, {}),
        "`no_repeat_ngram_size=2000` after a million tokens": (long | {"no_repeat_ngram_size": 2000}, full),
        "DRY after a million tokens": (long | {"dry_multiplier": 0.8, "dry_allowed_length": 2000}, full),
        "all penalties over a million tokens": (long | {"repeat_last_n": -1, "repeat_penalty": 1.1, "presence_penalty": 1, "frequency_penalty": 1e-9}, full),
        "sorting stages on the whole vocabulary, with logprobs": (unfused | {"logprobs": 20}, {}),
        "a bias for every token": ({"logit_bias": dict.fromkeys(map(str, range(49152)), 0.1)}, {}),
        "a reproducible reply": ({"reproducible": True}, {}),
        "16 beams, beside `n=16`": ({"beams": 16}, {"n": 16}),
    }  # fmt: skip


@contextmanager
def _neighbour(url, body):
    """An endless request, sent again if it ends. It has been admitted and prefilled when the block starts."""
    data, stop = json.dumps(ENDLESS | body).encode(), threading.Event()

    def evaluated():
        return float(httpx.get(f"{url}/metrics").text.partition('what="evaluated"} ')[2].split()[0])

    def send():
        while not stop.is_set():
            with suppress(httpx.TransportError), http.stream("POST", f"{url}/v1/completions", content=data) as response:
                assert response.is_success, response.read()
                for _ in response.iter_raw():
                    if stop.is_set():
                        return

    with httpx.Client(timeout=httpx.Timeout(15)) as http:
        before, thread = evaluated(), threading.Thread(target=send)
        thread.start()
        wanted = before + 8 + (2048 if isinstance(body.get("prompt"), list) else 0)
        deadline = time.monotonic() + 12  # its prompt may have been cached
        while evaluated() < wanted and time.monotonic() < deadline:
            time.sleep(0.3)
        try:
            yield
        finally:
            stop.set()
            thread.join()


def beside_the_worst(setup):
    count = setup.size(600, 8)
    with peers.unspool_server(setup) as url:

        def pace(body, round):
            with _neighbour(url, body):
                stream = {"prompt": STORIES[round], "max_tokens": count, "draft": False, "seed": round}
                first, last = first_piece(lambda: peers.stream(url, "completions", **stream))
            return (count - 1) / (last - first)

        for name, (worst, ordinary) in _kinds(setup).items():
            plain = {"draft": False}
            rates = alternately(
                setup.size(2, 1), worst=lambda n: pace(worst | plain, n), usual=lambda n: pace(ordinary | plain, n)
            )
            yield faster(f"a stream beside {name}", rates["worst"], "an ordinary one", rates["usual"], 0.8)


def _pace(model, count, round):
    first, last = first_piece(lambda: model.generate(STORIES[round], max_tokens=count, ignore_eos=True, draft=False))
    return (count - 1) / (last - first)


def beside_waiting(setup):
    count = setup.size(200, 4)
    with setup.load() as model, tempfile.TemporaryDirectory() as folder, unspool.Store(f"{folder}/store") as store:

        def beside_a_chat(round, locked):
            with closing(sqlite3.connect(store.path)) as other:
                other.execute("BEGIN IMMEDIATE" if locked else "SELECT 1")
                reply = model.chat(store=store).send("Hi", max_tokens=8)
                rate = _pace(model, count, round)
            reply.wait()
            return rate

        rates = alternately(
            setup.rounds, locked=lambda n: beside_a_chat(n, True), free=lambda n: beside_a_chat(n, False)
        )
    yield faster("a stream while another program locks the store", rates["locked"], "unlocked", rates["free"], 0.8)

    with setup.load(context=256, cache_tokens=256) as model:

        def before_a_prompt(round, length):
            """Timed while the other waits for its turn."""
            gate, times = threading.Event(), []

            def clock(input_ids, next_probs, token):
                gate.wait()
                times.append(time.perf_counter())
                return token

            stream = model.generate(
                STORIES[round], max_tokens=setup.size(60, 4), ignore_eos=True, transform=clock, draft=False
            )
            other = model.generate([260] * length, max_tokens=1)
            gate.set()
            stream.wait(), other.wait()
            return (len(times) - 1) / (times[-1] - times[0])

        rates = alternately(
            setup.rounds,
            long=lambda n: before_a_prompt(n, setup.size(2_000_000, 2000)),
            short=lambda n: before_a_prompt(n, 250),
        )
    yield faster(
        "a stream while a prompt of two million tokens waits", rates["long"], "one of 250", rates["short"], 0.8
    )


def costly_stages(setup):
    """What each adds to sampling a token, as the mean over 1,000 tokens, so that merging the index counts."""
    with setup.load() as model:
        tokenizer, step = model.client.tokenizer, 1 / _pace(model, setup.size(128, 4), 0)
        sentences, chance = [model.tokenize(words(model, 25, at)) for at in range(20)], random.Random(0)
        text = [token for _ in range(setup.size(1320, 20)) for token in chance.choice(sentences)]
        timed, logits = (
            setup.size(1000, 50),
            np.random.default_rng(0).normal(size=tokenizer.size).astype(np.float32) * 3,
        )

        def cost(banned=(), **options):
            sampler = unspool.Sampler.from_options(**SAMPLING, **options)
            chain, stream = (
                SamplerChain(sampler, tokenizer, text[:-timed], seed=0, eog_ids=frozenset()),
                Detokenizer(banned=banned),
            )

            def run():
                for token in text[-timed:]:
                    chain.accept(token, chain.pick(logits, traced=False).trace)
                    stream.push(tokenizer.piece(token))

            return seconds(run) / timed

        cases = {
            "`banned` with 4,096 phrases": {"banned": BANNED},
            "DRY, 32,000 tokens into a repetitive text": {"dry_multiplier": 0.8},
            "`no_repeat_ngram_size=4`, as deep": {"no_repeat_ngram_size": 4},
        }
        for name, options in cases.items():
            extra = max(0, median(cost(**options) - cost() for _ in range(3)))
            yield row(
                name, duration(extra), f"a step: {duration(step)}", f"{extra / step:.1%}", "under 5%", extra < step / 20
            )


def trimmed_histories(setup):
    with setup.load() as model:
        count, length = setup.size((41, 30), (5, 20))

        def excess(send, drop):
            """Over four turns, the most tokens evaluated beyond the changed and the new ones."""
            history, worst = [words(model, length, 3 * at + drop) for at in range(count)], 0
            for turn in range(5):
                before = model.stats().evaluated
                reply = send(history, max_tokens=12, ignore_eos=True, draft=False, seed=turn).wait()
                prefilled = model.stats().evaluated - before - 11
                worst = max(worst, prefilled - length) if turn else 0
                history = [
                    *history[drop + (turn % 2 if drop % 2 else 0) :],
                    reply.text.rpartition(" ")[0],
                    words(model, length, 150 + turn),
                ]
            return worst

        def chat(history, **options):
            roles = ["user", "assistant"] * len(history)
            messages = [{"role": role, "content": text} for role, text in zip(roles, history[::-1], strict=False)]
            return model.chat("Be brief.", messages=messages[::-1]).respond(**options)

        def raw(history, **options):
            return model.generate(
                "A long conversation follows.\n" + "".join(f"{line}\n" for line in history), **options
            )

        for name, send, drop in (("a chat", chat, 2), ("a chat, within a turn", chat, 1), ("a raw prompt", raw, 2)):
            found = excess(send, drop)
            yield row(
                f"{name}, trimmed and with its last reply altered: tokens evaluated beyond the new text",
                found,
                "",
                "",
                "at most 64",
                found <= 64,
            )


def behind_endless_replies(setup):
    def first_token(count):
        with setup.load() as model, ExitStack() as stack:
            for number in range(count):
                pieces = stack.enter_context(
                    closing(iter(model.generate(f"{number}. {STORIES[0]}", max_tokens=-1, ignore_eos=True)))
                )
            next(pieces)
            waits = []
            for number in range(setup.size(15, 1)):
                time.sleep(0.2 + random.Random(number).random() / 10)
                waits.append(seconds(lambda: model.generate(f"Hi {number}", max_tokens=1).wait()))
            return median(waits)

    few, many = first_token(8), first_token(32)
    yield row(
        "first token behind 32 endless replies",
        duration(many),
        f"behind 8: {duration(few)}",
        f"{many / few:.1f} of it",
        "at most 3",
        many <= 3 * few,
    )


ALL = [beside_the_worst, beside_waiting, costly_stages, trimmed_histories, behind_endless_replies]
