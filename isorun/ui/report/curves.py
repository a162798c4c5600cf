"""Thins out a metric's curve, so that the HTML report stays small."""

import itertools
import math
import statistics
from typing import Any

from isorun.model.metrics import COUNTERS, mean_of
from isorun.study.curve import Curve

_POINTS_PER_STRETCH = 3  # a long curve is cut into stretches, and each keeps its lowest, highest and mean value


def curve_for_page(curve: Curve, most: int) -> dict[str, Any] | None:
    """Returns a curve's x-axis name and points for the HTML report, or None if it is empty.

    A curve with more than `most` points is cut into equal stretches. Each keeps its lowest and highest value, so that
    spikes and the best point stay visible. Each stretch's mean is returned too, for the page to use when it smooths or
    averages curves.
    """
    reports = [list(values) for _, values in itertools.groupby(curve.values(), key=lambda value: value.report)]
    if not reports:
        return None
    # Average the processes of a distributed run.
    ys = [mean_of([value.value for value in values]) for values in reports]
    positions = [values[0].piece.series.position(values[0].at) for values in reports]
    axis = "report"
    xs = [float(values[0].report) for values in reports]
    for counter in ("step", *reversed(COUNTERS)):
        counts = [position.get(counter, 0) for position in positions]
        if counter in positions[-1] and all(first < second for first, second in itertools.pairwise(counts)):
            axis = counter
            xs = counts
            break
    digits = _digits_for(ys)
    if len(ys) <= most:
        return {"axis": axis, "x": list(map(_with_few_digits, xs)), "y": [_rounded(y, digits) for y in ys]}
    size = math.ceil(len(ys) * _POINTS_PER_STRETCH / most)
    stretches = [range(start, min(start + size, len(ys))) for start in range(0, len(ys), size)]
    kept = {0, len(ys) - 1}
    for stretch in stretches:
        finite = [at for at in stretch if math.isfinite(ys[at])] or stretch
        kept |= {min(finite, key=ys.__getitem__), max(finite, key=ys.__getitem__)}
    return {
        "axis": axis,
        "x": [_with_few_digits(xs[at]) for at in sorted(kept)],
        "y": [_rounded(ys[at], digits) for at in sorted(kept)],
        "mean_x": [_with_few_digits(statistics.fmean(xs[at] for at in stretch)) for stretch in stretches],
        "mean_y": [_rounded(mean_of([ys[at] for at in stretch]), digits) for stretch in stretches],
    }


def _with_few_digits(count: float) -> float:
    """Returns a step or an epoch with few digits, to keep the page small."""
    return int(count) if count == int(count) else round(count, 4)


def _digits_for(values: list[float]) -> int:
    """Returns how many significant digits show a curve's shape: six, or more if it varies little."""
    finite = [value for value in values if math.isfinite(value)]
    span = max(finite, default=0) - min(finite, default=0)
    if not 0 < span < math.inf:
        return 6
    return 6 + max(0, int(math.log10(max(map(abs, finite)) / span)))


def _rounded(value: float, digits: int) -> float | None:
    return float(f"{value:.{digits}g}") if math.isfinite(value) else None
