"""Sizes and durations, as people write and read them."""

import re

MIB = 1 << 20
GIB = 1 << 30

_NUMBER = r"(\d+(?:\.\d*)?|\.\d+)"
_SIZE = re.compile(rf"{_NUMBER}\s*(?:([kmgt])(?:i?b|i)?|b)", re.IGNORECASE)
_CLOCK = re.compile(r"(\d+):([0-5]\d):([0-5]\d)")
_SPAN = re.compile(rf"{_NUMBER}\s*([a-z]+)\s*")
_UNIT_SECONDS = {
    spelling: seconds
    for seconds, spellings in {
        0.001: "ms",
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hrs hour hours",
        86400: "d day days",
    }.items()
    for spelling in spellings.split()
}
_LONGEST_DURATION = 100 * 365 * 86400


def parse_size(text: str) -> int:
    """Parses a size into bytes. Every unit is binary, as in nvidia-smi and Slurm."""
    match = _SIZE.fullmatch(text.strip())
    if not match or len(match[1]) > 30:
        raise ValueError(f"{text!r} is not a size; write a number with its unit, such as 8GiB, 8G or 500 MB")
    return round(float(match[1]) * (1 << 10 * " kmgt".index((match[2] or " ").lower())))


def parse_duration(text: str) -> float:
    """Parses `90`, `90s`, `1h30m` or `1:30:00` into seconds."""
    seconds = _parse_seconds(text.strip().lower().replace("_", ""))
    if seconds is None or seconds > _LONGEST_DURATION:
        raise ValueError(f"{text!r} is not a duration; write seconds, or a form such as 90s, 1h30m or 1:30:00")
    return seconds


def _parse_seconds(text: str) -> float | None:
    if len(text) > 100:
        return None
    if re.fullmatch(rf"{_NUMBER}(e[-+]?\d+)?", text):
        return float(text)
    if clock := _CLOCK.fullmatch(text):
        return float(clock[1]) * 3600 + int(clock[2]) * 60 + int(clock[3])
    spans = _SPAN.findall(text)
    if not spans or _SPAN.sub("", text) or any(unit not in _UNIT_SECONDS for _, unit in spans):
        return None
    return sum(float(amount) * _UNIT_SECONDS[unit] for amount, unit in spans)


def show_size(size: float) -> str:
    if not size:
        return "0 MiB"
    if size >= GIB:
        return f"{size / GIB:.1f} GiB"
    return f"{size / MIB:.0f} MiB" if size >= MIB else f"{size / 1024:.0f} KiB"


def show_duration(seconds: float) -> str:
    if seconds < 10:
        return f"{round(seconds, 1):g}s"
    minutes, rest = divmod(round(seconds), 60)
    if minutes < 60:
        return f"{minutes}m{rest:02}s" if minutes else f"{rest}s"
    return f"{minutes // 60}h{minutes % 60:02}m"


def show_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
