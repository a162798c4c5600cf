"""On nodes without a shared disk, no GPU waits for folders while another run could use it."""

from simulation import Simulation, sweep_of

TEST = {"name": "test", "after": "tune", "params": {"model": "{parent.dir}/model.pt"}}


def after_tuning(count):
    """The parents have finished on a node that is gone, and no node is left."""
    tune = {"name": "tune", "grid": {"n": list(range(count))}}
    sim = Simulation(sweep_of(tune))
    node = sim.join(*[16] * count)
    sim.propose(), sim.settle()
    for id in list(sim.alive):
        sim.finish(id, 1)
    sim.propose(sweep_of(tune, TEST))
    sim.lose(node)
    return sim


def with_a_run_to_resume():
    """The first run has lost its node, and two others have yet to start."""
    sim = Simulation(sweep_of({"name": "resumed"}, {"name": "other", "grid": {"n": [1, 2]}}))
    node = sim.join(16)
    sim.propose(), sim.settle(), sim.lose(node), sim.read_ending("stopped")
    return sim


def running(sim):
    return sorted((node, plan.run.experiment.name) for node, plan in sim.alive.values())


def test_a_later_run_uses_the_gpu_while_folders_arrive_and_the_run_then_goes_first():
    sim = with_a_run_to_resume()
    node = sim.join(16, has_own_disk=True)
    sim.wait(0), sim.wait(2)
    assert running(sim) == [(node, "other")] and len(sim.copying) == 1
    assert "a run's folders are being copied to n1" in [reason.text for reason in sim.state.wait_reasons]
    sim.deliver_folders(*sim.copying)
    sim.finish(*sim.alive, 1)
    assert running(sim) == [(node, "resumed")]


def test_a_run_with_small_folders_keeps_its_turn():
    sim = with_a_run_to_resume()
    node = sim.join(16, has_own_disk=True)
    sim.wait(0), sim.wait(0.3)
    sim.deliver_folders(*sim.copying), sim.settle()
    assert running(sim) == [(node, "resumed")]


def test_a_busy_node_gets_the_folders_of_its_next_runs_and_no_more():
    sim = after_tuning(9)
    nodes = [sim.join(16, 16, has_own_disk=True), sim.join(16, has_own_disk=True)]
    for _ in range(3):
        sim.settle()
        for id in list(sim.copying):
            sim.deliver_folders(id)
    assert [node for node, _ in running(sim)] == [nodes[0], nodes[0], nodes[1]] and len(sim.state.nodes.transfers) == 3
    sim.finish(next(iter(sim.alive)), 1)
    assert len(sim.alive) == 3 and len(sim.copying) == 1


def test_an_idle_node_takes_over_a_run_that_waits_for_a_busy_one():
    sim = after_tuning(2)
    busy = sim.join(16, has_own_disk=True)
    for _ in range(2):
        sim.settle(), sim.deliver_folders(*sim.copying)
    idle = sim.join(16, has_own_disk=True)
    sim.settle(), sim.deliver_folders(*sim.copying), sim.settle()
    assert running(sim) == [(busy, "test"), (idle, "test")]


def test_folders_go_to_another_node_if_theirs_is_lost_and_to_none_if_a_shared_disk_has_room():
    sim = after_tuning(1)
    first, second = sim.join(16, has_own_disk=True), sim.join(16, has_own_disk=True)
    sim.settle(), sim.lose(first), sim.settle()
    assert list(sim.copying.values()) == [second]
    sim = after_tuning(1)
    _, shared = sim.join(16, has_own_disk=True), sim.join(16)
    sim.settle()
    assert running(sim) == [(shared, "test")] and not sim.copying


def test_a_retry_prefers_the_node_that_has_its_folder():
    sim = Simulation(sweep_of({"name": "a", "grid": {"n": [1, 2]}, "retries": 1}))
    sim.join(16, has_own_disk=True), (second := sim.join(16, has_own_disk=True))
    sim.propose(), sim.settle()
    done, failed = sim.alive
    sim.finish(done, 1), sim.end(failed, "failed", seconds=100), sim.wait(300)
    assert sim.copying == {failed: second}


def test_runs_that_wait_for_the_cpu_keep_no_gpu_idle():
    sim = after_tuning(6)
    sim.join(16, 16, 16, 16, has_own_disk=True)
    sim.propose(sweep_of({"name": "tune", "grid": {"n": list(range(6))}}, TEST | {"name": "cpu", "gpus": 0}, TEST))
    for _ in range(4):
        sim.wait(2)
        for id in list(sim.copying):
            sim.deliver_folders(id)
    assert [name for _, name in running(sim)] == ["cpu"] + ["test"] * 4
