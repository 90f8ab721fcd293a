"""What can be measured from the text alone. Each measure runs from 0 to 1, and higher is better."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Sequence

from unspool.tuning.cases import LABEL, Case

_WORD = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\W\d_\u3040-\u30ff\u3400-\u9fff]+(?:['’][^\W\d_]+)?")
_CANDIDATES = {
    "[\u3040-\u30ff]": ("ja",),
    "[\u3400-\u9fff]": ("zh",),
    "[\u0400-\u04ff]": ("ru", "uk", "bg"),
    "[a-z]": ("en", "de", "fr", "es", "it", "pt", "nl", "pl", "cs", "sv", "tr"),
}
UNSPACED = ("zh", "ja")
_RAREST = 1.5  # on the Zipf scale: three uses in a hundred million words


def words(text: str) -> list[str]:
    return _WORD.findall(text.casefold())


def language_of(text: str) -> str | None:
    """By script, then by which lexicon knows the words best. None for a script that is not listed."""
    from wordfreq import zipf_frequency

    counts = {script: len(re.findall(script, text.casefold())) for script in _CANDIDATES}
    script = max(counts, key=counts.__getitem__)
    if counts[script] * 4 < sum(map(len, words(text))):
        return None
    languages, sample = _CANDIDATES[script], words(text)[:200]
    if len(languages) == 1:
        return languages[0]
    # A short text has too few words to overrule the likeliest language.
    return max(
        languages, key=lambda one: sum(zipf_frequency(w, one, "small") for w in sample) + 10 * (one == languages[0])
    )


def real_words(text: str, case: Case, language: str) -> float:
    """The share of words that wordfreq's lexicon or the case has. Lexicons quote English, which counts only there."""
    from wordfreq import zipf_frequency

    given = set(words(" ".join([case.text, *case.references])))
    latin = sum(map(str.isascii, given)) * 4 > len(given)
    found = words(text)
    real = sum(
        w in given or ((latin or not re.search("[a-z]", w)) and zipf_frequency(w, language) >= _RAREST) for w in found
    )
    return real / len(found) if found else 0.0


def _runs(text: str, length: int) -> list[tuple[str, ...]]:
    units = re.findall(r"[\u3040-\u30ff\u3400-\u9fff]|\w{1,24}|[^\w\s]", text.casefold())
    return [tuple(units[at : at + length]) for at in range(max(1, len(units) - length + 1))]


def non_repetition(text: str) -> float:
    """The share of runs of four words that have not come before."""
    runs = _runs(text, 4)
    return len(set(runs)) / len(runs)


def diversity(texts: Sequence[str]) -> float:
    """The share of word pairs that two samples do not have in common, averaged over all pairs of samples."""
    sets = [set(_runs(text, 2)) for text in texts]
    overlaps = [len(a & b) / min(len(a), len(b)) for a, b in itertools.combinations(sets, 2)]
    return 1 - sum(overlaps) / len(overlaps) if overlaps else 0.0


def speaker_balance(text: str, case: Case) -> float:
    """The entropy of the speakers' shares of the words, times the share that known speakers have."""
    lead = "" if case.text.endswith("\n") else "_"  # the reply may start within a line
    first, *rest = LABEL.split(lead + "." + text if lead else text)
    said = Counter({case.speakers[-1]: len(words(first))})
    for name, line in zip(rest[::2], rest[1::2], strict=True):
        said[name] += len(words(line))
    known = [said[name] for name in case.speakers if said[name]]
    entropy = -sum(count / sum(known) * math.log(count / sum(known)) for count in known)
    return abs(entropy) / math.log(len(case.speakers)) * sum(known) / max(1, said.total())


def chrf(text: str, case: Case) -> float:
    from sacrebleu.metrics.chrf import CHRF

    return float(CHRF().sentence_score(text, list(case.references)).score) / 100


def harmonic_mean(values: Sequence[float]) -> float:
    """A value under 0.01 counts as that, so that the search can still tell failures apart."""
    return len(values) / sum(1 / max(value, 0.01) for value in values)
