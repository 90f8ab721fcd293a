import io
import json

import pytest

import unspool
from unspool._utils import tables


def prompts(text, name):
    return [tables.plain(row)["prompt"] for _, row in tables.records(io.StringIO(text, newline=""), name, ["prompt"])]


def test_a_quote_in_a_tsv_swallows_no_row():
    assert prompts('id\tprompt\n1\t"Go\n2\t"Hi" she said\n3\tEnd\n', "a.tsv") == ['"Go', '"Hi" she said', "End"]
    assert prompts('id\tprompt\n1\t"Two\nlines, ""quoted"""\n', "a.tsv") == ['Two\nlines, "quoted"']


def test_lines_above_a_header_are_named_unless_the_file_is_a_table():
    with pytest.warns(unspool.UnspoolWarning, match="Line 2 of - is read as a table's header"):
        assert prompts("Define these words\nprompt\nlate\n", "-") == ["late"]


@pytest.mark.parametrize("block", [3, 7, 16])
def test_json_is_the_same_wherever_a_block_ends(monkeypatch, block):
    monkeypatch.setattr(tables, "_BLOCK", block)
    values = [{"a": [1, "b\n"]}, 12345.5e10, "é" * 20, {}, True]
    found = list(tables.json_values("\n\n".join(map(json.dumps, values)), "a"))
    assert found == [(f"a, line {1 + 2 * at}", value) for at, value in enumerate(values)]
    assert [value for _, value in tables.records(io.StringIO(json.dumps(values)), "a", ())] == values
    with pytest.raises(unspool.InputError, match="line 3: this is not valid JSON"):
        list(tables.json_values('{"a": 1}\n\n{"b": }\n{"c": 3}', "a"))
