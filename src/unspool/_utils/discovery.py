"""Finds the modules of a package, so that adding a file is all it takes to add a stage, a parser or a protocol."""

import pkgutil
from importlib import import_module
from types import ModuleType


def submodules(package: str) -> list[ModuleType]:
    """Import them, in alphabetical order."""
    return [import_module(f"{package}.{found.name}") for found in pkgutil.iter_modules(import_module(package).__path__)]
