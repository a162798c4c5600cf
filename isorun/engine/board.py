"""A snapshot of the sweep for the live view."""

import time
from collections import Counter

from isorun.engine.dispatcher import Dispatcher
from isorun.engine.nodes import Node
from isorun.engine.watcher import NodeRow, RunningRow, StatusSnapshot


def board_of(work: Dispatcher, nodes: list[Node], why_waiting: list[str]) -> StatusSnapshot:
    now, waiting = time.time(), len(work.lanes)
    rows = [
        RunningRow(
            label=live.run.label + (" (probing)" if live.order.probe_steps else ""),
            place=live.place.removeprefix("the "),
            seconds=now - live.started,
            metrics=live.progress.metrics if live.progress else {},
            host_bytes=live.progress.memory.host if live.progress else None,
        )
        for live in work.live.values()
    ]
    seconds_left = None
    if rows and (done := work.ended.total()):
        usual = work.busy_seconds / done
        seconds_left = (waiting * usual + sum(max(0, usual - row.seconds) for row in rows)) / len(rows)
    jobs_on = Counter(node.name for node in nodes)
    names = (node.name if jobs_on[node.name] == 1 else f"{node.name} (job {node.job})" for node in nodes)
    machines = [
        NodeRow(name if node.is_distant else None, node.machine.slots, len(node.live))
        for name, node in zip(names, nodes, strict=True)
    ]
    return StatusSnapshot(machines, rows, work.ended, work.total, waiting, why_waiting, seconds_left)
