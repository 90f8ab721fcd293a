"""`unspool preset`."""

import argparse

from unspool.cli import flags
from unspool.sampling import Sampler
from unspool.sampling.presets import formats, toml


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file",
        help="A preset of Unspool, SillyTavern, KoboldCpp or NovelAI, a generation_config.json, a Modelfile, "
        "or llama.cpp flags in a file.",
    )
    parser.add_argument("--to", choices=["unspool", *formats.WRITERS], default="unspool", help="The form to print.")
    flags.add_plugin(parser)


def run(arguments: argparse.Namespace) -> None:
    sampler = Sampler.load(arguments.file)
    print(toml.dumps(sampler) if arguments.to == "unspool" else sampler.export(arguments.to), end="")
