"""What each experiment asks of a node, and whether a sweep's nodes can ever give that."""

from collections.abc import Iterable, Iterator, Sequence

from msgspec import structs

from isorun.model.errors import FatalError, UsageError
from isorun.model.gpus import Gpu
from isorun.model.messages import NodeReady
from isorun.model.plan import Experiment, Sweep
from isorun.model.units import show_count, show_size
from isorun.policy.placement.fitting import ResourceRequest

Requests = dict[Experiment, ResourceRequest]


def checked_requests(
    sweep: Sweep, experiments: Iterable[Experiment], nodes: Sequence[NodeReady], gpus_promised: int | None
) -> Requests:
    """Returns each experiment's resource request, and raises if one could never be met.

    `gpus_promised` is the number of GPUs that each node will have, if a cluster such as Slurm grants the nodes later.
    If it is None, the requests are checked against `nodes`.
    """
    has_gpus = bool(gpus_promised) or any(node.gpus for node in nodes)
    requests = {experiment: _request_of(experiment, has_gpus=has_gpus) for experiment in dict.fromkeys(experiments)}
    found = (
        _problems_on_current_nodes(nodes, sweep, requests)
        if gpus_promised is None
        else _problems_on_future_nodes(requests, gpus_promised)
    )
    if problems := dict.fromkeys(found):
        raise UsageError("\n".join(problems))
    return requests


def gpus_of(experiment: Experiment, *, has_gpus: bool) -> int:
    """Returns how many GPUs each run of an experiment takes."""
    return (experiment.ranks or 1) * has_gpus if experiment.gpus is None else experiment.gpus


def _request_of(experiment: Experiment, *, has_gpus: bool) -> ResourceRequest:
    host_memory = experiment.host_memory or 0
    if not (count := gpus_of(experiment, has_gpus=has_gpus)):
        return ResourceRequest(0, host_memory=host_memory)
    booking = experiment.gpu_memory if isinstance(experiment.gpu_memory, int) else None
    return ResourceRequest(count, experiment.devices, booking, host_memory)


def _problems_on_future_nodes(requests: Requests, gpus_each: int) -> Iterator[str]:
    """Yields an error for each experiment that needs more GPUs than the cluster will grant to one node."""
    for experiment, request in requests.items():
        if request.gpus > gpus_each:
            fix = "raise `gpus_per_node`, and start the sweep again"
            yield f"{_describe_need(experiment, request)}, but each job has {gpus_each}; {fix}"


def _problems_on_current_nodes(nodes: Sequence[NodeReady], sweep: Sweep, requests: Requests) -> list[str]:
    """Returns an error for each unknown GPU in `devices`, or else for each experiment that fits no node.

    Raises `FatalError` if no node has a GPU and an NVIDIA driver is broken.
    """
    on_gpus = {experiment: request for experiment, request in requests.items() if experiment.gpus != 0}
    if not on_gpus or not nodes:
        return []
    if not any(node.gpus for node in nodes) and (faults := [node.driver_fault for node in nodes if node.driver_fault]):
        raise FatalError(
            f"the NVIDIA driver is installed but does not work ({faults[0]}). Check `nvidia-smi`; "
            "to run on the CPU instead, write `gpus: 0` or set CUDA_VISIBLE_DEVICES to an empty string"
        )
    choosers: list[Sweep | Experiment] = [sweep, *on_gpus]
    unknown = [text for chooser in choosers for text in _unknown_devices(chooser, nodes)]
    return unknown or [text for pair in on_gpus.items() if (text := _why_it_cannot_fit(*pair, sweep, nodes))]


def _unknown_devices(chooser: Sweep | Experiment, nodes: Sequence[NodeReady]) -> Iterator[str]:
    """Yields an error for each item in `devices` that matches no GPU, or several.

    `chooser` is the sweep or experiment that sets `devices`.
    """
    gpus = [gpu for node in nodes for gpu in node.gpus]
    for device in chooser.devices or ():
        named = {gpu.index for gpu in gpus if gpu.answers_to(device)}
        if len(named) != 1:
            known = f"this sweep inherited {_describe_gpu_indices(gpus)}" if gpus else nodes[0].why_no_gpu
            fault = "fits more than one GPU" if named else "is not available"
            yield f"{chooser.places['devices']}: GPU {device} {fault}; {known}"


def _why_it_cannot_fit(
    experiment: Experiment, request: ResourceRequest, sweep: Sweep, nodes: Sequence[NodeReady]
) -> str | None:
    unbooked = structs.replace(request, booking=None)
    choices = [[gpu for gpu in node.gpus if gpu.is_among(sweep.devices) and unbooked.allows(gpu)] for node in nodes]
    if len(gpus := max(choices, key=len)) < request.gpus:
        has = f"it may use only {_describe_gpu_indices(gpus)}" if gpus else "the sweep may use none of its `devices`"
        if len(choices) > 1 and bool(gpus):
            has += " of any one node"
        has = has if any(node.gpus for node in nodes) else nodes[0].why_no_gpu
        return f"{_describe_need(experiment, request)}, but {has}; change `gpus` or `devices`, or leave them out"
    if any(sum(map(request.allows, gpus)) >= request.gpus for gpus in choices):
        return None
    most = max(
        sorted(gpu.total or 0 for gpu in choice)[-request.gpus] for choice in choices if len(choice) >= request.gpus
    )
    return f"{experiment.places['gpu_memory']}: `gpu_memory` is more than the {show_size(most)} that a GPU has"


def _describe_need(experiment: Experiment, request: ResourceRequest) -> str:
    keys = ("gpus", "ranks", "devices", "entry", "command")
    place = next(experiment.places[key] for key in keys if key in experiment.places)
    return f"{place}: `{experiment.name}` needs {show_count(request.gpus, 'GPU')}"


def _describe_gpu_indices(gpus: Sequence[Gpu]) -> str:
    """Returns GPUs as a message lists them, such as `GPU 0, 1`."""
    return "GPU " + ", ".join(str(index) for index in sorted({gpu.index for gpu in gpus}))
