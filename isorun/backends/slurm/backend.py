"""The base class of the two Slurm backends, those in `allocation.py` and `submitted_jobs.py`."""

import shutil
from collections.abc import Sequence

from isorun.backends.cluster.backend import ClusterBackend
from isorun.backends.cluster.budget import NodeProblem
from isorun.backends.cluster.remote import RemoteNode
from isorun.backends.slurm import commands
from isorun.backends.slurm.srun import SrunConnection
from isorun.model.errors import FatalError
from isorun.model.plan import Experiment, Sweep


class SlurmBackend(ClusterBackend):
    """The base of the two Slurm backends, which start their nodes with srun."""

    log = "slurm.log"

    def __init__(self, sweep: Sweep, experiments: Sequence[Experiment]) -> None:
        if not shutil.which("srun"):
            place = f"{sweep.places['slurm']}: `slurm`" if sweep.slurm else "this Slurm job has other nodes, which"
            fix = "Start the sweep where Slurm's commands are, or pass --local to run it on this machine"
            raise FatalError(f"{place} needs srun, and PATH has none. {fix}")
        super().__init__(sweep, experiments)

    def diagnose_failed_start(self, remote: RemoteNode, error_text: str) -> NodeProblem:
        """Turns srun's error text into the reason that a node did not join."""
        if not remote.is_granted and commands.is_temporary(error_text):
            return NodeProblem("unanswered", f"Slurm does not answer: {error_text}")
        if remote.name:
            return super().diagnose_failed_start(remote, error_text)
        if remote.job:
            return NodeProblem("lost", f"{remote.title} was dropped from the queue: {error_text}")
        hint = "; if this cluster does not schedule GPUs, write `gres: false`" if "gres" in error_text.lower() else ""
        return NodeProblem("refused", f"{self.sweep.places['slurm']}: Slurm refused a job: {error_text}{hint}")

    def _srun(self, options: list[str], step_on: str | None = None) -> None:
        """Starts a node with srun: as a step on the machine `step_on`, or else as a new job."""
        self._launch_node(lambda: SrunConnection(self.sweep, options, own_job=step_on is None), step_on)
