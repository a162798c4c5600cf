import contextlib
import signal
from pathlib import Path

import psutil
import pytest
from hypothesis import settings

import slurm
from lab import Lab, until

settings.register_profile("repeatable", derandomize=True, deadline=None, max_examples=150, database=None)
settings.load_profile("repeatable")

# Under nohup or a script's `&`, sweeps would inherit these as ignored. A handler, unlike that, ends at exec.
for number in (signal.SIGINT, signal.SIGHUP):
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, lambda *_: None)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """A wait that ran out says nothing of why; the sweep's own words do."""
    report = yield
    if report.failed and (lab := getattr(item, "funcargs", {}).get("lab")):
        for path in filter(Path.exists, [lab.dir / "console.txt", lab.output / "slurm.log", lab.output / "nodes.log"]):
            report.sections.append((path.name, path.read_text(errors="replace")[-4000:]))
    return report


@pytest.fixture
def lab(tmp_path):
    lab = Lab(tmp_path)
    yield lab
    for process in lab.survivors():
        with contextlib.suppress(psutil.Error):
            process.kill()


@pytest.fixture
def cluster():
    if why := slurm.why_absent():
        pytest.skip(f"no Slurm: {why}")
    until(slurm.are_nodes_idle, 90)
    yield
    slurm.run("scancel", "--user=root")
