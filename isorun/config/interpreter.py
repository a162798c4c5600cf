"""An experiment's `python`: the interpreter that it names, and whether isorun's worker can run in it."""

import json
import os
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

from isorun.config import values
from isorun.config.section import Section

OLDEST = (3, 9)
_PATIENCE_SECONDS = 60
_QUESTION = "import json, sys; print(json.dumps(sys.version_info[:2]))"
_HAS_MODULE = "import importlib.util, sys; sys.exit(not importlib.util.find_spec(sys.argv[1]))"


class _Answer(NamedTuple):
    """How a short test in another Python interpreter ended."""

    exit_code: int
    last_line: str


def read_python(section: Section, workdir: Path) -> str | None:
    """Returns the path of the interpreter that the `python` key names.

    Symlinks are not resolved: a venv's `bin/python` is a link, and starting its target would leave the venv.
    """
    if not (name := section.parsed("python", values.expand_path)):
        return None
    path = os.path.abspath(workdir / name)
    if os.path.isdir(path):
        return os.path.join(path, "bin", "python")
    return path if os.sep in name or os.path.exists(path) else os.path.abspath(shutil.which(name) or path)


def why_unusable(python: str, *, runs_an_entry: bool) -> str | None:
    """Returns why runs cannot use this interpreter, or None if they can.

    Its version is checked only if `runs_an_entry`, since isorun's worker then runs in it.
    """
    if not os.path.isfile(python):
        return f"there is no interpreter {python}; give its path, or the folder of a venv or a conda environment"
    answer = _run_python(python, _QUESTION)
    try:
        version = tuple(json.loads(answer.last_line))
    except (ValueError, TypeError):
        return f"{python} does not run Python code ({answer.last_line or 'it printed nothing'}); check that path"
    if runs_an_entry and version < OLDEST:
        found, needed = (".".join(map(str, numbers)) for numbers in (version, OLDEST))
        return f"{python} is Python {found}, and an `entry` needs {needed}; write a `command` with `{{python}}`"
    return None


def has_module(python: str, package: str) -> bool:
    return _run_python(python, _HAS_MODULE, package).exit_code == 0


def _run_python(python: str, *words: str) -> _Answer:
    try:
        done = subprocess.run(
            [python, "-c", *words], cwd="/", input=b"", capture_output=True, timeout=_PATIENCE_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return _Answer(1, getattr(error, "strerror", None) or "it does not answer")
    printed = done.stderr if done.returncode else done.stdout
    return _Answer(done.returncode, printed.decode(errors="replace").strip().rpartition("\n")[2][:200])
