"""What released folders hold must not depend on what the code calls it."""

import msgspec
import pytest
from msgspec.structs import replace

from isorun.config.load import load
from isorun.model.entries import Entry
from isorun.policy.memory.memory_profiles import group_id

from lab import ROOT


@pytest.mark.parametrize("line", (ROOT / "tests/formats/every_field_of_format_1.jsonl").read_bytes().splitlines())
def test_every_tag_and_field_keeps_its_stored_name(line):
    assert msgspec.json.encode(msgspec.json.decode(line, type=Entry)) == line


FULL = {
    "name": "z",
    "command": "true {flags}",
    "params": {"b": 4, "a": 1, "lr": 0.1},
    "batch": {"param": "b", "accumulate": "a", "find": "fit"},
    "host_memory": "1GiB",
    "gpu_memory": "auto",
    "env": {"A": "é"},
    "version": [1, "x"],
}


@pytest.mark.parametrize(("experiment", "released"), [({"command": "true"}, "21f522a06e70"), (FULL, "ce7ecc4f18a2")])
def test_memory_groups_keep_their_ids(experiment, released):
    (run,) = load([experiment]).runs
    assert group_id(replace(run, experiment=replace(run.experiment, entry_hash="0123"))) == released
