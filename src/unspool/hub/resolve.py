"""Resolve a model's name to local files, downloading and converting them if need be."""

import hashlib
import json
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from unspool._utils import files
from unspool.errors import ModelError, StorageError
from unspool.hub import choosing, gguf_names, names, ollama
from unspool.hub.kinds import Purpose, is_encoder, read_settings
from unspool.hub.names import ModelName
from unspool.hub.store import UNTAGGED, ModelFolder, StoredModel, model_folders

if TYPE_CHECKING:
    from unspool.hub.remote import Listing

_DEFAULT_TAG = "Q8_0"
_SIDE_FILES = (".json", ".jinja", ".model", "merges.txt", "vocab.txt", ".tiktoken")
_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")
_POOLING = "Pooling/config.json"
_WHOLE = ".whole"  # marks a finished download of a checkpoint


class Progress(NamedTuple):
    """What a fetch is doing, with the bytes that it has and needs, if it counts any."""

    text: str
    done: int = 0
    total: int = 0


Watch = Callable[[Progress], None]
"""Follows a fetch in place of the lines and bars on standard error. What it raises ends the fetch."""


def gguf_for(name: ModelName, purpose: Purpose = "generate", watch: Watch | None = None) -> StoredModel:
    """For a set-up, its model's."""
    if stored := at_hand(name):
        return stored
    place, tag = names.expand(name)[0]
    kept = _folder_of(place)
    with kept.locked():
        if isinstance(place, Path):
            return _converted(str(place), place, tag, kept, purpose)
        return kept.find(tag or UNTAGGED) or _fetch(place, tag, kept, purpose, watch)


def at_hand(name: ModelName) -> StoredModel | None:
    """None if it would have to be downloaded or converted."""
    place, tag = names.expand(name)[0]
    if isinstance(place, Path):
        return _local(place, tag) if place.is_dir() else StoredModel(str(place), "", place)
    if stored := ModelFolder(place).find(tag or UNTAGGED):
        return stored
    if found := ollama.find(place, tag):
        return StoredModel(place, tag or "", found.weights, found.projector)
    from unspool.hub import remote

    return _downloaded(place, tag, remote.cached_snapshots(place))


def kept_models() -> list[StoredModel]:
    """All GGUF models that Unspool, Ollama and the Hugging Face cache keep, each under its full name."""
    own = [replace(one, name=f"{one.name}:{one.tag}") for folder in model_folders() for one in folder.models()]
    manifests = {name: ollama.find(*name.rsplit(":", 1)) for name in ollama.names()}
    theirs = [StoredModel(name, "", one.weights, one.projector) for name, one in manifests.items() if one]
    taken = {one.name.lower() for one in own}
    return own + theirs + [one for one in _cached_models() if one.name.lower() not in taken]


def _cached_models() -> Iterator[StoredModel]:
    from unspool.hub import remote

    for repo in remote.cached_repos():
        folders = remote.cached_snapshots(repo)
        for file in gguf_names.gguf_models({file for folder in folders for file in _ggufs(folder)}):
            named = (_downloaded(repo, tag, folders) for tag in (gguf_names.quantisation(file), file) if tag)
            if found := next((one for one in named if one and one.path.name == Path(file).name), None):
                yield replace(found, name=f"{repo}:{found.tag}", tag="")


def forecast_for(name: ModelName) -> choosing.Forecast | None:
    """None if it needs no download. It asks the hub for the sizes of its files, and for nothing else."""
    from unspool.hub import remote

    place, tag = names.expand(name)[0]
    if at_hand(name) or isinstance(place, Path) or _checkpoint_at_hand(place, ModelFolder(place)):
        return None
    listing = remote.list_files(place)
    return _forecast(listing, _wanted(listing, tag), tag)


def folder_for(name: ModelName, *, code: bool = False) -> Path:
    """A Hugging Face folder, for a backend that reads it as it is. With `code`, its Python files too."""
    place, tag = names.expand(name)[0]
    if tag or (not place.is_dir() if isinstance(place, Path) else "/" not in place):
        raise ModelError(f"{place}: GGUF files and quantisation tags need the llama.cpp backend. Leave backend out.")
    if isinstance(place, Path):
        _require_safetensors(str(place), _listing(place))
        return place
    from unspool.hub import remote

    kept = ModelFolder(place)
    if not code and (found := _checkpoint_at_hand(place, kept)):
        return found
    with kept.locked():
        try:
            listing = remote.list_files(place)
        except ModelError:
            if found := _checkpoint_at_hand(place, kept, is_offline=True):
                return found
            raise
        _download(listing, _checkpoint_files(listing, code=code), kept, "BF16", "encode", None)
        return kept.downloads


def _listing(folder: Path) -> list[str]:
    try:
        return sorted(path.name for path in folder.iterdir() if path.is_file())
    except OSError as error:
        raise ModelError(f"Cannot read {folder}: {error.strerror}. Check the path.") from None


def _local(folder: Path, tag: str | None) -> StoredModel | None:
    listing = _listing(folder)
    if chosen := _ready_made(str(folder), listing, tag):
        return _stored(str(folder), tag or "", folder, chosen, listing)
    _require_safetensors(str(folder), listing)
    return _folder_of(folder).find(tag or _DEFAULT_TAG)


def _stored(name: str, tag: str, folder: Path, chosen: str, listing: Iterable[str]) -> StoredModel:
    projector = gguf_names.choose_projector(listing)
    return StoredModel(name, tag, folder / chosen, folder / projector if projector else None)


def _folder_of(place: Path | str) -> ModelFolder:
    """A local checkpoint gets a new one whenever its files change."""
    if isinstance(place, str):
        return ModelFolder(place)
    sources = [place / file for file in _listing(place) if file.endswith((".safetensors", *_SIDE_FILES))]
    sources += sorted(place.glob(f"*{_POOLING}"))
    state = [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in sources]
    return ModelFolder(f"local-{hashlib.sha256(repr(state).encode()).hexdigest()[:16]}")


def _ggufs(folder: Path) -> list[str]:
    """Those that are whole, with all their parts."""
    found = {path.relative_to(folder).as_posix() for path in folder.rglob("*.gguf") if path.is_file()}
    return sorted(file for file in found if found.issuperset(gguf_names.parts_of(file)))


def _downloaded(repo: str, tag: str | None, folders: list[Path]) -> StoredModel | None:
    """A repository's files may have been downloaded at several commits, each into its own folder."""
    places = {file: folder for folder in reversed(folders) for file in _ggufs(folder)}
    if (chosen := gguf_names.choose_gguf(places, tag)) is None:
        return None
    projector = gguf_names.choose_projector(places)
    label = tag or Path(chosen).stem
    return StoredModel(repo, label, places[chosen] / chosen, places[projector] / projector if projector else None)


def _ready_made(name: str, listing: list[str], tag: str | None) -> str | None:
    chosen = gguf_names.choose_gguf(listing, tag)
    if chosen is None and (gguf_names.is_file_name(tag) or (gguf_names.gguf_models(listing) and not _weights(listing))):
        raise ModelError(
            f"{name} has no {tag} file. It has: {', '.join(gguf_names.gguf_models(listing)) or 'no GGUF file'}."
        )
    return chosen


def _fetch(repo: str, tag: str | None, kept: ModelFolder, purpose: Purpose, watch: Watch | None) -> StoredModel:
    from unspool.hub import convert, remote

    def checkpoint(*, is_offline: bool) -> Path | None:
        folder = None if gguf_names.is_file_name(tag) else _checkpoint_at_hand(repo, kept, is_offline=is_offline)
        return folder if folder and (purpose == "generate" or _has_pooling(folder)) else None

    def converted(folder: Path) -> StoredModel:
        if watch:
            watch(Progress(f"Converting {repo} to {tag or _DEFAULT_TAG}"))
        return kept.record(tag or UNTAGGED, _converted(repo, folder, tag, kept, purpose))

    if folder := checkpoint(is_offline=False):
        return converted(folder)
    try:
        listing = remote.list_files(repo)
    except ModelError as error:
        if stored := _downloaded(repo, tag, [kept.downloads]):
            return stored
        if folder := checkpoint(is_offline=True):
            return converted(folder)
        here = {file for folder in (kept.downloads, *remote.cached_snapshots(repo)) for file in _ggufs(folder)}
        if not here:
            raise
        raise ModelError(f"{error} Of its files, only these are here: {', '.join(sorted(here))}.") from None
    wanted = _wanted(listing, tag)
    if wanted[0].endswith(".gguf"):
        _download(listing, wanted, kept, tag, purpose, watch)
        stored = _stored(repo, tag or Path(wanted[0]).stem, kept.downloads, wanted[0], wanted)
        return kept.record(tag or UNTAGGED, stored)
    remote.download(listing, ["config.json"], kept.downloads, lambda _: None)
    convert.check(kept.downloads, repo, tag or _DEFAULT_TAG, purpose)  # before the weights, which may be huge
    _download(listing, wanted, kept, tag, purpose, watch)
    return converted(kept.downloads)


def _wanted(listing: "Listing", tag: str | None) -> list[str]:
    """A GGUF model's parts and its projector, or else a checkpoint's files."""
    if chosen := _ready_made(listing.repo, list(listing.sizes), tag):
        return [*gguf_names.parts_of(chosen), *filter(None, [gguf_names.choose_projector(listing.sizes)])]
    return _checkpoint_files(listing)


def _forecast(listing: "Listing", wanted: list[str], tag: str | None) -> choosing.Forecast:
    size = listing.size(_weights(wanted) or wanted)
    bits = gguf_names.bits_of(tag or _DEFAULT_TAG) + 0.5  # with the scales of its blocks
    weights = int((listing.num_parameters or size / 2) * bits / 8) if _weights(wanted) else size
    return choosing.forecast(size, choosing.active_share(listing.repo), weights)


def _download(
    listing: "Listing", wanted: list[str], kept: ModelFolder, tag: str | None, purpose: Purpose, watch: Watch | None
) -> None:
    """First say what to expect, and check that the disk has room."""
    from unspool.hub import remote

    forecast = None if purpose == "encode" else _forecast(listing, wanted, tag)
    size = forecast.size if forecast else listing.size(_weights(wanted) or wanted)
    text = f"{listing.repo}: {forecast or f'{choosing.in_words(size)} to download.'}"
    if watch:
        watch(Progress(text, 0, size))
    elif sys.stderr:
        print(text, file=sys.stderr, flush=True)
    if size - kept.size() > (free := shutil.disk_usage(kept.folder.parent).free):
        raise StorageError(
            f"{listing.repo} takes {choosing.in_words(size)}, and {kept.folder.parent} has {choosing.in_words(free)} "
            "free. Free some space or choose another place (UNSPOOL_HOME moves all that Unspool stores)."
        )
    count = (lambda done: watch(Progress(text, min(done, size), size))) if watch else None
    remote.download(listing, wanted, kept.downloads, count)
    if _weights(wanted):
        files.write_text(kept.downloads / _WHOLE, "")


def _converted(name: str, folder: Path, tag: str | None, kept: ModelFolder, purpose: Purpose) -> StoredModel:
    from unspool.hub import convert

    tag = tag or _DEFAULT_TAG
    if stored := kept.find(tag):
        return stored
    target = kept.folder / f"{tag}.gguf"
    return kept.record(tag, StoredModel(name, tag, target, convert.convert(folder, name, tag, target, purpose)))


def _has_pooling(folder: Path) -> bool:
    """An embedder that was fetched for transformers lacks its pooling, and would be converted with the wrong one."""
    config = read_settings(folder / "config.json")
    is_embedder = is_encoder(config) and "Classification" not in str(config.get("architectures"))
    known_to_have_none = (folder / _WHOLE).exists() and not (folder / "modules.json").exists()
    return not is_embedder or known_to_have_none or any(folder.glob(f"*{_POOLING}"))


def _weights(listing: Iterable[str]) -> list[str]:
    """Some repositories hold their weights twice; the files that transformers reads start with "model"."""
    return [file for file in listing if file.startswith("model") and file.endswith(".safetensors") and "/" not in file]


def _require_safetensors(name: str, listing: list[str]) -> None:
    if not _weights(listing) and any(file.endswith((".bin", ".pt", ".pth", ".ckpt")) for file in listing):
        raise ModelError(
            f"{name} has only pickled weights, which can run code when read, so Unspool never opens them. "
            "Choose a repository with safetensors or GGUF files."
        )
    if not _weights(listing) or "config.json" not in listing:
        raise ModelError(f"{name} holds no model: it needs a GGUF file, or config.json and model.safetensors.")


def _checkpoint_files(listing: "Listing", *, code: bool = False) -> list[str]:
    _require_safetensors(listing.repo, every := list(listing.sizes))
    endings = (*_SIDE_FILES, ".py") if code else _SIDE_FILES
    side_files = [file for file in every if "/" not in file and file.endswith(endings)]
    side_files += [file for file in every if file.count("/") == 1 and file.endswith(_POOLING)]
    return [*side_files, *_weights(every)]


def _checkpoint_at_hand(repo: str, kept: ModelFolder, *, is_offline: bool = False) -> Path | None:
    """While the hub can be asked what else there is, a cached one must have the usual tokenizer files."""
    from unspool.hub import remote

    if (kept.downloads / _WHOLE).exists():
        return kept.downloads
    for folder in remote.cached_snapshots(repo):
        try:
            shards = set(json.loads((folder / "model.safetensors.index.json").read_bytes())["weight_map"].values())
        except (OSError, ValueError, KeyError):
            shards = {"model.safetensors"}
        needed = [*shards, "config.json", *(() if is_offline else ("tokenizer.json", "tokenizer_config.json"))]
        if all((folder / file).exists() for file in needed) and any((folder / one).exists() for one in _VOCABULARIES):
            return folder
    return None
