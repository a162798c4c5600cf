"""A GPU and its state, as a node reports them."""

from collections.abc import Iterable, Sequence
from typing import Literal

from msgspec import Struct

from isorun.model.machines import DeviceId
from isorun.model.units import show_size

GpuState = Literal[
    "ready",
    "leased",  # another sweep holds it
    "stuck",  # an ended run's memory has not come back
    "lost",
    "prohibited",  # its compute mode forbids all use
    # The node never reports the next two; the scheduler adds them.
    "suspect",
    "faulty",
]


class Gpu(Struct, frozen=True):
    """A GPU, or one MIG instance of a GPU."""

    index: int
    uuid: str
    name: str
    total: int | None  # usable memory in bytes. For a GPU with no memory of its own, this is the host's RAM

    @property
    def is_mig(self) -> bool:
        return self.uuid.startswith("MIG-")

    @property
    def kind(self) -> str:
        """Returns the GPU's model and memory, such as "NVIDIA A100, 40.0 GiB"."""
        return f"{self.name}, {show_size(self.total or 0)}"

    def is_among(self, devices: Iterable[DeviceId] | None) -> bool:
        """Returns whether a `devices` list names this GPU. None stands for all GPUs."""
        return devices is None or any(map(self.answers_to, devices))

    def answers_to(self, device: DeviceId) -> bool:
        """Returns whether `device` is this GPU's index, or the start of its UUID."""
        return self.index == device if isinstance(device, int) else self.uuid.lower().startswith(device.lower())


def hardware_of(gpus: Sequence[Gpu]) -> str:
    """Returns the name and size of the smallest of these GPUs, or "CPU" if there are none.

    Journals store this text, so its form must not change.
    """
    smallest = min(gpus, key=lambda gpu: gpu.total or 0, default=None)
    return smallest.kind if smallest else "CPU"


class GpuStatus(Struct, frozen=True):
    """One GPU's current state and memory use. Sizes are in bytes."""

    state: GpuState = "ready"
    exclusive: bool = False  # its compute mode allows one process
    # Describes the process from outside this sweep that occupies a GPU in exclusive mode.
    exclusive_holder: str | None = None
    used: int | None = None
    others: int = 0  # the part of `used` that is not this sweep's
    holders: tuple[str, ...] = ()  # descriptions of the largest processes on the GPU that are not this sweep's runs
    # The part of `others` held by the process that runs the sweep, such as a notebook that has used CUDA.
    caller: int = 0
