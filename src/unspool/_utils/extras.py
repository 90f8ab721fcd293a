"""One line for a missing extra, in place of an import error."""

from importlib.util import find_spec

from unspool.errors import UnspoolError

_MODULES = {
    "transformers": ("torch", "transformers"),
    "server": ("fastapi", "uvicorn", "prometheus_client"),
    "tune": ("optuna", "matplotlib", "sacrebleu", "wordfreq", "requests", "torch", "transformers"),
    "postgres": ("psycopg",),
    "ray": ("ray",),
    "ray_serve": ("ray", "aiohttp", "grpc"),
}


def require(extra: str, purpose: str) -> None:
    """After an underscore, `extra` may name the part of it that is needed."""
    if not all(map(find_spec, _MODULES[extra])):
        extra = extra.partition("_")[0]
        raise UnspoolError(f"{purpose} needs the {extra} extra. In Unspool's folder, run: pip install '.[{extra}]'")
