"""The `isorun` command. Data goes to stdout; progress and errors go to stderr."""

import contextlib
import errno
import io
import os
import signal
import sys
from typing import Any, NoReturn

import click

from isorun.model.errors import FatalError, SweepError, describe_os_error
from isorun.ui.commands import (
    clean,
    compare,
    debug,
    doctor,
    export,
    init,
    logs,
    plan,
    report,
    results,
    run,
    show,
    status,
    stop,
    sweep,
)
from isorun.ui.commands.common import print_message

_TASKS = {
    "Start from a command": [run.run],
    "Write a sweep": [init.init, init.import_, plan.plan, init.schema],
    "Run it": [sweep.sweep, status.status, run.wait, stop.stop],
    "Read the results": [results.results, compare.compare, report.report],
    "Look into one run": [show.show, logs.logs, debug.debug, export.export],
    "Look after the machine": [doctor.doctor, sweep.find_batch, clean.clean],
}


class _Commands(click.Group):
    """The `isorun` command group, which lists its commands by task and turns errors into exit codes."""

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for task, commands in _TASKS.items():
            with formatter.section(task):
                formatter.write_dl([(f"{command.name:<10}", command.get_short_help_str(200)) for command in commands])

    def main(self, *args: Any, **options: Any) -> NoReturn:
        _open_closed_streams()
        if isinstance(sys.stdout, io.TextIOWrapper):
            # Under cron, the locale can be unable to encode a run's name.
            sys.stdout.reconfigure(errors="backslashreplace")
        try:
            super().main(*args, **options)
        except SystemExit as leaving:
            _exit(leaving.code)
        except SweepError as error:
            _exit(error.exit_code, str(error))
        except OSError as error:
            is_output = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EBADF) and not error.filename
            _exit(
                FatalError.exit_code, ("the output cannot be written: " if is_output else "") + describe_os_error(error)
            )
        _exit(0)

    def invoke(self, ctx: click.Context) -> None:
        try:
            super().invoke(ctx)
            sys.stdout.flush()  # flush now, so that output which cannot be written gives an error
        except KeyboardInterrupt:
            sys.exit(128 + signal.SIGINT)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="isorun")
def main() -> None:
    """Run each training in a fresh process pinned to a GPU, and prove that the memory came back."""


for commands in _TASKS.values():
    for command in commands:
        main.add_command(command)


def _open_closed_streams() -> None:
    """Opens /dev/null for any closed standard stream.

    If stdout is closed, as by `isorun ... >&-`, the next file opened gets its descriptor, and output could end up in
    the journal.
    """
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            os.set_inheritable(fd := os.open(os.devnull, os.O_RDWR), True)
            setattr(sys, name, os.fdopen(fd, mode))


def _exit(code: Any, message: str = "") -> NoReturn:
    """Prints the message, if any, and exits with this code even if the output streams are closed."""
    if message:
        with contextlib.suppress(OSError):
            print_message(*message.split("\n"))
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            # The stream is broken. Point it at /dev/null, or Python would flush again at exit and change the exit code
            # to 120.
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    sys.exit(code)
