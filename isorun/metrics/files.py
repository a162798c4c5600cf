"""Reads metrics files."""

import contextlib
import os
from collections.abc import Iterator

from isorun.model.metrics import Point, parse_point


def read_points(path: str | os.PathLike[str]) -> Iterator[Point]:
    """Yields each line of the file that is a JSON object, as a dict. Yields nothing if the file is missing."""
    with contextlib.suppress(OSError), open(path, "rb") as file:
        for point in map(parse_point, file):
            if point is not None:
                yield point
