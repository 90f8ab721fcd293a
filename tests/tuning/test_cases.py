import json

import pytest

import unspool
from unspool.tuning.cases import Case, read_cases

HI = [{"role": "user", "content": "Hi"}]
YO = {"role": "assistant", "content": "Yo"}
BRIEF = {"role": "system", "content": "Be brief."}


@pytest.mark.parametrize(
    ("given", "case"),
    [
        ({"messages": [*HI, YO]}, Case(None, HI, ("Yo",))),
        ({"messages": [*HI, YO], "reference": "Ho"}, Case(None, [*HI, YO], ("Ho",))),
        ({"prompt": "Hi", "completion": "Yo"}, Case("Hi", None, ("Yo",))),
        ({"prompt": "Hi", "reference": "Yo", "output": "of another run"}, Case("Hi", None, ("Yo",))),
        ({"prompt": "Hi", "reference": "Yo", None: []}, Case("Hi", None, ("Yo",))),
        ({"prompt": "Hi", "response": {"status": 200}}, Case("Hi", None, ())),
        ({"instruction": "Add", "input": "1 2", "output": "3"}, Case(None, [{"role": "user", "content": "Add\n\n1 2"}], ("3",))),
        ({"instruction": "Hi", "input": "", "output": 0}, Case(None, HI, ("0",))),
        ({"input": HI, "ideal": ["Yo", "Ho"]}, Case(None, HI, ("Yo", "Ho"))),
        ({"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yo"}]}, Case(None, HI, ("Yo",))),
        ("question,answer\nHi,Yo\n", Case(None, HI, ("Yo",))),
        ("My quiz\n\nQuestion;Answer 1;Answer 2\nHi;Yo;Ho\n;;\n", Case(None, HI, ("Yo", "Ho"))),
    ],
)  # fmt: skip
def test_cases_as_data_sets_hold_them(given, case, tmp_path):
    (tmp_path / "cases").write_text(given if isinstance(given, str) else json.dumps(given))
    assert read_cases(tmp_path / "cases") == [case]


def test_a_case_that_asks_nothing_says_what_it_needs():
    with pytest.raises(unspool.InputError, match=r"Case 1: .* an instruction or a question"):
        read_cases([{"answer": "Yo"}])


@pytest.mark.parametrize(
    ("given", "case"),
    [
        ({"prompt": "Hi"}, Case("Be brief.\n\nHi", None, ())),
        ({"messages": HI}, Case(None, [BRIEF, *HI], ())),
        ({"messages": [BRIEF, *HI]}, Case(None, [BRIEF, *HI], ())),
        ({"question": "Hi"}, Case(None, [BRIEF, *HI], ())),
        ({"conversations": [{"from": "human", "value": "Hi"}]}, Case(None, [BRIEF, *HI], ())),
    ],
)
@pytest.mark.filterwarnings("error")
def test_a_system_prompt_counts_in_every_form(given, case):
    assert read_cases([{"id": 1, "system": "Be brief.", **given}]) == [case]


def test_fields_that_the_model_does_not_see_are_named():
    with pytest.warns(unspool.UnspoolWarning, match=r"does not see them: choices, context\.$"):
        read_cases(
            [{"question": "Which?", "input": "a", "choices": ["b"], "answer_2": 1}, {"prompt": "a", "context": "c"}]
        )


def test_a_shipped_name_means_the_same_whatever_is_on_the_disk(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "dialogue-en").mkdir()  # as after --out dialogue-en
    (tmp_path / "arithmetic").write_text("prompt\nmine\n")
    assert len(read_cases("dialogue-en")) == 12 and len(read_cases("./arithmetic")) == 1
    with pytest.warns(unspool.UnspoolWarning, match=r"write \./arithmetic"):
        assert len(read_cases("arithmetic")) == 120
