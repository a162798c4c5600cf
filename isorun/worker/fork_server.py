"""The server of `start: forkserver`: it only ever imports, and forks a keeper and a worker for each run."""

import json
import os
import signal
import socket

from isorun.worker import keeper, preload, procs
from isorun.worker import main as worker


def main(requests_fd: str, node: str) -> None:
    procs.die_with(int(node))
    requests = socket.socket(fileno=int(requests_fd))
    requests.set_inheritable(False)
    while True:
        message, fds, _, _ = socket.recv_fds(requests, 1 << 16, 4)
        if not message:
            return
        list(procs.reap())
        if not fds:
            if problem := preload.load(json.loads(message)):
                requests.send(problem.encode(errors="replace")[:1000])
                return
        elif preload.touched_cuda():  # a thread of some library may have done it since
            requests.send(b"the fork server has started CUDA")
            return
        elif not os.fork():
            break
        for fd in fds:
            os.close(fd)
    requests.close()
    control, sweep_pipe, queue_fd, orders_fd = fds
    with socket.socket(fileno=control) as to_node:
        keeper.fork_worker(to_node, sweep_pipe, [queue_fd, orders_fd])
    signal.signal(signal.SIGINT, signal.default_int_handler)
    preload.reseed()
    worker.main(str(queue_fd), str(orders_fd))
