"""The PARAMETER lines of an Ollama Modelfile."""

import re

from unspool.sampling.presets.dialect import COMMON, PENALTIES, Dialect, lost_order, number, same
from unspool.sampling.stage_list import StageList

_DIALECT = Dialect(
    "ollama",
    COMMON | PENALTIES,
    {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "repeat_penalty": 1.1},
    {"stop": [], "num_predict": -1},
)
_RETIRED = same("mirostat", "mirostat_tau", "mirostat_eta", "tfs_z")


def read(text: str) -> StageList | None:
    if not re.search(r"(?im)^\s*(PARAMETER|FROM)\s", text):
        return None
    lines = re.findall(r'(?im)^\s*PARAMETER\s+(\w+)\s+"?(.*?)"?\s*$', re.sub(r'(?s)""".*?"""', "", text))
    return StageList.from_options(**_DIALECT.read({name.lower(): number(value) for name, value in lines}, _RETIRED))


def write(stages: StageList) -> str:
    theirs = _DIALECT.write(stages, lost_order(stages, "llama.cpp"))
    return "".join(f"PARAMETER {name} {value}\n" for name, value in theirs.items())
