"""`isorun find-batch`: runs a sweep of batch-size probes only, with a temporary output folder."""

import signal
import tempfile
from pathlib import Path

from msgspec import structs

from isorun.backends.local import LocalBackend
from isorun.engine.driver import Reporter, open_driver
from isorun.model.errors import UsageError
from isorun.model.plan import FindMode, Run, Sweep
from isorun.policy.endings.deadline import Deadline
from isorun.sources.batch_searches import BatchSearch, BatchSearchSource


def find_batches(
    sweep: Sweep, runs: list[Run], mode: FindMode | None, reporter: Reporter
) -> tuple[list[BatchSearch], int | None]:
    """Finds the largest batch sizes that fit, by probing these runs on this machine.

    Returns the batch-size searches that ended, and the signal that stopped the rest, if any.
    """
    first = runs[0].experiment
    runs = [run for run in runs if run.experiment.batch]
    if not runs:
        place = first.places.get("entry") or first.places["command"]
        raise UsageError(f"{place}: say which param is the batch size, with `batch: {{param: batch_size}}`")
    searches = []
    with (
        tempfile.TemporaryDirectory(prefix="isorun-", ignore_cleanup_errors=True) as scratch,
        open_driver(structs.replace(sweep, output=Path(scratch)), Deadline(), reporter) as driver,
    ):
        if driver.connect(LocalBackend(driver.state.sweep)):
            driver.run(source := BatchSearchSource(runs, mode, driver.state))
            searches = [search for search in source.searches.values() if search.result]
    if (shutdown := driver.state.shutdown).error:
        raise shutdown.error
    return searches, shutdown.signal or (signal.SIGUSR1 if shutdown.was_asked else None)
