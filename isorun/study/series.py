"""Stores one metric's values from one source (such as printed lines or W&B) in one attempt.

The values are grouped into reports. A report is one measurement: if four ranks each log the loss at step 10, that is
one report.
"""

import bisect
import math
from array import array
from collections import Counter
from collections.abc import Collection, Hashable
from typing import Any, NamedTuple

from isorun.model.metrics import COUNTERS, OUTER_COUNTERS, Position, number

_REMEMBERED = 1000  # how many recent positions to keep. No rank is expected to lag further behind the others
_HAS_FOLD = 1
_NO_NUMBER = 2


class Place(NamedTuple):
    """Where in an attempt a value was logged: its line in the metrics file, its counters and its process."""

    row: int  # the index of its point in the metrics file
    position: Position  # the latest value of each counter, such as epoch and step
    laps: int  # how many times the counters logged in the same way have restarted so far, as when `step` returns to 0
    own_counters: Collection[str]  # the counters that were logged in the same point
    rank: int | None  # the rank that logged the value, in distributed training. None if unknown, or with one process
    ranks: int  # how many ranks print to the same log, so that each line can appear that often. Otherwise 1


def compare(first: Position, second: Position, ignored: Collection[str] = ()) -> int | None:
    """Returns -1, 0 or 1 as `first` comes before, at or after `second`. None if they share no counter."""
    shared = [name for name in COUNTERS if name in first and name in second and name not in ignored]
    if not shared:
        return None
    ours = [first[name] for name in shared]
    theirs = [second[name] for name in shared]
    return (ours > theirs) - (ours < theirs)


def gone_back(before: Position, now: Position) -> list[str]:
    """Returns the counters that fell while no enclosing loop's counter rose.

    A `step` that resets as `epoch` rises does not count.
    """
    fallen = []
    for name in COUNTERS:
        if name in before and name in now:
            if now[name] > before[name]:
                break
            if now[name] < before[name]:
                fallen.append(name)
    return fallen


class Series:
    """One metric's values from one way of logging, such as W&B, in one attempt, without duplicates.

    It keeps arrays, since a run may log millions of values.
    """

    def __init__(self) -> None:
        self.values = array("d")
        self.rows = array("I")
        self.reports = array("I")  # for each value, the number of the report that it belongs to
        # Counters that restarted while no outer counter rose, such as `step` when `epoch` is not logged.
        self.cyclic: set[str] = set()
        # All counters that have restarted, including a `step` that resets as `epoch` rises.
        self.restarting: set[str] = set()
        # For each counter, its value at each index of `values`. NaN where the counter had not been logged yet.
        self._counters: dict[str, array[float]] = {}
        self._flags = bytearray()
        self._last_place: Place | None = None  # where the last report was made
        self._last_value: Any = None
        self._laps = self._equal_in_a_row = 0
        self._visits: dict[Hashable, Counter[int | None]] = {}  # position → how many values each rank gave there
        self._seen: dict[Hashable, None] = {}  # recent pairs of a position and a value

    def __len__(self) -> int:
        return len(self.values)

    @property
    def count(self) -> int:
        """Returns how many reports the series has."""
        return self.reports_before(len(self))

    def reports_before(self, index: int) -> int:
        """Returns how many reports come before the value at this index."""
        return self.reports[index - 1] if index else 0

    def index_of_report(self, report: int) -> int:
        """Returns the index of the first value of report number `report`, or `len(self)` if there is none."""
        return bisect.bisect_left(self.reports, report)

    def position(self, index: int) -> Position:
        """Returns the `epoch`, `step` and other counters at the value with this index."""
        return {name: column[index] for name, column in self._counters.items() if not math.isnan(column[index])}

    def is_number(self, index: int) -> bool:
        return not self._flags[index] & _NO_NUMBER

    def has_fold(self, index: int) -> bool:
        """Returns whether the value at this index was logged in the same point as a `fold` counter."""
        return bool(self._flags[index] & _HAS_FOLD)

    def add(self, logged: Any, place: Place) -> None:
        """Adds a logged value, unless it only repeats one that is already there for the same step."""
        value = number(logged)
        if value is None:
            self._append(math.nan, place, is_report=False, flags=_NO_NUMBER)
            return
        is_report = self._is_first_at_its_position(logged, place)
        if self._is_copy(logged, place, is_report=is_report):
            return
        if is_report:
            if self._last_place:
                self._note_counters_that_fall(self._last_place.position, place.position)
            self._last_place = place
        self._last_value = logged
        self._append(value, place, is_report=is_report, flags=_HAS_FOLD if "fold" in place.own_counters else 0)

    def _note_counters_that_fall(self, before: Position, now: Position) -> None:
        if fallen := [name for name, count in before.items() if now.get(name, count) < count]:
            self.restarting.update(fallen)
            self.cyclic.update(gone_back(before, now))

    def _is_first_at_its_position(self, logged: Any, place: Place) -> bool:
        """Returns whether a value begins a new report.

        When several ranks log a value at the same epoch and step, only the first value begins one.
        """
        last = self._last_place
        if last and last.own_counters and not place.own_counters and place.position == last.position:
            return False  # a line such as `best loss 0.3` belongs to the report before it, such as `epoch 2 loss 0.4`
        if place.rank is None and place.ranks == 1:
            return True
        # With no rank or counter to go by, equal values in a row count as one report, up to one value for each rank.
        if place.rank is None and not place.position:
            self._equal_in_a_row = self._equal_in_a_row + 1 if logged == self._last_value else 0
            return self._equal_in_a_row % place.ranks == 0
        visits = self._visits.setdefault(tuple(place.position.values()), Counter())
        _forget_oldest(self._visits)
        most = max(visits.values(), default=0)
        visits[place.rank] += 1
        if place.rank is None:
            return most % place.ranks == 0
        return visits[place.rank] > most

    def _is_copy(self, logged: Any, place: Place, *, is_report: bool) -> bool:
        """Returns whether the same value has already been given for the same position."""
        position = place.position
        last = self._last_place
        has_lapped = place.laps != self._laps
        self._laps = place.laps
        if not position:
            return False
        has_outer_counter = not position.keys().isdisjoint(OUTER_COUNTERS)
        was_seen = False
        if has_outer_counter or place.rank is not None or place.ranks > 1:
            key = (*position.values(), logged)
            was_seen = key in self._seen
            self._seen[key] = None
            _forget_oldest(self._seen)
        if not is_report:
            return was_seen
        if not last:
            return False
        if position != last.position:
            # At a new position, a value is a copy only if a lagging process repeats what the others have logged.
            return was_seen and has_outer_counter and place.rank is None and compare(position, last.position) == -1
        if has_lapped and not has_outer_counter:  # the same step number, but in the next epoch
            self.cyclic.update(position)
            return False
        return bool(logged == self._last_value)

    def _append(self, value: float, place: Place, *, is_report: bool, flags: int) -> None:
        for name in place.position:
            if name not in self._counters:
                self._counters[name] = array("d", [math.nan]) * len(self)
        for name, column in self._counters.items():
            column.append(place.position.get(name, math.nan))
        self.reports.append(self.count + is_report)
        self.values.append(value)
        self.rows.append(place.row)
        self._flags.append(flags)


def _forget_oldest(recent: dict[Hashable, Any]) -> None:
    if len(recent) > 2 * _REMEMBERED:
        for key in list(recent)[:_REMEMBERED]:
            del recent[key]
