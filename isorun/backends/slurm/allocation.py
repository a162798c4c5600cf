"""For a sweep started inside a Slurm job: uses `srun` to start a node on each of that job's machines."""

import signal
import time
from collections.abc import Sequence

from isorun.backends.slurm import srun_options
from isorun.backends.slurm.backend import SlurmBackend
from isorun.model.errors import FatalError
from isorun.model.plan import Experiment, Sweep
from isorun.scheduler.events import SignalReceived
from isorun.scheduler.sweep_state import SweepState


class AllocationBackend(SlurmBackend):
    """Runs a node on each machine of the Slurm job that the sweep itself is running in."""

    def __init__(self, sweep: Sweep, experiments: Sequence[Experiment], gpus: dict[str, int]) -> None:
        """`gpus` maps the name of each of the job's machines to the number of GPUs granted there."""
        super().__init__(sweep, experiments)
        self._gpus = gpus

    def is_ready(self) -> bool:
        """Starts the job's nodes, and returns whether all that have not failed have joined.

        Raises FatalError if none can be started.
        """
        if not any(remote.has_joined for remote in self._nodes_in_use):
            self._start_missing()
        if not self._remotes and not self._can_ask_again:
            raise self._no_node_left_error()
        return bool(self._nodes_in_use) and all(remote.has_joined for remote in self._nodes_in_use)

    def on_node_signalled(self, number: int) -> None:
        """Passes on a node's SIGUSR1, by which Slurm announces that the job's time is nearly up."""
        # `sbatch --signal=USR1@60` warns that the job is ending. Unless it is written `B:USR1@60`, Slurm signals only
        # the nodes and not the sweep, so pass the signal on.
        if number == signal.SIGUSR1:
            self.emit(SignalReceived(number, by_node=True))

    def _max_nodes_to_hold(self) -> int:
        return len(self._gpus.keys() - self._budget.unfit)

    def _request_or_release_nodes(self, state: SweepState) -> None:
        """Starts a node on each of the job's machines that lacks one, as long as there are runs to start.

        Raises FatalError if no node can take the waiting runs and no more nodes can be started.
        """
        if self._is_closing or not state.has_runs_to_start:
            return
        self._start_missing()
        joined = sum(remote.has_joined for remote in self._nodes_in_use)
        if state.is_stranded and (joined == self._max_nodes_to_hold() or not self._can_ask_again):
            raise self._no_node_left_error() if self._problems else FatalError(state.nodes.why_stranded())

    def _start_missing(self) -> None:
        """Starts a node on each of the job's machines that has none, unless that machine is unfit."""
        skipped = self._budget.unfit | {remote.name for remote in self._remotes.values()}
        for name, gpus in self._gpus.items():
            if name not in skipped and self._budget.may_ask(time.monotonic()):
                self._srun(srun_options.for_step(name, gpus), step_on=name)
