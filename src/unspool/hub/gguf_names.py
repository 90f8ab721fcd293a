"""What the names of GGUF files tell: which are models, parts or projectors, and which a tag asks for."""

import re
from collections.abc import Iterable

from unspool.backends.llamacpp.header import SPLIT_NAME

_DRAFT = "(?:mtp|dflash|dspark|eagle3|draft)"
_NOT_A_MODEL = re.compile(rf"mmproj|(?:^|/){_DRAFT}[-_./]|(?:^|/)imatrix|imatrix\.gguf$", re.IGNORECASE)
_PERHAPS_NOT = re.compile(rf"[-_.](?:{_DRAFT}|imatrix)[-_.]", re.IGNORECASE)
"""Some models have these words in their own names."""
_PREFERRED = ("Q4_K_M", "Q8_0", "Q5_K_M", "Q6_K", "Q4_0")
_QUANTISATION = re.compile(
    r"(?<![a-z0-9])(?:[IT]?Q|BF|(?:MX|NV)?FP?)(?P<bits>[1-8]|16|32)(?:_[a-z0-9]{1,3})*(?![a-z0-9])", re.I
)


def parts_of(name: str) -> list[str]:
    """The names of all parts of a split file, given any of them."""
    split = SPLIT_NAME.fullmatch(name)
    if split is None:
        return [name]
    return [f"{split['stem']}-{index:05}-of-{split['count']}.gguf" for index in range(1, int(split["count"]) + 1)]


def is_file_name(tag: str | None) -> bool:
    return bool(tag and tag.lower().endswith(".gguf"))


def _has_tag(name: str, tag: str) -> bool:
    return re.search(rf"(?:^|[-._/]){re.escape(tag)}(?:[-./]|$)", name, re.IGNORECASE) is not None


def gguf_models(names: Iterable[str]) -> list[str]:
    """The GGUF models among some file names; of a split one, its first part."""
    found = [name for name in names if name.endswith(".gguf") and not _NOT_A_MODEL.search(name)]
    found = [name for name in found if not _PERHAPS_NOT.search(name)] or found
    return sorted(name for name in found if not (split := SPLIT_NAME.fullmatch(name)) or int(split["index"]) == 1)


def choose_gguf(names: Iterable[str], tag: str | None) -> str | None:
    if is_file_name(tag):  # even one that does not look like a model
        return next((parts_of(name)[0] for name in names if name == tag), None)
    models = gguf_models(names)
    for wanted in [tag] if tag else _PREFERRED:
        if matches := [name for name in models if _has_tag(name, wanted)]:
            return min(matches, key=len)
    return min(models, key=_rank) if models and not tag else None


def quantisation(name: str) -> str | None:
    """The number format in a file's name, such as Q4_K_XL."""
    return next((found[0].upper() for found in reversed([*_QUANTISATION.finditer(name)])), None)


def bits_of(name: str) -> int:
    """For each weight. A name that does not say is most often that of 16."""
    found = _QUANTISATION.match(quantisation(name) or "")
    return int(found["bits"]) if found else 16


def _rank(name: str) -> tuple[int | str, ...]:
    """4 to 8 bits lose little. Then come 16 bits, the most of fewer, and 32."""
    bits = bits_of(name)
    return bits == 32, bits < 4, abs(bits - 4), not _has_tag(name, "F16"), "_K" not in name.upper(), len(name), name


def choose_projector(names: Iterable[str]) -> str | None:
    projectors = sorted(name for name in names if name.endswith(".gguf") and "mmproj" in name.lower())
    return next((name for name in projectors if _has_tag(name, "F16")), projectors[0] if projectors else None)
