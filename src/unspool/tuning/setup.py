"""What `tune` and `compare` share: their common options, and the way from their keywords to an `EvalConfig`."""

import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock, Timeout

from unspool._utils import files
from unspool._utils.strings import checked_text
from unspool.api.model import Model
from unspool.config.params import Checked, param, params_of, path_param
from unspool.config.settings import Settings
from unspool.errors import InputError, OptionError, UnspoolWarning
from unspool.frontend.request import options as request_options
from unspool.sampling import Sampler
from unspool.sampling.stage import stage_options
from unspool.tuning.cases import Case
from unspool.tuning.evaluation.endpoint import endpoint_key
from unspool.tuning.evaluation.generators import EvalConfig
from unspool.tuning.metrics.scorer import Metric, checked_scoring

USUAL_LENGTH = 128  # tokens, unless max_tokens is given
_SCORING = ("scorer", "scorer_layer", "idf", "judge", "embedder", "rubric")


@dataclass(frozen=True)
class RunOptions(Checked):
    """The options that `tune` and `compare` share. Here `scorer` is an encoder, since neither takes `best_of`."""

    language: str | None = param(None, "The cases' language, such as en or ru. Default: detected.", kind=str)
    scorer: str | None = path_param("BERTScore's encoder: a hub name or a folder. Default: by language.")
    scorer_layer: int | None = param(
        None, "The encoder's layer to use. Default: its best, where known.", kind=int, low=1
    )
    embedder: str | None = path_param(
        'Measure meaning with this embedder, or "default", and not with BERTScore. That needs no torch.'
    )
    rubric: str | None = param(None, "What the judge is asked of a reply, where its case has no rubric.", kind=str)
    enforce_schema: bool = param(True, "Hold a reply to its case's schema. Without it, the schema only scores.")
    idf: bool = param(False, "Weigh BERTScore's tokens by how few references have them.")
    judge: str | None = path_param("The model that rates fluency and rubrics. Default: the first.")
    ray: str | None = param(None, "A Ray cluster's address, to spread the work over.", kind=str)
    endpoint: str | None = param(None, "The URL of an OpenAI-compatible server, in place of a local model.", kind=str)
    timeout: float = param(120.0, "Seconds that the endpoint gets for one reply.", low=0.001)


Own = TypeVar("Own", bound=RunOptions)


def split_keywords(kind: type[Own], given: Mapping[str, Any]) -> tuple[Own, dict[str, Any], dict[str, Any], int]:
    """The run's own options, those of `load`, those of `generate`, and the seed."""
    for name in params_of(kind).keys() & stage_options().keys():
        raise OptionError(f"A stage declares the option {name}, which is one of the tuner's own. Rename it.")
    left = request_options.canonical(given)
    own = kind(**{name: left.pop(name) for name in params_of(kind) if name in left})
    settings = {name: left.pop(name) for name in params_of(Settings) if name in left}
    Settings(**settings)
    if own.endpoint and (unused := settings.keys() - {"context", "threads"}):
        message = f"An endpoint loads its own model, so these have no effect: {', '.join(sorted(unused))}."
        warnings.warn(message, UnspoolWarning, stacklevel=3)
    options = {"max_tokens": USUAL_LENGTH, **request_options.checked(left)}
    if any(options.get(name, 1) > 1 for name in ("beams", "n", "best_of")):
        raise OptionError("The tuner draws its own samples. Leave out beams, best_of and n, and use samples.")
    if unused := options.keys() & {"logprobs", "vote"}:
        message = f"The tuner scores each output's text, so these have no effect: {', '.join(sorted(unused))}."
        warnings.warn(message, UnspoolWarning, stacklevel=3)
    return own, settings, options, max(0, options.pop("seed", 0))


def eval_config(
    cases: list[Case],
    metrics: Sequence[Metric],
    model: Any,
    own: RunOptions,
    settings: Mapping[str, Any],
    options: Mapping[str, Any],
) -> EvalConfig:
    if isinstance(model, Model) and (own.ray or own.endpoint or settings):
        raise OptionError(
            "A model that is already loaded keeps its settings, and runs only here. Pass its name instead."
        )
    scoring = checked_scoring(metrics, cases, own.language, **{name: getattr(own, name) for name in _SCORING})
    key = endpoint_key(own.endpoint) if own.endpoint else None
    return EvalConfig(cases, scoring, model, settings, options, own.endpoint, key, own.timeout, own.enforce_schema)


def listed(given: Any) -> list[Any]:
    """Metrics, models, presets or system prompts, of which one may be given alone."""
    return [given] if isinstance(given, str | os.PathLike | Model | Sampler) or callable(given) else list(given)


def checked_systems(systems: Sequence[str]) -> list[str]:
    return [checked_text(one, "A system prompt") for one in listed(systems)]


def require_unwritten(folder: Path, *names: str) -> None:
    """For a run that starts afresh, since files of these names are then someone else's."""
    if taken := [name for name in names if (folder / name).exists()]:
        raise InputError(
            f"{folder} holds {' and '.join(taken)} from something other than this run, which would write over that. "
            "Move it away, or choose another --out."
        )


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """One process at a time works in a folder."""
    lock = FileLock(folder / ".lock", timeout=0)
    with files.writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except Timeout:
            raise InputError(f"Another run is working in {folder}. Wait for it, or choose another --out.") from None
    try:
        yield
    finally:
        lock.release()
