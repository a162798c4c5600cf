"""Which machines a sweep uses."""

from collections.abc import Sequence

from isorun.backends.cluster.backend import ClusterBackend
from isorun.backends.slurm.startup import open_slurm_backend
from isorun.model.plan import Experiment, Sweep


def open_cluster(sweep: Sweep, experiments: Sequence[Experiment]) -> ClusterBackend | None:
    """Returns the backend for `hosts`, `ray` or Slurm, or None if the sweep uses only this machine."""
    if sweep.ray:
        from isorun.backends.ray.backend import RayBackend

        return RayBackend(sweep, experiments)
    if sweep.hosts:
        from isorun.backends.hosts import HostsBackend

        return HostsBackend(sweep, experiments)
    return open_slurm_backend(sweep, experiments)
