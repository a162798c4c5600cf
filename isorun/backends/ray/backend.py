"""Gets nodes from Ray: each is an actor that reserves GPUs on one machine.

An actor that is waiting for GPUs makes Ray's autoscaler add machines.
"""

import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import Struct, structs

from isorun import boot
from isorun.backends.cluster.budget import NodeProblem
from isorun.backends.cluster.elastic import ElasticBackend
from isorun.backends.cluster.remote import RemoteNode
from isorun.backends.transfer.connection import TransferConnection, setup_for
from isorun.backends.transfer.node_side import SHARERS
from isorun.backends.transfer.sweep_side import START_LOADER
from isorun.model.errors import FatalError, UsageError
from isorun.model.messages import RAY
from isorun.model.notices import WaitReason
from isorun.model.plan import Experiment, Sweep
from isorun.model.units import show_count
from isorun.node.process.environment import SWEEP_MARK
from isorun.node.streams import LineReader
from isorun.policy.placement.feasibility import gpus_of
from isorun.scheduler.sweep_state import SweepState

_ANSWER_SECONDS = 45
_USUAL_GRANT_SECONDS = 15
_MAX_NODES = 256
_NODE_ID = "ray.io/node-id"
_FIXES = {
    "Authentication": "Set RAY_AUTH_TOKEN to the cluster's token",
    "ersion mismatch": "Install the cluster's versions of Ray and Python here",
    "ray[client]": "Install ray[client], or start the sweep on one of the cluster's machines",
}
_NO_CLUSTER = "isorun starts no cluster. Check `ray status` and `address`, or pass --local"


class _Machine(Struct, frozen=True):
    """One machine of the Ray cluster, with its total and its free resources."""

    id: str
    name: str
    gpus: int
    cpus: int
    free_gpus: int
    free_cpus: int


class _Report(Struct, frozen=True):
    """What the bridge process says about the Ray cluster: its machines, or why it cannot be reached."""

    machines: list[_Machine] = []
    error: str | None = None


class RayBackend(ElasticBackend):
    """Gets nodes from a running Ray cluster. Each is a Ray actor, which holds its GPUs."""

    def __init__(self, sweep: Sweep, experiments: Sequence[Experiment]) -> None:
        assert sweep.ray
        self._wanted = sweep.ray
        place = sweep.places["ray"]
        widest = max((gpus_of(experiment, has_gpus=True) for experiment in experiments), default=1)
        super().__init__(sweep, experiments, widest if sweep.ray.gpus_per_node is None else sweep.ray.gpus_per_node)
        if not importlib.util.find_spec("ray"):
            raise FatalError(f"{place}: `ray` needs Ray; run pip install '.[ray]' in isorun's folder, or pass --local")
        if (sweep.ray.gpus or self._gpus) < self._gpus:
            raise UsageError(
                f"{place}: a node needs {show_count(self._gpus, 'GPU')}, which is more than `gpus`; raise that"
            )
        self._address = sweep.ray.address or os.environ.get("RAY_ADDRESS") or "auto"
        if self._address == "local":
            raise UsageError(f"{place}: the address `local` would start a cluster. {_NO_CLUSTER}")
        self._setup = structs.replace(setup_for(sweep, RAY), socket=f"{tempfile.mkdtemp(prefix='isorun-')}/ray")
        self._machines: list[_Machine] | None = None
        self._error: str | None = None
        self._answer_due = time.monotonic() + _ANSWER_SECONDS
        self._asked_at = dict[int, float]()
        sweep.output.mkdir(parents=True, exist_ok=True)
        with (sweep.output / self.log).open("ab") as log:
            command = [
                sys.executable,
                boot.__file__,
                "isorun.backends.ray.bridge",
                self._address,
                str(self._setup.socket),
            ]
            env, pipe = os.environ | {SWEEP_MARK: str(sweep.output)}, subprocess.PIPE
            self._bridge = subprocess.Popen(
                command, stdin=pipe, stdout=pipe, stderr=log, env=env, start_new_session=True
            )
        assert self._bridge.stdout
        self._reports = LineReader(self._bridge.stdout.fileno())
        self.wake_on(self._reports.fd, self._read_reports)

    def is_ready(self) -> bool:
        """Returns whether the cluster has answered. Raises FatalError if it cannot be joined."""
        if self._error or (self._machines is None and time.monotonic() > self._answer_due):
            why = self._error or f"none has answered within {_ANSWER_SECONDS} s"
            fix = next((fix for words, fix in _FIXES.items() if words in why), _NO_CLUSTER)
            raise FatalError(f"the Ray cluster at `{self._address}` cannot be joined: {why.rstrip('.')}. {fix}")
        return self._machines is not None

    def wait_reasons(self) -> list[WaitReason]:
        since = time.monotonic() - _USUAL_GRANT_SECONDS
        if not any(not remote.is_granted and self._asked_at[remote.id] < since for remote in self._nodes_in_use):
            return super().wait_reasons()
        text = f"Ray has no machine with {show_count(self._gpus, 'free GPU')}" if self._gpus else "Ray has no free CPU"
        if self._gpus > max((machine.gpus for machine in self._machines or ()), default=0):
            text += ", and none has so many at all. Unless it autoscales, lower `gpus`; `gpus_per_node: 0` uses CPUs"
        return [*super().wait_reasons(), WaitReason(text, text)]

    def close(self) -> None:
        super().close()
        assert self._bridge.stdin and self._bridge.stdout
        self._bridge.stdin.close()
        self._bridge.stdout.close()
        try:
            self._bridge.wait(2)
        except subprocess.TimeoutExpired:
            # Kill the bridge process only if it never reached Ray. Otherwise nodes might still be sending files through
            # it.
            if self._machines is None:
                self._bridge.kill()

    def diagnose_failed_start(self, remote: RemoteNode, error_text: str) -> NodeProblem:
        if remote.name:
            return super().diagnose_failed_start(remote, error_text)
        if error_text.startswith("Ray says") or error_text == "no reason given":
            return NodeProblem("lost", f"a Ray actor ended as it started: {error_text}")
        return NodeProblem("refused", f"isorun cannot start on a Ray node: {error_text}")

    def _allowed_nodes(self) -> int:
        """Returns the most nodes that the sweep can have at once.

        If the sweep file sets no `gpus` under `ray`, the limit is as many nodes as fit in the cluster. It is 1 if none
        fits, since a waiting request is what makes an autoscaler add a machine. It is 0 if the cluster is gone, or if
        its suitable machines have all proved unfit.
        """
        if self._error:
            return 0
        if self._wanted.gpus and self._gpus:
            return min(_MAX_NODES, self._wanted.gpus // self._gpus)
        machines = [machine for machine in self._machines or () if machine.name not in self._budget.unfit]
        if self._machines and self._budget.unfit and not any(machine.gpus or not self._gpus for machine in machines):
            return 0
        free = sum(machine.free_gpus // self._gpus if self._gpus else machine.free_cpus for machine in machines)
        return min(_MAX_NODES, max(1, free + sum(remote.is_granted for remote in self._remotes.values())))

    def _max_nodes_to_hold(self) -> int:
        return self._allowed_nodes()

    def _request_or_release_nodes(self, state: SweepState) -> None:
        # If the sweep has asked for more nodes than are now allowed, withdraw the extra requests that are still
        # waiting. Otherwise the autoscaler would add machines for them.
        since = time.monotonic() - _USUAL_GRANT_SECONDS
        waiting = [
            remote for remote in self._nodes_in_use if not remote.is_granted and self._asked_at[remote.id] < since
        ]
        for remote in waiting[: max(0, len(self._nodes_in_use) - self._max_nodes_to_hold())]:
            remote.dismiss()
        super()._request_or_release_nodes(state)

    def _ask_for_node(self, excluded: set[str]) -> None:
        options: dict[str, Any] = {"num_gpus": self._gpus, "num_cpus": 0 if self._gpus else 1}
        if ids := [machine.id for machine in self._machines or () if machine.name in excluded]:
            options["label_selector"] = {_NODE_ID: f"!in({','.join(ids)})"}
        self._launch_actor(options, self._gpus).link.is_queued = True

    def _launch_on_every_machine(self) -> None:
        """Waits for the cluster to answer, and starts a node on each of its machines, for `isorun doctor`."""
        while not self.is_ready():
            self.poll(1)
        for machine in self._machines or ():
            if machine.gpus or machine.cpus:
                self._launch_actor({"num_cpus": 0, "label_selector": {_NODE_ID: machine.id}}, -1, machine.name)

    def _launch_actor(self, options: dict[str, Any], gpus: int, name: str | None = None) -> RemoteNode:
        """Asks Ray for an actor that runs a node, and returns that node.

        `options` are Ray's options for the actor. `gpus` is how many GPUs they reserve, or -1 to show the node all of
        its machine's GPUs without reserving any.
        """
        request = json.dumps({"options": options, "arguments": [START_LOADER, SHARERS, gpus]})
        remote = self._launch_node(lambda: TransferConnection(structs.replace(self._setup, request=request)), name)
        self._asked_at[remote.id] = time.monotonic()
        return remote

    def _read_reports(self) -> None:
        """Reads the bridge process's latest list of the cluster's machines."""
        for report in (msgspec.json.decode(line, type=_Report) for line in self._reports.lines()):
            self._machines, self._error = (
                (None, " ".join(report.error.split())) if report.error else (report.machines, None)
            )
        if self._reports.closed:
            self._selector.unregister(self._reports.fd)
            self._error = self._error or f"the connection to it has ended; see {self.sweep.output / self.log}"
            self._problems.append(f"the Ray cluster is gone; see {self.sweep.output / self.log}")
