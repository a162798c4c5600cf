"""How much training a search spends until it reaches a good model, on recorded learning curves, in simulated time.

    python scripts/benchmarks/bench_search.py FOLDER [--seeds 100:121] [--methods isorun optuna ...] [--out FILE]
    python scripts/benchmarks/bench_search.py --speed

FOLDER holds a NAME.json.gz for each task, with:
    space     name → {type: float | int, low, high, log} or {type: ordinal, values}
    configs   a list of values for each recorded training, in the order of `space`
    curves    each training's objective after each report; lower is better, and null is NaN
    cost      what each report cost, in the same shape, or null if all cost the same

Four workers train. A proposal gets the curve of the nearest training that has not been used yet. The target is the
median result of 100 random trainings, and the figure is the training spent until a run reaches it, in mean full
trainings. A search that has spent 100 counts as 100. Results are added to FILE, and those that it has are not redone.
"""

import argparse
import gzip
import heapq
import json
import math
import os
import random
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"

import numpy as np
import optuna
from msgspec import structs

import isorun
from isorun.config.load import load
from isorun.model.params import Params
from isorun.model.plan import Search
from isorun.sources.search import optuna_models, sampler
from isorun.sources.search.model_process import ModelProcess
from isorun.sources.search.question import Trial
from isorun.study.early_stop import Leader, ReportFollower
from isorun.study.search_settings import runs_of

WORKERS, MAX_SPENT, RANDOM_TRAININGS = 4, 100, 100


def search_over(space: Params, seed: int, method: str = "bayes") -> Search:
    search = {"runs": 100_000, "seed": seed, "method": method, "space": space}
    experiment = {"command": "train {flags}", "search": search, "early_stop": True}
    return load(
        {"objective": {"metric": "loss", "goal": "min"}, "experiments": [experiment]}, check_code=False
    ).searches[0]


class Task:
    def __init__(self, file: Path) -> None:
        table = json.loads(gzip.decompress(file.read_bytes()))
        self.name, self.space = file.name.removesuffix(".json.gz"), {k: _axis(v) for k, v in table["space"].items()}
        self.axes = search_over(self.space, 0).axes
        self.curves = [[math.nan if value is None else value for value in curve] for curve in table["curves"]]
        costs = table["cost"] or [[1] * len(curve) for curve in self.curves]
        full = statistics.fmean(map(sum, costs))
        self.costs = [[cost / full for cost in row] for row in costs]
        self.points = np.array([self.point(dict(zip(self.space, row, strict=True))) for row in table["configs"]])
        bests = sorted(
            min((value for value in curve if not math.isnan(value)), default=math.inf) for curve in self.curves
        )
        all_worse = (math.comb(len(bests) - rank, RANDOM_TRAININGS) for rank in range(1, len(bests)))
        draws = math.comb(len(bests), RANDOM_TRAININGS)
        self.target = next(best for best, ways in zip(bests, all_worse, strict=False) if 2 * ways <= draws)

    def point(self, setting: Params) -> list[float | None]:
        return [axis.position_of(setting[axis.name]) for axis in self.axes]


def _axis(spec: Params) -> Any:
    if spec["type"] == "ordinal":
        return spec["values"]
    kind = int if spec["type"] == "int" else float
    return {"min": kind(spec["low"]), "max": kind(spec["high"]), "log": bool(spec.get("log"))}


class Isorun:
    """The product's own sampler and rules. `model` holds it to one of the two."""

    def __init__(self, task: Task, seed: int, method: str = "bayes", model: Any = None) -> None:
        self._search, self._model = search_over(task.space, seed, method), model
        self._runs: list[tuple[Params, ReportFollower]] = []
        self._diverged: set[int] = set()
        self._taken: set[str] = set()
        self._full_length = 0

    def propose(self) -> Params | None:
        trials = [Trial(setting, self._score(at)) for at, (setting, _) in enumerate(self._runs)]
        if setting := sampler.propose(self._search, trials, self._taken, self._ask):
            self._taken.update(run.id for run in runs_of(self._search, setting))
            self._runs.append((setting, ReportFollower(self._search.experiment.early_stop, 1)))
        return setting

    def should_stop(self, number: int, value: float, *, is_last: bool) -> bool:
        rivals = ((self._score(at), at) for at in range(len(self._runs)) if at != number)
        best = min(((score, at) for score, at in rivals if score not in (None, math.inf)), default=None)
        reports = self._runs[number][1]
        curve = self._runs[best[1]][1].curve if best else None
        leader = Leader("", curve, curve.score, self._full_length) if curve else None
        stop = reports.take(reports.curve.count + 1, value, leader)
        if math.isnan(value) and (stop or is_last):
            self._diverged.add(number)
        elif is_last and not stop:
            self._full_length = max(self._full_length, reports.curve.count)
        return bool(stop)

    def _score(self, number: int) -> float | None:
        curve = self._runs[number][1].curve
        return math.inf if number in self._diverged else curve.best

    def _ask(self, question: optuna_models.Question) -> list[float]:
        return optuna_models.answer(structs.replace(question, model=self._model or question.model))


class OptunaDefault:
    """TPE with the median pruner."""

    def __init__(self, task: Task, seed: int) -> None:
        self._axes, self._trials, self._values = task.axes, list[optuna.Trial](), defaultdict[int, list[float]](list)
        self._study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed))

    def propose(self) -> Params:
        self._trials.append(trial := self._study.ask())
        return {axis.name: axis.value_at(self._position(trial, axis)) for axis in self._axes}

    def _position(self, trial: optuna.Trial, axis: Any) -> float:
        if axis.size < 1000:
            return float((trial.suggest_int(axis.name, 0, axis.size - 1) + 0.5) / axis.size)
        return trial.suggest_float(axis.name, 0, 1)

    def should_stop(self, number: int, value: float, *, is_last: bool) -> bool:
        trial, values = self._trials[number], self._values[number]
        trial.report(value, len(values))
        values.append(value)
        if is_pruned := not is_last and trial.should_prune():
            self._study.tell(trial, state=optuna.trial.TrialState.PRUNED)
        elif is_last and (finite := [one for one in values if not math.isnan(one)]):
            self._study.tell(trial, min(finite))
        elif is_last:
            self._study.tell(trial, state=optuna.trial.TrialState.FAIL)
        return is_pruned


class RayDefault:
    """Random search under Ray Tune's ASHA rule: at reports 1, 4, 16 and 64, the best quarter goes on."""

    def __init__(self, task: Task, seed: int) -> None:
        self._axes, self._draws, self._reports = task.axes, random.Random(seed), defaultdict[int, int](int)
        self._rungs: dict[int, list[float]] = {1: [], 4: [], 16: [], 64: []}

    def propose(self) -> Params:
        return {axis.name: axis.value_at(self._draws.random()) for axis in self._axes}

    def should_stop(self, number: int, value: float, *, is_last: bool) -> bool:
        self._reports[number] += 1
        if (rung := self._rungs.get(self._reports[number])) is None or math.isnan(value):
            return False
        is_worse = bool(rung) and value > np.percentile(rung, 25)
        rung.append(value)
        return bool(is_worse)


METHODS: dict[str, Any] = {
    "isorun": Isorun,
    "isorun-random": lambda task, seed: Isorun(task, seed, method="random"),
    "isorun-tpe-only": lambda task, seed: Isorun(task, seed, model="tpe"),
    "optuna": OptunaDefault,
    "ray-asha": RayDefault,
}


def training_spent(task: Task, method: Any, seed: int) -> float:
    tie_breaks = np.random.default_rng(seed).random(len(task.curves)) * 1e-9  # some tables hold a setting twice
    unused = np.ones(len(task.curves), dtype=bool)
    due: list[tuple[float, int, int, int]] = []  # when a report comes, its run's number, the table's row, which report

    def start(now: float) -> None:
        if unused.any() and (setting := method.propose()):
            distances = ((task.points - task.point(setting)) ** 2).sum(axis=1) + tie_breaks
            row, number = int(np.where(unused, distances, np.inf).argmin()), int((~unused).sum())
            unused[row] = False
            heapq.heappush(due, (now + task.costs[row][0], number, row, 0))

    for _ in range(WORKERS):
        start(0)
    while due and due[0][0] * WORKERS < MAX_SPENT:
        now, number, row, report = heapq.heappop(due)
        if (value := task.curves[row][report]) <= task.target:
            return now * WORKERS
        is_last = report + 1 == len(task.curves[row])
        if method.should_stop(number, value, is_last=is_last) or is_last:
            start(now)
        else:
            heapq.heappush(due, (now + task.costs[row][report + 1], number, row, report + 1))
    return MAX_SPENT


def compare(folder: Path, methods: list[str], seeds: range, out: Path) -> None:
    tasks = [Task(file) for file in sorted(folder.glob("*.json.gz"))]
    out.touch()
    done = {tuple(row[:3]) for row in map(json.loads, out.read_text().splitlines())}
    for seed, name, task in ((seed, name, task) for seed in seeds for name in methods for task in tasks):
        if (name, task.name, seed) not in done:
            spent = training_spent(task, METHODS[name](task, seed), seed)
            with out.open("a") as file:
                print(json.dumps([name, task.name, seed, spent]), file=file)
    spent_by: dict[tuple[str, str], list[float]] = defaultdict(list)
    for name, task_name, seed, spent in map(json.loads, out.read_text().splitlines()):
        spent_by[name, task_name] += [spent] * (seed in seeds)
    medians = {name: [statistics.median(spent_by[name, task.name]) for task in tasks] for name in methods}
    print("| Task |", " | ".join(methods), "|")
    for at, task in enumerate(tasks):
        print(f"| {task.name} |", " | ".join(f"{medians[name][at]:.1f}" for name in methods), "|")
    print("| geometric mean |", " | ".join(f"{statistics.geometric_mean(medians[name]):.1f}" for name in methods), "|")


def measure_speed() -> None:
    """Through the real process, for six params."""
    space: Params = {name: {"min": 1e-5, "max": 1.0, "log": True} for name in ("lr", "decay", "eps")}
    search = search_over(
        space | {"dropout": {"min": 0.0, "max": 0.5}, "layers": {"min": 2, "max": 12}, "norm": [*"abc"]}, 0
    )
    draws, process, trials = random.Random(0), ModelProcess(), list[Trial]()
    for count in (20, 100, 1000, 10_000):
        seconds = []
        while len(trials) < count + 21:
            began = time.perf_counter()
            setting = sampler.propose(search, trials, (), process.ask if len(trials) >= count else None)
            seconds.append(time.perf_counter() - began)
            assert setting
            trials.append(Trial(setting, (math.log10(setting["lr"]) + 3) ** 2 - setting["layers"] / 4 + draws.random()))
        timed = [one * 1000 for one in seconds[-20:]]
        print(f"{count:,} runs: a proposal takes {statistics.fmean(timed):.0f} ms, and at most {max(timed):.0f} ms")
    process.close()


STOPPED = """
import os, signal, time, isorun
def fit(x):
    def note(*_):
        with open("delays.txt", "a") as file:
            print(time.time() - logged_at, file=file)
        os._exit(0)
    signal.signal(signal.SIGTERM, note)
    for _ in range(3):
        time.sleep(0.1)
        logged_at = time.time()
        isorun.log(loss=x)
    time.sleep(60)
"""


def measure_stops() -> None:
    """From the deciding report to the signal, with four runs at once and the sampler at work beside them."""
    search = {"runs": 100, "space": {"x": {"min": 0.0, "max": 1.0}}}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "stopped.py").write_text(STOPPED)
        experiment = {"entry": "stopped.py:fit", "search": search, "early_stop": {"patience": 2}, "gpus": 0}
        top = {"workdir": folder, "parallel": 4, "objective": {"metric": "loss", "goal": "min"}}
        isorun.sweep({**top, "experiments": [experiment]}, quiet=True)
        delays = sorted(float(line) * 1000 for line in Path(folder, "delays.txt").read_text().split())
    print(f"a stop takes {statistics.median(delays):.0f} ms, and at most {delays[-1]:.0f} ms, over {len(delays)} runs")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--seeds", default="100:121")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--out", type=Path, default=Path("bench_search.jsonl"))
    parser.add_argument("--speed", action="store_true")
    args = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    if args.folder:
        compare(args.folder, args.methods, range(*map(int, args.seeds.split(":"))), args.out)
    elif args.speed:
        measure_speed()
        measure_stops()
    else:
        parser.error("give a folder of tables, or --speed")
