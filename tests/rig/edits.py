"""A small project whose files are edited while a sweep runs."""

import subprocess

from lab import until

TRAIN = """
import json, os, sys, time, isorun
from pack import model

def fit(**params):
    loss = model.SCALE * json.load(open("conf/base.json"))["k"] * len(open("data/set.bin").read())
    isorun.log(loss=loss + len(open("../beside.txt").read()))
    open("started.txt", "w").close(), open(os.environ["FLAGS"] + "/started", "w").close()
    while not os.path.exists(os.environ["FLAGS"] + "/go"):
        time.sleep(0.02)

if __name__ == "__main__":
    fit()
"""
PROGRAMS = {
    "function": {"entry": "train.py:fit"},
    "script": {"entry": "train.py"},
    "module": {"entry": "train:fit"},
    "command": {"command": "{python} train.py {flags}"},
    "python -m": {"command": "{python} -m train {flags}"},
    "shell script": {"command": "bash bin/job.sh {python} {flags}"},
}


def git(lab, *words):
    subprocess.run(
        ["git", "-c", "user.name=test", "-c", "user.email=test@example.org", *words], cwd=lab.dir, check=True
    )


def sweep_with_edits(lab, program, edits, *args, **top):
    """The edits come while the first of three seeds runs. A text of None deletes the file."""
    files = {"train.py": TRAIN, "pack/model.py": "SCALE = 1", "conf/base.json": '{"k": 1}', "data/set.bin": "x"}
    for name, text in (
        files | {"../beside.txt": "", "bin/job.sh": 'cd "$(dirname "${BASH_SOURCE[0]}")/.." && exec "$1" train.py'}
    ).items():
        lab.script(text, name)
    flags = lab.dir.parent
    lab.write(
        program | {"seeds": [0, 1, 2]}, env={"FLAGS": str(flags)}, objective={"metric": "loss", "goal": "min"}, **top
    )
    sweep = lab.start(*args)
    until((flags / "started").exists)
    for name, text in edits.items():
        (lab.dir / name).unlink() if text is None else lab.script(text, name)
    (flags / "go").touch()
    assert sweep.wait(60) == 0
    return lab.results()
