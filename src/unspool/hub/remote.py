"""Downloads from the Hugging Face hub, with its errors turned into ours."""

import errno
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants, errors

from unspool._utils import files
from unspool.errors import ModelError

_TIMEOUT = 30  # seconds, for the list of files
_DISK_TROUBLE = (errno.ENOSPC, errno.EROFS, errno.EACCES, errno.EDQUOT, errno.EFBIG)


def _in_words(repo: str, error: BaseException) -> str:
    if isinstance(error, errors.LocalEntryNotFoundError):  # how the client wraps most failures of a download
        error = error.__cause__ or error
    if isinstance(error, errors.GatedRepoError):
        return f"{repo} is gated. Accept its terms on its hub page, then log in with `hf auth login` or set HF_TOKEN."
    if not isinstance(error, errors.HfHubHTTPError):
        reason = "HF_HUB_OFFLINE is set" if constants.HF_HUB_OFFLINE else str(error) or type(error).__name__
        return (
            f"{repo} is not on this machine, and the hub cannot be reached ({reason}). Check the network "
            "connection and try again, or pass a local file or folder."
        )
    status = error.response.status_code
    if status in (401, 403, 404):
        return (
            f"There is no folder {repo}, and the hub has no such model or does not let you have it (HTTP "
            f"{status}). Check the name; for a private or gated model, log in with `hf auth login` or set HF_TOKEN."
        )
    trouble = {402: "says that your download allowance is used up", 429: "is limiting your requests"}
    return f"The hub {trouble.get(status, 'has a problem')} (HTTP {status}), so {repo} cannot be fetched. Try later."


@contextmanager
def _explained(repo: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the client lets its HTTP library's own errors through
        if isinstance(error, OSError) and error.errno in _DISK_TROUBLE:
            raise
        raise ModelError(_in_words(repo, error)) from error


def list_files(repo: str) -> tuple[list[str], str | None]:
    """A repository's files, and the commit that they belong to. `repo` may end in "@revision"."""
    name, _, revision = repo.partition("@")
    with _explained(repo):
        info = huggingface_hub.model_info(name, revision=revision or None, timeout=_TIMEOUT)
    return [sibling.rfilename for sibling in info.siblings or ()], info.sha


def download(repo: str, revision: str | None, names: Iterable[str], folder: Path) -> None:
    """Each file appears whole or not at all."""
    with files.writing(folder), _explained(repo):
        for name in names:
            huggingface_hub.hf_hub_download(repo.partition("@")[0], name, revision=revision, local_dir=folder)


def shared_snapshot(repo: str) -> Path | None:
    """The folder that other Hugging Face tools have downloaded, if any. It may be incomplete."""
    name, _, revision = repo.partition("@")
    config = huggingface_hub.try_to_load_from_cache(name, "config.json", revision=revision or None)
    return Path(config).parent if isinstance(config, str) else None
