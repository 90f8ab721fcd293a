"""Saved chats and stores of every earlier format keep opening."""

import json
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

import unspool
from tests.reference import ROOT
from tests.support.fake import fake_model
from unspool.chat.storage import browsing
from unspool.chat.storage.browsing import read_part

SAMPLES = ROOT / "tests/samples"


def test_version_1_of_a_saved_chat_opens():
    chat = fake_model().load_chat(SAMPLES / "chat-1.json")
    assert chat.messages == json.loads((SAMPLES / "chat-1.json").read_text())["messages"] and chat.options["top_k"] == 3


def test_version_1_of_a_store_opens(tmp_path, home):
    with unspool.Store(shutil.copy(SAMPLES / "store-1.sqlite3", tmp_path)) as store:
        chat, room = (fake_model(context=256).resume(store, id) for id in (1, 2))
        assert [message["content"] for message in chat.messages[:2]] == ["Rules", "Привет"] and room.names == [
            "Ada",
            "Bo",
        ]
        assert store.search("привет")[0][:2] == (1, 1) and room.next(max_tokens=1).tokens


def old_store(version, folder):
    """A copy of a sample, and its messages by chat."""
    path = shutil.copy(SAMPLES / f"store-{version}.sqlite3", folder)
    with closing(sqlite3.connect(path)) as db:
        rows = db.execute("SELECT chat, body FROM messages WHERE position >= 0 ORDER BY position").fetchall()
    return path, {id: [json.loads(body) for chat, body in rows if chat == id] for id, _ in rows}


def dump(path):
    with closing(sqlite3.connect(path)) as db:
        return db.execute("PRAGMA user_version").fetchone()[0], list(db.iterdump())


@pytest.mark.parametrize("version", [1, 2, 3, 4])
def test_a_store_is_migrated_when_it_opens(tmp_path, home, version):
    path, before = old_store(version, tmp_path)
    with unspool.Store(path) as store:
        assert dump(path)[0] == 5
        for id, messages in before.items():
            fake_model(context=256).resume(store, id).attach_document("A note.")
            resumed = fake_model(context=256).resume(store, id)
            assert (resumed.messages, resumed.documents[-1]) == (messages, "document")


def test_a_migration_that_is_killed_leaves_the_old_store(tmp_path, home):
    path, before = old_store(3, tmp_path)
    dumped = dump(path)
    code = """import sys, unspool; from unspool.chat.storage.sqlite import schema
make_tree = schema._make_tree
def pausing(db, chat):
    db.execute("PRAGMA cache_size = 1")  # so that the pages of the unfinished transaction reach the disk
    make_tree(db, chat)
    db.execute("INSERT INTO presets VALUES ('large', zeroblob(1000000))")
    print("migrating", flush=True), input()
schema._make_tree = pausing
unspool.Store(sys.argv[1])"""
    with subprocess.Popen([sys.executable, "-c", code, path], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        try:
            assert child.stdout.readline().strip() == b"migrating"
            assert sum(one.stat().st_size for one in tmp_path.glob("store-3.*")) > 500_000
        finally:
            child.kill()
    assert dump(path) == dumped and dumped[0] == 3
    with unspool.Store(path) as store:
        chat = fake_model(context=256).resume(store, 1)
        assert (chat.messages, chat.versions()) == (before[1], ["One", "Two", "Three"])


def test_a_damaged_chat_does_not_keep_the_others_from_being_migrated(tmp_path, home):
    path, before = old_store(3, tmp_path)
    with closing(sqlite3.connect(path, isolation_level=None)) as db:
        db.execute(
            "INSERT INTO chats (id, kind, model, settings, updated, revision) VALUES (9, 'chat', '', '{}', 0, 1)"
        )
        said = json.dumps({"role": "user", "content": "a"})
        db.execute("INSERT INTO messages (chat, position, role, body, details) VALUES (9, 0, 'user', ?, '{')", (said,))
    with unspool.Store(path) as store:
        assert [message.as_dict() for message in store.read(1)[1].messages] == before[1]
        with pytest.raises(unspool.StorageError, match="damaged"):
            store.read(9)
        store.remove(9)


def test_version_2_of_a_saved_chat_and_of_a_store_opens(tmp_path, home):
    model = fake_model(context=256)
    with unspool.Store(shutil.copy(SAMPLES / "store-2.sqlite3", tmp_path)) as store:
        for chat in (model.load_chat(SAMPLES / "chat-2.json"), model.resume(store, 1)):
            assert (chat.summary, chat.documents, chat.messages[0]["content"]) == ("Kim has a dog.", ["note"], "Привет")
            reply = chat.send("a", max_tokens=1)
            reply.wait()
            assert reply.sources == [unspool.Source("note", "whole", "The dog is Rex.", 0)]


def test_version_5_of_a_store_opens_and_older_ones_find_words_on_other_branches(tmp_path, home):
    with unspool.Store(shutil.copy(SAMPLES / "store-5.sqlite3", tmp_path)) as store:
        reply = store.read(1)[1].messages[-1]
        assert browsing.chat_of_request(store, "first") == 1 and reply.notes.model == "fake"
        assert browsing.read_cited(store, 1, reply.notes.checksums[0]) == "The dog is Rex."
    with unspool.Store(shutil.copy(SAMPLES / "store-3.sqlite3", tmp_path)) as store:
        ((_, id, position),) = browsing.find(store, "three")
        assert position < 0 and browsing.read_message(store, 1, id).content == "Three" and not store.search("three")


def test_version_2_of_a_store_is_migrated_whole(tmp_path, home):
    with unspool.Store(shutil.copy(SAMPLES / "store-2.sqlite3", tmp_path)) as store:
        before = store.read(1)[1]
        assert store.presets() == {} and [*read_part(store, 1, None, 50).documents.values()] == ["note"]
        store.rename(1, "Named")
        after = store.read(1)[1]
        assert (after.messages, after.settings, after.title) == (before.messages, before.settings, "Named")
        assert [one.text for one in after.transcript.documents()] == ["The dog is Rex."]


def test_version_3_of_a_saved_chat_and_of_a_store_opens(tmp_path, home):
    model = fake_model(context=256)
    with unspool.Store(shutil.copy(SAMPLES / "store-3.sqlite3", tmp_path)) as store:
        for chat in (model.load_chat(SAMPLES / "chat-3.json"), model.resume(store, 1)):
            assert (chat.versions(), chat.messages[-1]["content"]) == (["One", "Two", "Three"], "Two")
        assert (store.summary(1).title, list(store.presets())) == ("Named", ["mine"])
        assert store.read(1)[1].messages[-1].notes.sources == (("note", "whole", 0, 15),)
        chat.choose_version(0)
        assert store.read(1)[1].messages[-1].notes.num_tokens == 3 and store.search("one")[0][:2] == (1, 1)
