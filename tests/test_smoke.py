"""Uses each dependency once. scripts/test-oldest runs this with the oldest versions that are declared."""

import json
import subprocess
import sys

from isorun.sources.search.optuna_models import Dimension, Question, answer

from lab import ISORUN, statuses

TRAINING = """
import fake_gpu, isorun
def fit(x):
    held = fake_gpu.alloc(500)
    isorun.log(loss=(x - 0.3) ** 2)
"""
ON_A_TERMINAL = "import os, pty, sys; sys.exit(os.waitstatus_to_exitcode(pty.spawn(sys.argv[1:])))"


def test_a_search_on_a_terminal_and_every_way_to_see_it(lab):
    lab.fake_gpus(8)
    lab.script(TRAINING)
    search = {"runs": 12, "space": {"x": {"min": 0.0, "max": 1.0}}}
    experiment = {"entry": "script.py:fit", "search": search, "gpu_memory": "auto"}
    lab.write(experiment, objective={"metric": "loss", "goal": "min"}, parallel=1)
    assert "sweep" in lab.isorun("--help").stdout and "search of 12" in lab.isorun("plan", lab.file).stdout
    command, env = [sys.executable, "-c", ON_A_TERMINAL, *ISORUN, "sweep", lab.file], lab.env | {"TERM": "xterm"}
    shown = subprocess.check_output(command, env=env, stdin=subprocess.DEVNULL, text=True, timeout=240)
    assert "Simulated 8GB" in shown and "sampler fails" not in shown and statuses(lab.results()) == ["ok"] * 12
    assert "loss" in lab.isorun("results", lab.file, "--format", "csv").stdout
    lab.isorun("report", lab.file)
    assert "Plotly" in (lab.output / "report.html").read_text() and json.loads(lab.isorun("schema").stdout)


def test_a_mistake_is_explained(lab):
    lab.write({"entry": "trainings.py:look", "retires": 1})
    assert "did you mean `retries`" in lab.isorun("plan", lab.file, code=2).stderr


def test_a_function_from_python(lab):
    code = "import isorun; print(isorun.sweep([{'entry': lambda: {'x': 7}}], quiet=True)[0].metrics)"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=lab.dir, env=lab.env, text=True) == "{'x': 7}\n"


def test_without_a_gaussian_process_a_search_still_learns(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    points = [[at / 30] for at in range(30)]
    question = Question("gp", [Dimension(None)], points, [abs(x - 0.8) for (x,) in points], 0)
    assert abs(answer(question)[0] - 0.8) < 0.15
