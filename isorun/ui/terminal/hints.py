"""Advice under a table: for an objective that was not found, and for GPUs that had room to spare."""

import difflib
import math
import re
import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence

from isorun.config.problems import listing, suggest
from isorun.metrics.screen import Screen
from isorun.model.history import AttemptHistory
from isorun.model.patterns import by_name
from isorun.model.units import show_size
from isorun.store.records import Record
from isorun.store.results import Results

_LOG_TAIL_BYTES = 256 << 10
_LONGEST_LINE = 200
_MAX_LINES = 3
_MIN_LIKENESS = 0.6  # how alike a name must be to be suggested, unless it is the closest
_WORDS = re.compile(r"[A-Za-z][\w@]*(?:[ /.-][A-Za-z][\w@]*){0,2}(?=\W{1,4}(?:\w+\()?[-+]?\.?\d)")
_MAX_MEMORY, _MAX_BUSY = 0.8, 0.9  # the share of a GPU's memory and time that its runs should use together


def objective_hint(records: Sequence[Record], results: Results) -> list[str]:
    """Returns lines of advice if runs have finished, and none has the objective."""
    objective = results.objective
    finished = [record for record in records if record.status == "ok"]
    logged = dict.fromkeys(name for record in finished for name in record.metrics)
    if not objective or not finished or objective.metric in logged:
        return []
    # Give no hint if any run has a value for the objective, since its name must then be right.
    if any(record.objective is not None for record in records):
        return []
    known = f"they logged {listing(list(logged)[:10])}" if logged else ""
    problem = f"no run logged the objective `{objective.metric}`{suggest(objective.metric, logged, known)}"
    if not (closest := _closest_lines(finished[-1].attempts[-1].log, objective.metric)):
        ways = f"; print it as in `{objective.metric}: 0.5`, call isorun.log, or return it from the function"
        return [problem if logged else problem + ways]
    planned = results.planned.get(finished[-1].id)
    lines = [problem, "These lines of the log come closest. No run is repeated when you correct the objective:"]
    for name, line in closest:
        if planned and planned.experiment.kept_code:
            fix = f"--{objective.goal} {shlex.quote(name)}"
        else:
            fix = f"objective: {{metric: {name}, goal: {objective.goal}}}"
        lines += [f"  {line}", f"    for that, write {fix}"]
    return lines


def _closest_lines(log: str, wanted: str) -> list[tuple[str, str]]:
    """Returns the metric names in a log that are most like `wanted`, each with its last log line."""
    try:
        with open(log, "rb") as file:
            file.seek(max(0, file.seek(0, 2) - _LOG_TAIL_BYTES))
            lines = [line.text.strip()[:_LONGEST_LINE] for line in Screen().feed(file.read(), last=True)]
    except OSError:
        return []
    line_of: dict[str, str] = {}
    for line in lines:
        for found in _WORDS.finditer(line):
            words = found[0].lower().split()
            line_of.update(("_".join(words[start:]), line) for start in range(len(words)))
    closest: list[tuple[str, str]] = []
    for name in sorted(line_of, key=lambda name: -_likeness(name, wanted.lower()))[:50]:
        is_part_of_another = any(other.endswith(name) or name.endswith(other) for other, _ in closest)
        is_unlike = closest and _likeness(name, wanted.lower()) < _MIN_LIKENESS
        if not is_part_of_another and not is_unlike and re.search(by_name(name), line_of[name]):
            closest.append((name, line_of[name]))
    return closest[:_MAX_LINES]


def _likeness(name: str, wanted: str) -> float:
    """Returns how alike two metric names are, from 0 to 1. Words such as `val`, `eval` and `test` count as equal."""
    held_out = re.compile(r"(?<![a-z])(val(id(ation)?)?|eval|test|dev)(?![a-z])")
    return difflib.SequenceMatcher(None, held_out.sub("val", name), held_out.sub("val", wanted)).ratio()


def idle_gpu_hint(records: Sequence[Record], results: Results) -> Iterator[str]:
    """Yields a line that suggests `gpu_memory: auto`, if runs waited for GPUs they could have shared."""
    if not results.sweep or results.sweep.parallel:
        return
    by_name: dict[str, list[Record]] = defaultdict(list)
    for record in records:
        experiment = results.planned[record.id].experiment
        takes_turns = experiment.identity_hash in results.sweep_history.taking_turns
        if record.attempts and not (experiment.gpu_memory or experiment.batch or takes_turns):
            by_name[record.name].append(record)
    for name, own in by_name.items():
        attempts = [attempt for record in own for attempt in results.by_id[record.id].attempts]
        if (found := _room_to_share(attempts, results.sweep.per_gpu)) and found[0] > 1:
            count, peak, busy = found
            is_from_call = results.planned[own[0].id].experiment.kept_code
            key = "--set gpu_memory=auto" if is_from_call else "gpu_memory: auto"
            use = f"held at most {show_size(peak)} and kept a GPU {busy:.0%} busy"
            yield f"Runs of `{name}` {use}, while others waited. `{key}` would be up to {count} times as fast."
            return


def _room_to_share(attempts: list[AttemptHistory], per_gpu: int) -> tuple[int, int, float] | None:
    """Returns how many of these attempts could share a GPU, and their peak memory and utilization.

    Returns None if any attempt ran out of memory or did not use exactly one GPU, or if nothing was measured.
    """
    ends = [attempt.end for attempt in attempts if attempt.end]
    busy = [end.usage.gpu_busy for end in ends if end.usage.gpu_busy is not None]
    if any(len(attempt.start.gpus) != 1 for attempt in attempts) or any(end.verdict.oom for end in ends):
        return None
    peak = max((end.usage.gpu or 0 for end in ends), default=0)
    if not busy or not peak:
        return None
    gpus = {(attempt.start.node, attempt.start.gpus[0]) for attempt in attempts}
    by_memory = _MAX_MEMORY * min(attempt.start.gpu_total or 0 for attempt in attempts) / peak
    by_time = _MAX_BUSY / max(*busy, 0.01)
    return math.floor(min(per_gpu, len(ends) / len(gpus), by_memory, by_time)), peak, max(busy)
