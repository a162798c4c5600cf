"""Runs an entry for `isorun debug`: seeded and called as in a sweep, but with no node to report to."""

import json

from isorun.worker import entry


def main(call: str) -> None:
    entry.run(json.loads(call))
