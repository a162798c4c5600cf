"""Seeds the random generators of the training's process and of its ranks.

Helper processes, such as a pool's workers, are not seeded, since they would then all draw the same numbers.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import random
import sys
import zlib
from typing import Any

from isorun.worker.appending import AppendingFile
from isorun.worker.files import watch
from isorun.worker.hooks import when_imported

SEEDED_AS = "ISORUN_SEEDED"  # the rank of the nearest ancestor process that was seeded


def seed_generators(seed: int | None) -> None:
    """Seeds `random` now, and NumPy and torch once each is imported. It does nothing if `seed` is None."""
    if seed is not None:
        random.seed(seed)
        when_imported("numpy.random", lambda module: module.seed(seed))
        when_imported("torch", lambda module: module.manual_seed(seed))


def mark_as_program() -> None:
    """Marks this process as the seeded one for its rank, so that its helper processes are not seeded.

    The mark is an environment variable, which child processes inherit.
    """
    os.environ[SEEDED_AS] = _rank_id()


def seed_if_program(seed: int) -> None:
    """Seeds this Python if it is the training or one of its ranks. Call it as any Python of a run starts."""
    from isorun.worker import procs

    words = procs.command_line(os.getpid()).split()
    if "--multiprocessing-fork" in words or "multiprocessing.forkserver" in words:
        when_imported("torch.multiprocessing.spawn", functools.partial(_seed_spawned_ranks, seed))
        return
    # Do not seed a `python -c` that does a chore, such as picking a port, unless it is the run's own command.
    is_chore = sys.argv[:1] == ["-c"] and os.getppid() != os.getsid(0)
    if is_chore or os.environ.get(SEEDED_AS) == _rank_id():
        return
    if not _is_launcher():
        mark_as_program()
    # A shell script can start the same program several times, as for folds. Each later start gets a different seed,
    # derived from the run's.
    program = (
        sys.argv[0] if sys.argv[:1] != ["-m"] else " ".join(words[: words.index("-m") + 2] if "-m" in words else [])
    )
    earlier = _count_earlier_starts(f"{_rank_id()} {program}")
    seed_generators(zlib.crc32(f"{seed} {earlier}".encode()) if earlier else seed)


def _rank_id() -> str:
    """Returns an id for this process's rank, made of torchrun's run id and LOCAL_RANK.

    The run id tells torchrun's rank 0 from the process that launched it, so that rank 0 is seeded too. In Lightning,
    the launching process is itself rank 0.
    """
    return f"{os.environ.get('TORCHELASTIC_RUN_ID', '')}:{os.environ.get('LOCAL_RANK', '0')}"


def _is_launcher() -> bool:
    """Returns whether this Python only launches the training, as in `accelerate launch train.py`."""
    names_a_program = any(word.endswith(".py") or word in ("-m", "--module") for word in sys.argv[1:])
    return names_a_program and not sys.argv[0].endswith(".py")


def _count_earlier_starts(program: str) -> int:
    """Records this start of `program`, and returns how often it has started before in this attempt.

    The starts are recorded in the attempt's log of opened files, since all of the attempt's processes share that log.
    """
    with contextlib.suppress(KeyError, OSError):
        log = json.loads(os.environ[watch.SETTINGS])["log"]
        start = json.dumps({"seeded": program})[:-1].encode()
        own = b'%s, "pid": %d}' % (start, os.getpid())
        AppendingFile(log).append(own + b"\n")
        with open(os.open(log, os.O_RDONLY), "rb") as file:
            starts = [line for line in file.read().splitlines() if line.startswith(start)]
        return starts.index(own) if own in starts else 0
    return 0


def _seed_spawned_ranks(seed: int, spawn: Any) -> None:
    """Seeds each rank that `torch.multiprocessing.spawn` starts, but not a pool's workers."""
    if original := getattr(spawn, "_wrap", None):

        @functools.wraps(original)
        def run_rank(*args: Any, **kwargs: Any) -> Any:
            seed_generators(seed)
            return original(*args, **kwargs)

        spawn._wrap = run_rank
