"""`unspool create`."""

import argparse
from pathlib import Path

from unspool.api import setups
from unspool.backends.llamacpp.header import read_header
from unspool.cli import terminal
from unspool.config.settings import Settings
from unspool.errors import InputError
from unspool.hub import names, resolve
from unspool.hub.setups import checked_name, known_as


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="It then works wherever a model can be named.")
    parser.add_argument(
        "-f",
        "--file",
        default="Modelfile",
        help="A Modelfile, as Ollama has them, or a set-up's TOML file. Default: Modelfile.",
    )


def run(arguments: argparse.Namespace) -> None:
    name, setup = checked_name(arguments.name), setups.read(arguments.file)
    settings = Settings(**setups.Profile.of(name, setup, {}).settings)  # checked before a download
    found = resolve.gguf_for(names.parse(setup.model), "any")
    for path in (found.path, settings.lora, settings.mmproj):
        if path:
            _require_gguf(path)
    verb = "Replaced" if known_as(name) else "Created"
    terminal.note(f"{verb} {name}, in {setups.create(name, setup)}. Try it with: unspool run {name}")


def _require_gguf(path: Path) -> None:
    if path.is_dir():
        raise InputError(f"{path} is a folder. An adapter or a projector must be one GGUF file: convert it first.")
    read_header(path)
