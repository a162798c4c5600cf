"""Whether a run is worth finishing, judged after each report of its objective."""

import math
from typing import NamedTuple

from isorun.model.metrics import Curve
from isorun.model.outcome import EarlyStop
from isorun.model.plan import EarlyStopRules


class Leader(NamedTuple):
    id: str
    curve: Curve
    full_length: int = 0  # the most reports that a finished rival has made


class ReportFollower:
    """Follows one attempt. A resumed one counts its reports anew, and so is never stopped sooner."""

    def __init__(self, rules: EarlyStopRules | None, sign: int) -> None:
        self.curve = Curve(sign)
        self._rules = rules
        self._to_beat, self._improved_at = math.inf, 0  # for `patience`

    def take(self, value: float, leader: Leader | None) -> EarlyStop | None:
        """`leader` is the best run of another setting."""
        curve, rules = self.curve, self._rules
        curve.add(value)
        if rules is None:
            return None
        if math.isfinite(value) and curve.sign * value < self._to_beat:
            self._to_beat, self._improved_at = curve.sign * value - rules.min_delta, curve.count
        if curve.count <= rules.warmup:
            return None
        # Some scripts report infinity until they first have a value.
        if math.isnan(value) or (math.isinf(value) and curve.best is not None):
            return EarlyStop("diverged", curve.count, curve.best)
        if rules.patience and curve.count - self._improved_at >= rules.patience:
            return EarlyStop("patience", curve.count, curve.best, improved_at=self._improved_at)
        # At what is probably its last report, a stop would save nothing, and lose the model that it is about to write.
        if rules.behind and leader and curve.count != leader.full_length:
            report = min(math.ceil(curve.count / rules.behind), leader.curve.count)
            if (theirs := leader.curve.best_after(report)) is not None and curve.sign * theirs < curve.score:
                return EarlyStop("behind", curve.count, curve.best, leader.id, report, theirs)
        return None
