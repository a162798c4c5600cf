"""`isorun debug`."""

import sys
import tempfile

import click

from isorun.backends.slurm.job import describe_host
from isorun.config.load import load
from isorun.engine.rerun import order_again
from isorun.model.errors import FatalError, UsageError
from isorun.model.plan import Experiment, Sweep
from isorun.model.units import show_count
from isorun.node.files import RunCannotStart
from isorun.node.foreground import run_in_foreground
from isorun.node.gpu.tracker import NodeGpus
from isorun.policy.placement.feasibility import gpus_of
from isorun.store.results import Results
from isorun.study import doubts
from isorun.ui.commands import lookup
from isorun.ui.commands.common import devices_option, file_argument, output_option, print_message, run_argument
from isorun.ui.run import with_overrides


@click.command()
@file_argument
@run_argument()
@devices_option
@output_option
def debug(file: str, run: str, devices: str | None, output: str | None) -> None:
    """Run RUN in the foreground, where breakpoint() works. Nothing is recorded."""
    sweep = with_overrides(load(file), devices, output=output)
    results = Results(sweep.output, sweep)
    chosen = lookup.find_run(results, run)
    planned = results.planned[chosen.plan.id]
    gpus = NodeGpus(describe_host())
    if results.agenda and (cleaned := results.agenda.cleaned_ancestor(planned)):
        raise UsageError(
            f"run {planned.id[:8]} cannot start, since {doubts.parent_cleaned(results.by_id[cleaned].plan).text}"
        )
    taken = _take_gpus(gpus, sweep, planned.experiment, is_chosen=devices is not None)
    where = f"GPU {','.join(str(gpus.by_uuid[uuid].gpu.index) for uuid in taken)}" if taken else "the CPU"
    print_message(f"Running {chosen.plan.id[:8]} {chosen.plan.label} on {where}, in a folder that is then deleted.")
    with tempfile.TemporaryDirectory(prefix="isorun-debug-", ignore_cleanup_errors=True) as scratch:
        try:
            sys.exit(run_in_foreground(order_again(sweep, planned, chosen, scratch), gpus.pin(taken)))
        except RunCannotStart as error:
            raise UsageError(str(error)) from None


def _take_gpus(gpus: NodeGpus, sweep: Sweep, experiment: Experiment, *, is_chosen: bool) -> list[str]:
    """Reserves GPUs for the run, so that no sweep starts a run on them, and returns their UUIDs.

    `is_chosen` means that the user named GPUs with --devices. Those are used even if they are busy.
    """
    if gpus.driver_fault and experiment.gpus != 0:
        raise FatalError(f"the NVIDIA driver does not work ({gpus.driver_fault}); check `nvidia-smi`")
    wanted = gpus_of(experiment, has_gpus=bool(gpus.by_uuid))
    taken = list[str]()
    for uuid, status in gpus.statuses().items():
        gpu = gpus.by_uuid[uuid].gpu
        is_allowed = gpu.is_among(sweep.devices) and (is_chosen or gpu.is_among(experiment.devices))
        is_free = status.state == "ready" and not status.exclusive_holder
        is_free &= not gpu.total or status.others <= sweep.busy_above.of(gpu.total)
        if len(taken) < wanted and is_allowed and (is_free or is_chosen):
            gpus.leases.hold([*taken, uuid])
            taken += [uuid] if is_chosen or uuid in gpus.leases.held else []
    if len(taken) < wanted:
        fix = "wait, or name busy ones to share with --devices" if gpus.by_uuid else gpus.why_none
        raise FatalError(f"the run needs {show_count(wanted, 'GPU')}, and {len(taken)} can be had; {fix}")
    return taken
