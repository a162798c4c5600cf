"""The worker process: preloads libraries if asked, runs one training, and reports how it ended."""

from __future__ import annotations

import faulthandler
import importlib
import json
import os
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from types import FrameType, TracebackType
from typing import Any

from isorun.worker import (
    arguments,
    client,
    commands,
    entry,
    output,
    preload,
    preload_guard,
    probe,
    procs,
    stacks,
    trackers,
    trainers,
)
from isorun.worker.counters import MemoryCounters
from isorun.worker.fast_exit import FastExit
from isorun.worker.files import watch
from isorun.worker.import_watch import ImportWatch
from isorun.worker.queue import Writer
from isorun.worker.signal_pipe import SignalPipe

MAX_EXCEPTIONS = 20
MAX_MESSAGE = 8000
MAX_FRAMES = 100


def main(queue_fd: str, orders_fd: str, output_pipe: int | None = None) -> None:
    """Preloads libraries if the node orders that, and then runs one training.

    `output_pipe` is given if this process's output is going to a temporary file for now. The output is sent to that
    pipe when the run starts.
    """
    os.set_inheritable(int(queue_fd), False)
    queue = Writer(Connection(int(queue_fd), readable=False))
    faulthandler.enable()
    stacks.answer_requests()
    with open(int(orders_fd), "rb") as orders:
        while True:
            fast_exit = FastExit.if_safe()  # prepare this now, while the worker is waiting anyway
            if "preload" not in (order := json.loads(orders.readline() or sys.exit())):
                break
            output_pipe = output_pipe or output.hold_back()
            if problem := preload.load(**order["preload"]):
                queue.report("Declined", **problem._asdict())
                return
    if order["run_settings"]:
        if preload.is_outdated():
            return  # the node then starts the run cold
        if why := preload.unfit_for(entry.import_folder(order["entry"]["target"], order["entry"]["workdir"])):
            queue.report("Declined", why=why)
            return
        _apply_run_settings(**order["run_settings"])
    if output_pipe:
        output.release(output_pipe)
    commands.follow_children(order["hooks"]["seed"])
    if order["watch"]:
        ImportWatch(
            order["watch"]["modules"] or (), lambda module, safe: queue.report("Imported", module=module, safe=safe)
        )
    client.connect(queue)
    watch.start()
    if fast_exit:
        fast_exit.note_own_files()
    pid = os.getpid()
    try:
        _run_training(order["entry"] | order["hooks"], queue, is_warm=bool(order["run_settings"]))
    except SystemExit as leaving:
        if leaving.code not in (None, 0):
            raise
    if fast_exit and os.getpid() == pid:
        fast_exit.take()


def _apply_run_settings(cwd: str, env: dict[str, str]) -> None:
    """Switches a warm worker to its run's working folder and environment variables."""
    os.chdir(cwd)
    os.environ.update(env)
    importlib.invalidate_caches()


def _run_training(call: dict[str, Any], queue: Writer, *, is_warm: bool) -> None:
    """Installs isorun's hooks, runs the user's script or function, and tells the node how it ended.

    If the training raises an exception, it prints the traceback and exits with code 1.
    """
    counters = MemoryCounters(queue)
    pid = os.getpid()
    was_told_to_stop = _listen_for_signals()
    if os.environ.get("CUDA_VISIBLE_DEVICES"):
        counters.follow_torch()

    def finish(how: str, error: BaseException | None = None) -> None:
        if os.getpid() == pid:  # if the training calls os.fork(), the child can get here too, and must not report
            counters.report_end()
            how = "terminated" if error is None and was_told_to_stop() else how
            chain = list(_exception_chain(error))
            exceptions = list(map(_describe, chain))
            tracebacks = list(map(_frames_of, chain))
            queue.report(
                "Finished", how=how, exceptions=exceptions, tracebacks=tracebacks, written=watch.last_written()
            )
            if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL and not procs.catches(pid, signal.SIGTERM):
                signal.signal(signal.SIGTERM, _stop_waiting_for_threads)

    def end_probe() -> None:
        counters.report_end()
        queue.report("Probed")

    client.announce_ranks()
    trainers.follow_transformers()
    trackers.follow_all()
    arguments.follow_fire(call["args"])
    arguments.follow_argparse(call["args"], call["seed"], lambda names: queue.report("FlagsIgnored", params=names))
    if call["probe_steps"]:
        probe.end_after(call["probe_steps"], lambda kind: queue.report("Stepped", kind=kind), end_probe)
    if is_warm:
        preload_guard.install(lambda module: queue.report("LoadedTooEarly", module=module))
    queue.report("Began")
    try:
        entry.run(call)
    except SystemExit as leaving:
        finish("exited", leaving if leaving.code not in (None, 0) else None)
        raise
    except BaseException as error:
        error.__traceback__ = _without_our_frames(error.__traceback__)
        try:
            sys.excepthook(type(error), error, error.__traceback__)
        finally:
            finish("raised", error)
        raise SystemExit(1) from None
    finish("returned")


def _stop_waiting_for_threads(number: int, frame: FrameType | None) -> None:
    """Handles SIGTERM after the training has ended, while Python waits for its leftover threads.

    Raising here ends that wait, and Python still runs exit hooks and flushes files.
    """
    signal.signal(number, signal.SIG_DFL)
    raise SystemExit("isorun: no longer waiting for this run's threads")


def _listen_for_signals() -> Callable[[], bool]:
    """Returns a function that tells whether the training has caught SIGTERM or SIGINT.

    Lightning and many scripts catch these and then exit normally, which would otherwise look like a finished training.
    """
    (signals := SignalPipe()).listen()
    os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))
    return lambda: not {signal.SIGTERM, signal.SIGINT}.isdisjoint(signals.take())


def _exception_chain(last: BaseException | None) -> Iterator[BaseException]:
    """Yields an exception and all that led to it, even where `from None` hides that from the traceback."""
    waiting = [last]
    seen = set[int]()
    while waiting and len(seen) < MAX_EXCEPTIONS:
        if isinstance(error := waiting.pop(0), BaseException) and id(error) not in seen:
            seen.add(id(error))
            yield error
            members = getattr(error, "exceptions", ())
            waiting += [error.__cause__, error.__context__, *(members if isinstance(members, tuple) else ())]


def _describe(error: BaseException) -> str:
    """Returns an exception as `Type: message`, shortened if it is very long."""
    kind = type(error)
    name = kind.__qualname__ if kind.__module__ in ("builtins", "__main__") else f"{kind.__module__}.{kind.__name__}"
    try:
        message = str(error)
    except Exception:
        message = ""
    # Keep both ends: a message that holds a traceback, as a DataLoader worker's does, has the real error last.
    if len(message) > MAX_MESSAGE:
        message = f"{message[: MAX_MESSAGE // 2]}\n...\n{message[-MAX_MESSAGE // 2 :]}"
    return f"{name}: {message}" if message else name


def _frames_of(error: BaseException) -> str:
    """Returns an exception's traceback as `File "...", line N, in f` lines.

    The traceback in the log cannot be relied on, since a library such as rich can print it in another format.
    """
    frames = [(frame.f_code, line) for frame, line in traceback.walk_tb(error.__traceback__)][-MAX_FRAMES:]
    return "\n".join(f'File "{code.co_filename}", line {line}, in {code.co_name}' for code, line in frames)


def _without_our_frames(frames: TracebackType | None) -> TracebackType | None:
    ours = (os.path.dirname(__file__), "<frozen importlib")
    while frames and frames.tb_frame.f_code.co_filename.startswith(ours):
        frames = frames.tb_next
    return frames
