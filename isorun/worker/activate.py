"""Runs a command with the variables that `conda activate PREFIX` would set, without needing conda.

Usage: `python activate.py PREFIX KEPT COMMAND...`. KEPT is a JSON list of the variables that the sweep file or isorun
has set. Activation does not replace those, but it can extend one such as PATH.
"""

import glob
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from typing import Any

_SCRIPT = 'isorun_out=$1; shift; for isorun_script; do . "$isorun_script"; done; command -p env -0 >"$isorun_out"'


def main(prefix: str, kept: str, *command: str) -> None:
    """Replaces this process with `command`, run in the conda environment at `prefix`.

    `kept` is a JSON list of variables that activation must not replace, though it may extend one such as PATH.
    """
    env = dict(os.environ, CONDA_PREFIX=prefix, CONDA_DEFAULT_ENV=os.path.basename(prefix))
    folder = glob.escape(prefix)
    for path in sorted(glob.glob(f"{folder}/etc/conda/env_vars.d/*.json")):
        env |= _read_json(path)
    env |= _read_json(f"{prefix}/conda-meta/state").get("env_vars", {})  # from `conda env config vars set`
    if scripts := sorted(glob.glob(f"{folder}/etc/conda/activate.d/*.sh")):
        env = _env_after_sourcing(scripts, env)
    for name in json.loads(kept):
        is_extended = name.endswith("PATH") and os.environ.get(name, "") in env.get(name, "")
        if name in os.environ and not is_extended:
            env[name] = os.environ[name]
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, env)
    except OSError as error:
        sys.exit(f"isorun: could not start {command[0]}: {error.strerror}")


def _read_json(path: str) -> dict[str, Any]:
    try:
        with open(path, "rb") as file:
            return dict(json.load(file))
    except FileNotFoundError:
        return {}


def _env_after_sourcing(scripts: list[str], env: dict[str, str]) -> dict[str, str]:
    with tempfile.NamedTemporaryFile() as variables:
        subprocess.run([shutil.which("bash") or "sh", "-c", _SCRIPT, "sh", variables.name, *scripts], env=env)
        pairs = [os.fsdecode(pair).partition("=") for pair in variables.read().split(b"\0") if pair]
    if not pairs:
        sys.exit(f"isorun: a script in {os.path.dirname(scripts[0])} ended its shell, so the environment is not active")
    return {name: value for name, _, value in pairs if name not in ("_", "SHLVL") or name in env}


if __name__ == "__main__":
    main(*sys.argv[1:])
