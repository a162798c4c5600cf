"""Whether a run is worth finishing, judged after each report of its objective."""

import math
from typing import NamedTuple

from isorun.model.outcome import EarlyStop
from isorun.model.plan import EarlyStopRules
from isorun.study.best_so_far import BestSoFar
from isorun.study.window import MovingMean


class Leader(NamedTuple):
    """The run with which the `behind` rule compares another run: the best run of any rival setting.

    Rivals are the runs of one experiment or, if it has searches, of one search.
    """

    id: str
    curve: BestSoFar
    # The value by which it ranks, signed so that lower is better. Under `at: last` or `mean` it can be worse than the
    # curve's best.
    score: float
    # The length of a full training: the most reports of any finished rival run that was not stopped early.
    full_length: int = 0


class ReportFollower:
    """Applies the early-stopping rules to a run's curve, including the reports of earlier attempts."""

    def __init__(self, rules: EarlyStopRules | None, sign: int, inherited: int = 0, window: int = 1) -> None:
        """Follows a curve whose first `inherited` reports come from earlier attempts, and have already been judged."""
        self.curve = BestSoFar(sign)
        self.inherited = inherited
        self._rules = rules
        self._window = MovingMean(window)
        # For `patience`: the score that a report must beat to count as an improvement, and the number of the last
        # report that did.
        self._to_beat, self._improved_at = math.inf, 0
        self._overdue: EarlyStop | None = None

    def take(self, report: int, value: float, leader: Leader | None) -> EarlyStop | None:
        """Adds a value of the objective, and returns the decision to stop the run, or None.

        `leader` is the best run of another setting.
        """
        curve = self.curve
        rules = self._rules
        is_new_report = report > curve.count
        if (mean := self._window.add(report, value)) is None and math.isfinite(value):
            curve.count = self._improved_at = report
            return None
        value = value if mean is None else mean
        curve.add(report, value)
        if rules is None:
            return None
        if math.isfinite(value) and curve.sign * value < self._to_beat:
            self._to_beat = curve.sign * value - rules.min_delta
            self._improved_at = report
        if not is_new_report:
            return None
        if report > self.inherited:
            return self._overdue or self._apply_rules(rules, value, leader)
        # This report is from an earlier attempt. If a rule would stop the run here, put off the stop until the next new
        # report, since the run may have resumed from a checkpoint older than this report.
        self._overdue = self._overdue or self._apply_rules(rules, value, None)
        return None

    def _apply_rules(self, rules: EarlyStopRules, value: float, leader: Leader | None) -> EarlyStop | None:
        curve = self.curve
        if curve.count <= rules.warmup:
            return None
        # Infinity counts as divergence only after a finite value, since some scripts report infinity until they have a
        # real one.
        if math.isnan(value) or (math.isinf(value) and curve.best is not None):
            return EarlyStop("diverged", curve.count, curve.best)
        if rules.patience and curve.count - self._improved_at >= rules.patience:
            return EarlyStop("patience", curve.count, curve.best, improved_at=self._improved_at)
        # A run with as many reports as the longest finished one is probably about to save its model and end, so it is
        # not stopped.
        if rules.behind and leader and leader.score < curve.score and curve.count != leader.full_length:
            report = min(math.ceil(curve.count / rules.behind), leader.curve.count)
            if (theirs := leader.curve.best_after(report)) is not None and curve.sign * theirs < curve.score:
                return EarlyStop("behind", curve.count, curve.best, leader.id, report, theirs)
        return None
