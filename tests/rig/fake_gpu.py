#!/usr/bin/env python3
"""Simulated NVIDIA GPUs, seen through the real pynvml. Needs Linux and a C compiler.

    fake_gpu.py --gpus 16,16,40 [--lag-ms 500] [--host-pids] -- COMMAND ...

Inside COMMAND, NVML reports those cards (sizes in GiB), and a training takes memory with
`fake_gpu.alloc(mib)`. It models memory, pinning and process lifetime. It does not model compute or
torch's caching allocator, so it says nothing about GPU speed, and torch.cuda stays unavailable.
"""

import argparse
import ctypes
import fcntl
import itertools
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

MIB = 1 << 20
CONTEXT_MIB = 400
HERE = Path(__file__).resolve().parent

_serial = itertools.count()
_contexts: dict[int, "Block"] = {}
_context_pid: int | None = None


def uuid(index: int) -> str:
    node = int(os.environ.get("SLURMD_NODENAME", "n0")[1:])
    return f"GPU-{0xA0000000 + (index << 20):08x}-5151-5151-5151-{node:012x}"


def install(
    folder: Path, gib: Sequence[float], lag_ms: int = 0, host_pids: bool = False, load: int = 20
) -> dict[str, str]:
    """Set the cards up in `folder`, and return the environment variables that select them.

    lag_ms: how long memory still shows as used after its owner ends.
    host_pids: report pids that mean nothing here, as NVML does inside a container.
    load: the utilization, in percent, that each process adds.
    Files in `folder`, each holding a number, change the driver's state, also while a command runs:
      gpuN/lost          1: it has fallen off the bus
      gpuN/compute_mode  3 lets only one process use it, and 2 none
      gpuN/graphics_mib  held by a display server
      gpuN/unlisted_mib  held by no listed process
      gpuN/ecc_errors    that could not be corrected
      wddm               1: no process has a size, as under WSL
      numa               1: it is a GH200
      unified            1: it has no memory figure, as a GB10
    """
    for index, size in enumerate(gib):
        (folder / f"gpu{index}").mkdir(parents=True)
        (folder / f"gpu{index}/total").write_text(str(int(size * 1024) * MIB))
    folder.mkdir(exist_ok=True)
    settings = {"count": len(gib), "lag_ms": lag_ms, "pid_offset": 5_000_000 * host_pids, "load": load}
    for name, value in settings.items():
        (folder / name).write_text(str(value))
    subprocess.run(["cc", "-shared", "-fPIC", "-o", folder / "libnvidia-ml.so.1", HERE / "nvml.c"], check=True)
    paths = {"LD_LIBRARY_PATH": folder, "PYTHONPATH": HERE}
    joined = {name: os.pathsep.join(filter(None, [str(path), os.environ.get(name)])) for name, path in paths.items()}
    return {"FAKE_GPU_DIR": str(folder), **joined}


def _setting(name: str) -> int:
    path = Path(os.environ["FAKE_GPU_DIR"], name)
    return int(path.read_text() or 0) if path.exists() else 0


def visible() -> list[int]:
    """The NVML indices of cuda:0, cuda:1, ... by CUDA's rules; the biggest card counts as the fastest."""
    order = list(range(_setting("count")))
    if os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
        order.sort(key=lambda index: -_setting(f"gpu{index}/total"))
    if "CUDA_VISIBLE_DEVICES" not in os.environ:
        return order
    found = []
    for word in os.environ["CUDA_VISIBLE_DEVICES"].split(","):
        word = word.strip()
        matches = (
            order[int(word) :][:1] if word.isdigit() else [i for i in order if word[4:] and uuid(i).startswith(word)]
        )
        if len(matches) != 1:
            break
        found += matches
    return found


def free_mib(index: int) -> int:
    memory = (ctypes.c_uint64 * 3)()
    nvml = ctypes.CDLL(os.path.join(os.environ["FAKE_GPU_DIR"], "libnvidia-ml.so.1"))
    if nvml.nvmlDeviceGetMemoryInfo(ctypes.c_void_p(index + 1), memory):
        raise RuntimeError("CUDA error: unspecified launch failure")
    return int(memory[1]) // MIB


class Block:
    """Memory on one card, held until `free`, collection, or the end of every process that shares it."""

    def __init__(self, index: int, mib: int) -> None:
        self.fd = -1
        folder = Path(os.environ["FAKE_GPU_DIR"], f"gpu{index}")
        with open(folder / "total") as turn:
            fcntl.flock(turn, fcntl.LOCK_EX)
            if mib > (free := free_mib(index)):
                error = getattr(sys.modules.get("torch"), "OutOfMemoryError", RuntimeError)
                total = _setting(f"gpu{index}/total") / 2**30
                raise error(
                    f"CUDA out of memory. Tried to allocate {mib:.2f} MiB. GPU 0 has a total capacity "
                    f"of {total:.2f} GiB of which {free:.2f} MiB is free."
                )
            self.owner, self.path = os.getpid(), folder / f"{os.getpid()}-{mib * MIB}-{next(_serial)}"
            self.fd = os.open(folder / "new", os.O_CREAT | os.O_RDWR)
            fcntl.flock(self.fd, fcntl.LOCK_EX)
            os.utime(self.fd, (0, 0))
            os.rename(folder / "new", self.path)

    def free(self) -> None:
        if self.fd >= 0 and self.owner == os.getpid():
            self.path.unlink(missing_ok=True)
            os.close(self.fd)
            self.fd = -1

    def __del__(self, finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not finalizing():  # at exit only the kernel frees it, as with a real driver
            self.free()


def alloc(mib: int, device: int = 0) -> Block:
    """Take memory on cuda:`device`. The first use of a card also takes a context, kept until exit."""
    global _context_pid
    if _context_pid not in (None, os.getpid()):
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess.")
    if device >= len(cards := visible()):
        raise RuntimeError("CUDA error: invalid device ordinal" if cards else "No CUDA GPUs are available")
    _context_pid, index = os.getpid(), cards[device]
    if index not in _contexts:
        alone = free_mib(index) + 256 + _setting(f"gpu{index}/graphics_mib") == _setting(f"gpu{index}/total") // MIB
        if _setting(f"gpu{index}/compute_mode") == 3 and not alone:
            raise RuntimeError("CUDA error: CUDA-capable device(s) is/are busy or unavailable")
        _contexts[index] = Block(index, CONTEXT_MIB)
    return Block(index, mib)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gpus", default="16,16")
    parser.add_argument("--lag-ms", type=int, default=0)
    parser.add_argument("--host-pids", action="store_true")
    parser.add_argument("command", nargs="+")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        env = install(Path(folder), [float(size) for size in args.gpus.split(",")], args.lag_ms, args.host_pids)
        return subprocess.call(args.command, env=os.environ | env)


if __name__ == "__main__":
    sys.exit(main())
