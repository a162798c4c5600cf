"""Spells out everything that a node needs to know to start an attempt."""

import functools
import os
import sys
from collections import ChainMap
from pathlib import Path

from msgspec import Struct

from isorun.config.code import steers_its_imports
from isorun.config.placeholders import Placeholders
from isorun.engine.fleet import Fleet
from isorun.engine.nodes import Node
from isorun.model.messages import Gpu, Limits, PreloadSpec, ProcessSpec, PythonEntry, RunPaths, StartAttempt
from isorun.model.plan import Experiment, Params, Run, Sweep
from isorun.store.folder import AttemptPaths, function_path

# The older name, which every torch reads, and which overrides the newer one without merging.
_ALLOCATOR = "PYTORCH_CUDA_ALLOC_CONF"
_NEWER_ALLOCATOR = "PYTORCH_ALLOC_CONF"
_THREADS = "OMP_NUM_THREADS"


class Setup(Struct, frozen=True):
    """What sets one attempt or probe of a run apart."""

    attempt: int
    run_dir: str
    paths: AttemptPaths
    node: Node
    gpus: list[Gpu]
    changes: Params
    expandable: bool = False
    probe_steps: int | None = None


class Orders:
    def __init__(self, sweep: Sweep, fleet: Fleet) -> None:
        self.sweep = sweep
        self._fleet = fleet
        self._steers_imports = functools.cache(steers_its_imports)

    def start(self, run: Run, setup: Setup) -> StartAttempt:
        sweep = self.sweep
        experiment, program, paths = run.experiment, run.experiment.program, setup.paths
        params = run.params | setup.changes
        files = RunPaths(
            *(f"{sweep.output}/{path}" for path in (setup.run_dir, paths.log, paths.metrics, paths.params))
        )
        built_in = {"run_dir": files.run_dir, "params_file": files.params, "python": sys.executable}
        built_in["workdir"] = str(sweep.workdir)
        placeholders = Placeholders(params, experiment.switches, built_in)
        cwd = os.path.normpath(os.path.join(sweep.workdir, placeholders.text(experiment.cwd)))
        env = sweep.env | {name: placeholders.text(value) for name, value in experiment.env.items()}
        sharers = self._fleet.most_at_once(setup.node) * (experiment.ranks or 1)
        if sharers > 1 and _THREADS not in os.environ:  # each process would otherwise start a thread for every core
            env.setdefault(_THREADS, str(max(1, setup.node.ready.cores // sharers)))
        if setup.expandable and may_expand(env):
            env[_ALLOCATOR] = ",".join(filter(None, [_allocator_settings(env), "expandable_segments:True"]))
        words = placeholders.words(program.words)
        command, job = None, None
        if program.kind == "command":
            # The program and its script are still found when the run starts in a folder of its own.
            files_named = {word for word in program.words[:1] if os.sep in word} | {program.script}
            command = [_locate(word, cwd, sweep.workdir) if word in files_named else word for word in words] or [""]
        else:
            target = str(sweep.workdir / program.target) if program.target.endswith(".py") else program.target
            seed = params["seed"] if experiment.seeded else None
            import_path = [os.path.abspath(folder) for folder in sys.path] if program.pickled else []
            target = str(sweep.output / function_path(program.pickled)) if program.pickled else target
            job = PythonEntry(target, program.function, words, str(sweep.workdir), seed, setup.probe_steps, import_path)
        return StartAttempt(
            key=paths.log,
            attempt=setup.attempt,
            params=params,
            launch=ProcessSpec(command, cwd, env, [gpu.uuid for gpu in setup.gpus]),
            entry=job,
            files=files,
            limits=Limits(
                experiment.timeout,
                experiment.grace,
                experiment.exit_timeout,
                sweep.release_timeout,
                experiment.host_memory,
            ),
            probe_steps=setup.probe_steps,
            ranks=experiment.ranks,
            patterns=experiment.patterns,
            preload_spec=self._preload_spec(experiment, job) if job else None,
        )

    def _preload_spec(self, experiment: Experiment, job: PythonEntry) -> PreloadSpec | None:
        # Libraries read a rank's variables as they are imported, so ranks start cold too.
        if experiment.ranks or (experiment.code and self._steers_imports(experiment.code)):
            return None
        entry = ":".join(filter(None, [job.target, job.function]))
        return PreloadSpec(entry, self.sweep.preload, fork=self.sweep.start == "forkserver")


def may_expand(env: dict[str, str]) -> bool:
    """False where the user has decided on expandable segments either way, or uses an allocator that has none."""
    settings = _allocator_settings(env)
    return "expandable_segments" not in settings and "cudaMallocAsync" not in settings


def _allocator_settings(env: dict[str, str]) -> str:
    merged = ChainMap(env, os.environ)
    return (merged.get(_ALLOCATOR) or merged.get(_NEWER_ALLOCATOR, "")).strip(", ")


def _locate(file: str, cwd: str, workdir: Path) -> str:
    return (
        str(workdir / file) if not os.path.exists(os.path.join(cwd, file)) and os.path.exists(workdir / file) else file
    )
