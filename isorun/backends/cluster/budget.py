"""Whether to ask a cluster for another node, given what happened to the earlier requests."""

import math
from typing import Literal

from msgspec import Struct

_FIRST_PAUSE = 5.0
_LONGEST_PAUSE = 300.0
_AVOIDED_SECONDS = 600.0
_PATIENCE_AT_FIRST = 60.0  # seconds to keep trying a Slurm that does not answer, if no run has started yet
_PATIENCE_LATER = 3600.0  # seconds to keep trying once a run has started, as the cluster might only be in maintenance


class NodeProblem(Struct, frozen=True):
    """Why a node was given up, or why a request for one failed."""

    kind: Literal[
        "lost",  # the node went away, but the same machine can be used again
        "unfit",  # the node can never run this sweep
        "unsuited",  # the node cannot run what is waiting just now
        "refused",
        "unanswered",
    ]
    text: str


class NodeBudget:
    """Counts lost nodes and refused requests, to decide when to ask again and when to give up."""

    def __init__(self, replacements: int) -> None:
        self.unfit: set[str] = set()
        self.losses = 0
        self._replacements = replacements
        self._most_held = self._runs_ended = self._setbacks = 0
        self._has_worked = self._has_lost_patience = False
        self._avoided_until: dict[str, float] = {}
        self._paused_until = -math.inf
        self._refused_since = math.inf

    @property
    def is_over_budget(self) -> bool:
        """Returns whether too many nodes have been lost since a run last ended.

        The limit is `replacements` times the most nodes that the sweep has had at once.
        """
        return self.losses > self._replacements * self._most_held

    @property
    def is_exhausted(self) -> bool:
        """Returns whether so many nodes were lost, or requests refused for so long, that the sweep gives up."""
        return self.is_over_budget or self._has_lost_patience

    @property
    def is_backing_off(self) -> bool:
        """Returns whether requests for nodes are failing, so that the pause between them is growing.

        While they are, only one request is made at a time. Backing off begins with a "refused", "unanswered" or
        "unsuited" `NodeProblem`, and ends when a node joins, is lost or is unfit.
        """
        return bool(self._setbacks)

    def may_ask(self, now: float) -> bool:
        """Returns whether another node may be requested now."""
        return not self.is_exhausted and now >= self._paused_until

    def excluded(self, now: float) -> set[str]:
        """Returns the names of the machines that new requests should avoid."""
        return self.unfit | {node for node, until in self._avoided_until.items() if now < until}

    def record_held(self, nodes: int) -> None:
        """Notes how many nodes the sweep has now. The limit on lost nodes grows with the highest such count."""
        self._most_held = max(self._most_held, nodes)

    def record_join(self) -> None:
        """Notes that a node has joined, which shows that the cluster grants requests again."""
        self._setbacks = 0

    def record_work(self, running: int, ended: int) -> None:
        """Notes how many runs are running, and how many have ended in all.

        A running run shows that the cluster works. A newly ended run also resets the count of lost nodes.
        """
        if running or ended > self._runs_ended:
            self._has_worked = True
            self._refused_since = math.inf
        if ended > self._runs_ended:
            self.losses = 0
        self._runs_ended = ended

    def record_problem(self, problem: NodeProblem, node: str | None, now: float, *, was_last: bool) -> None:
        """Records a problem with a node or with the request for one.

        A lost or unfit node counts as a loss, and can be replaced at once. Any other problem pauses further requests.
        `was_last` means that the sweep has no other node, and no other request waiting.
        """
        if problem.kind in ("lost", "unfit"):
            self.losses += 1
            self._setbacks = 0
            self._paused_until = now
        # A failure during a pause comes from a request that was made before the pause began, so it does not make the
        # pause longer.
        elif now >= self._paused_until:
            self._paused_until = now + min(_FIRST_PAUSE * 2 ** min(self._setbacks, 10), _LONGEST_PAUSE)
            self._setbacks += 1
        if problem.kind == "unfit" and node:
            self.unfit.add(node)
        elif problem.kind == "unsuited" and node:
            self._avoided_until[node], self._refused_since = now + _AVOIDED_SECONDS, math.inf
        elif problem.kind in ("refused", "unanswered"):
            self._note_refusal(problem, now, was_last)

    def _note_refusal(self, problem: NodeProblem, now: float, was_last: bool) -> None:
        """Notes a refused request, and gives up if the sweep has been without a node for too long."""
        if self._avoided_until:
            self._avoided_until.clear()  # the request might have failed because it excluded every machine
        elif was_last:
            self._refused_since = min(self._refused_since, now)
            at_first = _PATIENCE_AT_FIRST if problem.kind == "unanswered" else 0
            self._has_lost_patience = now >= self._refused_since + (_PATIENCE_LATER if self._has_worked else at_first)
