"""The nodes of the Slurm job that the sweep runs in, each reached through a step of that job."""

import signal
import time
from collections.abc import Sequence

from isorun.backends.slurm import srun_options
from isorun.engine.cluster import Cluster
from isorun.engine.dispatcher import Dispatcher
from isorun.engine.site import NO_GPU_LEFT
from isorun.engine.watcher import Reporter
from isorun.model.errors import FatalError
from isorun.model.plan import Experiment, Sweep


class Allocation(Cluster):
    def __init__(
        self, sweep: Sweep, experiments: Sequence[Experiment], reporter: Reporter, gpus: dict[str, int]
    ) -> None:
        """`gpus` is how many each node of the job was granted."""
        super().__init__(sweep, experiments, reporter)
        self._gpus = gpus

    def is_assembled(self) -> bool:
        if not self.fleet.nodes:
            self._start_missing()
        if not self._remotes and not self._can_ask_again:
            raise self._no_node_left()
        return bool(self.fleet.nodes) and not any(remote.is_coming for remote in self._remotes)

    def concerns_the_sweep(self, number: int) -> bool:
        return number == signal.SIGUSR1  # `--signal` without `B:` warns the steps alone of the job's end

    def _most_nodes(self) -> int:
        return len(self._gpus.keys() - self._supply.unfit)

    def _resize(self, work: Dispatcher) -> None:
        if work.lanes:
            self._start_missing()
        if work.is_stranded and (len(self.fleet.nodes) == self._most_nodes() or not self._can_ask_again):
            raise self._no_node_left() if self._problems else FatalError(NO_GPU_LEFT)

    def _start_missing(self) -> None:
        skipped = self._supply.unfit | {remote.name for remote in self._remotes}
        for name, gpus in self._gpus.items():
            if name not in skipped and self._supply.may_ask(time.monotonic()):
                self._launch(srun_options.for_step(name, gpus), step_on=name)
