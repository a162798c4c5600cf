import itertools
import math

from hypothesis import given
from hypothesis import strategies as st

from isorun.model.gpus import Gpu, GpuStatus
from isorun.model.plan import MemoryAmount
from isorun.policy.placement.fitting import GpuSlot, Machine, ResourceRequest, explain, place, runs_ahead
from isorun.policy.placement.multi_node import NodeShape, best_offers, nodes_needed, waiting_elsewhere
from isorun.policy.placement.run_queue import RunQueue

GPUS = [Gpu(index, f"GPU-{index}", "card", total) for index, total in enumerate([100, 100, 160, 240])]
ALL = (0, 1, 2, 3)
RAM, PER_GPU = 100, 3
IDLE = [GpuStatus()] * 4

STATUSES = st.lists(st.builds(GpuStatus, others=st.integers(0, 20), exclusive=st.booleans()), min_size=4, max_size=4)
DEVICES = st.lists(st.sampled_from(ALL), min_size=1, unique=True).map(tuple)
REQUESTS = DEVICES.flatmap(
    lambda devices: st.builds(
        ResourceRequest,
        gpus=st.just(1) | st.integers(0, len(devices)),
        devices=st.just(devices),
        booking=st.none() | st.integers(1, 80),
        host_memory=st.just(0) | st.integers(1, RAM),
        own_machine=st.sampled_from([False] * 9 + [True]),
    )
)


def machine(running=(), statuses=IDLE):
    slots = []
    for gpu, status in zip(GPUS, statuses, strict=True):
        runs = [one.request for one in running if gpu in one.gpus]
        slots.append(GpuSlot(gpu, status, len(runs), sum(request.booking or math.inf for request in runs)))
    return Machine(slots, [one.request for one in running], RAM, None, PER_GPU, MemoryAmount(fraction=0.2))


def take(queue, request):
    queue.remove(request, position := queue.head(request))
    return position


def fill(queue, running, statuses):
    """Starts all that can start, and gives their positions."""
    started = []
    while chosen := place(queue.requests(), machine(running, statuses)):
        running.append(chosen)
        started.append(take(queue, chosen.request))
    return started


@given(st.lists(REQUESTS, max_size=25), STATUSES, st.randoms())
def test_nothing_is_ever_overbooked_and_every_run_starts(requests, statuses, random):
    queue, running, started = RunQueue(), [], []
    for position, request in enumerate(requests):
        queue.add(request, position)
    while queue:
        started += fill(queue, running, statuses)
        now = machine(running, statuses)
        for slot in now.slots:
            assert slot.runs <= (1 if slot.status.exclusive or slot.booked == math.inf else PER_GPU)
            assert slot.booked == math.inf or slot.booked + slot.status.others <= slot.gpu.total
        assert sum(one.request.host_memory for one in running) <= RAM
        assert len(running) == 1 or not any(one.request.own_machine for one in running)
        assert all(len({gpu.index for gpu in one.gpus} & {*one.request.devices}) == one.request.gpus for one in running)
        assert all(explain(request, now) for request in queue.requests())
        running.pop(random.randrange(len(running)))
    assert sorted(started) == list(range(len(requests)))


@given(REQUESTS, st.lists(REQUESTS, min_size=1, max_size=6), STATUSES, st.randoms())
def test_an_endless_stream_of_later_runs_starves_nobody(victim, others, statuses, random):
    queue, running, stream = RunQueue(), [], enumerate(itertools.cycle(others), 1)
    for position, request in itertools.islice(stream, 20):
        queue.add(request, position)
    fill(queue, running, statuses)
    queue.add(victim, 0)
    for _ in range(4 * (len(GPUS) * PER_GPU + 1)):
        if 0 in fill(queue, running, statuses):
            return
        running.pop(0)  # the oldest, as every run ends some time
        for position, request in itertools.islice(stream, random.randrange(1, 4)):
            queue.add(request, position)
    raise AssertionError("it never started")


@given(st.lists(DEVICES, max_size=12))
def test_no_card_idles_while_a_run_that_may_use_it_waits(device_sets):
    queue, running = RunQueue(), []
    for position, devices in enumerate(device_sets):
        queue.add(ResourceRequest(1, devices), position)
    fill(queue, running, IDLE)
    assert all({*request.devices} <= {one.gpus[0].index for one in running} for request in queue.requests())


def test_a_run_that_can_go_anywhere_leaves_a_tied_run_its_card():
    anywhere, tied = ResourceRequest(1, (0, 1)), ResourceRequest(1, (0,))
    assert place([anywhere, tied], machine()).gpus == [GPUS[1]]


def test_a_wide_run_that_strangers_block_holds_no_card_idle():
    devices = (0, 1)
    assert (
        place(
            [ResourceRequest(2, devices), ResourceRequest(1, devices)],
            machine(statuses=[GpuStatus(others=50), *IDLE[1:]]),
        ).request.gpus
        == 1
    )


def test_a_cpu_run_that_waits_for_host_memory_keeps_the_cpu_free():
    running = [place([ResourceRequest(1, host_memory=90)], machine())]
    assert place([ResourceRequest(0, host_memory=20), ResourceRequest(0)], machine(running)) is None


def test_small_runs_spread_out_unless_a_large_one_needs_the_room():
    small = ResourceRequest(1, ALL, booking=30)
    first = place([small], machine())
    assert first.gpus == [GPUS[0]] and place([small], machine([first])).gpus == [GPUS[1]]
    assert place([small, ResourceRequest(1, ALL, booking=90)], machine([first])).gpus == [GPUS[0]]


def fill_nodes(queue, nodes):
    """Like `fill`, on several idle machines. Each is the list of what runs on it, with the run's position."""
    while True:
        machines = [machine([chosen for _, chosen in running]) for running in nodes]
        spared = waiting_elsewhere(
            queue.counts(), range(len(nodes)), lambda request, at, now=machines: runs_ahead(request, now[at])
        )
        offers = {at: place(queue.requests(), one, spared.get(at, ())) for at, one in enumerate(machines)}
        if not (best := best_offers({at: offer for at, offer in offers.items() if offer})):
            return
        nodes[best[0]].append((take(queue, offers[best[0]].request), offers[best[0]]))


def queue_of(requests, first=0):
    queue = RunQueue()
    for position, request in enumerate(requests, first):
        queue.add(request, position)
    return queue


@given(REQUESTS, st.lists(REQUESTS, min_size=1, max_size=4), st.integers(2, 3))
def test_nobody_starves_among_several_nodes(victim, others, count):
    stream = enumerate(itertools.cycle(others), 41)
    queue, nodes = queue_of(itertools.islice(itertools.cycle(others), 40), 1), [[] for _ in range(count)]
    fill_nodes(queue, nodes)
    queue.add(victim, 0)
    ages = itertools.count()
    born = {}
    for _ in range(4 * count * (len(GPUS) * PER_GPU + 1)):
        fill_nodes(queue, nodes)
        born |= {position: next(ages) for running in nodes for position, _ in running if position not in born}
        if 0 in born:
            return
        oldest = min((position for running in nodes for position, _ in running), key=born.get)
        nodes = [[one for one in running if one[0] != oldest] for running in nodes]
        position, request = next(stream)
        queue.add(request, position)
    raise AssertionError("it never started")


def test_one_wide_run_keeps_only_one_node_idle():
    nodes = [[(-1, place([ResourceRequest(1)], machine()))] for _ in range(3)]
    fill_nodes(queue_of([ResourceRequest(4), *[ResourceRequest(1)] * 20]), nodes)
    assert sorted(map(len, nodes)) == [1, 4, 4]


def test_no_card_is_shared_while_another_node_has_an_idle_one():
    fill_nodes(queue_of([ResourceRequest(1, booking=10)] * 12), nodes := [[], [], []])
    assert [len({chosen.gpus[0] for _, chosen in running}) for running in nodes] == [4, 4, 4]


@given(st.integers(0, 4), st.none() | st.integers(1, 100), st.integers(0, RAM), st.integers(1, 30))
def test_the_nodes_needed_are_just_enough_to_start_every_run(gpus, booking, host_memory, runs):
    request = ResourceRequest(gpus, (0, 1) if gpus < 3 else None, booking if 0 < gpus < 3 else None, host_memory)
    needed = nodes_needed({request: runs}, NodeShape(len(GPUS), None, PER_GPU, gpu_size=100, host_total=RAM))
    for count in (needed, needed - 1):
        fill_nodes(queue := queue_of([request] * runs), [[] for _ in range(count)])
        assert bool(queue) == (count < needed)
