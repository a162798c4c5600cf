"""`hosts`: machines that the user's own OpenSSH client reaches."""

import functools
import math
import os
import shlex
import shutil
import sys
import time
from collections.abc import Sequence

from msgspec import structs

from isorun.backends.cluster.backend import ClusterBackend
from isorun.backends.cluster.budget import NodeProblem
from isorun.backends.cluster.connection import RemoteConnection
from isorun.backends.cluster.remote import RemoteNode
from isorun.backends.connection import node_command
from isorun.backends.transfer.connection import TransferConnection, setup_for
from isorun.backends.transfer.sweep_side import START_LOADER
from isorun.model.errors import FatalError
from isorun.model.machines import LOCAL_HOST, Host
from isorun.model.messages import SSH, NodeReady
from isorun.model.notices import WaitReason
from isorun.model.plan import Experiment, Sweep
from isorun.node.process.environment import SWEEP_MARK
from isorun.scheduler.sweep_state import SweepState

_FIRST_PAUSE = 5.0
_LONGEST_PAUSE = 300.0
_PATIENCE_SECONDS = 3600.0  # how long to keep reconnecting after the last working host is lost
# Never prompt, and ignore any remote command or forwarding in the user's ssh config. Host keys are still checked as
# that config says.
_OPTIONS = ("BatchMode=yes", "ConnectTimeout=20", "RemoteCommand=none", "ClearAllForwardings=yes", "ForwardX11=no")
# A shell script that runs the Python code in $1. Its other arguments are interpreters, and it uses the first that
# exists. For a folder, such as a venv, it uses FOLDER/bin/python.
_FIND_PYTHON = (
    'code=$1; shift; for p; do case $p in "~/"*) p=$HOME/${p#??};; esac; test -d "$p" && p=$p/bin/python; '
    'command -v "$p" >/dev/null && exec "$p" -c "$code"; done; '
    'echo "isorun: it has no Python at $p; make an environment there, and give it as the python of this host" >&2'
)


def ssh_command(host: Host) -> list[str]:
    pythons = [host.python] if host.python else [sys.executable, "python3"]
    remote = shlex.join(["exec", "sh", "-c", _FIND_PYTHON, "sh", START_LOADER, *pythons])
    return ["ssh", "-T", *(word for option in _OPTIONS for word in ("-o", option)), "--", host.name, remote]


class HostsBackend(ClusterBackend):
    """Runs a node on each of the sweep file's `hosts` through ssh, and tries again those that are down."""

    def __init__(self, sweep: Sweep, experiments: Sequence[Experiment]) -> None:
        super().__init__(sweep, experiments)
        self._hosts = {host.name: host for host in sweep.hosts}
        if self._hosts.keys() - {LOCAL_HOST} and not shutil.which("ssh"):
            raise FatalError(f"{sweep.places['hosts']}: `hosts` needs ssh, and PATH has none; or pass --local")
        self._setup = setup_for(sweep, SSH)
        self._retry_at = dict.fromkeys(self._hosts, 0.0)
        self._pauses = dict.fromkeys(self._hosts, _FIRST_PAUSE)
        self._had_a_host_at = -math.inf
        self._has_begun = False

    def is_ready(self) -> bool:
        """Returns whether every host has joined or failed, so that the first run can start.

        The first call connects to all the hosts. Raises FatalError if they have all failed.
        """
        if not self._has_begun:
            self._has_begun = True
            self._launch_on_every_machine()
        if not self._nodes_in_use:
            raise self._no_node_left_error()
        return all(remote.has_joined for remote in self._nodes_in_use)

    def wait_reasons(self) -> list[WaitReason]:
        if any(remote.has_joined for remote in self._nodes_in_use) or self._had_a_host_at == -math.inf:
            return super().wait_reasons()
        return [*super().wait_reasons(), WaitReason("no host", "no host answers; isorun keeps trying for an hour")]

    def on_ready(self, remote: RemoteNode, ready: NodeReady) -> None:
        host = self._hosts[remote.title]
        self._pauses[host.name] = _FIRST_PAUSE
        gpus = [gpu for gpu in ready.gpus if gpu.is_among(host.devices)]
        for device in host.devices or ():
            if not any(gpu.answers_to(device) for gpu in gpus):
                self._say_once(f"{host.name} has no GPU {device}, which its `devices` name", "alert")
        super().on_ready(remote, structs.replace(ready, node=host.name, gpus=gpus))

    def diagnose_failed_start(self, remote: RemoteNode, error_text: str) -> NodeProblem:
        """Turns ssh's error text into the reason that a host did not join."""
        if any(line.startswith("isorun: ") for line in remote.link.last_lines):
            return super().diagnose_failed_start(remote, error_text)
        needs_a_person = "Host key" in error_text or "Permission denied" in error_text
        hint = f" See that `ssh {shlex.quote(remote.title)} true` works with no prompt" if needs_a_person else ""
        return NodeProblem(
            "unanswered", f"{remote.title} cannot be reached: {error_text.rstrip('.')}" + (f".{hint}" if hint else "")
        )

    def on_dismissed(self, remote: RemoteNode, problem: NodeProblem | None) -> None:
        """Records why a host's node was given up, and sets when to reconnect, doubling the pause each time."""
        name = remote.title
        self._retry_at[name] = time.monotonic() + self._pauses[name]
        self._pauses[name] = min(2 * self._pauses[name], _LONGEST_PAUSE)
        # Failing to reach a host harms no run, so it does not count towards the limit on lost nodes.
        if problem and not remote.has_joined and problem.kind != "unfit":
            self._problems.append(problem.text)
            if self._nodes_in_use or self._can_ask_again:
                self._say_once(f"{problem.text}. It is left out, and tried again later", "alert")
        else:
            super().on_dismissed(remote, problem)

    def _max_nodes_to_hold(self) -> int:
        """Returns the number of hosts that are not known to be unfit for this sweep.

        It is 0 if no host has been connected in the last hour, so that the sweep stops reconnecting.
        """
        is_patient = time.monotonic() < self._had_a_host_at + _PATIENCE_SECONDS
        return len(self._hosts.keys() - self._budget.unfit) if is_patient else 0

    def _request_or_release_nodes(self, state: SweepState) -> None:
        """Reconnects to the hosts that are due another try, as long as there are runs to start.

        Raises FatalError if all usable hosts have joined and none can take the waiting runs.
        """
        if joined := sum(remote.has_joined for remote in self._nodes_in_use):
            self._had_a_host_at = time.monotonic()
        if self._is_closing or not state.has_runs_to_start or not self._can_ask_again:
            return
        self._launch_on_every_machine()
        if state.is_stranded and joined == self._max_nodes_to_hold():
            raise FatalError(state.nodes.why_stranded())

    def _launch_on_every_machine(self) -> None:
        skipped = self._budget.unfit | {remote.title for remote in self._remotes.values()}
        for host in self._hosts.values():
            if host.name not in skipped and time.monotonic() >= self._retry_at[host.name]:
                self._launch_node(functools.partial(self._connect, host), host.name)

    def _connect(self, host: Host) -> RemoteConnection:
        """Starts a node on a host: through ssh, or directly for `local`."""
        if host.name != LOCAL_HOST:
            return TransferConnection(structs.replace(self._setup, name=host.name, command=ssh_command(host)))
        link = RemoteConnection(
            [*node_command(self.sweep), str(self.sweep.node_timeout)], os.environ | {SWEEP_MARK: self._setup.output}
        )
        link.queued_as = SSH
        return link
