"""`isorun.sweep` in a real Jupyter kernel."""

import pytest
from jupyter_client.manager import KernelManager

from lab import statuses, until

SWEEP = "records = isorun.sweep({'experiments': [{'entry': fit, 'grid': {'n': [1, 2]}}]}%s)"


class Notebook:
    def __init__(self, lab):
        self.kernel = KernelManager(transport="ipc", ip=str(lab.dir.parent / "k"))
        self.kernel.start_kernel(cwd=str(lab.dir), env=lab.env)
        self.client = self.kernel.client()
        self.client.start_channels()
        self.client.wait_for_ready(120)

    def run(self, cell):
        shown = []
        reply = self.client.execute_interactive(cell, timeout=120, output_hook=lambda one: shown.append(one["content"]))
        assert reply["content"]["status"] == "ok", reply["content"]
        return "\n".join(one.get("text") or one.get("data", {}).get("text/plain", "") for one in shown)


@pytest.fixture
def notebook(lab):
    lab.fake_gpus(16)
    notebook = Notebook(lab)
    notebook.run("import isorun, os, sys; sys.path.insert(0, os.getcwd()); import trainings")
    yield notebook
    notebook.client.stop_channels()
    notebook.kernel.shutdown_kernel(now=True)


def test_a_cells_function_runs_isolated_beside_a_kernel_that_holds_the_card(notebook):
    notebook.run("import fake_gpu; held = fake_gpu.alloc(7792)")
    cell = "import argparse; args = argparse.Namespace(scale=%d)\n"
    cell += "def fit(n):\n    return {'value': n * args.scale, 'pid': os.getpid()}"
    notebook.run(cell % 3)
    shown = notebook.run(SWEEP % "")
    assert "this process holds 8.0 GiB on GPU 0" in shown and "fit n=2" in shown
    frame = "import pandas, dataclasses; frame = pandas.json_normalize(list(map(dataclasses.asdict, records)))"
    assert (
        notebook.run(f"{frame}; frame['metrics.value'].tolist(), frame['metrics.pid'].nunique()").strip()
        == "([3, 6], 2)"
    )

    notebook.run("\n\n" + cell % 3)
    assert "has changed" not in notebook.run(SWEEP % "")
    notebook.run(cell % 4)
    assert "fit() has changed since this ran; to run it again, pass fresh=True" in notebook.run(SWEEP % "")
    assert notebook.run(SWEEP % ", fresh=True" + "\nrecords[1].metrics['value']").endswith("8\n")


def test_interrupting_the_kernel_cleans_up_and_it_lives_on(lab, notebook):
    notebook.run("def fit(n): trainings.litter(stay=True)")
    notebook.client.execute("isorun.sweep([{'entry': fit, 'params': {'n': 1}, 'grace': 0.3}])")
    until(lab.seen)
    notebook.kernel.interrupt_kernel()
    assert notebook.client.get_shell_msg(timeout=60)["content"]["ename"] == "KeyboardInterrupt"
    assert len(lab.survivors()) == 1 and statuses(lab.results(target="runs/sweep")) == ["interrupted"]


def test_a_function_that_cannot_travel_is_refused_clearly(notebook):
    cell = "import threading; lock = threading.Lock()\ntry: isorun.sweep([{'entry': lambda: lock}])\n"
    assert "create that inside the function" in notebook.run(cell + "except isorun.SweepError as error: print(error)")
