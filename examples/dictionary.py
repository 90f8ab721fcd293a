"""Invent dictionary words, with two transforms: end on a bad token, and draw again if the end comes too early."""

import re

import unspool
from unspool.sampling import EndOn, MinTokens

# The entries in the prompt are model-written.
PROMPT = """A dictionary of invented words.

glimmick (noun): a small light that is seen only from the corner of the eye.
thrumble (noun): the low sound of a crowd heard through a wall.
"""


def invent(count: int, seed: int = -1) -> list[str]:
    with unspool.load(context=256, seed=seed) as model:
        pieces = {token: model.detokenize([token]) for token in range(model.vocabulary_size)}
        # Thousands of tokens end an entry: any with a line break, a digit or a bracket. They cost one lookup.
        bad = [token for token, text in pieces.items() if re.search(r"[\n\d()\[\]]", text)]
        # A full stop counts as an end too, so none of these may come among the first eight tokens.
        ends = bad + [token for token, text in pieces.items() if "." in text]
        rules = [MinTokens(8, end_tokens=frozenset(ends)), EndOn(ends)]

        words = model.generate(PROMPT, regex="[a-z]{7,10}", temperature=1.5, n=count)
        heads = [f"{word.text} (noun):" for word in words.choices]
        meanings = model.generate_many([PROMPT + head for head in heads], transform=rules, max_tokens=40)
        return [f"{head}{meaning.text}." for head, meaning in zip(heads, meanings, strict=True)]


if __name__ == "__main__":
    print("\n".join(invent(5)))
