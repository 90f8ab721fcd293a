"""Types for keyword options. Written by `python -m tests.reference` from their declarations: edit those."""

from typing import Literal

from unspool._utils.files import StrPath
from unspool.frontend.keywords import LoadOptions


class TuneOptions(LoadOptions, total=False):
    """The keywords of `tune`."""

    search: Literal["bayes", "genetic", "random"] | None
    """How settings are chosen."""
    trials: int | None
    """Trials in all, counting those of earlier runs."""
    time_budget: float | None
    """Seconds after which no more trials start."""
    samples: int | None
    """Outputs for each case in a trial. Default: 2 where diversity counts, else 1."""
    min_diversity: float | None
    """The floor on diversity between samples; 0 lifts it."""
    held_out: float | None
    """The share of the cases that only the final check sees."""
    check_seeds: int | None
    """Fresh seeds for each case in the final check. Default: 4 to 16."""
    together: int | None
    """Trials that are tried at once, and share what they have in common."""
    language: str | None
    """The cases' language, such as en or ru. Default: detected."""
    scorer: StrPath | None
    """BERTScore's encoder: a hub name or a folder. Default: by language."""
    scorer_layer: int | None
    """The encoder's layer to use. Default: its best, where known."""
    idf: bool | None
    """Weigh BERTScore's tokens by how few references have them."""
    judge: StrPath | None
    """The model that rates fluency. Default: the one being tuned."""
    storage: str | None
    """A PostgreSQL URL to keep the study at. Default: SQLite in the folder."""
    ray: str | None
    """A Ray cluster's address, to spread the trials over."""
    endpoint: str | None
    """The URL of an OpenAI-compatible server to tune, in place of a local model."""
    timeout: float | None
    """Seconds that the endpoint gets for one reply."""
