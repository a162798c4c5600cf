"""A helper process that talks to Ray for the sweep.

No other process imports Ray, since Ray replaces signal handlers, starts threads and can exit the process silently.

For each connection to its Unix socket, it starts an actor that reserves GPUs and runs a node, and relays bytes between
the two. It prints the cluster's machines as a line of JSON whenever their free GPUs or CPUs change.
"""

import contextlib
import json
import logging
import os
import select
import shutil
import socket
import sys
import threading
import time
from typing import Any

_SURVEY_SECONDS = 1.0
_PIECE = 4 << 20


def _actor_class() -> type:
    """Returns the class of the Ray actor that starts a node.

    It is defined in a function so that Ray pickles its code, and not just its name. The other machine might not have
    isorun installed.
    """

    class Carrier:
        def start(self, code: str, sharers_variable: str, share: float) -> None:
            """Starts the node's process on this Ray machine, without the variables that Ray sets for actors."""
            import os
            import socket
            import subprocess
            import sys

            import ray

            # Ray sets RAY_* and OMP_NUM_THREADS for its actors, so drop them. Take the machine's own OMP_NUM_THREADS
            # from our parent, Ray's daemon.
            env = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
            env.pop("OMP_NUM_THREADS", None)
            try:
                with open(f"/proc/{os.getppid()}/environ", "rb") as file:
                    pairs = (os.fsdecode(pair).partition("=") for pair in file.read().split(b"\0"))
                    env |= {name: value for name, _, value in pairs if name == "OMP_NUM_THREADS"}
                with open("/proc/self/oom_score_adj", "w") as file:
                    file.write("0")
            except OSError:
                pass
            env["CUDA_VISIBLE_DEVICES"] = (
                ",".join(map(str, ray.get_gpu_ids())) if share else env.get("CUDA_VISIBLE_DEVICES", "")
            )
            if share < 0:  # `isorun doctor` passes -1, to see all of the machine's GPUs without reserving any
                del env["CUDA_VISIBLE_DEVICES"]
            here = next(node for node in ray.nodes() if node["NodeID"] == ray.get_runtime_context().get_node_id())
            room = here["Resources"].get("GPU", 0) // share if share > 0 else here["Resources"].get("CPU", 1)
            env[sharers_variable] = str(max(1, int(room)))
            self._stream, theirs = socket.socketpair()
            self._stream.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 << 20)
            theirs.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 << 20)
            # When an actor ends, Ray kills its direct children at once. With a shell in between, the node survives long
            # enough to stop its runs.
            command = ["sh", "-c", '"$@"; exit', "sh", sys.executable, "-c", code]
            with theirs:
                fd = theirs.fileno()
                self._process = subprocess.Popen(
                    command, stdin=fd, stdout=fd, stderr=fd, env=env, start_new_session=True
                )

        def write(self, data: bytes) -> None:
            self._stream.sendall(data)

        def read(self, most: int) -> bytes:
            return self._stream.recv(most)

        def finish(self) -> None:
            """Closes the stream to the node's process, and waits for that to exit."""
            self._stream.shutdown(2)
            self._process.wait()

    return Carrier


def main(address: str, path: str) -> None:
    """Joins the Ray cluster at `address`, and starts a node for each connection to the socket at `path`.

    It prints the cluster's machines as a line of JSON whenever they change, or an error if it cannot join.
    """
    report = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # Ray prints to stdout, so send that to stderr, away from the JSON reports
    os.environ |= {"RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    threading.Thread(target=_exit_when_sweep_exits, args=[path], daemon=True).start()
    try:
        import ray

        ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
    except Exception as error:
        print(json.dumps({"error": f"{type(error).__name__}: {error}"}), file=report)
        return
    (listener := socket.socket(socket.AF_UNIX)).bind(path)
    listener.listen(256)
    threading.Thread(target=_accept_connections, args=[ray, listener], daemon=True).start()
    before = None
    while True:
        if (now := _list_machines(ray)) != before:
            with contextlib.suppress(OSError):
                print(json.dumps({"machines": (before := now)}), file=report)
        time.sleep(_SURVEY_SECONDS)


_carrying: set[socket.socket] = set()


def _exit_when_sweep_exits(path: str) -> None:
    """Exits when the sweep does, after the nodes have sent their last files."""
    sys.stdin.buffer.read()
    shutil.rmtree(os.path.dirname(path), ignore_errors=True)
    while _carrying:
        time.sleep(0.05)
    os._exit(0)


def _list_machines(ray: Any) -> list[dict[str, Any]]:
    try:
        free = ray._private.state.available_resources_per_node()
    except Exception:  # this call is not available over ray://
        free = None
    machines = []
    for node in (node for node in ray.nodes() if node["Alive"]):
        has = node["Resources"]
        left = has if free is None else free.get(node["NodeID"], {})
        counts = {"gpus": has.get("GPU", 0), "free_gpus": left.get("GPU", 0), "free_cpus": left.get("CPU", 0)}
        counts["cpus"] = has.get("CPU", 0)
        machines.append(
            {"id": node["NodeID"], "name": node["NodeManagerHostname"]}
            | {key: int(count) for key, count in counts.items()}
        )
    return machines


def _accept_connections(ray: Any, listener: socket.socket) -> None:
    carrier = ray.remote(_actor_class())
    while True:
        _carrying.add(connection := listener.accept()[0])
        threading.Thread(target=_run_node_for, args=[ray, carrier, connection], daemon=True).start()


def _run_node_for(ray: Any, carrier: Any, connection: socket.socket) -> None:
    """Starts a Ray actor for one connection from the sweep, and passes bytes between the two until one ends."""
    actor = None
    incoming = connection.makefile("rb")
    try:
        request = json.loads(incoming.readline())
        options = {"max_concurrency": 4, "runtime_env": {"env_vars": {"RAY_worker_niceness": "0"}}}
        actor = carrier.options(**request["options"], **options).remote()
        started = actor.start.remote(*request["arguments"])
        if _await_grant(ray, started, connection):
            threading.Thread(target=_relay_node_output, args=[ray, actor, connection], daemon=True).start()
            while data := incoming.read1(_PIECE):
                ray.get(actor.write.remote(data))
    except Exception as error:
        with contextlib.suppress(OSError):
            connection.sendall(f"\nisorun: Ray says: {str(error).strip().splitlines()[-1]}\n".encode())
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
    if actor:
        # Wait for the node to end its runs, since killing the actor frees its GPUs for others.
        with contextlib.suppress(Exception):
            if ray.wait([started], timeout=0)[0]:
                ray.get(actor.finish.remote(), timeout=30)
        with contextlib.suppress(Exception):
            ray.kill(actor)
    _carrying.discard(connection)


def _await_grant(ray: Any, started: Any, connection: socket.socket) -> bool:
    """Waits until Ray has reserved the GPUs and started the actor, and returns True.

    Returns False if the sweep closes `connection` while the request is still waiting.
    """
    closed = select.poll()
    closed.register(connection, select.POLLHUP)
    while not ray.wait([started], timeout=0.2)[0]:
        if closed.poll(0):
            return False
    ray.get(started)
    return True


def _relay_node_output(ray: Any, actor: Any, connection: socket.socket) -> None:
    with contextlib.suppress(Exception):
        while data := ray.get(actor.read.remote(_PIECE)):
            connection.sendall(data)
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
