"""The values that a search can give one param: a list of choices, or a range.

Each value maps to a position from 0 to 1, so that a search can treat all params alike.
"""

import bisect
import functools
import itertools
import math
from collections.abc import Hashable, Iterator, Mapping
from decimal import Decimal
from typing import Any

from msgspec import Struct

_DIGITS = 4  # significant digits of sampled values. More would only make labels longer
_FINEST = 10**_DIGITS


def comparable(value: Any) -> Hashable:
    """Returns a hashable form of a param, in which 1 equals 1.0 but not true."""
    if isinstance(value, dict):
        return frozenset((key, comparable(item)) for key, item in value.items())
    if isinstance(value, list):
        return tuple(map(comparable, value))
    return (bool, value) if isinstance(value, bool) else value


def is_number(value: Any) -> bool:
    return type(value) in (int, float)


class _Axis(Struct, frozen=True, kw_only=True):
    """One param of a search space."""

    name: str
    when: dict[str, list[Any]] = {}

    def applies_to(self, params: Mapping[str, Any]) -> bool:
        """Returns whether a setting with these params meets `when`, and so gets a value for this param."""
        return all(comparable(params.get(name)) in map(comparable, values) for name, values in self.when.items())


class Choice(_Axis, frozen=True):
    """A searched param that takes one of a list of values."""

    choices: list[Any]  # sorted, if all are numbers

    @property
    def is_ordered(self) -> bool:
        """Returns whether the choices are numbers, so that neighbours are alike."""
        return all(map(is_number, self.choices))

    @property
    def size(self) -> int:
        return len(self.choices)

    def __contains__(self, value: Any) -> bool:
        return self.index(value) is not None

    def index(self, value: Any) -> int | None:
        wanted = comparable(value)
        return next((at for at, choice in enumerate(self.choices) if comparable(choice) == wanted), None)

    def values(self) -> Iterator[Any]:
        return iter(self.choices)

    def value_at(self, position: float) -> Any:
        """Returns the choice at a position from 0 (the first) to 1 (the last)."""
        return self.choices[min(int(position * len(self.choices)), len(self.choices) - 1)]

    def position_of(self, value: Any) -> float | None:
        """Returns where a value lies among the choices, from 0 to 1.

        If all the choices are numbers, any other number is placed between the two nearest, as is needed after an edit
        of the sweep file. Any other unknown value gives None.
        """
        if (at := self.index(value)) is not None:
            return (at + 0.5) / len(self.choices)
        return bisect.bisect(self.choices, value) / len(self.choices) if is_number(value) and self.is_ordered else None


class Range(_Axis, frozen=True):
    """A searched param that takes a number between two bounds."""

    low: float  # the bounds and the step are all int, or all float
    high: float
    log: bool = False
    step: float | None = None

    @property
    def size(self) -> int:
        """Returns how many values the range has. Without a step, returns 1000 as a low estimate."""
        return self._steps_between_bounds + 1 if self.step else 10 ** (_DIGITS - 1)

    def __contains__(self, value: Any) -> bool:
        if not (is_number(value) and self.low <= value <= self.high and type(value) in (int, type(self.low))):
            return False
        return not self.step or value == self._after_steps(round((value - self.low) / self.step))

    def values(self) -> Iterator[float]:
        """Returns the values that a search can draw from this range, the smallest first."""
        if self.step:
            return map(self._after_steps, range(self._steps_between_bounds + 1))
        rising = (self.value_at(at / _FINEST) for at in range(_FINEST + 1))
        return (value for value, _ in itertools.groupby(rising))

    def value_at(self, position: float) -> float:
        """Returns the rounded value at a position from 0 to 1."""
        start, end = self._ends()
        scaled = start + position * (end - start)
        value = math.exp(scaled) if self.log else scaled
        if self.step:
            return self._after_steps(min(max(round((value - self.low) / self.step), 0), self._steps_between_bounds))
        width = min(value, self.high - self.low) if self.log else self.high - self.low
        # Adding 0.0 turns -0.0 into 0.0.
        return min(max(round(value, _DIGITS - 1 - math.floor(math.log10(width))), self.low), self.high) + 0.0

    def position_of(self, value: Any) -> float | None:
        """Returns where a value lies in the range, from 0 to 1.

        A value outside the range, as after the user has narrowed it, gives a position below 0 or above 1.
        """
        if not is_number(value) or (self.log and value <= 0):
            return None
        start, end = self._ends()
        return float((math.log(value) if self.log else value) - start) / (end - start)

    def _ends(self) -> tuple[float, float]:
        """Returns the ends of the interval to sample from, as logarithms if `log` is set.

        With a `step`, each end is widened by about half a step. Otherwise rounding would pick the first and last values
        only half as often.
        """
        low, high = self.low, self.high
        if self.step:
            high = low + (self._steps_between_bounds + 0.5) * self.step
            low = max(low - self.step / 2, low / 2) if self.log else low - self.step / 2
        return (math.log(low), math.log(high)) if self.log else (low, high)

    @property
    def _steps_between_bounds(self) -> int:
        """Returns how many whole steps fit between the bounds."""
        return _whole_steps(self.low, self.high, self.step)

    def _after_steps(self, count: int) -> float:
        """Returns `low` plus `count` steps.

        It uses `Decimal`, so that three steps of 0.1 give 0.3 and not 0.30000000000000004. The run then has the same id
        as one with 0.3 in a `grid`.
        """
        return type(self.low)(Decimal(repr(self.low)) + count * Decimal(repr(self.step)))


@functools.cache
def _whole_steps(low: float, high: float, step: float) -> int:
    return int((Decimal(repr(high)) - Decimal(repr(low))) / Decimal(repr(step)))


Axis = Choice | Range
