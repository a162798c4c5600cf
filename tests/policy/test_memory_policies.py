import itertools
import math
import random
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from isorun.model.messages import AttemptEnded, MemoryContext
from isorun.model.outcome import MemorySettings, OomDetails, ProbeResult, Verdict
from isorun.model.plan import BatchConfig
from isorun.model.timeline import MAX_POINTS, MemorySample, MemoryTimeline
from isorun.model.units import GIB, MIB
from isorun.policy.memory.batch import BatchSizes
from isorun.policy.memory.batch_search import MAX_FIT_PROBES, BatchSizeSearch
from isorun.policy.memory.growth import find_growth
from isorun.policy.memory.oom_details import measure
from isorun.policy.memory.recovery import PastAttempt, RetryOptions, next_step

CARD = 16 * GIB


def sizes(batch, accumulation=None, low=1):
    settings = BatchConfig("b", "a" if accumulation else None, None, 1, low, 8192, None, 3, 0.05)
    return BatchSizes(settings, {"b": batch, "a": accumulation})


def recover(options, fails, kind="gpu"):
    """The tuning of each attempt. `fails` gives an attempt's shortage, or None if it fits."""
    history, tunings = [], [MemorySettings(batch=options.sizes.asked if options.sizes else None)]
    while oom_details := fails(tunings[-1]):
        history.append(PastAttempt(tunings[-1], Verdict("oom", kind), oom_details))
        if not (retry := next_step(history, options)):
            break
        assert retry.reason
        tunings.append(retry.settings)
    return tunings


SHORTAGES = st.builds(
    OomDetails,
    request=st.none() | st.integers(1, 2 * CARD),
    needed=st.none() | st.integers(1, 4 * CARD),
    room=st.sampled_from([None, CARD, 2 * CARD]),
    others=st.none() | st.integers(0, CARD),
    neighbours=st.integers(0, 1),
    unusable=st.none() | st.integers(0, CARD),
)


@given(st.integers(1, 8192), st.none() | st.integers(1, 16), st.sampled_from(["gpu", "host", "shm"]), st.data())
def test_recovery_changes_one_thing_keeps_the_total_and_ends_at_the_smallest_batch(batch, accumulation, kind, data):
    space = sizes(batch, accumulation)
    options = RetryOptions(sizes=space, gpu_sizes=[CARD, 2 * CARD, 3 * CARD], may_expand=True)
    tunings = recover(options, lambda _: data.draw(SHORTAGES), kind)
    assert len(tunings) <= 8 and tunings[-1].batch == 1
    for before, after in itertools.pairwise(tunings):
        assert sum(getattr(before, name) != getattr(after, name) for name in MemorySettings.__struct_fields__) <= 1
        assert after.batch <= before.batch
        assert not accumulation or math.prod(space.changes(after.batch).values()) == batch * accumulation


def test_the_least_invasive_step_comes_first():
    everything = OomDetails(request=GIB, room=CARD, others=4 * GIB, others_at_start=4 * GIB, unusable=3 * GIB)
    options = RetryOptions(sizes=sizes(2, 1), gpu_sizes=[CARD, 2 * CARD], may_expand=True)
    assert recover(options, lambda _: everything) == [
        MemorySettings(2),
        MemorySettings(2, own_gpu=True),
        MemorySettings(2, own_gpu=True, expandable=True),
        MemorySettings(2, own_gpu=True, expandable=True, gpu_size=2 * CARD),
        MemorySettings(1, own_gpu=True, expandable=True, gpu_size=2 * CARD),
    ]


def test_a_telling_failure_is_jumped_from():
    def fails(settings):
        return (
            OomDetails(request=settings.batch * GIB, needed=settings.batch * GIB, room=CARD)
            if settings.batch > 16
            else None
        )

    assert [settings.batch for settings in recover(RetryOptions(sizes=sizes(4096, 1)), fails)] == [4096, 16]
    weights = OomDetails(request=GIB, allocated=15 * GIB, room=CARD)
    assert [settings.batch for settings in recover(RetryOptions(sizes=sizes(4096, 1)), lambda _: weights)] == [
        4096,
        2048,
        1,
    ]


def test_min_is_respected_and_bugs_keep_their_batch():
    assert recover(RetryOptions(sizes=sizes(64, 1, low=5)), lambda _: OomDetails())[-1].batch == 8
    bug = [PastAttempt(MemorySettings(64), Verdict("failed"), None)]
    assert next_step(bug, RetryOptions(sizes=sizes(64))) is None
    assert next_step(bug, RetryOptions(retries=1, sizes=sizes(64))).settings == MemorySettings(64)


@pytest.mark.parametrize(
    "message",
    [
        "Tried to allocate 2.00 GiB (GPU 0; 16.00 GiB total capacity; 9.00 GiB already allocated; 1.00 GiB free; "
        "14.00 GiB reserved in total by PyTorch)",
        "Tried to allocate 2.00 GiB. GPU 0 has a total capacity of 16.00 GiB of which 1024.00 MiB is free. Including "
        "non-PyTorch memory, this process has 15.00 GiB memory in use. Of the allocated memory 9.00 GiB is allocated "
        "by PyTorch, and 5.00 GiB is reserved by PyTorch but unallocated.",
    ],
)
def test_torchs_figures_are_read(message):
    ended = AttemptEnded(run_id="a", exit_code=1, memory_context=MemoryContext(gpu_others=0))
    found = measure(ended, Verdict("oom", "gpu", message))
    assert found == OomDetails(2 * GIB, 12 * GIB, CARD, others=0, allocated=9 * GIB, unusable=6 * GIB)


def test_what_a_neighbour_held_is_not_taken_for_the_runs_own_need():
    ended = AttemptEnded(run_id="a", exit_code=1, memory_context=MemoryContext(gpu_others=0, gpu_neighbours=1))
    message = "Tried to allocate 9.00 GiB. GPU 0 has a total capacity of 16.00 GiB of which 1024.00 MiB is free."
    assert measure(ended, Verdict("oom", "gpu", message)).needed == 9 * GIB


def search(mode, memory, start=2, allowed=range(1, 8193), usable=1.0):
    found = BatchSizeSearch(mode, allowed, start, margin=0.05)
    while size := found.next_size():
        assert size in allowed and size not in [probe.size for probe in found.probes]
        fits = memory(size) <= CARD * usable
        found.probes.append(ProbeResult(size, fits, round(memory(size)) if fits else None, CARD if fits else None))
    return found


def linear(limit, base):
    return lambda size: CARD * (base + (1 - base) * size / (limit + 0.5))


LIMITS, BASES = st.integers(1, 8000), st.floats(0.02, 0.9)


@given(LIMITS, BASES, st.integers(1, 8192))
def test_fit_needs_five_probes_where_memory_is_linear(limit, base, start):
    found = search("fit", linear(limit, base), start)
    assert len(found.probes) <= 5 and 0.85 * limit <= found.best <= limit


@given(st.integers(20, 2000), st.integers().map(random.Random))
def test_fit_is_not_misled_by_noise(limit, noise):
    exact = linear(limit, 0.2)
    found = search("fit", lambda size: exact(size) + noise.uniform(0, CARD / 1000))
    assert len(found.probes) <= 5 and found.best >= 0.85 * limit


@given(LIMITS, st.integers(1, 8192))
def test_binsearch_is_exact_and_power_within_half(limit, start):
    assert search("binsearch", linear(limit, 0.1), start).best == limit
    assert search("power", linear(limit, 0.1)).best == 1 << (limit.bit_length() - 1)


@given(st.integers(4, 8000), st.sampled_from(["square", "flat at first", "steps", "fragmented", "unknown"]))
def test_fit_stays_short_and_safe_where_it_is_not(limit, shape):
    memory = {
        "square": lambda size: CARD * (0.1 + 0.9 * (size / limit) ** 2),
        "flat at first": lambda size: CARD * max(0.6, size / limit),
        "steps": lambda size: CARD * (0.1 + 0.9 * math.ceil(size / limit * 5) / 5),
        "fragmented": lambda size: CARD * 0.85 * (0.1 + 0.9 * size / limit),
        "unknown": lambda size: 0 if size <= limit else 2 * CARD,
    }[shape]
    found = search("fit", memory, usable=0.85 if shape == "fragmented" else 1)
    assert len(found.probes) <= MAX_FIT_PROBES and 0.7 * limit <= found.best <= limit


@pytest.mark.parametrize("mode", ["fit", "power", "binsearch"])
def test_every_mode_stops_at_the_ends(mode):
    assert search(mode, lambda size: 2 * CARD, start=100).best is None
    assert search(mode, lambda size: GIB + size * MIB, allowed=range(1, 101)).best == 100
    assert search(mode, linear(147, 0.1), allowed=sizes(480, 1).allowed).best == 120


def warnings_for(sample, seconds=600, logged_at=range(0, 600, 2)):
    """Every text that a run with these samples would ever be warned with."""
    timeline, texts = MemoryTimeline(), {}
    for tick in range(1, seconds * 2):
        timeline.add(MemorySample(tick / 2, **{name: int(size) for name, size in sample(tick / 2).items()}))
        texts |= {
            note.kind: note.text
            for note in find_growth(timeline.samples, [at for at in logged_at if at <= tick / 2], CARD, CARD)
        }
    return texts


def test_a_leak_is_named_with_its_rate_and_its_deadline():
    (text,) = warnings_for(lambda t: {"tensor_floor": GIB + 10 * MIB * t, "reserved": 2 * GIB + 10 * MIB * t}).values()
    assert (
        re.search(r"(59|60)\d MiB a minute, and would reach the limit of 16.0 GiB in 13m", text)
        and "keeps tensors" in text
    )


def test_a_leak_is_still_a_leak_when_the_run_lets_go_at_its_end():
    texts = warnings_for(lambda t: {"tensor_floor": 20 * MIB * t * (t < 595), "reserved": 20 * MIB * t})
    assert "keeps tensors" in texts["gpu_growth"]


def test_peaks_that_ratchet_are_not_called_a_leak():
    texts = warnings_for(lambda t: {"tensor_floor": GIB, "reserved": GIB * (2 + t // 45)})
    assert "only the peaks rise" in texts["gpu_growth"]


def test_a_leak_that_begins_late_is_seen():
    assert "host_growth" in warnings_for(lambda t: {"host_floor": GIB + max(0, t - 500) * 5 * MIB})


@pytest.mark.parametrize("seed", range(5))
def test_warm_up_validation_and_noise_raise_no_warning(seed):
    noise = random.Random(seed)

    def sample(t):
        level = GIB * (min(t, 4) + (t > 200))
        return {
            "tensor_floor": level + noise.random() * GIB,
            "reserved": 2 * level,
            "host_floor": level * noise.uniform(1, 2),
        }

    assert warnings_for(sample) == {}


@pytest.mark.parametrize("logged_at", [[], [0, *range(300, 600, 2)], [0, 5, *range(300, 600, 60)]])
def test_loading_data_before_the_training_is_no_leak_unless_it_will_not_fit(logged_at):
    def loading(mib_a_second):
        return lambda t: dict.fromkeys(["host", "host_floor", "gpu"], min(t, 300) * mib_a_second * MIB)

    assert warnings_for(loading(20), logged_at=logged_at) == {}
    assert warnings_for(loading(50), logged_at=logged_at).keys() == {"host_growth", "gpu_growth"}


@given(st.lists(st.integers(0, 99), min_size=1, max_size=30), st.integers(1, 60))
def test_a_timeline_is_bounded_and_keeps_its_extremes(values, repeats):
    timeline = MemoryTimeline()
    for tick, value in enumerate(values * repeats):
        timeline.add(MemorySample(tick, host=value, host_floor=value))
    kept = timeline.samples
    assert len(kept) <= MAX_POINTS and kept[-1].seconds == len(values) * repeats - 1
    assert (min(one.host_floor for one in kept), max(one.host for one in kept)) == (min(values), max(values))
