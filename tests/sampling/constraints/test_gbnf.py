"""The reference is llama.cpp's own grammar sampler."""

import ctypes
import itertools
import random

import numpy as np
import pytest

import unspool
from tests.support.fake import IM_START
from tests.support.grammars import TOKENIZER, accepts, compiled
from unspool.sampling.constraints.gbnf import to_lark

JSON_LIKE = r"""
root  ::= "[" space (item ("," space item)*)? "]"   # a list
item  ::= (root | text | [0-9]+ | "\"no\"") space
text  ::= "'" ([^'\\] | "\\" .)* "'"
space ::= | " " | "\n" [ \t]{0,3}
"""
GRAMMARS = [
    'root ::= word "s"\nword ::= [a-z]+',
    'root ::= word "s" | "(" root ")"\nword ::= [a-z]+',
    'root ::= word word "." | "(" root ")"\nword ::= [a-z]+',
    'root ::= [a-z]* "x" | "ab" root',
    'root ::= (sum "=" gap term "\\n")+\nsum ::= term ([-+*/] term)*\nterm ::= [a-z] [a-z0-9_]* gap | [0-9]+ gap | "(" gap sum ")" gap\ngap ::= [ \\t\\n]*',
    'root ::= a A "c"{0} "\\u00e9"? "\\[" . [\\]\\x41-C-]{2,} [^\\U00000000-y]\na ::= "a"\nA ::=\n  "A" |\n  ("B"\n "b")',
    JSON_LIKE,
]


@pytest.mark.parametrize("grammar", GRAMMARS)
def test_every_text_means_what_it_does_in_llama_cpp(tiny_gguf, grammar):
    from unspool.backends.llamacpp.native import lib

    with unspool.load(tiny_gguf) as model:
        tokenizer, chance = model.client.tokenizer, random.Random(0)
        tokens = [
            t
            for t in range(tokenizer.size)
            if t not in tokenizer.control_ids
            and tokenizer.piece(t)
            and tokenizer.piece(t).isascii()
            and 0 not in tokenizer.piece(t)
        ]
        constraint = compiled(grammar=grammar)[0]
        for _ in range(12):
            sampler, text = lib.llama_sampler_init_grammar(tokenizer._vocab, grammar.encode(), b"root"), b""
            for _ in range(12):
                data = (lib.llama_token_data * (len(tokens) + 1))(
                    *((token, 0, 0) for token in [*tokens, tokenizer.eos_id])
                )
                lib.llama_sampler_apply(sampler, ctypes.byref(lib.llama_token_data_array(data, len(data), -1, False)))
                allowed = [one.id for one in data if np.isfinite(one.logit)]
                matcher = constraint.fork()._matcher
                matcher.consume_tokens(list(text))
                ours = [
                    t for t in tokens if matcher.validate_tokens(list(tokenizer.piece(t))) == len(tokenizer.piece(t))
                ]
                assert ours + [tokenizer.eos_id] * matcher.is_accepting() == allowed, text
                if not ours:
                    break
                rare = [token for token in ours if not tokenizer.piece(token).isalpha()]
                lib.llama_sampler_accept(
                    sampler, token := chance.choice(rare if rare and chance.random() < 0.3 else ours)
                )
                text += tokenizer.piece(token)
            lib.llama_sampler_free(sampler)


def test_a_run_of_characters_is_one_lexeme_only_where_nothing_else_could_want_them():
    assert [to_lark(grammar, {}).count("]+/") for grammar in (*GRAMMARS[1:4], JSON_LIKE)] == [0, 0, 0, 1]
    constraint = compiled(grammar=GRAMMARS[2])[0]
    texts = map("".join, itertools.product("a.()", repeat=5))
    assert {text for text in texts if accepts(constraint, text)} == {"aaaa.", "(aa.)"}


@pytest.mark.parametrize(
    ("rule", "good", "bad"),
    [("<|im_start|>", IM_START, 98), (f"<[{IM_START}]>", IM_START, 98), ("!<|im_start|>", 98, IM_START), ("<[97-99]>", 98, 100), (".", 10, IM_START)],
)  # fmt: skip
def test_token_rules(rule, good, bad):
    constraint = compiled(TOKENIZER, grammar=f'root ::= {rule} "a"')[0]
    assert (accepts(constraint, [good, 97]), accepts(constraint, [bad, 97])) == (True, False)


@pytest.mark.parametrize(
    ("grammar", "said"),
    [("root ::= a", "rule a is not defined"), ('a ::= "a"', "rule root"), ('root ::= ("a"', "closing parenthesis at line 1"), ('root ::= "\\q"', "escape"), ("root ::= <two words>", "not one token")],
)  # fmt: skip
def test_a_fault_is_named(grammar, said):
    with pytest.raises(unspool.OptionError, match=said):
        compiled(grammar=grammar)
