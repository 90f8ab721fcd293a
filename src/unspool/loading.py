"""`unspool.load`: from a name and options to a model."""

import os
from typing import Any

from unspool import files
from unspool import options as request_options
from unspool.backends.base import Backend
from unspool.backends.settings import Settings
from unspool.errors import OptionError
from unspool.hub import names, resolve
from unspool.model import Model
from unspool.params import params_of
from unspool.text import jinja


def load(source: Any = None, **options: Any) -> Model:
    """Load a GGUF file, a Hugging Face folder, or a hub name such as "owner/name" or "owner/name:Q4_K_M".

    Without a `source`, load `UNSPOOL_MODEL` or the default model. `options` size the model (`context`,
    `batch_size`, `threads`, `gpu_layers`, ...); any option of `generate` among them becomes a default.
    """
    given = request_options.canonical(options)
    if given.get("context") == 0:  # llama.cpp's way to ask for the model's own
        del given["context"]
    settings = Settings(**{name: given.pop(name) for name in params_of(Settings) if name in given})
    defaults = request_options.checked(given)
    request_options.resolve({}, defaults)
    template = _template(settings.template)
    return Model(_open(source, settings), defaults, template)


def _open(source: Any, settings: Settings) -> Backend:
    found = resolve.gguf_for(names.parse(source))
    from unspool.backends.llamacpp.opening import open_gguf

    return open_gguf(found.path, settings)


def _template(given: str | None) -> str | None:
    if given is None:
        return None
    if "{{" not in given and "{%" not in given:
        if not os.path.exists(os.path.expanduser(given)):
            raise OptionError(f"template is neither Jinja nor a file: {given!r:.80}. Check the path.")
        given = files.read_text(given)
    jinja.compile_template(given)
    return given
