"""Read a preset in whichever format it has, and write one in another tool's."""

from unspool._utils import files
from unspool.errors import InputError, OptionError
from unspool.sampling.presets import keywords, kobold, llamacpp, novelai, ollama, sillytavern, toml, transformers
from unspool.sampling.stage_list import StageList

# A reader returns None for what is not its own, and the first to answer wins.
_JSON_READERS = (novelai.read, kobold.read, sillytavern.read, transformers.read, keywords.read)
_TEXT_READERS = (ollama.read, llamacpp.read)
WRITERS = {
    "transformers": transformers.write,
    "llama.cpp": llamacpp.write,
    "ollama": ollama.write,
    "sillytavern": sillytavern.write,
}


def load(path: files.StrPath) -> StageList:
    text = files.read_text(path)
    try:
        return loads(text)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def loads(text: str) -> StageList:
    if text.lstrip().startswith("{"):
        given = {key: value for key, value in files.parse_json(text, "it").items() if value is not None}
        if (stages := next(filter(None, (read(given) for read in _JSON_READERS)), None)) is None:
            raise InputError("this JSON holds no sampling settings, such as temperature or top_k.")
        return stages
    try:
        document = files.parse_toml(text)
    except InputError as error:
        if (stages := next(filter(None, (read(text) for read in _TEXT_READERS)), None)) is not None:
            return stages
        raise InputError(f"{error}, nor a JSON object of settings, a Modelfile or llama.cpp flags.") from None
    return toml.from_document(document)


def export(stages: StageList, target: str) -> str:
    if target not in WRITERS:
        raise OptionError(f"Settings can be exported for {', '.join(WRITERS)}, not {target!r}.")
    return WRITERS[target](StageList(*(stage for stage in stages if not stage.is_off)))
