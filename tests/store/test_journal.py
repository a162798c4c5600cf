"""Nothing is lost: across restarts, edits, moves, torn lines, full disks and second starts."""

import json
import os
import resource
import shutil
import subprocess
from pathlib import Path

import pytest

from isorun.store.journal import replay

from lab import ISORUN, ROOT, kinds, statuses, until


def looks(*numbers, **keys):
    return {"entry": "trainings.py:look", "grid": {"n": list(numbers)}, **keys}


def test_a_finished_sweep_does_and_writes_nothing(lab):
    lab.write(looks(1, 2))
    first, journal = lab.sweep(), (lab.output / "journal.jsonl").read_bytes()
    assert lab.sweep() == first and len(lab.seen()) == 2
    assert (lab.output / "journal.jsonl").read_bytes() == journal


def test_runs_that_leave_the_file_stay_in_the_folder(lab):
    lab.write(looks(1, 2))
    lab.sweep()
    lab.write(looks(3, 2))
    assert [record["params"]["n"] for record in lab.sweep()] == [3, 2]
    assert [record["metrics"]["score"] for record in lab.results(target=lab.output)] == [3, 2, 1]
    assert [one["params"]["n"] for one in lab.seen()] == [1, 2, 3]


def test_a_project_can_be_moved(lab):
    lab.write(looks(1))
    (before,) = lab.sweep()
    assert str(lab.dir) not in (lab.output / "journal.jsonl").read_text()
    lab.dir = lab.dir.rename(lab.dir.with_name("moved"))
    lab.file = lab.dir / "exp.yaml"
    (after,) = lab.sweep()
    assert (after["id"], len(lab.seen()), after["warnings"]) == (before["id"], 1, [])
    assert Path(after["attempts"][0]["log"]).is_file() and Path(after["dir"]).is_dir()


def test_retries_share_the_runs_folder_and_renew_on_request(lab):
    lab.write({"entry": "trainings.py:fail_until", "params": {"attempt": 4}, "retries": 1})
    assert statuses(lab.sweep(code=1)[0]["attempts"]) == ["failed"] * 2
    assert len(lab.sweep(code=1)[0]["attempts"]) == 2
    (record,) = lab.sweep("--retry-failed")
    assert Path(record["dir"], "visits.txt").read_text() == "1 2 3 4 " and len(record["metrics"]) == 4
    assert len({attempt["log"] for attempt in record["attempts"]}) == 4


def test_fresh_moves_only_the_selected_runs_aside_where_they_still_open(lab):
    lab.write({"name": "a"}, {"name": "b"}, defaults={"entry": "trainings.py:fail_until", "params": {"attempt": 1}})
    a, b = lab.sweep()
    new_a, same_b = lab.sweep("--fresh", "--only", "a")
    (old_a,) = lab.results(target=next((lab.output / "aside").iterdir()))
    assert same_b == b and old_a["attempts"][0]["started"] == a["attempts"][0]["started"]
    assert [Path(record["dir"], "visits.txt").read_text() for record in (old_a, new_a)] == ["1 ", "1 "]
    assert Path(old_a["attempts"][0]["log"]).exists() and len(new_a["attempts"]) == 1


def test_a_journal_cut_at_any_byte_replays(lab, tmp_path):
    lab.write(looks(1, 2))
    lab.sweep()
    whole, finished = (lab.output / "journal.jsonl").read_bytes(), []
    for size in range(len(whole) + 1):
        (tmp_path / "journal.jsonl").write_bytes(whole[:size])
        state = replay(tmp_path)
        assert not state.damaged_lines
        finished.append(sum(run.has_ended for run in state.runs.values()))
    assert finished == sorted(finished) and finished[-2:] == [1, 2]


def test_a_torn_line_is_repaired_and_a_damaged_one_is_named(lab):
    lab.write(looks(1))
    lab.sweep()
    line = len((lab.output / "journal.jsonl").read_bytes().splitlines()) + 1
    with open(lab.output / "journal.jsonl", "ab") as journal:
        journal.write(b'\0\0\xff\n{"event":"sta')
    lab.write(looks(1, 2))
    assert statuses(lab.sweep()) == ["ok", "ok"] and f"journal.jsonl:{line}: this line is damaged" in lab.said
    assert replay(lab.output).damaged_lines == [line]


@pytest.mark.parametrize("line, says", [('{"event":"header","format":99}', "upgrade isorun"), ("hi", "not an isorun")])
def test_a_journal_that_is_not_ours_is_left_alone(lab, line, says):
    lab.write(looks(1))
    lab.output.mkdir(parents=True)
    (lab.output / "journal.jsonl").write_text(f"{line}\nrest")
    assert says in lab.isorun("sweep", lab.file, code=2).stderr
    assert (lab.output / "journal.jsonl").read_text() == f"{line}\nrest"


def test_a_journal_that_cannot_grow_stops_the_sweep_unharmed(lab):
    lab.script("def fit(n): pass")
    lab.write({"entry": "script.py:fit", "grid": {"n": list(range(8))}})
    lab.sweep("--only", "fit n=0")
    size = (lab.output / "journal.jsonl").stat().st_size + 1000
    limit = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))  # noqa: E731
    assert "cannot be written" in lab.isorun("sweep", lab.file, code=3, preexec_fn=limit).stderr
    assert 0 < statuses(lab.results()).count("ok") < 8 and not lab.survivors()
    assert statuses(lab.sweep()) == ["ok"] * 8


@pytest.mark.parametrize("fill", ["open('runs/big', 'wb').write(bytes(2 << 20))", "FILL; print('loss 1')"])
def test_a_full_disk_burns_no_run(lab, fill):
    """In the second case the script ends well, and only its output is lost."""
    fill = fill.replace("FILL", "os.system('head -c 2M /dev/zero > runs/big 2> /dev/null')")
    if subprocess.run(["sh", "-c", "unshare --mount true"], capture_output=True).returncode:
        pytest.skip("needs the right to mount a small disk in a private namespace")
    lab.script(f"import os\nif not os.path.exists('wake'): {fill}")
    lab.write({"entry": "script.py", "grid": {"n": [1, 2, 3]}})
    (lab.dir / "runs").mkdir()
    steps = 'mount -t tmpfs -o size=1m none runs; "$@"; first=$?; rm runs/big; touch wake; "$@"; echo $first $?'
    command = ["unshare", "--mount", "sh", "-c", steps, "sh", *ISORUN, "sweep", "exp.yaml"]
    done = subprocess.run(command, cwd=lab.dir, env=lab.env, capture_output=True, text=True, timeout=120)
    assert done.stdout.endswith("3 runs: 3 ok\n3 0\n") and "is full" in done.stderr


def test_a_second_start_is_turned_away(lab):
    lab.write({"entry": "trainings.py:wait"})
    first = lab.start()
    until(lab.seen)
    assert f"pid {first.pid}" in lab.isorun("sweep", lab.file, "--fresh", code=4).stderr
    until(lambda: [(one["status"], one["metrics"]) for one in lab.results()] == [("running", {"loss": 0.5})])
    lab.wake()
    assert first.wait(60) == 0


def test_another_hosts_lock_holds_while_its_heart_beats(lab):
    lab.write(looks(1))
    lab.output.mkdir(parents=True)
    (lab.output / "lock").write_text('{"host": "elsewhere", "pid": 1}')
    assert "elsewhere" in lab.isorun("sweep", lab.file, code=4).stderr
    os.utime(lab.output / "lock", (0, 0))
    assert statuses(lab.sweep()) == ["ok"]


def test_a_sweep_that_loses_its_lock_stops(lab):
    lab.write({"entry": "trainings.py:wait"})
    sweep = lab.start()
    until(lab.seen)
    (lab.output / "lock").write_text('{"host": "elsewhere", "pid": 1}')
    assert sweep.wait(60) == 4 and not lab.survivors()


def test_each_attempt_records_its_code(lab):
    def git(*words):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
        return subprocess.check_output(["git", *identity, *words], cwd=lab.dir, text=True).strip()

    git("init", "-q"), git("add", "."), git("commit", "-qm", "first")
    lab.write(looks(1))
    lab.sweep()
    with open(lab.dir / "trainings.py", "a") as code:
        code.write("HELD.clear()\n")
    lab.write(looks(1, 2))
    old, new = lab.sweep()
    assert [record["attempts"][0]["code"]["dirty"] for record in (old, new)] == [False, True]
    assert new["attempts"][0]["code"]["commit"] == git("rev-parse", "HEAD")
    assert [kinds(record) for record in lab.results(target=lab.output)] == [["code_changed"], []]


@pytest.mark.parametrize("fixture", sorted((ROOT / "tests/formats").glob("v*")), ids=lambda path: path.name)
def test_folders_of_every_format_open_whole_with_the_same_ids(lab, fixture):
    shutil.copytree(fixture, lab.dir, dirs_exist_ok=True)
    expected = json.loads((fixture / "results.json").read_text().replace("<folder>", str(lab.dir)))
    assert contains(lab.results("--history"), expected)
    in_folder = lab.results("--history", target=lab.dir / "out")
    current = {record["id"]: record for record in in_folder if kinds(record) != ["superseded"]}
    assert len(current) == len(expected) and contains([current[record["id"]] for record in expected], expected)
    assert contains(lab.sweep(code=1), [{"id": one["id"], "attempts": one["attempts"]} for one in expected])


def test_a_folder_of_format_1_is_upgraded_by_a_sweep_and_not_by_reading_it(lab):
    shutil.copytree(ROOT / "tests/formats/v1", lab.dir, dirs_exist_ok=True)
    journal = lab.dir / "out/journal.jsonl"
    released, before = journal.read_text(), lab.results()
    assert journal.read_text() == released
    after = lab.sweep("--retry-failed", code=1)
    assert journal.read_text().startswith(released.replace('"format":1', '"format":3'))
    assert [len(one["attempts"]) for one in after] == [1, 1, 4, 2, 2]
    assert [one["attempts"][: len(old["attempts"])] for one, old in zip(after, before, strict=True)] == [
        old["attempts"] for old in before
    ]


def test_a_folder_of_format_2_continues_with_its_search_and_stages(lab):
    shutil.copytree(ROOT / "tests/formats/v2", lab.dir, dirs_exist_ok=True)
    before = {record["id"]: record["attempts"] for record in lab.results()}
    lab.file.write_text(
        lab.file.read_text()
        .replace("x: [3, 2]", "x: [3, 2, 4]")
        .replace("[1, 9]", "[1, 9, 8]")
        .replace("runs: 2", "runs: 3")
    )
    after = lab.sweep(code=1)
    assert {record["id"]: record["attempts"] for record in after if record["id"] in before} == before
    new = [(record["name"], record["params"]["x"], record["status"]) for record in after if record["id"] not in before]
    assert new == [("search", 8, "pruned"), ("tune", 4, "ok"), ("tune", 4, "ok")]


@pytest.mark.parametrize("header", [b"\0" * 29 + b"\n", b'\xef\xbb\xbf{"event":"header","format":2}\n', b""])
def test_a_damaged_or_missing_header_does_not_lock_the_folder(lab, header):
    lab.write(looks(1))
    lab.sweep()
    journal = lab.output / "journal.jsonl"
    journal.write_bytes(header + journal.read_bytes().partition(b"\n")[2])
    lab.write(looks(1, 2))
    assert statuses(lab.sweep()) == ["ok", "ok"] and len(lab.seen()) == 2
    assert journal.read_bytes().startswith(b'{"event":"header","format":3}\n')


@pytest.mark.parametrize("entry", ["planned", "started"])
def test_a_damaged_line_never_costs_a_log(lab, entry):
    lab.write({"command": ["sh", "-c", "echo attempt $ISORUN_ATTEMPT"]})
    (first,) = lab.sweep()
    journal = lab.output / "journal.jsonl"
    journal.write_text(journal.read_text().replace(f'"{entry}"', "???"))
    logs = [record["attempts"][-1]["log"] for record in (first, *lab.sweep())]
    assert [Path(log).read_text() for log in logs] == ["attempt 1\n", "attempt 2\n"]


def test_an_ending_finds_its_attempt_although_the_start_is_damaged(lab):
    lab.write({"entry": "trainings.py:fail_until", "params": {"attempt": 2}, "retries": 1})
    (before,) = lab.sweep()
    journal = lab.output / "journal.jsonl"
    journal.write_text("???".join(journal.read_text().rsplit('"started"', 1)))
    (after,) = lab.sweep()
    assert [(one["status"], one["log"]) for one in after["attempts"]] == [
        (one["status"], one["log"]) for one in before["attempts"]
    ]


def test_a_move_is_not_repeated_because_its_line_is_damaged(lab):
    lab.write({"entry": "trainings.py:fail_until", "params": {"attempt": 1}})
    lab.sweep()
    before, journal = lab.sweep("--fresh"), lab.output / "journal.jsonl"
    journal.write_text(journal.read_text().replace('"event":"moved"', "???"))
    assert lab.sweep() == before and Path(before[0]["attempts"][0]["log"]).exists()


def contains(found, expected):
    """Later releases may add fields and warnings, and nothing else."""
    if isinstance(expected, dict):
        if "warnings" in expected:
            found = found | {"warnings": [one for one in found["warnings"] if one in expected["warnings"]]}
        return all(key in found and contains(found[key], value) for key, value in expected.items())
    if isinstance(expected, list):
        return len(found) == len(expected) and all(map(contains, found, expected))
    return found == expected
