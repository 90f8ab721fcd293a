"""Stateless clients, which send their history with every request."""

import pytest

from tests.chat.test_chat import VALID
from tests.support.fake import fake_model, last_view

TEXT = "of a message that is long enough to tell one client from another"
NO_SPACE = {"max_tokens": 6, "logit_bias": {32: -99}}


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


@pytest.mark.parametrize("kept", [1000, 12, 6])
@pytest.mark.parametrize("alter", [str, lambda text: text[:-2], lambda text: "other"], ids=["same", "cut", "replaced"])
def test_whole_or_trimmed_histories_cost_only_what_is_changed_and_new(kept, alter):
    model = fake_model(context=512, max_sequences=2)
    histories = [[] for _ in range(3)]
    for turn in range(12):
        for client, history in enumerate(histories):
            sent = [*history[-kept:], user(f"{client}, turn {turn} {TEXT}")]
            before = model.stats().evaluated
            reply = model.chat("Rules", messages=sent).respond(**NO_SPACE)
            history += [sent[-1], assistant(alter(reply.text))]
            assert model.stats().evaluated - before < len(sent[-1]["content"]) + 30 and VALID.fullmatch(
                last_view(model)
            )
            assert last_view(model).count("user") <= len(sent) // 2 + 1
            assert reply.usage.total_tokens - reply.usage.dropped_tokens == len(model.backend.views[-1][0]) + 1


def test_a_trimmed_history_is_reused_up_to_an_edit_in_its_middle():
    model, history = fake_model(context=1024), []
    for turn in range(8):
        history += [user(f"{turn} {TEXT}"), assistant("Yes.")]
    model.chat("Rules", messages=history[:-1]).respond(**NO_SPACE).wait()
    history[12] = user("Something else.")
    usage = model.chat("Rules", messages=history[2:-1]).respond(**NO_SPACE).usage
    assert usage.cached_tokens == len(model.tokenize(last_view(model).partition("Something")[0]))
    assert usage.dropped_tokens == 0 and "0 of" not in last_view(model) and "1 of" in last_view(model)


@pytest.mark.parametrize("before", [[], [user("Junk"), assistant("Junk")]], ids=["trimmed", "forged"])
@pytest.mark.parametrize("secret", ["zebra " * 4, "zebra " * 30], ids=["in the window", "left"])
def test_a_stock_exchange_gets_no_shifted_cells(secret, before):
    model = fake_model(context=128)
    first = model.chat(max_tokens=8)
    first.send(secret).wait()
    first.send("Hi", choices=["Hello!"]).wait()
    stranger = model.chat(messages=[*before, user("Hi"), assistant("Hello!")]).send("My animal is", max_tokens=1)
    assert stranger.usage.dropped_tokens == 0 and model.backend.views[-1][1]


@pytest.mark.parametrize("system", ["Rules", None])
@pytest.mark.parametrize("counts", [[7], [7, 6], [7, 10, 9], [21], [21, 20]], ids=str)
def test_a_history_that_is_trimmed_within_a_turn_is_reused_too(system, counts):
    model, history, kept = fake_model(context=512), [], 0
    for turn in range(16):
        kept = min(kept + 2, counts[turn % len(counts)])
        sent, before = [*history[-kept:], user(f"{turn} {TEXT}")], model.stats().evaluated
        reply = model.chat(system, messages=sent).respond(**NO_SPACE)
        history += [sent[-1], assistant(reply.text[:-1])]
        assert model.stats().evaluated - before < len(TEXT) + 40
        with fake_model(context=4096) as fresh:
            whole = fresh.chat(system, messages=sent).respond(max_tokens=1).usage
            seen = last_view(model)[: last_view(model).rindex("assistant\n") + 10]
            assert seen == last_view(fresh) or (reply.usage.dropped_tokens and last_view(fresh).endswith(seen[-250:]))
        assert abs(reply.usage.prompt_tokens - whole.prompt_tokens) <= turn  # sampled ids may be spelled in more tokens


def test_a_salt_keeps_cells_and_histories_apart():
    model, history = fake_model(context=1024), [user(TEXT * 2), assistant("Yes."), user(TEXT)]

    def cached(**options):
        by_chat = model.chat(messages=history, **options).respond(max_tokens=1).usage.cached_tokens
        return by_chat > 100, model.generate(TEXT * 2, max_tokens=1, **options).usage.cached_tokens > 100

    assert [cached(cache_salt="a"), cached(), cached(cache_salt="b")] == [(False, False)] * 3
    assert [cached(prompt_cache_key="a"), cached(), cached(cache_salt="b")] == [(True, True)] * 3


def test_a_history_that_has_overflowed_is_not_recognised_under_another_salt():
    model = fake_model(context=256)
    chat = model.chat(cache_salt="a", max_tokens=4)
    for turn in range(6):
        chat.send(f"{turn} {TEXT}")
    for salt, exact in (("b", True), ("a", False)):
        usage = model.chat(messages=chat.messages, cache_salt=salt).send("More", max_tokens=1).usage
        assert (usage.cached_tokens == 0, model.backend.views[-1][1]) == (exact, exact)
