import time

import pytest

from tests.support.fake import fake_model, last_view

FACTS = [
    ("My dogs are called Rex and Pip.", "What is my dog's name?"),
    ("Мою сестру зовут Ольга.", "Что я говорил о сестре?"),
    ("我的自行车是蓝色的。", "我的自行车是什么颜色？"),
]


def after_filler(talk, say):
    for fact, _ in FACTS:
        say(fact)
    for turn in range(30):
        say(f"Filler number {turn}, on the weather.")
    assert 1 not in talk.visible


@pytest.mark.parametrize("which", range(3))
def test_the_right_turn_comes_back_inside_the_new_one(which):
    model = fake_model(context=800)
    chat = model.chat(recall=True, max_tokens=4)
    after_filler(chat, lambda text: chat.send(text).wait())
    fact, question = FACTS[which]
    reply = chat.send(question).wait()
    assert reply.recalled[0] == 2 * which == chat.recalled[0] and len(reply.recalled) <= 2
    assert fact in last_view(model).rpartition("<|im_start|>user")[2]
    assert chat.messages[-2] == {"role": "user", "content": question}
    before = model.stats().evaluated
    assert chat.send(question).wait().recalled == [] and fact in last_view(model)  # it is still there
    assert model.stats().evaluated - before < 70


@pytest.mark.parametrize("text", ["Tell me about volcanoes", "What is it?", '" OR * NEAR( -x: ^', "the weather"])
def test_nothing_comes_back_for_an_unrelated_or_everyday_message(text):
    chat = fake_model(context=800).chat(recall=True, max_tokens=4)
    after_filler(chat, lambda text: chat.send(text).wait())
    assert chat.send(text).wait().recalled == []


def test_recall_follows_edits_and_keeps_forks_apart():
    chat = fake_model(context=800).chat(recall=True, max_tokens=4)
    after_filler(chat, lambda text: chat.send(text).wait())
    twin = chat.fork()
    twin.edit(0, "My parrot is green.")
    assert [talk.send("Dogs?").recalled[:1] for talk in (chat, twin)] == [[0], []]
    assert [talk.send("Parrot?").recalled[:1] for talk in (chat, twin)] == [[], [0]]


def test_a_long_message_comes_back_as_its_matching_sentence_within_the_budget():
    model = fake_model(context=800)
    chat = model.chat(recall=120, max_tokens=4)
    chat.send("Padding here. " * 30 + "The vault code is 4.71. " + "More padding. " * 10)
    after_filler(chat, lambda text: chat.send(text).wait())
    chat.send("The vault?").wait()
    quoted = last_view(model).rpartition("<|im_start|>user\n")[2].partition("The vault?")[0]
    assert "The vault code is 4.71." in quoted and len(model.tokenize(quoted)) <= 120


def test_rooms_recall_lines():
    model = fake_model(context=800)
    room = model.room({"Ada": "a", "Bo": "b"}, recall=True, max_tokens=4)
    after_filler(room, lambda text: (room.say("Kim", text), room.next()))
    room.say("Kim", FACTS[0][1])
    assert room.next().wait().recalled == [0] and f'Kim said: "{FACTS[0][0]}"' in last_view(model)


def test_a_reply_that_waits_its_turn_still_tells_what_it_recalled_and_who_speaks():
    def slowly(input_ids, next_probs, next_token):
        time.sleep(0.02)
        return next_token

    chat = fake_model(context=800).chat(recall=True, max_tokens=4)
    after_filler(chat, lambda text: chat.send(text).wait())
    chat.send("Hm.", transform=slowly)
    assert chat.send(FACTS[0][1]).recalled[0] == 0
    room = fake_model(context=256).room({"Ada": "a"}, max_tokens=4)
    room.next(transform=slowly)
    assert room.continue_reply().speaker == "Ada"
