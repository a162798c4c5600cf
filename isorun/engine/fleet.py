"""The nodes that take a sweep's runs, and what its experiments demand of them."""

from collections.abc import Iterator, Sequence

from msgspec import structs

from isorun.engine.nodes import Node
from isorun.model.errors import FatalError, UsageError
from isorun.model.messages import Gpu
from isorun.model.plan import DeviceId, Experiment, Sweep
from isorun.model.units import show_count, show_size
from isorun.policy.placement import Machine, ResourceRequest


class Fleet:
    def __init__(self, sweep: Sweep) -> None:
        self.nodes: list[Node] = []
        self.demands: dict[Experiment, ResourceRequest] = {}
        self.gpus_promised: int | None = None  # on each node, where nodes are granted only later
        self._sweep = sweep
        self._runs = len(sweep.runs)

    @property
    def machines(self) -> list[Machine]:
        return [node.machine for node in self.nodes]

    @property
    def has_gpus(self) -> bool:
        return bool(self.gpus_promised) or any(node.ready.gpus for node in self.nodes)

    def admit(self, experiments: Sequence[Experiment], runs: int) -> None:
        """Raises if one of them could never run."""
        demands = {experiment: self._demand(experiment) for experiment in experiments}
        check = self._problems_here if self.gpus_promised is None else self._problems_in_jobs
        if problems := dict.fromkeys(check(demands)):
            raise UsageError("\n".join(problems))
        self.demands |= demands
        self._runs = runs

    def most_at_once(self, node: Node) -> int:
        sweep, widths = self._sweep, {request.gpus for request in self.demands.values()}
        shares = sweep.per_gpu if any(experiment.gpu_memory for experiment in self.demands) else 1
        on_gpus = len(node.gpus) * shares // min(widths - {0}) if widths - {0} else 0
        room = on_gpus + ((sweep.parallel or 1) if 0 in widths else 0)
        return max(1, min(room, sweep.parallel or room, self._runs))

    def _demand(self, experiment: Experiment) -> ResourceRequest:
        host_memory = experiment.host_memory or 0
        if not (count := gpus_of(experiment, has_gpus=self.has_gpus)):
            return ResourceRequest(0, host_memory=host_memory)
        booking = experiment.gpu_memory if isinstance(experiment.gpu_memory, int) else None
        return ResourceRequest(count, experiment.devices, booking, host_memory)

    def _problems_in_jobs(self, demands: dict[Experiment, ResourceRequest]) -> Iterator[str]:
        for experiment, request in demands.items():
            if request.gpus > (self.gpus_promised or 0):
                fix = "raise `gpus_per_node`, and start the sweep again"
                yield f"{_needs(experiment, request)}, but each job has {self.gpus_promised}; {fix}"

    def _problems_here(self, demands: dict[Experiment, ResourceRequest]) -> Iterator[str]:
        on_gpus = {experiment: request for experiment, request in demands.items() if experiment.gpus != 0}
        if not on_gpus or not self.nodes:
            return
        if not self.has_gpus and (fault := next(filter(None, (one.ready.driver_fault for one in self.nodes)), None)):
            raise FatalError(
                f"the NVIDIA driver is installed but does not work ({fault}). Check `nvidia-smi`; "
                "to run on the CPU instead, write `gpus: 0` or set CUDA_VISIBLE_DEVICES to an empty string"
            )
        choosers: list[Sweep | Experiment] = [self._sweep, *on_gpus]
        unknown = [text for one in choosers for text in self._unknown(one.devices, one.places)]
        yield from unknown or filter(
            None, (self._misfit(experiment, request) for experiment, request in on_gpus.items())
        )

    def _unknown(self, devices: Sequence[DeviceId] | None, places: dict[str, str]) -> Iterator[str]:
        gpus = [gpu for node in self.nodes for gpu in node.ready.gpus]
        for device in devices or ():
            named = {gpu.index for gpu in gpus if gpu.answers_to(device)}
            if len(named) != 1:
                known = f"this sweep inherited {_names(gpus)}" if gpus else self.nodes[0].ready.why_no_gpu
                fault = "fits more than one GPU" if named else "is not available"
                yield f"{places['devices']}: GPU {device} {fault}; {known}"

    def _misfit(self, experiment: Experiment, request: ResourceRequest) -> str | None:
        unbooked = structs.replace(request, booking=None)
        choices = [list(filter(unbooked.allows, node.gpus)) for node in self.nodes]
        if len(cards := max(choices, key=len)) < request.gpus:
            has = f"it may use only {_names(cards)}" if cards else "the sweep may use none of its `devices`"
            has += " of any one node" * (len(choices) > 1 and bool(cards))
            has = has if self.has_gpus else self.nodes[0].ready.why_no_gpu
            return f"{_needs(experiment, request)}, but {has}; change `gpus` or `devices`, or leave them out"
        if any(sum(map(request.allows, cards)) >= request.gpus for cards in choices):
            return None
        most = max(sorted(gpu.total or 0 for gpu in one)[-request.gpus] for one in choices if len(one) >= request.gpus)
        return f"{experiment.places['gpu_memory']}: `gpu_memory` is more than the {show_size(most)} that a GPU has"


def gpus_of(experiment: Experiment, *, has_gpus: bool) -> int:
    return (experiment.ranks or 1) * has_gpus if experiment.gpus is None else experiment.gpus


def _needs(experiment: Experiment, request: ResourceRequest) -> str:
    keys = ("gpus", "ranks", "devices", "entry", "command")
    place = next(experiment.places[key] for key in keys if key in experiment.places)
    return f"{place}: `{experiment.name}` needs {show_count(request.gpus, 'GPU')}"


def _names(gpus: Sequence[Gpu]) -> str:
    return "GPU " + ", ".join(str(index) for index in sorted({gpu.index for gpu in gpus}))
