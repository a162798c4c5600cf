"""`isorun report`."""

import contextlib
import os
import time
from pathlib import Path
from urllib.parse import quote

import click

from isorun.model.errors import UsageError
from isorun.store import lock
from isorun.store.results import Results
from isorun.ui.commands import lookup
from isorun.ui.commands.common import sources_argument
from isorun.ui.text import printable

_SHORTEST_PAUSE = 2.0
_PAUSE_PER_SECOND_OF_WORK = 5  # --follow pauses this many times as long as an update took, to leave the CPU to the runs


@click.command()
@sources_argument
@click.option("--out", type=click.Path(path_type=Path), help="Default: report.html in the first output folder.")
@click.option("--follow", "-f", is_flag=True, help="Keep the page current until the sweep ends.")
def report(sources: tuple[str, ...], out: Path | None, follow: bool) -> None:
    """Write the results as one HTML page that needs no network."""
    found = lookup.open_several(sources, ())
    path = out or next(iter(found.values())).output / "report.html"
    if path.suffix not in (".html", ".htm") and os.path.isfile(path):
        raise UsageError(f"--out: {path} would be overwritten; name a file that ends in .html")
    if not out and os.path.isfile(path) and b"<title>isorun</title>" not in path.read_bytes():
        raise UsageError(f"{path} is not isorun's, and would be overwritten; name another file with --out")
    is_live = follow and any(results.live for results in found.values())
    began = time.monotonic()
    _write_page(path, found, is_live=is_live, has_readers=is_live)
    click.echo(printable(str(path)))
    while is_live:
        try:
            _sleep_while_running(found, max(_SHORTEST_PAUSE, _PAUSE_PER_SECOND_OF_WORK * (time.monotonic() - began)))
        except KeyboardInterrupt:
            _write_page(path, found, is_live=False, has_readers=True)
            raise
        began = time.monotonic()
        is_live = any(lock.live_holder(results.output) for results in found.values())
        with contextlib.suppress(UsageError):  # keep the last results if a sweep file is invalid, as during an edit
            found = lookup.open_several(sources, ())
        _write_page(path, found, is_live=is_live, has_readers=True)


def _sleep_while_running(found: dict[str, Results], seconds: float) -> None:
    until = time.monotonic() + seconds
    while time.monotonic() < until and any(lock.live_holder(results.output) for results in found.values()):
        time.sleep(0.25)


def _write_page(path: Path, found: dict[str, Results], *, is_live: bool, has_readers: bool) -> None:
    """Writes the HTML report to `path`.

    `is_live` makes the page keep loading updates, for `--follow`. `has_readers` means that a browser may have the page
    open: the script with the updates is then written beside it, and both files are replaced atomically.
    """
    from isorun.ui.report import page

    updates = path.with_name(f"{path.name}.updates.js")
    data = page.page_data(found, quote(os.fsencode(updates.name)) if is_live else None)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if has_readers:
            _replace_file(updates, page.render_update(data))
            _replace_file(path, page.render(data, is_live=is_live))
        else:
            path.write_text(page.render(data), encoding="utf-8")
    except OSError as error:
        raise UsageError(f"{path} cannot be written: {error.strerror}; name a file with --out") from None


def _replace_file(path: Path, text: str) -> None:
    partial = path.with_name(f".{path.name}.partial")
    partial.write_text(text, encoding="utf-8")
    partial.replace(path)
