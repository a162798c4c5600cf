"""The fork server: imports libraries once, then forks a keeper and a worker for each run.

It never trains or starts CUDA itself.
"""

import json
import os
import signal
import socket

from isorun.worker import fork_safety, keeper, output, preload, procs
from isorun.worker import main as worker


def main(requests_fd: str, node: str) -> None:
    """Runs the fork server.

    Each fork becomes a keeper, whose child goes on to run `worker.main`. `requests_fd` is the socket on which the node
    sends requests, and `node` is the node's pid.
    """
    procs.die_with(int(node))
    os.close(output.hold_back())
    with socket.socket(fileno=int(requests_fd)) as requests:
        requests.set_inheritable(False)
        if not (fds := _serve(requests)):
            os._exit(0)  # skip the libraries' exit hooks, which should run only in the forked workers
    control, sweep_pipe, queue_fd, orders_fd = fds
    with socket.socket(fileno=control) as to_node:
        output_pipe = keeper.fork_worker(to_node, sweep_pipe, [queue_fd, orders_fd])
    signal.signal(signal.SIGINT, signal.default_int_handler)
    fork_safety.separate_from_siblings()
    worker.main(str(queue_fd), str(orders_fd), output_pipe)


def _serve(requests: socket.socket) -> list[int]:
    """Handles the node's requests, each of which is to import modules or to fork for a run.

    In a fork it returns the run's file descriptors. In the server it returns [] when the node closes the socket, or
    when forking is no longer safe.
    """
    check = fork_safety.ForkCheck()
    while True:
        message, fds, _, _ = socket.recv_fds(requests, 1 << 20, 4)
        list(procs.reap())
        problem = None
        if not message or preload.is_outdated():
            return []
        if not fds:
            problem = preload.load(**json.loads(message), check=check)
            fork_safety.keep_temporary_folders()
        elif preload.touched_cuda():  # a library's thread may have started CUDA since the imports
            problem = preload.Problem("the fork server has started CUDA")
        elif not os.fork():
            return fds
        if problem:
            requests.send(json.dumps(problem._asdict()).encode())
            return []
        for fd in fds:
            os.close(fd)
