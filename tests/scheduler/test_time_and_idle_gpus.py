"""Time as a budget, and the hint for GPUs that had room to spare."""

import signal

import pytest

from lab import statuses, until

LOSS = {"metric": "loss", "goal": "min"}
ENDLESS = "import itertools, time\nfor n in itertools.count(1): print('loss', 1 / n), time.sleep(0.05)"


def test_a_runs_time_counts_over_its_attempts(lab):
    lab.script(ENDLESS)
    lab.write({"entry": "script.py", "early_stop": {"time": 4}}, objective=LOSS)
    sweep = lab.start()
    until(lambda: (lab.results()[0]["objective"] or 1) < 1 / 40)
    sweep.send_signal(signal.SIGTERM), sweep.wait()
    (record,) = lab.sweep()
    first, second = (attempt["ended"] - attempt["started"] for attempt in record["attempts"])
    assert (record["status"], record["stopped"]) == ("ok", "time")
    assert first + second >= 4 and sum(point["attempt"] == 2 for point in lab.results("--history")[0]["history"]) < 70


def test_a_timed_search_goes_on_only_when_its_time_is_raised(lab):
    search = {"method": "random", "space": {"x": {"min": 0.1, "max": 0.9}}}
    counts = []
    for seconds in (1, 1, 4):
        tune = {"name": "tune", "command": ["sh", "-c", "sleep 1; echo loss {x}"], "search": search | {"time": seconds}}
        lab.write(tune, objective=LOSS, parallel=2)
        counts.append(len(records := lab.sweep()))
    assert counts[0] == counts[1] <= 3 < counts[2] <= 10 and set(statuses(records)) == {"ok"}
    assert "has used its time" in lab.said


@pytest.mark.parametrize(("mib", "load", "gain"), [(500, 40, 2), (500, 95, None), (5000, 10, None)])
def test_sharing_is_advised_only_with_memory_and_time_to_spare(lab, mib, load, gain):
    lab.fake_gpus(8, load=load)
    lab.script("import fake_gpu, time\ndef fit(mib, n):\n    held = fake_gpu.alloc(mib)\n    time.sleep(1.5)")
    lab.write({"entry": "script.py:fit", "params": {"mib": mib}, "grid": {"n": [1, 2, 3]}})
    lab.sweep()
    hints = [line for line in lab.said.splitlines() if "gpu_memory: auto" in line and "waited" in line]
    assert [line.split("`gpu_memory: auto` ")[1] for line in hints] == (
        [f"would be up to {gain} times as fast."] if gain else []
    )
