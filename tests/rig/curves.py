"""Makes a run's history from the points of its attempts, with no process or file."""

from isorun.model.entries import AttemptConcluded, AttemptStarted, RunPlanned
from isorun.model.history import AttemptHistory, RunHistory
from isorun.model.metrics import SOURCE, MetricsFile
from isorun.model.outcome import CodeInfo, Verdict
from isorun.model.plan import Objective
from isorun.study.summary import RunMetrics

LOSS = Objective("loss", "min")


def curve(*losses, first=0, counter="step"):
    return [{"loss": loss} | ({counter: at} if counter else {}) for at, loss in enumerate(losses, first)]


def given_by(source, points):
    return [point | {SOURCE: source} for point in points]


def read(*attempts, objective=LOSS, other_code=(), ran_to_end=True, params=(), changes=None):
    run = RunMetrics(objective, lambda path: attempts[int(path)])
    for at in range(len(attempts)):
        run.read_attempt(
            MetricsFile(
                str(at), at not in other_code, ran_to_end and at == len(attempts) - 1, changes[at] if changes else {}
            ),
            params,
        )
    return run


def history_of(*attempts, objective=LOSS, changes=None, **options):
    metrics = read(*attempts, objective=objective, changes=changes, **options)
    run = RunHistory(RunPlanned(id="a", name="a", params={}, swept=(), dir="a"), curve=metrics.summary())
    for attempt, own_changes in zip(metrics.attempts, changes or [{}] * len(attempts), strict=True):
        facts = {"at": 0, "reason": "", "node": "", "gpus": [], "log": "", "metrics": "", "code_file": None}
        start = AttemptStarted(id="a", code=CodeInfo(), changes=own_changes, **facts)
        run.attempts.append(
            AttemptHistory(start, AttemptConcluded(id="a", verdict=Verdict("ok"), metrics=attempt.summary()))
        )
    return run
