"""Text as search terms: folded, stemmed for English and Russian, and in pairs of characters for Chinese."""

import re
import threading
import unicodedata
from functools import cache, lru_cache
from typing import Any

_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"  # Thai, kana, Han, Hangul
_WORD = re.compile(rf"([{_UNSPACED}]+)|([^\W_{_UNSPACED}]+)")
_COMMON = frozenset(
    """
    a about again all also am an and any are as at be been but by can could d did do does don for from had has have he
    her here him his how i if in is it its just know ll m me more my no not now of ok okay on one or our please re
    remember remind s said say she should so some t tell than thank thanks that the their them then there these they
    this to told too us ve very was we well were what when where which who why will with would yes you your
    а бы был была были было в вам вас во вот все вы где да для до его ее если есть еще же за и из или их к как какая
    какие какого какое какой когда кто ли меня мне мое моего моей мои мой мою моя мы на напомни не нет но ну о он она
    они от по пожалуйста помнишь почему с скажи так там тебе тебя то ты у уже чем что это я
    的 了 是 我 你 他 她 它 们 在 有 和 吗 呢 吧 啊 什 么 这 那 不 也 就 都 个 一 请 哪 谁
    什么 我的 你的 我们 是什 记得 怎么
    """.split()  # noqa: SIM905
)
_stemming = threading.Lock()  # a stemmer keeps the word that it is working on


@cache
def _stemmer(language: str) -> Any:
    import snowballstemmer

    return snowballstemmer.stemmer(language)


@lru_cache(maxsize=2**14)
def _stem(word: str) -> str:
    with _stemming:
        return str(_stemmer("russian" if "а" <= word[0] <= "я" else "english").stemWord(word))


def terms(text: str, *, common: bool = True) -> list[str]:
    """The distinct terms in order, each only of letters and digits. Without `common`, function words are left out."""
    found: list[str] = []
    for run, word in _WORD.findall(unicodedata.normalize("NFKC", text).casefold().replace("ё", "е")):
        words = [word[:64]] if word else [*run, *(run[at : at + 2] for at in range(len(run) - 1))]
        found += [_stem(one) if word else one for one in words if common or one not in _COMMON]
    return list(dict.fromkeys(found))
