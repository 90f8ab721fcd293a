import json

import pytest

import unspool
from tests.support.fake import fake_model

SHAREGPT = {"id": "a", "conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yo"}]}
HEADER = {"user_name": "Al", "character_name": "Eve"}
LINES = [
    {"name": "Al", "is_user": True, "mes": "Hi"},
    {"name": "Eve", "is_user": False, "mes": "Yo", "swipes": ["No", "Yo"]},
]
OPENAI = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yo"}]


def written(tmp_path, values):
    (tmp_path / "chat").write_text("".join(json.dumps(value) + "\r\n\r\n" for value in values), "utf-8-sig")
    return tmp_path / "chat"


@pytest.mark.parametrize(
    "values",
    [[SHAREGPT], [[SHAREGPT]], [SHAREGPT["conversations"]], [HEADER, *LINES], LINES, OPENAI, [[{"messages": OPENAI}]]],
)
def test_other_tools_chats_open_with_every_message(values, tmp_path):
    chat = fake_model(context=256).load_chat(written(tmp_path, values))
    assert [{"role": m["role"], "content": m["content"]} for m in chat.messages] == OPENAI
    assert len(chat.send("More", max_tokens=2).tokens) == 2


@pytest.mark.parametrize(
    ("values", "said"),
    [
        ([[SHAREGPT] * 3], "holds 3 conversations"),
        ([SHAREGPT] * 2, "holds 2"),
        ([], "empty"),
        ([{"a": 1}], "not a saved chat"),
    ],
)
def test_a_file_that_is_not_one_chat_says_so(values, said, tmp_path):
    with pytest.raises(unspool.InputError, match=said):
        fake_model().load_chat(written(tmp_path, values))
