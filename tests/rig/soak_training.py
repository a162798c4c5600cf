"""The training of soak.py. It notes what it does, and any promise that it sees broken."""

import fcntl
import os
import signal
import sys
import time

import isorun

import fake_gpu
from trainings import HELD, see


def fit(kind, n, batch=1, accum=1):
    run, rank = isorun.current(), int(os.environ.get("RANK", 0))

    def note(what):
        see(run=run.dir.name, attempt=run.attempt, rank=rank, what=what)

    def lock(name, how, promise):
        """Forks inherit it, so it lasts as long as any of the tree."""
        HELD.append(os.open(f"{name}.lock", os.O_CREAT))
        try:
            fcntl.flock(HELD[-1], how | fcntl.LOCK_NB)
        except BlockingIOError:
            note(f"broken: {promise}")

    note("started")
    lock(f"{run.dir.name}.{rank}", fcntl.LOCK_EX, "one live attempt")
    lock(f"gpu{fake_gpu.visible()[rank]}", fcntl.LOCK_SH if kind == "packed" else fcntl.LOCK_EX, "a GPU of its own")
    isorun.log({f"attempt_{run.attempt}": 1})
    note("logged")
    HELD.append(fake_gpu.alloc({"packed": 6000, "hopeless": 99000}.get(kind, 9000 * batch), rank))
    if kind == "litter" and not os.fork():
        os.setsid()
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        time.sleep(600)
        os._exit(0)
    time.sleep(0.3)
    if kind == "bug":
        raise ValueError("a bug")
    isorun.log(score=int(n) * batch * accum)
    print("printed", n)
    note("done")


if __name__ == "__main__":
    fit(**dict(word.removeprefix("--").split("=") for word in sys.argv[1:]))
