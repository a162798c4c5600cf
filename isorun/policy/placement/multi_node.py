"""Decisions among nodes: where a run starts, where it waits, and how many nodes the work needs."""

import heapq
import math
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import TypeVar

from msgspec import Struct

from isorun.policy.placement.fitting import Placement, ResourceRequest

AnyNode = TypeVar("AnyNode")


class NodeShape(Struct, frozen=True):
    """The resources of a node that a cluster, such as Slurm, has not granted yet.

    `gpu_size` and `host_total` are None until a node of the same kind has been granted.
    """

    gpus: int
    parallel: int | None
    per_gpu: int
    gpu_size: int | None = None
    host_total: int | None = None


def best_offers(offers: Mapping[AnyNode, Placement]) -> list[AnyNode]:
    """Returns the nodes that could start a run, the best first.

    `offers` gives the GPUs that the run would get on each node. No GPU is shared while another node has an idle one.
    Among equals, earlier nodes fill up first.
    """
    least = min((offer.sharing_with for offer in offers.values() if offer.gpus), default=0)
    fair = (node for node, offer in offers.items() if not offer.gpus or offer.sharing_with == least)
    return sorted(fair, key=lambda node: (offers[node].sharing_with, offers[node].competing))


def waiting_elsewhere(
    waiting: Mapping[ResourceRequest, int],
    nodes: Sequence[AnyNode],
    runs_ahead: Callable[[ResourceRequest, AnyNode], float],
) -> dict[AnyNode, frozenset[ResourceRequest]]:
    """Returns, for each node, the waiting requests for which that node need not keep GPUs free.

    `waiting` counts the runs with each request. GPUs are kept for a run on one node only: one where the fewest runs
    must end first.
    """
    few = [request for request, count in waiting.items() if count < len(nodes)]
    if not few or len(waiting) < 2:
        # If all waiting runs make the same request, keeping GPUs free delays no other run, so any node may do it.
        return {}
    waits_on = {
        request: set(heapq.nsmallest(waiting[request], nodes, key=lambda node: runs_ahead(request, node)))
        for request in few
    }
    return {node: frozenset(request for request in few if node not in waits_on[request]) for node in nodes}


def nodes_needed(runs: Mapping[ResourceRequest, int], shape: NodeShape) -> int:
    """Returns how many nodes of this shape it would take to run all these runs at once.

    `runs` counts the runs with each request. The scarcest of GPUs, the `parallel` limit and host memory decides.
    """
    loads = [Fraction(0)] * 3
    for request, count in runs.items():
        loads = [load + count * share for load, share in zip(loads, _shares(request, shape), strict=True)]
    return math.ceil(max(loads))


def _shares(request: ResourceRequest, shape: NodeShape) -> tuple[Fraction, Fraction, Fraction]:
    """Returns the fractions of a node's GPUs, `parallel` limit and host memory that one run takes."""
    if request.own_machine:
        return Fraction(1), Fraction(1), Fraction(1)
    gpus = Fraction(0)
    if request.gpus:
        usable = min(shape.gpus, len(request.devices or ()) or shape.gpus)
        fitting = shape.gpu_size // request.booking if shape.gpu_size and request.booking else shape.per_gpu
        per_device = min(fitting, shape.per_gpu) if request.booking else 1
        gpus = Fraction(1, max(1, usable // request.gpus * per_device))
    places = Fraction(1, shape.parallel) if shape.parallel else Fraction(not request.gpus)
    if not (request.host_memory and shape.host_total):
        return gpus, places, Fraction(0)
    return gpus, places, Fraction(1, max(1, shape.host_total // request.host_memory))
