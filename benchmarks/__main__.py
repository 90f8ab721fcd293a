import argparse
import importlib
import platform
import sys
import warnings

from benchmarks.common import Setup
from unspool import machine
from unspool.hub import names, resolve

GROUPS = ("streams", "turns", "drafts", "window", "sampling", "backends", "conversations", "tuner", "serving", "scale")

parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Print the table of docs/performance.md.")
parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"Some of {', '.join(GROUPS)}; or GROUP.FUNCTION.")
parser.add_argument("--model", help="Default: the default model.")
parser.add_argument("--threads", type=int, default=machine.cores())
parser.add_argument("--llama-server", metavar="PROGRAM", help="A natively compiled llama-server, to start as a peer.")
parser.add_argument("--peer", action="append", default=[], metavar="URL", help="A running server with the same model.")
parser.add_argument("--quick", action="store_true", help="Tiny sizes: checks that it runs, and measures nothing.")
arguments = parser.parse_args()

warnings.simplefilter("ignore")
path = resolve.gguf_for(names.parse(arguments.model)).path
setup = Setup(path, arguments.threads, arguments.llama_server, arguments.peer, arguments.quick)
print(f"{path.name}, {setup.threads} threads, {platform.machine()}", file=sys.stderr)
print("| workload | Unspool | beside | result | target |\n| --- | --- | --- | --- | --- |")
for group in arguments.groups or GROUPS:
    module, _, function = group.partition(".")
    for benchmark in importlib.import_module(f"benchmarks.{module}").ALL:
        for row in benchmark(setup) if function in ("", benchmark.__name__) else ():
            print(row, flush=True)
