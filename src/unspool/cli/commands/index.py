"""`unspool index`."""

import argparse

from unspool.cli import terminal
from unspool.errors import OptionError, UnspoolError
from unspool.retrieval.collection import Collection, Update, collection_names
from unspool.retrieval.embedders import DEFAULT

_EXAMPLES = """\
unspool index                         list the collections
unspool index notes ~/notes           make one, or add a folder to it
unspool index notes                   update it: follow edits, new files and deletions
unspool index notes --search "code"   show the best passages
unspool index notes ~/notes --remove  take a folder out; without a path, delete the collection
unspool chat --collection notes       ask it"""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage, parser.epilog = "%(prog)s [NAME] [PATH ...] [options]", _EXAMPLES
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("name", nargs="?", metavar="NAME", help="A collection's name, or the path of its file.")
    parser.add_argument("paths", nargs="*", metavar="PATH", help="Files and folders to add.")
    action = parser.add_mutually_exclusive_group()
    action.add_argument("--list", action="store_true", help="List the collections, or the files of one.")
    action.add_argument("--search", metavar="QUERY", help="Show the passages that match best.")
    action.add_argument("--remove", action="store_true", help="Take the paths out, or delete the whole collection.")
    parser.add_argument("--limit", type=int, default=5, metavar="N", help="Passages for --search. Default: 5.")
    parser.add_argument("--reranker", metavar="NAME", help="A model that reorders what --search finds.")
    parser.add_argument(
        "--embedder",
        default=DEFAULT,
        metavar="NAME",
        help='A model, "multilingual", or "none" for words alone. Default: the one that the collection remembers; '
        "for a new one, UNSPOOL_EMBEDDER or all-MiniLM-L6-v2.",
    )


def run(arguments: argparse.Namespace) -> None:
    if arguments.name is None:
        if arguments.remove or arguments.search is not None:
            raise OptionError("Name the collection, like: unspool index notes --search QUERY")
        return _list()
    if arguments.paths and (arguments.list or arguments.search is not None):
        raise OptionError("Paths are for adding or --remove. Put a query of several words in quotes.")
    collection = Collection.typed(arguments.name, embedder=arguments.embedder)
    if arguments.search is not None:
        found = collection.checked().search(arguments.search, limit=arguments.limit, reranker=arguments.reranker)
        for number, source in enumerate(found, 1):
            terminal.show(f"[{number}] {source.file}, {source.place}\n{source.text}\n")
        if not found:
            terminal.note("Nothing matches.")
    elif arguments.list:
        for file in collection.checked().files:
            terminal.show(file)
    elif arguments.remove and not arguments.paths:
        collection.delete()
        terminal.show(f"Deleted the collection {collection.name}. The files that it was made from stay.")
    elif arguments.remove:
        _report(collection, collection.remove(*arguments.paths))
    elif arguments.paths:
        _report(collection, collection.add(arguments.paths, progress=True))
    else:
        _report(collection, collection.update(progress=True))
    return None


def _report(collection: Collection, update: Update) -> None:
    counts = f"{update.read:,} new or changed, {update.unchanged:,} unchanged, {update.removed:,} removed"
    terminal.show(f"{collection.name} holds {_files(collection)} ({counts}).")
    if update.skipped:
        terminal.show("\n  ".join(["Skipped:", *update.skipped]))


def _list() -> None:
    if not (names := collection_names()):
        terminal.note("There is no collection yet. Make one with: unspool index NAME FOLDER")
    for name in names:
        try:
            one = Collection(name)
            stale = f", {count:,} changed" if (count := one.num_changes()) else ""
            about = f"{_files(one)}{stale}, {one.path.stat().st_size / 2**20:,.1f} MiB, {one.embedder or 'words alone'}"
            terminal.show(f"{name}: {about}; from {', '.join(map(str, one.roots)) or 'nowhere'}")
        except UnspoolError as error:
            terminal.show(f"{name}: {error}")


def _files(collection: Collection) -> str:
    return f"{(count := len(collection.files)):,} file{'s' * (count != 1)}"
