"""Sends random signals to isorun's own processes, restarts the sweep until it is done, and checks its promises.

    python tests/rig/soak.py --signals 1000 --seed 1

The seed fixes the choices, not their timing. A round that breaks a promise keeps its folder.
"""

import argparse
import contextlib
import os
import random
import re
import shutil
import sys
import tempfile
import threading
import time
from collections import defaultdict
from pathlib import Path
from signal import SIGCONT, SIGKILL, SIGSTOP, SIGTERM

import psutil

from lab import Lab, readers_of, statuses, until

KINDS = {
    "function": {},
    "script": {"entry": "soak_training.py"},
    "command": {"command": "{python} soak_training.py {flags}", "metrics": {"printed": r"printed (\d+)"}},
    "bug": {},
    "hopeless": {},
    "packed": {"gpu_memory": "7GiB", "grid": {"n": [1, 2, 3, 4]}},
    "litter": {},
    "split": {"params": {"batch": 4, "accum": 1}, "batch": {"param": "batch", "accumulate": "accum"}},
    "ranks": {"ranks": 2},
}
ODDS = {"sweep": 1, "its group": 1, "node": 2, "reader": 2, "keeper": 4}


def soak(root, signals, seed):
    """The promises that were broken."""
    choices, broken, sent = random.Random(seed), [], 0
    while sent < signals:
        round = _Round(Path(tempfile.mkdtemp(dir=root)), choices, signals - sent)
        try:
            faults = [f"{round.lab.dir}: {fault}" for fault in [*round.torment(), *round.audit()]]
        finally:
            for process in round.lab.survivors():
                _send(process, SIGKILL)
        sent, broken = sent + round.sent, broken + faults
        if not faults:
            shutil.rmtree(round.lab.dir.parent)
    return broken


class _Round:
    def __init__(self, root, choices, most_signals):
        self.lab, self.sent = Lab(root), 0
        self._choices, self._most, self._hit, self._thaws = choices, most_signals, set(), []
        self.lab.fake_gpus(16, 16)
        shutil.copy(Path(__file__).with_name("soak_training.py"), self.lab.dir)
        mix = [keys | {"name": kind, "params": keys.get("params", {}) | {"kind": kind}} for kind, keys in KINDS.items()]
        self.lab.write(
            *choices.sample(mix, len(mix)),
            defaults={"entry": "soak_training.py:fit", "grid": {"n": [1, 2]}, "grace": 1},
            start=choices.choice(["auto", "spawn", "forkserver"]),
            preload=["decimal"],
        )

    def torment(self):
        while True:
            sweep, is_doomed = self.lab.start(start_new_session=True), False
            process, deadline = psutil.Process(sweep.pid), time.monotonic() + 180
            while sweep.poll() is None:
                assert time.monotonic() < deadline, "the sweep hung"
                if not is_doomed and self.sent < self._most:
                    is_doomed = self._signal_something(process)
                time.sleep(self._choices.uniform(0, 0.5))
            is_over = sweep.returncode in (0, 1)
            if is_over or self._choices.random() < 0.5:  # otherwise the next start races the clean-up
                [thaw.join() for thaw in self._thaws]
                until(lambda: not self.lab.survivors())
            if is_over and not {"pending", "interrupted"} & {*statuses(self.lab.results())}:
                return ["a traceback"] * ("Traceback (most" in self.lab.console())

    def _signal_something(self, sweep):
        """True if the sweep will end of it, and is to be left to do so."""
        targets = defaultdict(list, {"sweep": [sweep], "its group": [sweep]})
        with contextlib.suppress(psutil.Error, OSError):
            for node in (one for one in sweep.children() if "isorun.backends.node_main" in one.cmdline()):
                targets["node"], targets["reader"] = [node], readers_of(node)
                ours = (one for one in node.children(recursive=True) if " isorun." in " ".join(one.cmdline()))
                targets["keeper"] = [one for one in ours if os.getsid(one.pid) == one.pid]
        if not targets["keeper"] and self._choices.random() > 0.04:  # mostly once there is something to lose
            return False
        roles = [role for role in ODDS if targets[role]]
        (role,) = self._choices.choices(roles, [ODDS[role] for role in roles])
        victim, number = self._choices.choice(targets[role]), self._choices.choice([SIGKILL, SIGKILL, SIGTERM, SIGSTOP])
        self.sent += _send(victim, number, role == "its group")
        if number == SIGSTOP:
            seconds = self._choices.uniform(0.05, 1.5)
            self._thaws.append(threading.Timer(seconds, _send, (victim, SIGCONT, role == "its group")))
            self._thaws[-1].start()
            return False
        self._hit.add(victim.pid)
        return role in ("sweep", "its group", "node") and self._choices.random() < 0.7

    def audit(self):
        seen, console = self.lab.seen(), self.lab.console()
        yield from (f"{one['run']}: {one['what']}" for one in seen if one["what"].startswith("broken"))
        for record in self.lab.results():
            run = Path(record["dir"]).name
            faults = self._faults_of(record, [one for one in seen if one["run"] == run], console)
            yield from (f"{run}: {fault}" for fault in faults)

    def _faults_of(self, record, seen, console):
        attempts, short_id, ranks = statuses(record["attempts"]), record["id"][:8], 1 + (record["name"] == "ranks")
        starts = [(one["attempt"], one["rank"]) for one in seen if one["what"] == "started"]
        if len(starts) != len(set(starts)) or max(starts, default=[0])[0] > len(attempts):
            yield "an attempt is missing from the journal"
        if "ok" in attempts[:-1] or re.search(f"(?s) ok +{short_id}.* started +{short_id}", console):
            yield "it ran again after it was ok"
        for one in (one for one in seen if one["what"] == "logged" and not one["rank"]):
            if f"attempt_{one['attempt']}" not in record["metrics"]:
                yield f"a metric of attempt {one['attempt']} was lost"
        last, error = [one for one in seen if one["attempt"] == len(attempts)], record["error"] or ""
        was_hit = len({one["rank"] for one in last}) < ranks or any(one["parent"] in self._hit for one in last)
        score = record["params"]["n"] * record["params"].get("batch", 1)
        printed_is_read = record["name"] != "command" or record["metrics"].get("printed") == score or record["warnings"]
        is_true = {
            "ok": sum(one["what"] == "done" for one in last) == ranks and record["metrics"].get("score") == score,
            "oom": record["name"] == "hopeless",
            "failed": (record["name"] == "bug" and "a bug" in error) or ("killed" in error and was_hit),
        }
        if not is_true.get(record["status"]) or (record["status"] == "ok" and not printed_is_read):
            yield f"it is not truly {record['status']}: {error}"


def _send(process, number, to_group=False):
    with contextlib.suppress(psutil.Error, OSError):
        os.killpg(process.pid, number) if to_group and process.is_running() else process.send_signal(number)
        return True
    return False


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--signals", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    faults = soak(tempfile.gettempdir(), args.signals, args.seed)
    print(*faults, f"{args.signals} signals, {len(faults)} broken promises", sep="\n")
    sys.exit(bool(faults))
