"""Decides each metric's name, and which source's values to use when several log it.

A source is a way of logging, such as `isorun.log`, W&B or printed text. The result does not depend on which one logged
first.
"""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from isorun.model.metrics import COUNTERS, FROM_LOG, FROM_TENSORBOARD, OVERWRITTEN, PRINTED, SOURCE, Point

OWN = "own"  # metrics from a call of `isorun.log()`, or a line that any program appends to the metrics file
RETURNED = "returned"
# The ways of logging a metric, the preferred first. A metric that is logged in several ways is taken from the earliest
# in this list. Journal format 2 called every tracker "tracker".
_SOURCES = (
    RETURNED,
    OWN,
    "trainer",
    FROM_LOG,
    "logger",
    "tracker",
    "wandb",
    "mlflow",
    "keras",
    FROM_TENSORBOARD,
    "summary",
    PRINTED,
)
_GROUPS = ("eval", "test", "train")
_HELD_OUT = re.compile(r"(?i)(^|[^a-z])(val|test|eval|dev)")


class Origin(NamedTuple):
    """Where a metric's values come from: a source, such as W&B, and the name used there."""

    source: str
    tag: str  # what that source calls the metric


def source_of(point: Point) -> str:
    """Returns where a point came from: the run itself, a pattern, a Trainer or a tracker."""
    source = point.get(SOURCE)
    if source == OVERWRITTEN:
        return FROM_LOG
    if isinstance(source, str) and (source in _SOURCES or is_tensorboard(source)):
        return source
    return OWN


def is_tensorboard(source: str) -> bool:
    return source.startswith(FROM_TENSORBOARD + ":")


def precedence(source: str) -> tuple[int, bool, int, bool, str]:
    """Returns a key that sorts ways of logging, such as `isorun.log` and W&B, the preferred first.

    Among TensorBoard folders, training logs come before validation logs.
    """
    kind, _, folder = source.partition(":")
    last_folder = folder.rpartition("/")[2]
    depth = folder.count("/") + (folder != ".")
    return _SOURCES.index(kind), bool(_HELD_OUT.search(last_folder)), depth, "train" not in last_folder.lower(), folder


def origins_by_name(tags_by_source: Mapping[str, Iterable[str]], wanted: Iterable[str] = ()) -> dict[str, list[Origin]]:
    """Returns, for each metric's name, the ways in which it was logged, the preferred first.

    If no metric has a name in `wanted`, the metric that W&B would show under that name is renamed to match. For
    example, a Trainer's `eval_loss` becomes `eval/loss`.
    """
    origins: dict[str, list[Origin]] = {}
    taken_by_writers: set[str] = set()
    for source in sorted(tags_by_source.keys() - {PRINTED}, key=precedence):
        for tag in tags_by_source[source]:
            name = tag
            if is_tensorboard(source) and tag not in COUNTERS:
                name = _unused_name(source, tag, taken_by_writers)
                taken_by_writers.add(name)
            origins.setdefault(name, []).append(Origin(source, tag))
    for name in wanted:
        if name not in origins and (own := _logged_name_for_wandb_name(name, origins)):
            origins[name] = origins.pop(own)
    for tag in tags_by_source.get(PRINTED, ()):
        origins.setdefault(tag, [Origin(PRINTED, tag)])
    return origins


def find_name(name: str, logged: Collection[str]) -> str | None:
    """Returns the name under which a run logged this metric, which may be another spelling, as `eval_loss` is of
    `eval/loss`.
    """
    if name in logged:
        return name
    return next((other for other in logged if _trainers_name(other) == _trainers_name(name)), None)


def may_be_called(name: str, source: str, tag: str) -> bool:
    """Returns whether a metric logged as `tag` through `source` could end up with the name `name`.

    The final name depends on what else the run logs: a Trainer's `eval_loss` may become `eval/loss`.
    """
    if source == "trainer":
        return tag in (name, _trainers_name(name))
    return tag == name or (is_tensorboard(source) and name.endswith(f"/{tag}"))


def origin_of_curve(counts: Mapping[Origin, int]) -> Origin | None:
    """Returns which way of logging supplies a metric's curve, or None if none has a value.

    `counts` gives the number of values from each, the preferred first. A returned value, or one that is logged a single
    time, is a final result and does not displace a whole curve.
    """
    candidates = [origin for origin, count in counts.items() if count]
    if len(candidates) > 1:
        candidates = [origin for origin in candidates if origin.source != RETURNED]
    # Treat a single value as a final result only once another way of logging has 3 values. Two loggers that both log
    # each epoch can briefly have 1 and 2.
    if any(counts[origin] > 2 for origin in candidates):
        candidates = [origin for origin in candidates if counts[origin] > 1]
    return candidates[0] if candidates else None


def _trainers_name(name: str) -> str:
    """Returns the transformers Trainer's name for a W&B metric, such as `eval_loss` for `eval/loss`."""
    group, _, rest = name.partition("/")
    if group not in _GROUPS or not rest:
        return name
    return rest if group == "train" else f"{group}_{rest}"


def _logged_name_for_wandb_name(name: str, origins: Mapping[str, list[Origin]]) -> str | None:
    """Returns the name under which the run logged the metric that W&B shows as `name`, or None."""
    if any(origin.source == "trainer" for origin in origins.get(_trainers_name(name), ())):
        return _trainers_name(name)
    # With `sync_tensorboard`, W&B shows the tag `loss` from the TensorBoard folder `train` as `train/loss`.
    folder, _, tag = name.partition("/")
    writers = (origin.source for origin in origins.get(tag, ())[:1] if is_tensorboard(origin.source))
    return tag if any(re.split("[:/]", source)[-1] == folder for source in writers) else None


def _unused_name(source: str, tag: str, taken: set[str]) -> str:
    """Returns a name for a TensorBoard tag that no other metric has.

    Writers for training and validation often use the same tag, so all but the first get their folder's name.
    """
    folder = source.partition(":")[2]
    for name in (tag, f"{folder.rpartition('/')[2]}/{tag}"):
        if name not in taken:
            return name
    return f"{folder}/{tag}"
