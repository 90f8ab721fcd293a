"""Rooms, resuming, very long histories, and recall."""

import tempfile
import time
from pathlib import Path
from statistics import mean, median

import unspool
from benchmarks.common import PROSE, duration, first_piece, row, seconds, sooner, words
from benchmarks.turns import full_history
from tests.support.fake import fake_model

# Model-written facts: each subject with each of its kinds of detail.
_PEOPLE = ["sister", "neighbour", "dentist", "cousin", "teacher", "landlord", "niece", "plumber"]
_DETAILS = [
    ("My {} is called {}.", "What is my {}'s name?", "Olga Viktor Priya Samuel Greta Hassan Yuki Bruno"),
    ("My {} lives in {}.", "Where does my {} live?", "Lisbon Oslo Denver Nairobi Osaka Lima Perth Krakow"),
    ("My {} plays the {}.", "Which instrument does my {} play?", "cello flute banjo harp oboe trumpet accordion tuba"),
    ("My {} keeps a pet {}.", "What pet does my {} have?", "parrot ferret turtle rabbit lizard hamster goat snake"),
    ("My {} drives a {} van.", "What colour is my {}'s van?", "purple yellow green orange silver brown pink white"),
]
FACTS = [
    (told.format(person, answer), asked.format(person), answer)
    for told, asked, answers in _DETAILS
    for person, answer in zip(_PEOPLE, answers.split(), strict=True)
]


def room(setup):
    cast = {"Ada": "You are Ada, an engineer.", "Bo": "You are Bo, a poet.", "Cy": "You are Cy, a sailor."}
    with setup.load(max_tokens=setup.size(30, 2), ignore_eos=True) as model:
        room = model.room(cast, order="round-robin")
        for line in range(setup.context // 32):
            room.say([*cast, "User"][line % 4], words(model, 30, line))
        times = [first_piece(room.next)[0] for _ in range(3 + setup.size(9, 1))]
        cleared = first_piece(lambda: room.next(reproducible=True))[0]
    yield sooner(
        "first token in a room of three, full window", mean(times[3:]), "clearing and evaluating again", cleared, 6
    )


def resuming(setup):
    with tempfile.TemporaryDirectory() as folder:
        with setup.load(max_tokens=1, ignore_eos=True) as model:
            chat = model.chat(messages=full_history(model, setup))
            evaluated = seconds(lambda: chat.send("Go on.").wait())
            chat.save(Path(folder, "chat.json"))
        with setup.load(max_tokens=1) as model:
            resumed = seconds(lambda: model.load_chat(Path(folder, "chat.json")).send("Go on.").wait())
    yield sooner("resuming a full window", resumed, "evaluating it", evaluated, 10)


def long_history(setup):
    """On the tests' backend without weights, so that all the time is Unspool's own; with recall and storage on."""
    turns, times = setup.size(10_000, 250), []
    with (
        tempfile.TemporaryDirectory() as folder,
        unspool.Store(Path(folder, "store")) as store,
        fake_model(context=512, batch_size=512) as model,
    ):
        chat = model.chat("Be brief.", recall=True, store=store, max_tokens=2)
        for turn in range(turns):
            started = time.perf_counter()
            chat.send(PROSE[turn % 100][:60]).wait()
            times.append(time.perf_counter() - started)
            model.backend.views.clear()
    early, late = median(times[100:200]), median(times[-100:])
    yield row(
        f"Unspool's own time for turn {turns:,}",
        duration(late),
        f"turn 100: {duration(early)}",
        f"{late / early:.2f} of it",
        "the same",
        late < 1.25 * early,
    )


def recall(setup):
    facts = FACTS[: setup.size(40, 2)]

    def exchange(text, answer):
        return [{"role": "user", "content": text}, {"role": "assistant", "content": answer}]

    told = [message for fact, _, _ in facts for message in exchange(fact, "I will remember that.")]
    with setup.load(context=384, temperature=0, max_tokens=16) as model:
        filler = [m for turn in range(8) for m in exchange(words(model, 20, turn), words(model, 20, 30 + turn))]
        chats = {
            recall: model.chat("Answer briefly.", messages=told + filler, recall=recall) for recall in (True, False)
        }
        for chat in chats.values():
            chat.send("Thanks.").wait()
        found, right = 0, {"with": 0, "without": 0, "in view": 0}
        for number, (_, question, answer) in enumerate(facts):
            in_view = model.chat("Answer briefly.", messages=told[2 * number : 2 * number + 2] + filler[:2])
            for name, chat in zip(right, (chats[True].fork(), chats[False].fork(), in_view), strict=True):
                reply = chat.send(question)
                right[name] += answer.lower() in reply.text.lower()
                found += 1 + 2 * number in reply.recalled  # after the system prompt
    count = len(facts)
    yield row(
        f"{count} facts outside the window: the right turn recalled",
        f"{found} of {count}",
        "",
        f"{found / count:.0%}",
        "90%",
        found >= 0.9 * count,
    )
    yield row(
        "the same: right answers",
        f"{right['with']} with recall",
        f"{right['without']} without; {right['in view']} with the fact in view",
        "",
    )


ALL = [room, resuming, long_history, recall]
