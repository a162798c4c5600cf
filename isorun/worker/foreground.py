"""Runs an entry for `isorun debug`: seeded and called as in a sweep, but with no node to report to."""

import json

from isorun.worker import commands, entry


def main(call: str) -> None:
    settings = json.loads(call)
    commands.follow_children(settings["seed"])
    entry.run(settings)
