"""The first code to run on a remote machine: it unpacks isorun and starts `node_side`.

This file arrives on stdin, followed by a zip of isorun, so both machines have the same version. It must run on any
Python 3, to be able to report that Python is too old or lacks a package. Such errors start with `isorun: `.
"""

import importlib.util
import io
import os
import shlex
import shutil
import stat
import sys
import tempfile
import zipfile

NEEDS = {"msgspec": "msgspec", "psutil": "psutil", "pynvml": "nvidia-ml-py"}


def _private_folder() -> str:
    """Returns a temporary folder that only this user can access, creating it if need be."""
    # Prefer /var/tmp, since /tmp is often in RAM and checkpoints would fill it.
    base = tempfile.gettempdir() if "TMPDIR" in os.environ or not os.access("/var/tmp", os.W_OK) else "/var/tmp"
    folder = os.path.join(os.path.realpath(base), "isorun-" + str(os.getuid()))
    os.makedirs(folder, 0o700, exist_ok=True)
    status = os.lstat(folder)
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or status.st_mode & 0o077:
        sys.exit("isorun: " + folder + " is not this user's alone; remove it, or set TMPDIR there")
    return folder


def main() -> None:
    """Reads a zip of isorun from stdin, checks this Python, unpacks the zip, and runs `node_side.serve`."""
    package = sys.stdin.buffer.read(int(sys.stdin.buffer.readline()))
    sys.path[:] = [folder for folder in sys.path if folder]
    if sys.version_info[:2] < (3, 10):  # noqa: UP036
        sys.exit("isorun: " + sys.executable + " is older than Python 3.10; give this host another `python`")
    missing = [NEEDS[name] for name in NEEDS if not importlib.util.find_spec(name)]
    if missing:
        command = shlex.join([sys.executable, "-m", "pip", "install", *missing])
        sys.exit("isorun: its Python lacks packages; run this there: " + command)
    folder = tempfile.mkdtemp(prefix="code-" + str(os.getpid()) + "-", dir=_private_folder())
    try:
        zipfile.ZipFile(io.BytesIO(package)).extractall(folder)
        boot = {"__file__": os.path.join(folder, "isorun", "boot.py")}
        with open(boot["__file__"]) as source:
            exec(source.read() + "\nimport_isorun()", boot | {"__name__": "boot"})
        importlib.import_module("isorun.backends.transfer.node_side").serve(os.path.dirname(folder), folder)
    finally:
        shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)  # skip Python's normal shutdown, since a thread might still be blocked reading stdin


if __name__ == "__main__":
    main()
