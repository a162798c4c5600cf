"""The machines that a sweep file asks for, under `slurm`, `ray` or `hosts`."""

from msgspec import Struct

DeviceId = int | str  # an nvidia-smi index, or the start of a UUID

LOCAL_HOST = "local"
REPLACEMENTS = 3  # how often each lost node may be replaced while no run ends, before the sweep gives up


class SlurmConfig(Struct, frozen=True):
    """The jobs to ask Slurm for, one for each node."""

    nodes: int
    gpus_per_node: int | None  # None means the most GPUs that any one run needs
    partition: str | None
    time: float | None
    options: tuple[str, ...]
    replacements: int
    gres: bool  # False where the cluster does not schedule GPUs


class RayConfig(Struct, frozen=True):
    address: str | None
    gpus: int | None  # the most GPUs to reserve in the Ray cluster. None means all that are free
    gpus_per_node: int | None  # None means the most GPUs that any one run needs


class Host(Struct, frozen=True):
    name: str  # as ssh takes it, or `LOCAL_HOST`
    python: str | None
    devices: tuple[DeviceId, ...] | None
