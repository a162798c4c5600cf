"""Readers for the values that both the sweep and its experiments have."""

import os
import re
from collections.abc import Callable

from isorun.config.section import Section
from isorun.model.machines import DeviceId
from isorun.model.plan import MemoryAmount
from isorun.model.units import parse_duration, parse_size

_VARIABLE = re.compile(r"\$\{(\w+)\}")


def expand_path(text: str, quote: Callable[[str], str] = str) -> str:
    """Expands `~` and `${VAR}` in a path.

    `quote` is applied to each variable's value, for example to escape braces that would later be read as placeholders.
    """

    def value(match: re.Match[str]) -> str:
        if match[1] not in os.environ:
            raise ValueError(f"the variable {match[1]} is not set; export it, or write the path out")
        return quote(os.environ[match[1]])

    return _VARIABLE.sub(value, os.path.expanduser(text))


def time_limit(text: str) -> float:
    """Parses a duration that must be above 0, and returns seconds."""
    if not (seconds := parse_duration(text)):
        raise ValueError("a limit of 0 would end every run at once; leave the key out for no limit")
    return seconds


def node_timeout(text: str) -> float:
    """Parses the value of `node_timeout`, and returns seconds."""
    if (seconds := parse_duration(text)) < 2:
        raise ValueError("healthy nodes would be taken for dead; allow 2s at the very least")
    return seconds


def memory_limit(text: str) -> int:
    """Parses a size that must be above 0, and returns bytes."""
    if not (size := parse_size(text)):
        raise ValueError("no run fits in 0 bytes; leave the key out for no limit")
    return size


def size_or_percentage(text: str) -> MemoryAmount:
    """Parses an amount of GPU memory, written as a size or as a percentage."""
    if not text.endswith("%"):
        return MemoryAmount(size=parse_size(text))
    if not re.fullmatch(r"[0-9]+(\.[0-9]+)? ?%", text) or float(text[:-1]) > 100:
        raise ValueError(f"{text!r} is not a percentage from 0% to 100%")
    return MemoryAmount(fraction=float(text[:-1]) / 100)


def device_list(text: str) -> tuple[DeviceId, ...]:
    """Parses comma-separated GPU indices or UUIDs, and drops repeats. Raises ValueError for other text."""
    words = [word.strip() for word in text.split(",")]
    for word in words:
        if not re.fullmatch(r"[0-9]{1,6}|(GPU|MIG)-\S+", word):
            raise ValueError(f"{word!r} is not a GPU; write its nvidia-smi index, such as 0, or its UUID")
    return tuple(dict.fromkeys(int(word) if word.isdigit() else word for word in words))


def read_devices(section: Section) -> tuple[DeviceId, ...] | None:
    if "devices" not in section:
        return None
    node = section["devices"]
    return section.parsed("devices", lambda _: device_list(",".join(item.text for item in node.children or [node])))


def read_env(section: Section) -> dict[str, str]:
    variables = section["env"].value if "env" in section else {}
    for name, node in variables.items():
        if not name or "=" in name:
            section.problems.add(node.line, f"`{name}` cannot be the name of a variable; write `NAME: value`")
        elif name == "CUDA_VISIBLE_DEVICES":
            section.problems.add(node.line, f"isorun sets {name} itself; choose GPUs with `devices` and `gpus`")
    return {name: node.text for name, node in variables.items()}
