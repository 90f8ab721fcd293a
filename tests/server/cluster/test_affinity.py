import pytest

from unspool.server.cluster.affinity import Affinity, marks_of


def history(chat, turns):
    said = [{"role": role, "content": f"{role} {chat} {at}"} for at in range(turns) for role in ("assistant", "user")]
    return [{"role": "system", "content": "The same for all."}, *said[1:]]


def with_cache_mark(messages):
    block = {"type": "text", "text": messages[-1]["content"], "cache_control": {"type": "ephemeral"}}
    return [*messages[:-1], {"role": "user", "content": [block]}]


def transcript(messages):
    return "".join(f"{one['content']}\n" for one in messages) + "Assistant:"


@pytest.mark.parametrize(
    "body",
    [
        lambda messages: {"messages": messages},
        lambda messages: {"input": messages[:1] + messages[1:][-5:]},
        lambda messages: {"messages": with_cache_mark(messages)},
        lambda messages: {"prompt": transcript(messages)},
        lambda messages: {"prompt": [byte for one in messages for byte in one["content"].encode() * 9]},
    ],
    ids=["whole", "trimmed", "marked", "text", "tokens"],
)
def test_each_chat_is_known_again_but_only_to_its_own_account(body):
    affinity = Affinity()
    for turns in range(1, 9):
        for chat in range(5):
            marks = marks_of(body(history(chat, turns)))
            assert affinity.find("one", marks) == (chat if turns > 1 else None) and affinity.find("two", marks) is None
            affinity.note("one", marks[0], chat)
