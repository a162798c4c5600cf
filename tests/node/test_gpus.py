"""Queues, pinning and release checks, against a stand-in for the driver's library."""

import signal

import pytest

import fake_gpu
from lab import kinds, most_at_once, statuses, until

HOLD = {"entry": "trainings.py:hold"}


def test_every_card_works_and_none_is_shared(lab):
    lab.fake_gpus(8, 24)
    lab.write(HOLD | {"grid": {"n": [1, 2, 3, 4]}, "params": {"seconds": 1}})
    records = lab.sweep()
    seen = sorted(lab.seen(), key=lambda one: one["params"]["n"])
    assert [record["attempts"][0]["gpus"] for record in records] == [one["cards"] for one in seen]
    assert [most_at_once([one for one in seen if one["pin"] == card]) for card in "01"] == [1, 1]
    assert most_at_once(seen) == 2 and {record["peak_gpu_bytes"] for record in records} == {500 << 20}


def test_runs_take_as_many_cards_as_they_ask(lab):
    lab.fake_gpus(8, 8)
    lab.write(HOLD | {"gpus": 2}, HOLD | {"gpus": 0})
    assert [record["attempts"][0]["gpus"] for record in lab.sweep()] == [[0, 1], []]
    assert {one["pin"] for one in lab.seen()} == {"0,1", ""}


@pytest.mark.parametrize("inherited, pin", [("2", "2"), ("1,-1,0", "1"), ("GPU-a02", fake_gpu.uuid(2))])
def test_pinning_stays_within_what_was_inherited(lab, inherited, pin):
    lab.fake_gpus(8, 24, 16)
    lab.env["CUDA_VISIBLE_DEVICES"] = inherited
    lab.write(HOLD | {"grid": {"n": [1, 2]}})
    lab.sweep()
    assert [one["pin"] for one in lab.seen()] == [pin, pin]
    assert "GPU 0 is not available" in lab.isorun("sweep", lab.file, "--fresh", "--devices", "0", code=2).stderr


def test_a_dead_card_makes_indices_untrustworthy(lab):
    lab.fake_gpus(8, 8)
    (lab.cards / "gpu0/lost").write_text("1")
    lab.write(HOLD)
    lab.sweep()
    assert lab.seen()[0]["pin"] == fake_gpu.uuid(1)


@pytest.mark.parametrize("host_pids", [False, True], ids=["host", "container"])
def test_a_card_is_handed_on_only_when_its_memory_is_back(lab, host_pids):
    lab.fake_gpus(8, lag_ms=1000, host_pids=host_pids)
    lab.write({"entry": "trainings.py:litter", "params": {"mib": 700}}, HOLD | {"params": {"mib": 7400}})
    assert [record["attempts"][0]["released"] for record in lab.sweep()] == [True, True]


@pytest.mark.parametrize("host_pids", [False, True], ids=["host", "container"])
def test_a_stranger_who_arrives_meanwhile_is_not_taken_for_a_leak(lab, host_pids):
    lab.fake_gpus(8, host_pids=host_pids)
    lab.write(HOLD | {"params": {"stay": True, "seconds": 1}})
    sweep = lab.start()
    until(lab.seen)
    stranger = lab.stranger(0, 3000)
    lab.wake()
    assert sweep.wait(60) == 0 and lab.results()[0]["attempts"][0]["released"] and stranger.poll() is None


def test_a_card_that_does_not_drain_is_out_of_use_until_it_does(lab):
    lab.fake_gpus(8, lag_ms=600_000)
    lab.write(HOLD | {"grid": {"n": [1, 2]}}, release_timeout=0.3)
    sweep = lab.start()
    until(lambda: "out of use until it drains" in lab.console())
    until(lambda: lab.results()[0]["status"] != "running")
    records = lab.results()
    assert statuses(records) == ["ok", "pending"] and kinds(records[0]) == ["not_released"]
    (lab.cards / "lag_ms").write_text("0")
    assert sweep.wait(60) == 0
    assert [record["attempts"][0]["released"] for record in lab.results()] == [False, True]


def test_a_wait_for_a_stranger_is_explained_and_can_be_overridden(lab):
    lab.fake_gpus(8)
    stranger = lab.stranger(0, 3000)
    lab.write(HOLD)
    sweep = lab.start()
    until(lambda: "Raise `busy_above`" in lab.console())
    assert f"pid {stranger.pid}" in lab.console() and not lab.seen()
    sweep.send_signal(signal.SIGTERM)
    assert sweep.wait(60) == 143
    lab.write(HOLD, busy_above="4GiB")
    assert statuses(lab.sweep()) == ["ok"] and stranger.poll() is None


def test_with_no_gpu_left_the_sweep_says_so(lab):
    lab.fake_gpus(8)
    lab.write(HOLD | {"grid": {"n": [1, 2]}, "params": {"stay": True}})
    sweep = lab.start()
    until(lab.seen)
    (lab.cards / "gpu0/lost").write_text("1")
    lab.wake()
    assert sweep.wait(60) == 3 and "no GPU is left" in lab.console()
    assert statuses(lab.results()) == ["ok", "pending"]


def test_a_broken_driver_stops_only_what_needs_it(lab):
    lab.fake_gpus(8)
    del lab.env["FAKE_GPU_DIR"]
    lab.write({"entry": "trainings.py:look"})
    assert statuses(lab.sweep(code=3)) == ["pending"] and "driver" in lab.said
    lab.write({"entry": "trainings.py:look", "gpus": 0})
    assert statuses(lab.sweep()) == ["ok"]


def test_the_cpu_is_mentioned_once(lab):
    lab.write({"entry": "trainings.py:look", "grid": {"n": [1, 2]}})
    assert [record["peak_gpu_bytes"] for record in lab.sweep()] == [None, None]
    assert lab.said.count("so runs use the CPU") == 1
