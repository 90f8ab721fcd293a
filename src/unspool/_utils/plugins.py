"""Run a user's own Python file, named on the command line, so that its stages and metrics can be used."""

import sys
import traceback
from pathlib import Path
from types import ModuleType

from unspool._utils import files
from unspool.errors import InputError

_PREFIX = "unspool_plugin_"


def loaded() -> list[ModuleType]:
    return [module for name, module in list(sys.modules.items()) if name.startswith(_PREFIX)]


def run(path: files.StrPath) -> ModuleType:
    """Each file runs once."""
    location = str(files.located(path))
    name = f"{_PREFIX}{Path(location).stem}"
    if name in sys.modules and sys.modules[name].__file__ == location:
        return sys.modules[name]
    source = files.read_text(path)
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = location
    try:
        exec(compile(source, location, "exec"), vars(module))
    except Exception as error:
        del sys.modules[name]
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == location]
        where = f", line {lines[-1]}" if lines else ""
        raise InputError(f"{path}{where}: {type(error).__name__}: {error}") from error
    return module
