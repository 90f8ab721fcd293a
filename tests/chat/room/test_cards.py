"""Macros and lorebooks."""

import json
from datetime import datetime

import pytest

import unspool
from tests.support.fake import fake_model, last_view
from unspool.chat.room.lorebook import Lorebook
from unspool.chat.room.macros import Macros

NOW = datetime(2030, 1, 2, 15, 4)
ENTRIES = [
    {"keys": ["cat"], "content": "The cat is Mo.", "enabled": True},
    {"keys": ["cat"], "content": "Never seen.", "enabled": False},
    {"keys": [], "content": "{{char}} lives by the sea.", "constant": True},
]


@pytest.mark.parametrize(
    ("text", "outcomes"),
    [
        ("{{Char}}, <USER> and {{ user }}", {"Eve, {{time}} and {{time}}"}),
        ("{{time}} on {{weekday}}, {{date}} ({{isodate}})", {"15:04 on Wednesday, 02 January 2030 (2030-01-02)"}),
        ("a{{// note}}{{comment: b}}{{hidden_key:c}}{{//d\ne}}", {"a"}),
        ("{{random:Hi,Yo\\, you}}", {"Hi", "Yo, you"}),
        ("{{random::a,b::{{char}}}}", {"a,b", "Eve"}),
        ("{{roll:d3}}", {"1", "2", "3"}),
        ("{{roll 2d2+10}}", {"12", "13", "14"}),
        ("{{reverse:{{char}}!}}", {"!evE"}),
        ('{{"a": 1}} }} {{ {{{char}}}', {'{{"a": 1}} }} {{ {Eve}'}),
    ],
)
def test_macros(text, outcomes):
    assert {Macros("Eve", "{{time}}", seed, NOW).expand(text) for seed in range(40)} == outcomes


def test_pick_is_the_same_in_every_room_and_an_unknown_macro_is_named():
    assert {Macros("Eve", "Al", seed).expand("{{pick:a,b,c}}") for seed in range(20)} in ({"a"}, {"b"}, {"c"})
    with pytest.warns(unspool.UnspoolWarning, match="{{getvar}}, {{roll}}"):
        assert Macros("Eve", "Al", 0).expand("{{getvar::x}} {{roll:x}}") == "{{getvar::x}} {{roll:x}}"


@pytest.mark.parametrize(
    ("entry", "line", "found"),
    [
        ({"keys": ["cat"]}, "Two CATS?", True),
        ({"keys": ["cat"]}, "A category, concatenated", False),
        ({"keys": "dog, Кошк"}, "Где кошка?", True),
        ({"keys": ["Cat"], "case_sensitive": True}, "a cat", False),
        ({"keys": ["cat"], "secondary_keys": ["black"], "selective": True}, "a cat", False),
        ({"keys": ["cat"], "secondary_keys": ["black"], "selective": True}, "a black cat", True),
        ({"keys": ["cat"], "secondary_keys": ["black"]}, "a cat", True),
    ],
)
def test_keys(entry, line, found):
    book = Lorebook.of({"entries": [{"content": "@@depth 4\nLore.", **entry}]})
    assert book.triggered([line]) == ["Lore."] * found and Lorebook.of(json.loads(json.dumps(book.as_dict()))) == book


def test_macros_are_expanded_in_both_kinds_of_key():
    entry = {"keys": ["{{char}}"], "secondary_keys": ["{{user}}"], "selective": True, "content": "Old friends."}
    book = Lorebook.of({"entries": [entry]}).expanded(Macros("Eve", "Al", 0).expand)
    assert (book.triggered(["Eve met Al."]), book.triggered(["Eve met Bo."])) == (["Old friends."], [])


def test_entries_come_in_order_and_may_bring_in_others():
    entries = [
        {"keys": ["a"], "content": "b", "insertion_order": 2},
        {"keys": ["b"], "content": "c", "insertion_order": 1},
    ]
    books = [Lorebook.of({"entries": entries, "recursive_scanning": recursive}) for recursive in (False, True)]
    assert [book.triggered(["a"]) for book in books] == [["b"], ["c", "b"]]


def test_lore_enters_once_when_its_key_appears_and_survives_saving(tmp_path, home):
    card = {"name": "Eve", "description": "It is {{time}}.{{// note}}", "first_mes": "{{random:Hi,Yo}}"}
    (tmp_path / "eve.json").write_text(json.dumps({"data": card | {"character_book": {"entries": ENTRIES}}}))
    model = fake_model(context=400, defaults={"max_tokens": 4})
    room = model.room(tmp_path / "eve.json")
    room.save(tmp_path / "room.json")
    for own in (room, model.load_room(tmp_path / "room.json")):
        for turn, line in enumerate(["Hello.", *["Who is the Cat?"] * 12, *["Well."] * 12]):
            before = model.stats().evaluated
            own.say("Al", line)
            own.next().wait()
            seen = last_view(model)
            assert "Eve lives by the sea." in seen and "{{" not in seen and "Never" not in seen
            assert not turn or model.stats().evaluated - before < 60
            assert ("The cat is Mo." in seen) == ("Cat" in line) or 12 < turn < 24
            assert seen.count("The cat is Mo.") <= 2
        assert own.messages[0]["content"] in ("Hi", "Yo") and "Mo." not in str(own.messages)


def test_lore_that_does_not_fit_is_reported():
    book = {"entries": [{"content": "long " * 200, "constant": True}, *ENTRIES]}
    model = fake_model(context=400)
    with pytest.warns(unspool.UnspoolWarning, match="1 of the entries in Eve's lorebook"):
        model.room([unspool.Character("Eve", lorebook=book)]).next(max_tokens=1).wait()
    assert "by the sea" in last_view(model)
