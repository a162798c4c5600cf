"""Facts about a machine that only its backend knows, such as whether the node is in a Slurm job."""

import socket

from msgspec import Struct, field


class HostInfo(Struct, frozen=True):
    """What a node knows about its machine before it starts, such as whether it is in a Slurm job."""

    name: str = field(default_factory=socket.gethostname)
    in_batch_job: bool = False
    why_no_gpu_is_ours: str | None = None  # set if the GPUs that NVML lists all belong to other jobs
