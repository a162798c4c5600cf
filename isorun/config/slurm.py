"""The `slurm` key."""

import re

from isorun.config.schema import SlurmKeys
from isorun.config.section import Section
from isorun.config.tree import YamlNode
from isorun.model.machines import SlurmConfig
from isorun.model.units import parse_duration

_ONE_TASK = "each job is one task on one node; `nodes` says how many jobs"
_STREAMS = "isorun talks to each node over its standard streams; runs have their own logs"
_TAKEN = {
    "nodes|N|ntasks|n|ntasks-per-(?:node|gpu|socket|core)|jobid|multi-prog": _ONE_TASK,
    "input|i|output|o|error|e|label|l|pty|unbuffered|u|quiet|Q": _STREAMS,
    "export": "runs need the sweep's environment; `env` adds to it",
    "job-name|J": "isorun finds its jobs again by their name",
}
_KEYS = {"time": "time|t", "partition": "partition|p"}


def read_slurm(top: Section) -> SlurmConfig | None:
    if not (section := top.section("slurm", SlurmKeys)):
        return None
    options = section["options"].children if "options" in section else []
    taken = _TAKEN | {names: f"`{key}` is given too" for key, names in _KEYS.items() if key in section}
    for option in options:
        if problem := _problem_with(option, taken, is_first=option is options[0]):
            section.problems.add(option.line, problem)
    return SlurmConfig(
        nodes=section.get("nodes"),
        gpus_per_node=section.get("gpus_per_node"),
        partition=section.parsed("partition", str),
        time=section.parsed("time", _job_time),
        options=tuple(option.text for option in options),
        replacements=section.get("replacements"),
        gres=section.get("gres"),
    )


def _job_time(text: str) -> float:
    """Parses a job's time limit. A bare number is refused, since Slurm reads 90 as minutes and isorun as seconds."""
    if re.fullmatch(r"[\d.]+|\d+:\d+|\d+-[\d:]+", text.strip()):
        raise ValueError(f"{text} needs its unit, such as 90m, 8h or 1d12h")
    if not (seconds := parse_duration(text)):
        raise ValueError("no run fits in a job of no time; leave the key out for the partition's limit")
    return seconds


def _problem_with(option: YamlNode, taken: dict[str, str], *, is_first: bool) -> str | None:
    """Returns why an srun option under `options` cannot be used, or None if it can.

    `taken` maps a pattern of forbidden option names to the reason. A word with no dash is allowed unless `is_first`,
    since it may be the previous option's value.
    """
    word = option.text
    if not (match := re.match(r"--([\w-]+)|-(\w)", word)):
        return f"`options`: `{word}` is no option of srun's; those start with a dash" if is_first else None
    if word[match.end() :].startswith(" "):
        return f"`options`: no shell splits `{word}`; write it as --name=value, or as two items"
    why = next((why for names, why in taken.items() if re.fullmatch(names, match[1] or match[2])), None)
    return why and f"`options`: leave out `{word}`, since {why}"
