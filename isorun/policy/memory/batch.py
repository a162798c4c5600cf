"""The batch sizes that a run may use, and what each means for its params."""

import bisect
from collections.abc import Sequence

from isorun.model.outcome import AttemptWarning
from isorun.model.params import Params
from isorun.model.plan import BatchConfig, Run


class BatchSizes:
    """The batch sizes that a run may use, and the params that each one needs."""

    def __init__(self, batch: BatchConfig, params: Params) -> None:
        self._batch = batch
        self.written: int = params[batch.param]
        self.total = batch.per_replica(params)
        self.allowed: Sequence[int] = batch.allowed(params)
        # `total` is batch size times accumulation steps, on one replica. If it comes from `batch.effective`, the user's
        # batch size might not divide it; then start from the next smaller size that does.
        divides = self.total is None or self.total % self.written == 0
        self.asked = self.written if divides else self.at_most(self.written)

    def at_most(self, size: float) -> int:
        """Returns the largest allowed batch size up to `size`, or else the smallest that is allowed."""
        return at_most(self.allowed, size)

    def changes(self, size: int, *, probing: bool = False) -> Params:
        """Returns the params to change for a run to use this batch size."""
        changes = {self._batch.param: size}
        if self._batch.accumulate and self.total:
            # A probe accumulates over at most two steps: memory use peaks by the second, and more would only slow it.
            changes[self._batch.accumulate] = min(self.total // size, 2) if probing else self.total // size
        return changes

    def describe(self, size: int) -> str:
        """Returns a batch size as messages show it, such as `64 × 4 accumulated`."""
        return f"{size} × {self.total // size} accumulated" if self.total and self.total > size else str(size)

    def warnings(self, size: int) -> list[AttemptWarning]:
        """Returns `batch_changed` or `batch_split` for a run that trained with this size, if either applies."""
        name = self._batch.param
        if self.total is None and size != self.written:
            text = f"ran with {name}={size}, not {self.written}: another effective batch, so compare it with care"
            return [AttemptWarning("batch_changed", text)]
        if self.total and size < min(self.written, self.total):
            effective = self.total * self._batch.replicas
            return [
                AttemptWarning(
                    "batch_split", f"ran with {name}={self.describe(size)}; the effective batch is still {effective}"
                )
            ]
        return []


def sizes_of(run: Run) -> BatchSizes | None:
    """Returns the batch sizes that isorun may choose for a run, or None if it has no `batch` key."""
    return BatchSizes(run.experiment.batch, run.params) if run.experiment.batch else None


def at_most(allowed: Sequence[int], size: float) -> int:
    """Returns the largest allowed size up to `size`, or else the smallest there is."""
    return allowed[max(0, bisect.bisect_right(allowed, size) - 1)]
