"""`isorun logs`: prints a run's log, and can follow it through later attempts until the run ends."""

import sys
import time
from collections.abc import Callable
from typing import BinaryIO

import click

from isorun.model.errors import UsageError
from isorun.store import lock
from isorun.store.journal import JournalReader
from isorun.store.records import Record
from isorun.store.results import Results
from isorun.ui.commands import lookup
from isorun.ui.commands.common import run_argument, target_argument

_POLL_SECONDS = 0.1
_LOOK_SECONDS = 1.0


@click.command()
@target_argument
@run_argument()
@click.option("--follow", "-f", is_flag=True, help="Keep printing until the run ends.")
@click.option("--attempt", type=click.IntRange(1), metavar="N", help="Which attempt. Default: the last.")
def logs(target: str, run: str, follow: bool, attempt: int | None) -> None:
    """Print the log of RUN: a name, or the start of an id."""
    found = lookup.open_results(target)
    chosen = lookup.find_run(found, run)

    journal = JournalReader(found.output)

    def look() -> tuple[Record, bool]:
        # Check the lock before reading the journal. In the other order, the sweep could record the run's end and exit
        # in between, and that end would be missed.
        is_live = bool(lock.live_holder(found.output))
        now = Results(found.output, history=journal.update())
        return now.record(now.sweep_history.runs.get(chosen.plan.id, chosen)), is_live or now.live

    if follow:
        follow_log(look, attempt, sys.stdout.buffer)
    else:
        print_log(found.record(chosen), attempt, sys.stdout.buffer)


def print_log(record: Record, attempt: int | None, out: BinaryIO) -> None:
    """Prints the log of one attempt of a run. `attempt` counts from 1, and None means the last."""
    count = len(record.attempts)
    if not count:
        raise UsageError(f"run {record.id[:8]} has not started, so it has no log; --follow waits for one")
    if attempt and attempt > count:
        raise UsageError(f"--attempt {attempt}: the last attempt of run {record.id[:8]} is {count}")
    path = record.attempts[(attempt or count) - 1].log
    if _copy(path, 0, out) is None and record.status != "running":
        raise UsageError(f"the log {path} is gone")
    if count > 1 and not attempt:
        click.echo(f"(attempt {count} of {count}; --attempt shows an earlier one)", err=True)


def follow_log(look: Callable[[], tuple[Record, bool]], attempt: int | None, out: BinaryIO) -> None:
    """Prints a run's log as it grows, through later attempts, until the run or its sweep ends.

    `look` returns the run's current record, and whether its sweep is still running.
    """
    record, sweeping = look()
    at = attempt or max(1, len(record.attempts))
    offset = 0
    looked = time.monotonic()
    while True:
        if at <= len(record.attempts):
            offset = _copy(record.attempts[at - 1].log, offset, out) or offset
        if at < len(record.attempts):
            at = at + 1
            offset = 0
            click.echo(f"--- attempt {at}: {record.attempts[at - 1].reason} ---", err=True)
            continue
        if not sweeping or (record.status not in ("running", "pending", "interrupted")):
            break
        time.sleep(_POLL_SECONDS)
        if time.monotonic() > looked + _LOOK_SECONDS:
            (record, sweeping), looked = look(), time.monotonic()
    if not record.attempts:
        raise UsageError(f"run {record.id[:8]} has not started, and no sweep is running")


def _copy(path: str, offset: int, out: BinaryIO) -> int | None:
    """Copies a log to `out`, from byte `offset` on.

    Returns the offset of the file's end, or None if the file cannot be opened.
    """
    try:
        file = open(path, "rb")  # noqa: SIM115
    except OSError:
        return None
    with file:
        file.seek(offset)
        while data := file.read(1 << 20):
            out.write(data)
        out.flush()
        return file.tell()
