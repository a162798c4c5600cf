"""Checks each new objective value of a running attempt against its experiment's `early_stop` rules."""

from isorun.model.entries import EarlyStopDecided
from isorun.model.history import AttemptHistory
from isorun.model.messages import AttemptEnded, ObjectiveReported, StopEarly
from isorun.model.outcome import EarlyStop, Verdict
from isorun.scheduler.actions import Actions, Send
from isorun.scheduler.states import Assignment, Finishing, Running
from isorun.scheduler.sweep_state import SweepState
from isorun.study.early_stop import ReportFollower


def take_reports(state: SweepState, reported: ObjectiveReported) -> Actions:
    """Adds a running attempt's new objective values to its curve, and stops it if an `early_stop` rule applies."""
    id = reported.run_id
    current = state.runs.states[reported.run_id]
    objective = state.objective
    if not isinstance(current, Running | Finishing) or state.history.runs[id].attempts[-1].early_stop:
        return
    assignment = current.assignment
    standings = state.agenda.standings
    if not objective or assignment.objective != objective:
        return  # the objective has been edited since this attempt started
    rules = assignment.run.experiment.early_stop
    if reported.starts_anew or not assignment.reports:
        assignment.reports = ReportFollower(rules, objective.sign, reported.inherited, objective.window)
    standings.running[id] = assignment.reports.curve
    state.agenda.review(id)
    leader = standings.leader_for(id) if rules and rules.behind else None
    for report, value in reported.values:
        if stop := assignment.reports.take(report, float(value), leader):
            if stop.rule == "diverged":
                standings.running[id] = None
            yield EarlyStopDecided(id=id, stop=stop)
            yield Send(assignment.node, StopEarly(id, ask_trainer=stop.rule == "patience"))
            return


def check_time(state: SweepState, assignment: Assignment, seconds: float) -> Actions:
    """Stops a run whose attempts together have used up `early_stop.time`.

    `seconds` is how long the current attempt has run.
    """
    run = state.history.runs[assignment.run.id]
    rules = assignment.run.experiment.early_stop
    if not (rules and rules.seconds) or run.attempts[-1].early_stop:
        return
    earlier = run.attempts[max(run.round_start, run.discarded) : -1]
    if seconds + sum(attempt.seconds for attempt in earlier) >= rules.seconds:
        curve = assignment.reports.curve if assignment.reports else None
        stop = EarlyStop("time", curve.count if curve else 0, curve.best if curve else None)
        yield EarlyStopDecided(id=run.plan.id, stop=stop)
        yield Send(assignment.node, StopEarly(run.plan.id, ask_trainer=True))


def apply_decision(attempt: AttemptHistory, ended: AttemptEnded, verdict: Verdict) -> tuple[Verdict, bool]:
    """Returns an ended attempt's verdict, and whether early stopping is what ended the attempt.

    The verdict becomes `pruned` if a rule other than `patience` or `time` stopped the attempt.
    """
    if not attempt.early_stop:
        return verdict, False
    was_stopped = verdict.status == "ok" and (ended.stop_reason == "early_stop" or ended.trainer_has_stopped)
    # These two rules keep the verdict: a run that stopped as asked is `ok`, but an interrupted one stays interrupted,
    # since it might not have saved its model.
    if attempt.early_stop.rule in ("patience", "time"):
        return verdict, was_stopped
    return (Verdict("pruned"), True) if was_stopped or verdict.status == "interrupted" else (verdict, False)
