"""Decoding replies that repeat or edit their input, beside a bare loop over the same tokens."""

import colorsys
import inspect
import re
import textwrap

from benchmarks import peers
from benchmarks.common import PROSE, faster, first_piece

_CODE = [inspect.getsource(function) for function in (colorsys.rgb_to_yiq, textwrap.indent)]
_INPUTS = [*PROSE[10:13], *_CODE]
_EDITS = [("the", "THE"), ("is", "was"), ("a", "one"), ("r", "red"), ("line", "row")]


def _forcing(prompt, tokens):
    """The default model is too small to follow such instructions, so a transform holds it to the wanted reply."""
    return lambda input_ids, next_probs, token: tokens[len(input_ids) - len(prompt)]


def repeating_and_editing(setup):
    for workload, target in (("repeats", 2), ("edits", 1.4)):
        with setup.load() as model, peers.bare_loop(setup) as bare:  # afresh, so that no earlier reply helps
            count = ours = theirs = 0
            for text, (old, new) in list(zip(_INPUTS, _EDITS, strict=True))[: setup.size(5, 1)]:
                edited = re.sub(rf"\b{old}\b", new, text) if workload == "edits" else text
                task = f"Replace {old!r} with {new!r} in" if workload == "edits" else "Repeat"
                prompt, tokens = (
                    model.tokenize(f"{task} this:\n\n{text}\n\nResult:\n\n"),
                    model.tokenize(edited)[: setup.size(200, 8)],
                )
                first, last = first_piece(
                    lambda: model.generate(prompt, max_tokens=len(tokens), transform=_forcing(prompt, tokens))
                )
                count, ours, theirs = count + len(tokens) - 1, ours + last - first, theirs + bare(prompt, tokens[:-1])
            yield faster(
                f"decoding a reply that {workload} its input", count / ours, "bare loop", count / theirs, target
            )


ALL = [repeating_and_editing]
