"""Starts the node's process, on this machine or on a remote one."""

import math
import os
import sys

from isorun.backends.slurm import job
from isorun.model.errors import describe_os_error
from isorun.model.messages import NodeFault
from isorun.node.agent import NodeAgent
from isorun.node.streams import MARK, MessageWriter


def main(gpus: str, timeout: str = "inf", allocation: str = "shared") -> None:
    """Runs the node's process.

    `gpus` is "granted" to use only the GPUs that Slurm granted, or "all" where Slurm does not schedule GPUs. The node
    kills its runs if the sweep is silent for `timeout` seconds. `allocation` is "own" if the Slurm job was submitted
    for this node, which then reports the job's time limit.
    """
    events = 1
    try:
        orders, events = os.dup(0), os.dup(1)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)  # send stdout to stderr, so that a library's prints cannot mix with messages to the sweep
        job.hide_task_variables()
        seconds_left = job.seconds_left() if allocation == "own" else math.inf
        NodeAgent(orders, events, job.describe_host(has_all_gpus=gpus == "all"), float(timeout), seconds_left).serve()
    except OSError as error:
        MessageWriter(events, MARK).send(NodeFault(f"the node process cannot go on: {describe_os_error(error)}"))
        sys.exit(1)
