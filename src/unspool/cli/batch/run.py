"""Run a batch: keep the engine full, and hand over each row's result in the input's order."""

import json
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import count, islice
from typing import Any

from tqdm import tqdm

from unspool._utils.tables import key_of
from unspool.api.model import Model
from unspool.cli import replies, terminal
from unspool.cli.batch.output import Output, form_of
from unspool.cli.batch.rows import Rows
from unspool.errors import InputError, ModelClosed, OptionError, UnspoolError
from unspool.frontend.reply.reply import Reply
from unspool.frontend.request.options import canonical

_IN_FLIGHT = 64  # rows
_MOST_NOTES = 10  # rows that standard error names, when a file marks them all
_LOG_INTERVAL = 30  # seconds between reports of progress that go to no terminal


@dataclass(frozen=True)
class Finished:
    """A row with its reply, or with why it has none."""

    where: str
    row: dict[str, Any]
    reply: Reply | None
    warnings: list[str]
    error: str = ""


class Columns:
    """The columns that a batch adds: the reply or a schema's fields, then details, a warning and an error."""

    def __init__(self, taken: Iterable[str], schema: Any, details: Callable[[Reply], Any] | None) -> None:
        self._is_parsed, self._details = schema is not None, details
        self._fields = list(schema.get("properties") or ()) if isinstance(schema, dict) else []
        self.names: list[str] = []
        """One whose name the input has too is numbered, as in label_2."""
        keys = set(map(key_of, taken))
        for name in [*(self._fields or ["reply"]), *["details"] * bool(details), "warning", "error"]:
            numbered = (f"{name}_{number}" if number > 1 else name for number in count(1))
            self.names.append(next(one for one in numbered if key_of(one) not in keys))
            keys.add(key_of(self.names[-1]))

    def of(self, done: Finished) -> dict[str, Any]:
        added, warnings, error = dict[str, Any](), done.warnings.copy(), done.error
        if reply := done.reply:
            try:
                value = reply.parsed if self._is_parsed else reply.text
            except InputError as problem:
                value, error = {}, f"{problem} It was: {reply.text}"
            if not self._fields and not error:
                added[self.names[0]] = [one.text for one in reply.choices] if len(reply.choices) > 1 else value
            elif not error:
                own = value if isinstance(value, dict) else {}
                added = {name: own[key] for name, key in zip(self.names, self._fields, strict=False) if key in own}
                if own is not value or len(added) < len(own):
                    warnings.append(f"the reply has more than these fields: {reply.text}")
            added |= {self.names[-3]: self._details(reply)} if self._details else {}
        marks = zip(self.names[-2:], ("; ".join(warnings), error), strict=True)
        return added | {name: text for name, text in marks if text}


def finished(
    model: Model, rows: Rows, start: Callable[[dict[str, Any]], Reply], skipped: int = 0
) -> Iterator[Finished]:
    """A row that fails has an error, and the others go on. A mistake in the command ends the batch."""

    def started() -> Iterator[tuple[str, dict[str, Any], dict[str, Any], Reply | UnspoolError]]:
        for where, row in islice(rows, skipped, None):
            try:
                yield where, row, (request := rows.request(row)), start(request)
            except UnspoolError as refusal:
                yield where, row, {}, refusal

    running = deque(islice(waiting := started(), _IN_FLIGHT))
    while running:
        where, row, request, reply = running.popleft()
        try:
            if isinstance(reply, UnspoolError):
                raise reply
            left_out = replies.left_out(reply.wait(), model.context, {**model.client.defaults, **canonical(request)})
            done = Finished(where, row, reply, left_out)
        except UnspoolError as error:
            if isinstance(error, ModelClosed) or (isinstance(error, OptionError) and rows.template):
                raise
            done = Finished(where, row, None, [], str(error))
        yield done
        running.extend(islice(waiting, 1))


def print_all(
    results: Iterator[Finished], total: int, record: Callable[[Finished], Mapping[str, Any]], error_key: str = "error"
) -> int:
    """As JSON Lines. Returns how many rows failed."""
    failed = 0
    for done in tqdm(results, total=total, unit="row", disable=None):
        with tqdm.external_write_mode():
            _note(done.where, "; ".join(done.warnings), (line := record(done)).get(error_key, ""))
            print(json.dumps(line, ensure_ascii=sys.stdout.isatty()), flush=True)
        failed += error_key in line
    return failed


def write_all(
    results: Callable[[int], Iterator[Finished]], rows: Rows, columns: Columns, output: Output, digests: dict[str, str]
) -> int:
    """Add the rows that `output` lacks, and return how many of all failed. `results` takes how many to skip."""
    form = form_of(output.name, rows.columns, columns.names, has_bom=rows.has_bom)  # Excel needs one, and writes one
    before, failed = output.resume(form, digests, iter(rows))
    if before:
        terminal.note(f"{output.name} already has {before:,} of the {len(rows):,} rows.")
    marked, pause = 0, 0.1 if sys.stderr.isatty() else _LOG_INTERVAL
    for done in tqdm(
        results(before), total=len(rows), initial=before, unit="row", mininterval=pause, maxinterval=pause
    ):
        output.write(done.row, added := columns.of(done))
        warning, error = (added.get(name, "") for name in columns.names[-2:])
        failed, marked = failed + bool(error), marked + bool(warning or error)
        if (warning or error) and marked <= _MOST_NOTES:
            with tqdm.external_write_mode():
                _note(done.where, warning, error)
    if marked > _MOST_NOTES:
        terminal.note(f"{marked - _MOST_NOTES:,} more rows have a warning or an error.")
    outcome = f"{failed:,} failed: the column {columns.names[-1]} says why" if failed else "none failed"
    terminal.note(f"{output.name} has all {len(rows):,} rows, and {outcome}.")
    return failed


def _note(where: str, warning: str, error: str) -> None:
    if error:
        terminal.error(f"{where}: {terminal.shorten(error, 500)}")
    elif warning:
        terminal.note(f"[{where}: {terminal.shorten(warning, 500)}]")
