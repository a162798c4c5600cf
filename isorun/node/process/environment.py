"""The variables that a run's processes start with."""

import os

import msgspec

from isorun.model.messages import ProcessSpec, StartAttempt
from isorun.worker import commands
from isorun.worker.files import watch
from isorun.worker.seeding import SEEDED_AS

SWEEP_MARK = "ISORUN_SWEEP_DIR"


def base_environment(launch: ProcessSpec) -> dict[str, str]:
    """Returns the environment that a run's process starts with, before its attempt's own variables."""
    inherited = {name: value for name, value in os.environ.items() if name not in launch.unset}
    # Set PYTHONUNBUFFERED by default, or a killed run would lose the last lines that it printed.
    env = {"PYTHONUNBUFFERED": "1", **inherited, "PWD": launch.cwd, **launch.env}
    # If this sweep was started from inside another isorun run, do not inherit that run's settings.
    for name in (commands.SETTINGS, watch.SETTINGS, SEEDED_AS):
        env.pop(name, None)
    if launch.command or launch.python:
        env["PYTHONPATH"] = commands.with_startup_folder(env.get("PYTHONPATH"))
    return env


def rank_variables(order: StartAttempt, rank: int, port: int) -> dict[str, str]:
    """Returns a rank's environment variables, as torchrun sets them on a single machine."""
    return {
        **dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), str(rank)),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), str(order.ranks)),
        "GROUP_RANK": "0",
        "GROUP_WORLD_SIZE": "1",
        "ROLE_NAME": "default",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "TORCHELASTIC_RUN_ID": f"isorun-{port}",
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_MAX_RESTARTS": "0",
    }


def attempt_variables(order: StartAttempt) -> dict[str, str]:
    """Returns the ISORUN_* and other variables that are particular to one attempt."""
    optional = {
        "ISORUN_TRAINER_STOP": order.files.trainer_stop,
        "WANDB_SWEEP_PARAM_PATH": order.files.wandb_config,
        watch.SETTINGS: msgspec.json.encode(order.watch).decode() if order.watch else None,
        commands.SETTINGS: None if order.entry else msgspec.json.encode(order.hooks).decode(),
    }
    return {name: value for name, value in optional.items() if value} | {
        "ISORUN_RUN_DIR": order.files.run_dir,
        "ISORUN_METRICS": order.files.metrics,
        "ISORUN_PARAMS": order.files.params,
        "ISORUN_ATTEMPT": str(order.attempt),
        "ISORUN_PROBING": "1" if order.hooks.probe_steps else "0",
    }
