"""Every run's state, by id. `move` is the only way to change one, and it keeps each index in step."""

from collections import Counter, defaultdict
from typing import TypeVar

from isorun.policy.memory.batch_probing import SearchKey
from isorun.policy.placement.run_queue import RunQueue
from isorun.scheduler.nodes import NodeState
from isorun.scheduler.states import TRANSITIONS, Done, MaySearch, OnNode, Queued, RunState

State = TypeVar("State", bound=RunState)


class RunTable:
    """The state of every run, with the queue and the counts that follow from those states."""

    def __init__(self, nodes: dict[int, NodeState]) -> None:
        self.states: dict[str, RunState] = {}
        self.queue = RunQueue()
        self.done: Counter[str] = Counter()  # the number of ended runs, by status
        self.searches: set[SearchKey] = set()  # the batch size searches that are under way
        self._nodes = nodes
        self._by_type: dict[type, dict[str, RunState]] = defaultdict(dict)

    def of_type(self, *types: type[State]) -> dict[str, State]:
        """Returns the runs that are in these states. It is a copy, so the caller may move them."""
        return {id: state for kind in types for id, state in self._by_type[kind].items()}  # type: ignore[misc]

    def count(self, *types: type[RunState]) -> int:
        """Returns how many runs are in these states."""
        return sum(len(self._by_type[kind]) for kind in types)

    def move(self, id: str, new: RunState | None) -> None:
        """Changes a run's state, after checking that the transition is allowed. None removes the run."""
        old = self.states.get(id)
        assert type(new) in TRANSITIONS[type(old)], f"run {id} cannot go from {old} to {new}"
        if old is not None:
            self._remove(id, old)
        if new is not None:
            self._add(id, new)

    def _add(self, id: str, state: RunState) -> None:
        """Records a run's new state, here and in each index that lists runs in that state."""
        self.states[id] = self._by_type[type(state)][id] = state
        if isinstance(state, Queued):
            self.queue.add(state.request, state.turn)
        elif isinstance(state, Done):
            self.done += Counter([state.status])
        elif isinstance(state, OnNode):
            (node := self._nodes[state.assignment.node]).runs[id] = state
            node.clear_cache()
        if isinstance(state, MaySearch) and state.search:
            self.searches.add(state.search.key)

    def _remove(self, id: str, state: RunState) -> None:
        """Removes a run's old state, here and from each index that lists runs in that state."""
        del self.states[id], self._by_type[type(state)][id]
        if isinstance(state, Queued):
            self.queue.remove(state.request, state.turn)
        elif isinstance(state, Done):
            self.done -= Counter([state.status])
        elif isinstance(state, OnNode):
            del (node := self._nodes[state.assignment.node]).runs[id]
            node.clear_cache()
        if isinstance(state, MaySearch) and state.search:
            self.searches.remove(state.search.key)
